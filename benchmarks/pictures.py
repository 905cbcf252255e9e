"""The README's pictures, one for each kind of user: python -m benchmarks.pictures [NAME]... [--keep DIR]"""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageSequence
from scipy.signal import lti

import steepest
from steepest.analysis.comparison import report
from steepest.evaluation import video
from steepest.tasks.resolve import resolve

IMAGES = Path(__file__).parents[1] / "docs" / "images"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#b5508a", "#c98a00")
DASHES = ("-", "--", ":", "-.", (0, (8, 3)))
SIZE = (7, 3)


def comparison(out):
    """The learning curves of a default comparison, as its page has them."""
    result = steepest.compare("Pendulum-v1", seeds=5, steps=50_000, out=out)
    print(result)
    figure = Figure(SIZE, layout="constrained")
    axes = figure.add_subplot(title="Pendulum-v1: the median of five seeds", xlabel="steps", ylabel="return")
    chart = report.page(result).sections[0].charts[0]
    sign = -1 if chart.log_y else 1  # The page shows costs there.
    for line in chart.series:
        if line.style == "steps":
            colour = COLOURS[line.look]
            axes.step(line.x, sign * line.y, where="post", color=colour, linestyle=DASHES[line.look], label=line.label)
            axes.fill_between(
                line.x, sign * line.low, sign * line.high, step="post", color=colour, alpha=0.1, linewidth=0
            )
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    return drawn(figure)


def step_response(out):
    """A PID for a lag with dead time, before and after it is tuned to a specification."""
    loop = steepest.Loop(lti([2], [200, 30, 1]), limits=(-2, 2), delay=4.0)
    run = steepest.train(loop, policy="pid", require=["overshoot <= 0.02"], out=out)
    played = steepest.evaluate(run.policy, loop, 10, baseline=loop.design("pid"))
    figure = Figure(SIZE, layout="constrained")
    title = "A PID tuned for overshoot ≤ 2%: a step of the set point, then a load"
    axes = figure.add_subplot(title=title, xlabel="time (s)", ylabel="output / set point")
    for look, (label, side) in enumerate({"tuned": played, "before tuning": played.baseline}.items()):
        episode, shown = side.trajectories[0], slice(2 * loop.phase)
        wanted, measured = episode.observations[shown].T
        axes.plot(episode.time[shown], measured / wanted, color=COLOURS[look], linestyle=DASHES[look], label=label)
    axes.axhline(1, color="grey", linewidth=0.8, zorder=0)
    axes.legend(loc="lower right", frameon=False)
    return drawn(figure)


def robot(out):
    """Six moments of one hop."""
    run = steepest.train("Hopper-v5", target=3120, out=out)
    video.write(run.policy, resolve("Hopper-v5", {"max_episode_steps": 300}), 0, out / "hop.gif")
    frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open(out / "hop.gif"))]
    strip = Image.fromarray(np.hstack([frame[:, 110:370] for frame in frames[-18::3]]))
    return strip.resize((840, 840 * strip.height // strip.width), Image.Resampling.LANCZOS)


def drawn(figure):
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    figure.savefig(content := io.BytesIO(), dpi=120)
    return Image.open(content).convert("RGB")


def main():
    pictures = {make.__name__.replace("_", "-"): make for make in (comparison, step_response, robot)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(pictures))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a folder in which to keep the runs")
    asked = parser.parse_args()
    IMAGES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in asked.names or pictures:
            image = pictures[name]((asked.keep or Path(scratch)) / name)
            image.quantize(128, dither=Image.Dither.NONE).save(IMAGES / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
