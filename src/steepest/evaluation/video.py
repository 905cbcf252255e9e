"""One episode as a GIF or MP4, with or without a display."""

import contextlib
import ctypes.util
import io
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from steepest.core import storage
from steepest.core.errors import SteepestError, import_extra, missing_extra
from steepest.core.trees import Array
from steepest.evaluation.playing import Player
from steepest.tasks.base import Simulations, Task, exit_named
from steepest.tasks.gym import copying
from steepest.tasks.gym.simulations import Environments
from steepest.tasks.gym.task import EnvironmentTask

FORMATS = (".gif", ".mp4")
MAX_FRAMES = 1500  # A minute or more: a GIF is held in memory until it is whole.
_FRAME_RATE = 25
_WIDTH, _HEIGHT = 640, 480
_CLIP_FRAMES, _CLIP_SIZE = 200, 400


class Scene(NamedTuple):
    simulations: Simulations
    render: Callable[[], Array]
    period: float  # Seconds of video for each step.


class Film(NamedTuple):
    frames: Iterator[Array]
    stride: int  # Steps from one frame to the next, and `seconds` likewise.
    seconds: float


def renders(task: Task) -> bool:
    if isinstance(task, EnvironmentTask):
        return "rgb_array" in task.env.unwrapped.metadata.get("render_modes", ())
    return task.path == "mujoco"


def check(path: Path, task: Task) -> Any:
    """imageio, if a video of `task` can be written to `path`."""
    if path.suffix.lower() not in FORMATS:
        raise SteepestError(f"A video's file name must end in .gif or .mp4; {path} does not.")
    if not renders(task):
        raise SteepestError(f'{task.label} cannot draw itself (it has no "rgb_array" render mode). Plot it instead.')
    if path.suffix.lower() == ".mp4":
        import_extra("imageio_ffmpeg", "Writing an MP4", "video")
    return import_extra("imageio.v2", "Writing a video", "video")


def write(policy: Any, task: Task, scenario: int, path: Path) -> None:
    imageio = check(path, task)
    with _filming(policy, task, scenario) as film, storage.replacing(path) as draft:
        options = {"duration": 1000 * film.seconds, "loop": 0}
        if path.suffix.lower() == ".mp4":
            options = {"fps": 1 / film.seconds, "macro_block_size": 2}
        with imageio.get_writer(draft, **options) as writer:
            for frame in itertools.islice(film.frames, MAX_FRAMES):
                writer.append_data(frame)


def clip(policy: Any, task: Task, scenario: int, seconds: float, patience: float = 10) -> tuple[bytes, int]:
    """A small GIF of as much of an episode as can be drawn in `seconds`, and the steps that it took.

    It is drawn in another process, because with no display an OpenGL driver may crash or hang. That process
    is ended if it overruns by `patience` seconds.
    """
    from steepest.rollouts.worker import Pool, WorkerExited  # A short run should not wait for this.

    with contextlib.closing(Pool(1, small_jobs=True)) as pool:
        pool.send(0, _clip, copying.dumps((policy, task, scenario)), seconds)
        if pool.ready(seconds + patience) is not None:
            with contextlib.suppress(WorkerExited):
                found: tuple[bytes, int] = pool.receive(0)
                return found
    raise SteepestError("The renderer crashed or hung.")


def _clip(packed: bytes, seconds: float) -> tuple[bytes, int]:
    from PIL import Image

    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)
    images, content, end = [], io.BytesIO(), math.inf
    with _filming(*cloudpickle.loads(packed)) as film:
        for frame in itertools.islice(film.frames, _CLIP_FRAMES):
            image = Image.fromarray(frame).convert("RGB").reduce(math.ceil(max(frame.shape) / _CLIP_SIZE))
            images.append(image.quantize(64, Image.Quantize.FASTOCTREE))
            if time.perf_counter() > (end := min(end, time.perf_counter() + seconds)):
                break
    images[0].save(content, "GIF", save_all=True, append_images=images[1:], duration=1000 * film.seconds, loop=0)
    return content.getvalue(), (len(images) - 1) * film.stride


@contextlib.contextmanager
def _filming(policy: Any, task: Task, scenario: int) -> Iterator[Film]:
    player = Player(policy, task)
    stage = _environment_scene(task) if isinstance(task, EnvironmentTask) else _robot_scene(task)
    with _offscreen(), exit_named(), stage as scene:
        stride = max(1, round(1 / (_FRAME_RATE * scene.period)))
        instants = itertools.islice(_instants(player, scene.simulations, scenario), 0, None, stride)
        yield Film((_frame(scene) for _ in instants), stride, stride * scene.period)


