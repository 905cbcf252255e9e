"""An episode as a moving line drawing in SVG, which needs no renderer and takes milliseconds."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.reports.page import Clip
from steepest.tasks.base import Task
from steepest.tasks.gym.simulations import Environments

_MAX_FRAMES, _FRAME_RATE = 200, 25
_MAX_SHAPES = 80
_LEVEL = 0.99  # The cosine of a plane's tilt, above which it is a floor and no wall.
_PIXELS = 400  # The height of the view, whose width is half as much again.
_TILT, _TURN = np.radians([15, 15])  # Of the view of a robot, from the side.
_BOX = np.array(list(itertools.product((-1, 1), repeat=3)))[[0, 1, 3, 2, 0, 4, 5, 1, 5, 7, 3, 7, 6, 2, 6, 4]]
_COLOURS, _GREY = ("#0072b2", "#d55e00", "#009e73", "#b5508a"), "#b8bec7"


class Shape(NamedTuple):
    """A line through `[frames, points]` places, each written x + iy. With one frame it is scenery."""

    points: Array
    radius: float


def is_classic(task: Any) -> bool:
    return getattr(task, "is_stock", False) and type(task.env.unwrapped).__name__ in _CLASSIC


def is_robot(task: Any) -> bool:
    return task.path == "mujoco" or bool(task.dt and hasattr(task, "env") and _physics(task.env))


def most_steps(task: Task) -> int:
    return _stride(task) * _MAX_FRAMES


def of_classic(task: Any, observations: Array) -> Clip:
    shown = observations[: most_steps(task) + 1]
    shapes = _CLASSIC[type(task.env.unwrapped).__name__](shown[:: min(_stride(task), len(shown) - 1)])
    return _animation(shapes, (len(shown) - 1) * _period(task), shows_all=True)


def of_robot(task: Any, scenario: Array, actions: Array) -> Clip:
    """From replaying the actions."""
    if task.path == "mujoco":
        simulations = task.simulations(1, threads=1)
    else:
        envs, are_new = task.environments(1)
        simulations = Environments(envs, task.observations, task.actions, are_new, task.findings.handling)
    with contextlib.closing(simulations):
        simulations.reset(np.arange(1), scenario[None])
        model, data = (task.model, simulations.sim) if task.path == "mujoco" else _physics(envs[0])
        qpos = [data.qpos.flatten()]
        for action in np.nan_to_num(actions):
            simulations.step(action, None)
            qpos.append(data.qpos.flatten())
        shapes = _robot(model, np.nan_to_num(qpos[:: min(_stride(task), len(actions))]))
    return _animation(shapes, len(actions) * _period(task))


def _physics(env: Any) -> Any:
    """The MuJoCo model and data of one of Gymnasium's environments or dm_control's, or else None."""
    owner = getattr(getattr(env.unwrapped, "environment", env.unwrapped), "physics", env.unwrapped)
    model, data = (getattr(part, "ptr", part) for part in (getattr(owner, name, None) for name in ("model", "data")))
    return (model, data) if (type(model).__name__, type(data).__name__) == ("MjModel", "MjData") else None


def _period(task: Any) -> float:
    return float(task.dt or task.action_repeat / task.env.metadata["render_fps"])


def _stride(task: Task) -> int:
    return max(round(1 / (_FRAME_RATE * _period(task))), 1)


def _animation(shapes: list[Shape], seconds: float, shows_all: bool = False) -> Clip:
    """The view follows the moving shapes if they travel far, unless it `shows_all` the scenery too."""
    frames = max(len(shape.points) for shape in shapes)
    shown = [shape for shape in shapes if shows_all or len(shape.points) > 1]
    moving = np.hstack([np.resize(shape.points, (frames, shape.points.shape[1])) for shape in shown])
    margin, centres = max(shape.radius for shape in shown), _middle(moving)
    own, whole = _reach(moving - centres[:, None]) + margin, _reach(moving - _middle(moving.ravel())) + margin
    if whole < 2 * own:
        centres, own = np.full(len(moving), _middle(moving.ravel())), whole
    scale = _PIXELS / (2.5 * own)

    def pixels(points: Array) -> list[list[int]]:
        flipped = np.ascontiguousarray(np.conj(scale * points)).view(float)
        return list(flipped.round().astype(int).reshape(len(points), -1).tolist())

    def element(name: str, attribute: str, values: list[str], others: str, inside: str = "") -> str:
        motion = f'attributeName="{attribute}" values="{";".join(values)}" dur="{seconds:g}s" repeatCount="indefinite"'
        inside += f"<animate {motion}/>" * (len(values) > 1)
        return f'<{name} {attribute}="{values[0]}" {others}>{inside}</{name}>'

    lines = []
    for shape, colour in zip(shapes, itertools.cycle(_COLOURS)):
        stroke = f'stroke="{colour if len(shape.points) > 1 else _GREY}"'
        width = f'stroke-width="{max(2 * scale * shape.radius, 1.5):.1f}" stroke-opacity=".85"'
        places = [" ".join(map(str, frame)) for frame in pixels(shape.points)]
        lines.append(element("polyline", "points", places, f"{stroke} {width}"))
    views = [f"{x - 0.75 * _PIXELS:g} {y - _PIXELS / 2:g} {1.5 * _PIXELS:g} {_PIXELS}" for x, y in pixels(centres)]
    style = 'xmlns="http://www.w3.org/2000/svg" fill="none" stroke-linecap="round" stroke-linejoin="round"'
    content = element("svg", "viewBox", views, style, "".join(lines))
    return Clip("svg+xml", content.encode(), f"A sketch of its first {seconds:.2g} s.")


def _robot(model: Any, qpos: Array) -> list[Shape]:
    """Each box as its edges, each plane as a grid, and any other geom as a capsule of its size."""
    from steepest.tasks.mujoco.model import mujoco

    data, kinds, poses = mujoco.MjData(model), mujoco.mjtGeom, []
    for data.qpos in qpos:
        mujoco.mj_kinematics(model, data)
        poses.append((data.geom_xpos.copy(), data.geom_xmat.reshape(-1, 3, 3).copy()))
    places, turns = map(np.array, zip(*poses, strict=True))
    moves, is_mesh = model.body_weldid[model.geom_bodyid] > 0, model.geom_type == int(kinds.mjGEOM_MESH)
    is_flat = np.ptp(places[:, moves, 2]) < 0.25 * np.ptp(places[:, moves, 1], axis=1).max()  # So seen from above.
    tilt, turn = (np.pi / 2, 0) if is_flat else (_TILT, _TURN)
    up = np.array([-np.sin(turn) * np.sin(tilt), np.cos(turn) * np.sin(tilt), np.cos(tilt)])
    view = np.array([np.cos(turn), np.sin(turn), 0]) + 1j * up
    is_skin = is_mesh & np.isin(model.geom_bodyid, model.geom_bodyid[~is_mesh])
    scenery, parts = [], []
    for geom in np.flatnonzero(~is_skin)[:_MAX_SHAPES]:
        centre, half = model.geom_aabb[geom].reshape(2, 3)
        if model.geom_type[geom] in (int(kinds.mjGEOM_PLANE), int(kinds.mjGEOM_HFIELD)):
            lines = _floor(places[:, moves], places[0, geom, 2]) if turns[0, geom, 2, 2] > _LEVEL else []
            scenery += [Shape(line[None] @ view, 0) for line in lines]
            continue
        is_box = model.geom_type[geom] == int(kinds.mjGEOM_BOX)
        radius = 0 if is_box else np.sort(half)[:2].mean()
        ends = _BOX * half if is_box else np.outer([-1, 1], np.eye(3)[half.argmax()] * (half.max() - radius))
        points = (places[:, geom, None] + (centre + ends) @ turns[:, geom].transpose(0, 2, 1)) @ view
        if moves[geom]:
            parts.append(Shape(points, max(radius, half.max() / 20)))
        else:
            scenery.append(Shape(points[:1], radius))
    return scenery + parts


def _floor(places: Array, height: float) -> list[Array]:
    """Grid lines under wherever the robot goes."""
    size = max(np.ptp(places, axis=1).max(), 0.1)
    low, high = places.min(axis=(0, 1))[:2] - 3 * size, places.max(axis=(0, 1))[:2] + 3 * size
    xs, ys = (np.linspace(a, b, int(min(2 * (b - a) / size, 150)) + 1) for a, b in zip(low, high, strict=True))
    across = [[(x, y, height) for y in ys[[0, -1]]] for x in xs]
    return list(np.array(across + [[(x, y, height) for x in xs[[0, -1]]] for y in ys]))


def _middle(points: Array) -> Array:
    return sum(unit * (part.min(-1) + part.max(-1)) / 2 for unit, part in ((1, points.real), (1j, points.imag)))


def _reach(points: Array) -> float:
    return float(max(abs(points.real).max() / 1.5, abs(points.imag).max()))


def _bar(radius: float, *ends: Any) -> Shape:
    return Shape(np.atleast_2d(np.stack(np.broadcast_arrays(*ends), axis=-1)).astype(complex), radius)


def _cart_pole(seen: Array) -> list[Shape]:
    x, pole = seen[:, 0], 1j * np.exp(-1j * seen[:, 2])
    return [_bar(0.01, -2.4, 2.4), _bar(0.1, x - 0.15, x + 0.15), _bar(0.03, x, x + pole)]


def _pendulum(seen: Array) -> list[Shape]:
    return [_bar(0, 0, 1j), _bar(0.07, 0, 1j * (seen[:, 0] + 1j * seen[:, 1]))]


def _acrobot(seen: Array) -> list[Shape]:
    elbow = -1j * (seen[:, 0] + 1j * seen[:, 1])
    hand = elbow * (1 + seen[:, 2] + 1j * seen[:, 3])
    return [_bar(0, 1j - 2, 1j + 2), _bar(0.08, 0, elbow), _bar(0.08, elbow, hand)]


def _mountain_car(seen: Array) -> list[Shape]:
    def hill(x: Array) -> Array:
        return x + 1j * np.sin(3 * x) / 3

    return [_bar(0, *hill(np.linspace(-1.2, 0.6, 50))), _bar(0.03, hill(seen[:, 0] - 0.03), hill(seen[:, 0] + 0.03))]


_CLASSIC: dict[str, Callable[[Array], list[Shape]]] = {
    "CartPoleEnv": _cart_pole,
    "PendulumEnv": _pendulum,
    "AcrobotEnv": _acrobot,
    "MountainCarEnv": _mountain_car,
    "Continuous_MountainCarEnv": _mountain_car,
}
"""Gymnasium's classic-control tasks, from their observations. Loading their own renderer would double a run's time."""
