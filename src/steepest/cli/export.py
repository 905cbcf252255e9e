"""`steepest export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    source: Annotated[Path, typer.Argument(metavar="DIR|FILE", help="A run's folder, or a policy file.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The file to write: .c, .onnx or .json.")],
) -> None:
    """Write a policy as C99, as ONNX, or as gains in JSON."""
    from steepest.policy import export as exporting
    from steepest.policy.export import c99, gains, interface

    policy = exporting.exportable(source)
    exporting.export(policy, out)
    lines = gains.describe(policy) if gains.has_gains(policy) else []
    if period := interface.control_period(policy):
        lines.append(f"Control period: {period:g} s.")
    needs = f" It needs {c99.footprint(policy)}." if out.suffix.lower() == ".c" else ""
    print("\n".join([*lines, f"Wrote {out}.{needs}"]))
