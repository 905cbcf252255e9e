"""The `steepest` command. Each command imports what it needs only once it runs."""

import gc
import io
import sys

import typer

from steepest.cli import compare, evaluate, export, fit, gradients, listing, train
from steepest.core.errors import SteepestError
from steepest.core.runtime import let_first_job_decide, use_one_xla_thread
from steepest.training.interruption import stop_signals

app = typer.Typer(
    help="Turn a simulator into a controller by policy search.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("fit", cls=fit.Command)(fit.fit)
app.command("train")(train.train)
app.command("resume")(train.resume)
app.command("eval")(evaluate.evaluate)
app.command("export")(export.export)
app.command("compare")(compare.compare)
app.command("gradients")(gradients.gradients)
app.command("list")(listing.list_all)


def main() -> None:
    use_one_xla_thread()  # Before a user's file can start JAX.
    if sys.argv[1:2] != ["compare"]:  # Only a comparison may follow a small job with a large one.
        let_first_job_decide()
    # Collecting garbage while JAX is imported, and again at exit, is a tenth of a short run.
    gc.set_threshold(100_000)
    for stream in (sys.stdout, sys.stderr):  # Redirected on Windows, they take few characters beyond ASCII.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with stop_signals():
            app(prog_name="steepest")
    except SteepestError as error:
        print(f"steepest: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()
