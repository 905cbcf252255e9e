"""`steepest fit`."""

import logging
import os
from pathlib import Path
from typing import Annotated

import typer

from steepest.cli import options
from steepest.core.errors import SteepestError
from steepest.reports.tables import printable


def fit(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="A table of samples, such as a CSV file.")],
    inputs: Annotated[list[str], typer.Option("--input", metavar="COLUMN...", help="What was applied.")],
    outputs: Annotated[list[str], typer.Option("--output", metavar="COLUMN...", help="What was measured.")],
    time: Annotated[str | None, typer.Option(metavar="COLUMN", help="The time, if its name does not show it.")] = None,
    dt: Annotated[float | None, typer.Option(metavar="SECONDS", help="The time between rows.")] = None,
    decimal: Annotated[str | None, typer.Option(metavar="MARK", help="A point or a comma, if it is unclear.")] = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The model. A page goes beside it.")] = Path("model.json"),
    as_json: options.Json = False,
) -> None:
    """Fit a linear model with dead time to a log."""
    from steepest.identification import api

    if out.suffix.lower() != ".json" or out.resolve() == log.resolve():
        raise SteepestError(f"A model needs a .json file of its own, not {out}.")
    logger = logging.getLogger("steepest")
    logger.disabled = not as_json  # The summary repeats the warnings.
    try:
        model = api.fit(log, inputs, outputs, dt, time=time, decimal=decimal)
    finally:
        logger.disabled = False
    model.save(out)
    model.report(page := out.with_suffix(".html"))
    if as_json:
        return options.print_json(model.to_json())
    words = [os.environ.get("STEEPEST_COMMAND", "steepest"), "train", str(out), "--policy", "pid"]
    print(*map(printable, repr(model).splitlines()), sep="\n")
    print(f"Wrote {out}. {page} shows measured against simulated output.\n\nNext:")
    return print("  " + options.command_line([*words, "--env-arg", "limits=(LOW, HIGH)"]))


class Command(typer.core.TyperCommand):
    """Lets several columns follow one --input or --output, where Click wants the option again for each."""

    def parse_args(self, ctx: typer.Context, args: list[str]) -> list[str]:  # type: ignore[override]
        spread: list[str] = []
        for word in args:
            is_more = spread[-2:-1] in (["--input"], ["--output"]) and word[:1] != "-" and not Path(word).is_file()
            spread += [spread[-2], word] if is_more else [word]
        return super().parse_args(ctx, spread)
