"""A MuJoCo model with an observation, a reward and a start, stepped on MuJoCo's own threads."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import spaces

from steepest.core import seeds
from steepest.core.errors import SteepestError, finite_number, unknown, whole_number
from steepest.core.trees import Array
from steepest.policy.spaces import element_names
from steepest.tasks.base import MAX_HORIZON, Simulations, Task, Termination, checked_termination
from steepest.tasks.mujoco.commands import UNNAMED, CommandLike, Commands
from steepest.tasks.mujoco.model import (
    control_names,
    control_space,
    has_hidden_state,
    is_path,
    joint_state_names,
    load_model,
    lookup,
    mujoco,
    refuse_python_callbacks,
    sensor_columns,
)
from steepest.tasks.mujoco.randomisation import Randomiser
from steepest.tasks.mujoco.servos import servo_controls, servo_units
from steepest.tasks.mujoco.simulations import MujocoSimulations, Push, Sim, mixing

PerInput: TypeAlias = float | Sequence[float] | Mapping[str, float]


class MujocoTask(Task):
    """A robot from an MJCF file.

    `observe(sim)`, `reward(sim, action)` and `terminated(sim)` work on many simulations at once, one row
    for each; see `Sim`. `observe` gives an array, or a list or dict of arrays to be joined. It may instead
    be a list of sensor names; by default it is qpos and qvel. `reset(data, rng)` sets one episode's start
    in a freshly reset `MjData`, or is a keyframe's name. `dt` is the control period in seconds, a whole
    number of the model's time steps. A relative path starts at the working folder.

    MuJoCo fills some fields only on request, and reading one is that request. `subtree_linvel`, `subtree_angmom` and
    `energy` are as current as velocities. `cacc`, `cfrc_int` and `cfrc_ext` are what `mj_rnePostConstraint` gives
    straight after the step. All but `energy` are computed for one simulation at a time, so a sensor is faster.
    A callback such as `mjcb_passive` must be a C function. MuJoCo cannot save the state of sleep or IPC, so with
    those a resumed run restarts the episodes that were under way.

    Args:
        command: What each episode asks of the robot: {name: (low, high)} for uniform draws, or `command(rng)` giving
            an array or a dict. The functions read it as `sim.command`, and `reset` by a parameter named `command`.
            Unless `observe` is a function, it ends the observation. See also `commanded`.
        track: `track(sim)` gives a quantity whose change per second over each step is `sim.rate`.
        randomize: {field: (low, high)}, a range of factors drawn for each episode and each object. A field
            is "mass", "friction", "frictionloss", "gain" or "damping"; "mass:NAME" picks one object.
        noise, bias: The standard deviation of the error added to the observation at each step, and once
            for each episode: one number, one for each input, or {name: number}. The functions see true values.
        delay: How many control steps pass before an action reaches the actuators. `reward` sees it at once.
        push: Random pushes on one body.
        termination: "failure" (never better than surviving), "goal" or "neutral". If it is not given, ending is
            taken as a failure, and training stops to ask if the step that ends episodes pays more than others.
        refresh: Recompute positions, velocities and their sensors after each step. Without it they are
            one physics step old, as in Gymnasium's tasks.
    """

    path = "mujoco"
    servo_units = servo_units

    def __init__(
        self,
        model: str | Path | Any,
        *,
        reward: Callable[[Sim, Array], Array],
        observe: Callable[[Sim], Any] | Sequence[str] | None = None,
        terminated: Callable[[Sim], Array] | None = None,
        reset: Callable[..., None] | str | None = None,
        dt: float | None = None,
        horizon: int = 1000,
        command: CommandLike | None = None,
        track: Callable[[Sim], Array] | None = None,
        randomize: Mapping[str, tuple[float, float]] | None = None,
        noise: PerInput = 0.0,
        bias: PerInput = 0.0,
        delay: int = 0,
        push: Push | None = None,
        termination: Termination | None = None,
        refresh: bool = True,
    ) -> None:
        refuse_python_callbacks()
        self.model = load_model(model)
        self.label = Path(model).stem if is_path(model) else "MujocoTask"
        if isinstance(reset, str):
            reset = functools.partial(_from_keyframe, lookup(self.model, "keyframe", reset).id)
        if not (callable(reward) and all(each is None or callable(each) for each in (terminated, reset, track))):
            raise SteepestError("A MujocoTask's reward, terminated, reset and track must be functions.")
        if not isinstance(push, Push | None):
            raise SteepestError(f'push must be a Push, such as Push("torso", force=5.0), not {push!r}.')
        self.reward, self.terminated, self.reset, self.track = reward, terminated, reset, track
        self.randomize, self.push, self.refresh = dict(randomize or {}), push, refresh
        self.command: Any = command
        self.commands = None if command is None else Commands(command)
        self._reset_takes_command = bool(reset and self.commands and "command" in inspect.signature(reset).parameters)
        self.horizon = whole_number("horizon", horizon, most=MAX_HORIZON)
        self.delay = whole_number("delay (in control steps)", delay, least=0, most=1000)
        self.termination, self.termination_assumed = checked_termination(termination or "failure"), not termination
        self.substeps = _substeps(self.model.opt.timestep, dt)
        self.dt: float = self.substeps * self.model.opt.timestep
        self.action_space = control_space(self.model)
        self.action_names = control_names(self.model)
        self.servos = servo_controls(self.model)
        commanded = self.commands.names if self.commands else ()
        self.state_names = (*joint_state_names(self.model), *commanded)
        self.observe: Callable[[Sim], Any] = _joint_state
        if callable(observe):
            self.observe = observe
        elif observe is None:
            self.observation_names = self.state_names
        else:
            columns, names = sensor_columns(self.model, [observe] if isinstance(observe, str) else list(observe))
            self.observe, self.observation_names = functools.partial(_sensors, columns), (*names, *commanded)
        self.noise = self.bias = None
        self.persistent = True  # Whether each simulation keeps an MjData of its own.
        size = self._rehearse()
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)
        self.noise, self.bias = self._per_input("noise", noise, size), self._per_input("bias", bias, size)
        self.may_need_memory = self.delay > 1 or not (self.delay or np.any(self.noise))

    def simulations(self, count: int, threads: int) -> Simulations:
        return MujocoSimulations(self, count, threads)

    def begin(self, data: Any, seed: int) -> Array:
        """Put an episode's start in `data`, and return its command as a row."""
        row = self.commands.draw(seed) if self.commands else np.zeros(0)
        mujoco.mj_resetData(self.model, data)
        if self.reset:
            more = {"command": self.commands.view(row)} if self.commands and self._reset_takes_command else {}
            self.reset(data, np.random.default_rng(seed), **more)
        return row

    def commanded(self, command: Any = None, /, **parts: Any) -> Self:
        """This task with the same command in every episode, or with the named parts of it fixed."""
        if not self.commands:
            raise SteepestError('This MujocoTask has no command to fix. Give it one, as command={"speed": (0, 1)}.')
        whole = {} if command is None else command if isinstance(command, Mapping) else {UNNAMED: command}
        task = copy.copy(self)
        task.commands = self.commands.fixing({**whole, **parts})
        task.command = (self.command, task.commands.fixed)  # Its identity.
        return task

    def scaled(self, field: str, factor: float) -> Self:
        """This task with a field such as "mass" or "gain:left" fixed at `factor` times the model's value.

        For "command" or "command:NAME", `factor` is the value itself.
        """
        if (parts := field.partition(":"))[0] == "command":
            return self.commanded({parts[2] or UNNAMED: factor})
        task = copy.copy(self)
        task.randomize = self.randomize | {field: (factor, factor)}
        Randomiser(task.model, task.randomize)  # Refuses a bad factor before a sweep plays any episode.
        return task

    def _rehearse(self) -> int:
        """Run the user's functions briefly, to catch mistakes at once. Returns the observation's size.

        A simulation must give the same results alone as among others: a sum with no axis does not. At the
        last step the others are thrown far from their start, to set off any termination.
        """
        rng = seeds.generator(0, seeds.Purpose.START)
        everyone, watched = np.arange(7), np.arange(3, 5)
        episode_seeds = seeds.draw(rng, len(everyone))
        offset, scale = self.actions.units()
        actions = offset + scale * rng.uniform(-1, 1, (3, len(everyone), self.actions.size))
        throws = np.array([[1.0], [-1.0], [30.0], [0.0], [0.0], [-30.0], [3.0]])
        results = []
        for slots in (everyone, watched):
            simulations = MujocoSimulations(self, len(slots), threads=1)
            sim = simulations.sim
            with np.errstate(all="ignore"):
                simulations.reset(np.arange(len(slots)), episode_seeds[slots])
                steps = [simulations.step(action[slots], None) for action in actions[:-1]]
                sim.qpos[:] += throws[slots]
                sim.qvel[:] += throws[slots]
                steps.append(simulations.step(actions[-1, slots], None))
            results.append([np.stack(field, axis=1) for field in list(zip(*steps, strict=True))[:3]])
        for name, together, apart in zip(("observe", "reward", "terminated"), *results, strict=True):
            if together[watched].shape != apart.shape or not np.allclose(together[watched], apart, 1e-9, 0, True):
                raise mixing(name)
        keeps_state = has_hidden_state(self.model) or self.model.nplugin
        self.persistent = bool(self.refresh or sim.forces or sim.momenta or keeps_state)
        if isinstance(seen := self.observe(sim), Mapping):
            named = (rows.items() if isinstance(rows, Mapping) else [(name, rows)] for name, rows in seen.items())
            parts = (element_names(name, np.size(rows[0])) for each in named for name, rows in each)
            self.observation_names = tuple(name for part in parts for name in part)
        return int(results[0][0].shape[-1])

    def _per_input(self, what: str, given: PerInput, size: int) -> Any:
        values: Any = given
        if isinstance(given, Mapping):
            sensors = [re.sub(r"\[\d+\]$", "", name) for name in self.observation_names]
            for name in given.keys() - set(sensors):
                raise unknown(f"observed name in {what}:", name, sensors)
            values = [given.get(name, 0.0) for name in sensors] or 0.0
        values = np.asarray(values, float)
        if values.shape not in ((), (size,)) or not np.all((values >= 0) & (values < np.inf)):
            raise SteepestError(f"{what} must be one standard deviation, or one for each of the {size} inputs.")
        return np.broadcast_to(values, size) if values.any() else None


def _substeps(timestep: float, dt: float | None) -> int:
    ratio = 1.0 if dt is None else finite_number("dt", dt, positive=True) / timestep
    if round(ratio) < 1 or abs(ratio - round(ratio)) > 1e-6 * ratio:
        raise SteepestError(f"dt = {dt} s must be a whole multiple of the model's time step, {timestep} s.")
    return round(ratio)


def _from_keyframe(index: int, data: Any, rng: np.random.Generator) -> None:
    mujoco.mj_resetDataKeyframe(data.model, data, index)


def _joint_state(sim: Sim) -> Array:
    return np.concatenate([sim.qpos, sim.qvel, sim.command_rows], axis=1)


def _sensors(columns: Array, sim: Sim) -> Array:
    return np.concatenate([sim.sensordata[:, columns], sim.command_rows], axis=1)
