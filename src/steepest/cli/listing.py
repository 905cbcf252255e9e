"""`steepest list`."""

import inspect


def list_all() -> None:
    """List the methods with their settings, and the built-in tasks."""
    from steepest.methods.registry import METHODS
    from steepest.planning.defaults import rows_for
    from steepest.tasks.resolve import BUILT_IN

    print("Methods (--method NAME, --set KEY=VALUE). A setting shown as 'by task' adapts to the task.")
    for name, method in reversed(METHODS.items()):
        print(f"\n{name}: {inspect.getdoc(method)}")
        for setting, (default, rule) in method.rules().items():
            shown = f"{setting}={'by task' if default is None else str(default).lower()}"
            print(f"  {shown:26} {rule.help}" + (f" [{'|'.join(rule.choices)}]" if rule.choices else ""))
            if row := rows_for(method).get(setting):
                print(f"  {'':26} ({row.reason})")
    print(f"\nBuilt-in tasks: {', '.join(BUILT_IN)}")
    print("Any Gymnasium id works. Classic control and the MuJoCo v5 walkers take faster paths by themselves.")
