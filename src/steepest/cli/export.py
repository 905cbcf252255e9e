"""`steepest export`."""

from pathlib import Path
from typing import Annotated

import typer

from steepest.cli import options


def export(
    source: Annotated[Path, typer.Argument(metavar="DIR|FILE", help="A run's folder, or a policy file.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write: .c, .onnx or .json.")],
    controller: options.ControllerAgain = None,
    double: Annotated[bool, typer.Option("--double", help="Take and give doubles, even if floats would do.")] = False,
) -> None:
    """Write a policy as C99, as ONNX, or as gains in JSON."""
    from steepest.policy import export as exporting
    from steepest.policy.export import gains, interface

    policy = exporting.exportable(source, out, options.named(controller))
    remarks = exporting.write(policy, out, double)
    lines = gains.describe(policy) if gains.has_gains(policy) else []
    if period := interface.control_period(policy):
        lines.append(f"Control period: {period:g} s.")
    if repeat := interface.timing(policy).get("action_repeat"):
        lines.append(f"Each action is held for {repeat} steps of the simulator.")
    print("\n".join([*lines, " ".join([f"Wrote {out}.", *remarks])]))
