"""One episode's states and actions against time."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from steepest.core import storage, trees
from steepest.core.errors import SteepestError, import_extra
from steepest.core.trees import Array
from steepest.evaluation.trajectory import Trajectory, has_states
from steepest.policy.spaces import element_names
from steepest.reports.charts import Chart, Series
from steepest.tasks.base import Task

Curves: TypeAlias = dict[str, tuple[Array, Array, bool]]
"""Each panel's times, values, and whether each value is held until the next."""

FORMATS = (".png", ".svg", ".pdf")
MAX_PANELS = 24  # Of states, and again of actions.
_CLASSIC_NAMES = {
    "CartPoleEnv": ("cart position", "cart speed", "pole angle", "pole rate"),
    "PendulumEnv": ("cos angle", "sin angle", "rate"),
    "AcrobotEnv": ("cos shoulder", "sin shoulder", "cos elbow", "sin elbow", "shoulder rate", "elbow rate"),
    **dict.fromkeys(("MountainCarEnv", "Continuous_MountainCarEnv"), ("position", "speed")),
}
_SET_POINT = " set point"  # Ends the name of an observation that another should follow.
_FAR = 20  # A rival that ranges this many times as far as the policy is cut off.


def check(path: Path | None) -> Any:
    """Matplotlib's figure module, if a plot can be written to `path`."""
    if path and path.suffix.lower() not in FORMATS:
        raise SteepestError(f"A plot's file name must end in {', '.join(FORMATS)}; {path} does not.")
    return import_extra("matplotlib.figure", "Plotting", "plot")


def draw(task: Task, episodes: Mapping[str, Trajectory], heading: str, path: str | Path | None) -> Any:
    """The "policy"'s episode, over any others."""
    path = None if path is None else Path(path)
    figures = check(path)
    curves = {name: _curves(task, trajectory, has_states(task)) for name, trajectory in episodes.items()}
    titles = _moving(curves)
    columns = math.ceil(len(titles) / 6)
    rows = math.ceil(len(titles) / columns)
    figure = figures.Figure(figsize=(3 + 4 * columns, 1 + 1.4 * rows), layout="constrained")
    for place, title in enumerate(titles):
        axes = figure.add_subplot(rows, columns, place % rows * columns + place // rows + 1)
        for depth, (name, side) in enumerate(curves.items()):
            time, values, held = side[title]
            axes.plot(time, values, label=name, drawstyle="steps-post" if held else "default", zorder=3 - depth / 2)
        axes.set_title(title, loc="left", fontsize="medium", parse_math=False)
        axes.grid(alpha=0.3)
        if (place + 1) % rows == 0 or place + 1 == len(titles):
            axes.set_xlabel("time (s)" if task.dt else "step")
    if len(episodes) > 1:
        figure.axes[0].legend()
    figure.suptitle(heading, parse_math=False)
    if path:
        content = io.BytesIO()
        figure.savefig(content, format=path.suffix[1:].lower())
        storage.write_atomically(path, content.getvalue())
    return figure


def charts(task: Task, episodes: Mapping[str, Trajectory]) -> tuple[list[Chart], list[Chart]]:
    """For a page: what the "policy" and any others saw, and then what they did and earned."""
    curves = {name: _curves(task, trajectory, False) for name, trajectory in episodes.items()}
    for name, trajectory in episodes.items():
        curves[name]["return so far"] = trajectory.time, np.append(0, trajectory.rewards.cumsum()), True
    seen: list[Chart] = []
    done: list[Chart] = []
    for title in _moving(curves):
        if title.endswith(_SET_POINT) and title.removesuffix(_SET_POINT) in curves["policy"]:
            continue
        is_held = curves["policy"][title][2]
        series = [Series(name, *own[title][:2], style="steps" if is_held else "line") for name, own in curves.items()]
        if wanted := curves["policy"].get(title + _SET_POINT):
            series.append(Series("set point", *wanted[:2], style="level", look=0))
        chart = Chart(title, "time (s)" if task.dt else "step", "", series, y_range=_range(series))
        (done if is_held else seen).append(chart)
    return seen, done


def _range(series: Sequence[Series]) -> tuple[float, float] | None:
    """Around the first series, if another would flatten it."""
    ours, spans = np.asarray(series[0].y), [np.ptp(np.nan_to_num(each.y)) for each in series]
    is_flattened = np.isfinite(ours).all() and 0 < _FAR * spans[0] < max(spans)
    return (float(ours.min() - 2 * spans[0]), float(ours.max() + 2 * spans[0])) if is_flattened else None


def _moving(curves: Mapping[str, Curves]) -> list[str]:
    """The titles of the actions, and of whatever else changes in any episode."""
    moving = {title for own in curves.values() for title, (_, y, held) in own.items() if held or np.ptp(y) != 0}
    return [title for title in curves["policy"] if title in moving]


def _curves(task: Task, trajectory: Trajectory, true_states: bool) -> Curves:
    if true_states and task.path == "mujoco":
        states = _columns("state", trajectory.states, task.state_names)  # type: ignore[attr-defined]
    elif true_states:
        states = _columns("state", trajectory.states, ())
    else:
        states = _columns("observation", trajectory.observations, task.observation_names or _stock_names(task))
    actions = _columns("action", trajectory.actions, task.action_names)
    curves = {name: (trajectory.time, values, False) for name, values in states}
    for name, values in actions:
        title = name if name.startswith("action") else f"action: {name}"
        curves[title] = trajectory.time, np.append(values, values[-1]), True
    return curves


def _stock_names(task: Any) -> Sequence[str]:
    """Of the observations of Gymnasium's own environments, which name none."""
    env: Any = task.env.unwrapped if getattr(task, "is_stock", False) else None
    if not (parts := getattr(env, "observation_structure", {})).get("skipped_qpos"):
        return _CLASSIC_NAMES.get(type(env).__name__, ())
    from steepest.tasks.mujoco.model import joint_state_names

    names = list(joint_state_names(env.model))[parts["skipped_qpos"] :]
    return names + list(element_names("observation", task.observations.size))[len(names) :]


def _columns(kind: str, tree: Any, names: Sequence[str]) -> list[tuple[str, Array]]:
    found: list[tuple[str, Array]] = []
    for path, leaf in trees.flatten(tree).items():
        if not isinstance(leaf, np.ndarray):  # A dataclass, which is a state's only other kind of node.
            found += _columns(kind, vars(leaf), ())
            continue
        columns = leaf.astype(float).reshape(len(leaf), -1).T
        found += zip(element_names(path or kind, len(columns)), columns, strict=True)
    if len(names) == len(found):
        found = [(name, values) for name, (_, values) in zip(names, found, strict=True)]
    return found[:MAX_PANELS]