def _instants(player: Player, simulations: Simulations, scenario: int) -> Iterator[None]:
    """Play one episode, pausing at its start and after each step."""
    actor = player.actor
    bound, memory = actor.bind(np, player.weights), actor.blank(np, 1)
    observation = simulations.reset(np.arange(1), np.array([scenario], np.uint64))
    yield
    for _ in range(player.task.max_steps):
        _, action, memory = actor.act(np, bound, actor.inputs(np, observation, memory), memory, None)
        if not np.isfinite(action).all():
            return
        observation, reward, terminated, truncated, _ = simulations.step(action, None)
        if not np.isfinite(np.append(observation, reward)).all():
            return
        yield
        if terminated or truncated:
            return


def _frame(scene: Scene) -> Array:
    try:
        frame = scene.render()
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra("Drawing this task", "video") from error
    if not isinstance(frame, np.ndarray):
        raise SteepestError('The environment drew no picture. Make it with render_mode="rgb_array".')
    return frame


@contextlib.contextmanager
def _environment_scene(task: EnvironmentTask) -> Iterator[Scene]:
    (env,), is_new = task.environments(1)
    core, mode = env.unwrapped, env.unwrapped.render_mode
    core.render_mode = "rgb_array"
    if hasattr(core, "mujoco_renderer"):
        _require_opengl()
        _follow(core)
    simulations = Environments([env], task.observations, task.actions, is_new, task.findings.handling)
    try:
        yield Scene(simulations, env.render, 1 / (env.metadata.get("render_fps") or _FRAME_RATE))
    finally:
        core.render_mode = mode
        simulations.close()


def _follow(env: Any) -> None:
    """Unless given a camera, Gymnasium uses a fixed one, which a walker soon leaves."""
    names = [env.model.camera(index).name for index in range(env.model.ncam)]
    if env.mujoco_renderer.camera_id == -1 and "track" in names:
        env.mujoco_renderer.camera_id = names.index("track")


@contextlib.contextmanager
def _robot_scene(task: Any) -> Iterator[Scene]:
    """Seen by the model's first camera, or else by one that follows its moving parts."""
    from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

    from steepest.tasks.mujoco.model import load_model, mujoco

    _require_opengl()
    simulations, model = task.simulations(1, threads=1), load_model(task.model)
    model.vis.global_.offwidth, model.vis.global_.offheight = _WIDTH, _HEIGHT
    data, camera = mujoco.MjData(model), 0 if model.ncam else -1
    mujoco.mj_forward(model, data)
    # The model's own extent includes its floor, which would leave a small robot a speck.
    moving = np.flatnonzero(model.body_weldid[model.geom_bodyid])
    shown = moving if len(moving) else np.arange(model.ngeom)
    offsets = np.linalg.norm(data.geom_xpos[shown] - data.geom_xpos[shown].mean(axis=0), axis=1)
    view = {"distance": 5 * (offsets + model.geom_rbound[shown]).max(), "elevation": -15.0, "azimuth": 110.0}
    renderer = MujocoRenderer(model, data, view, _WIDTH, _HEIGHT, camera_id=camera)

    def render() -> Any:
        mujoco.mj_setState(model, data, simulations.state["physics"][0], mujoco.mjtState.mjSTATE_INTEGRATION)
        mujoco.mj_forward(model, data)
        renderer._get_viewer("rgb_array").cam.lookat[:] = data.geom_xpos[shown].mean(axis=0)
        return renderer.render("rgb_array")

    try:
        yield Scene(simulations, render, task.dt)
    finally:
        renderer.close()


def _lacks_display() -> bool:
    return sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _require_opengl() -> None:
    if _lacks_display() and "MUJOCO_GL" not in os.environ:
        raise SteepestError("With no display, MuJoCo draws with OSMesa or EGL. Install one, such as libosmesa6.")


@contextlib.contextmanager
def _offscreen() -> Iterator[None]:
    """Choose an OpenGL that needs no display, unless there is one or the user has chosen."""
    wanted = _lacks_display() and "MUJOCO_GL" not in os.environ
    found = [name.lower() for name in ("OSMesa", "EGL") if wanted and ctypes.util.find_library(name)]
    if found:
        os.environ["MUJOCO_GL"] = found[0]
    try:
        yield
    finally:
        if found:
            del os.environ["MUJOCO_GL"]
