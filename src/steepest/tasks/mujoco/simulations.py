"""Stepping a `MujocoTask` on `mujoco.batch`."""

import copy
import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError, finite_number, import_extra, unknown
from steepest.core.trees import Array
from steepest.tasks.base import ArraySimulations, Step
from steepest.tasks.mujoco.model import has_hidden_state, is_disabled, lookup, mujoco, refuse_python_callbacks
from steepest.tasks.mujoco.randomisation import Randomiser
from steepest.tasks.mujoco.servos import set_points

batches: Any = import_extra("mujoco.batch", "MuJoCo 4.2 or later", "mujoco")

# After one of these warnings, MuJoCo quietly restarts the simulation or drops contacts, and goes on.
_OUT_OF_MEMORY = "MuJoCo ran out of memory for contacts; raise the model's <size memory>"
_FAULTS = {
    int(getattr(mujoco.mjtWarning, f"mjWARN_{name}")): text
    for name, text in [
        ("CONTACTFULL", _OUT_OF_MEMORY),
        ("CNSTRFULL", _OUT_OF_MEMORY),
        *((f"BAD{field.upper()}", f"MuJoCo diverged in {field}") for field in ("qpos", "qvel", "qacc", "ctrl")),
    ]
}
# Counters that split an episode's seed. A step's own draws count upward from _STEPS.
_RANDOMISE, _BIAS, _PUSH, _STEPS = np.arange(4, dtype=np.uint64)[:, None]
_OWN = {"rate": "track", "command": "command"}  # What a `Sim` shows besides MuJoCo's fields, and what gives it.
_VELOCITIES = int(mujoco.mjtStage.mjSTAGE_VEL)
# Fields that a step leaves for mj_rnePostConstraint and for mj_subtreeVel to fill.
_FORCES, _MOMENTA = ("cacc", "cfrc_int", "cfrc_ext"), ("subtree_linvel", "subtree_angmom")
# Fields that only inverse dynamics, the viewer or some integrators fill.
_UNFILLED = ("qfrc_inverse", "solver_fwdinv", "bvh_active", "qH", "qHDiagInv", "qDeriv", "qLU")
_UNFILLED_FLEX = ("flexedge_J", "flexelem_krot", "flex_hessian_valid", "flexvert_hessian", "flexedge_hessian")


@dataclasses.dataclass(frozen=True)
class Push:
    """Once in every `interval` seconds, at a random moment, a force acts on `body` for `duration` seconds.

    Each of its world-frame components is uniform within ±`force` newtons; one number means x and y alike.
    """

    body: str
    force: float | tuple[float, float, float]
    interval: float = 2.0
    duration: float = 0.1

    def __post_init__(self) -> None:
        if np.shape(self.force) not in ((), (3,)) or not np.isfinite(self.force).all():
            raise SteepestError(f"A Push's force is one number of newtons, or three, not {self.force!r}.")
        finite_number("A Push's interval", self.interval, positive=True)
        finite_number("A Push's duration", self.duration, positive=True)


class Sim:
    """Many simulations, seen as MuJoCo shows one, with a leading axis: `sim.qpos` is `[N, nq]`.

    Every array of `MjData` is an attribute. `sim.joint(name).qpos`, `sim.body(name).xpos`,
    `sim.sensor(name).data` and the other named views are true values, free of noise.
    """

    rate: Array
    command: Any
    command_rows: Array

    def __init__(self, batch: Any, randomised: bool) -> None:
        self._batch, self.model, self._randomised = batch, batch.model, randomised
        self._contacts, self._equalities, self._applied = map(batch.bind, ("ncon", "ne", "xfrc_applied"))
        self.forces: dict[str, Array] = {}
        self.momenta: dict[str, Array] = {}
        self.started = False

    def __getattr__(self, name: str) -> Any:
        if name in ("actuator", "body", "camera", "geom", "joint", "sensor", "site", "tendon"):
            found: Any = functools.cache(functools.partial(_Named, self, name))
        elif name in batches.DATA_FIELDS:
            found = self._bind(name)
        elif name in _OWN:
            raise SteepestError(f"sim.{name} needs the MujocoTask's `{_OWN[name]}` argument.")
        else:
            raise unknown("MuJoCo field", name, batches.DATA_FIELDS)
        setattr(self, name, found)
        return found

    def _bind(self, name: str) -> Array:
        if name in _UNFILLED + _UNFILLED_FLEX:
            raise SteepestError(f"A MujocoTask cannot read {name}: MuJoCo does not compute it in every step.")
        if name == "sensordata" and is_disabled(self.model, "SENSOR"):
            raise SteepestError(
                'The MujocoTask reads sensors, which the model turns off with <flag sensor="disable"/>.'
            )
        if name == "energy":
            self._batch.expand("opt.enableflags")[:] |= int(mujoco.mjtEnableBit.mjENBL_ENERGY)
        if name not in _FORCES + _MOMENTA:
            rows: Array = self._batch.bind(name)
            return rows if rows.flags.writeable else self._in_time(name, rows)  # The state is always there.
        rows = self._in_time(name, np.zeros((self._batch.nsim, *getattr(self.scratch, name).shape)))
        (self.forces if name in _FORCES else self.momenta)[name] = rows
        return rows

    def _in_time(self, name: str, rows: Array) -> Array:
        """A derived field is only filled from the step after its first use."""
        if self.started:
            raise SteepestError(
                f"A MujocoTask's functions must read the same fields at every call, not {name} only inside an `if`."
            )
        return rows

    @functools.cached_property
    def scratch(self) -> Any:
        return mujoco.MjData(self.model)

    @functools.cached_property
    def _scratch_model(self) -> Any:
        return copy.copy(self.model)

    def fill_forces(self, slots: Array) -> None:
        """This needs the contacts and their forces from one evaluation, so it comes before any refresh."""
        if len(self.forces) == 1 and "cfrc_ext" in self.forces:
            # Each costs a copy of its whole MjData. A robot in the air, with nothing pulling at it, needs none.
            self.cfrc_ext[slots] = 0.0
            touched = self._contacts | self._equalities | self._applied.any(axis=(1, 2)) | self.model.ntendon
            slots = slots[touched[slots] > 0]
        self._fill(mujoco.mj_rnePostConstraint, self.forces, slots, own_masses=False)

    def fill_momenta(self, slots: Array) -> None:
        self._fill(mujoco.mj_subtreeVel, self.momenta, slots, own_masses=self._randomised)

    def _fill(self, compute: Any, fields: dict[str, Array], slots: Array, own_masses: bool) -> None:
        for slot in slots.tolist() if fields else ():
            data = self._batch.get_data(slot, self.scratch)
            compute(self._batch.get_model(slot, self._scratch_model) if own_masses else self.model, data)
            for name, rows in fields.items():
                rows[slot] = getattr(data, name)


class _Named(types.SimpleNamespace):
    """One object's live slices, each looked up once: the batch's own views search at every access."""

    def __init__(self, sim: Sim, kind: str, name: str) -> None:
        super().__init__(_sim=sim, _kind=kind, _view=lookup(sim._batch, kind, name))

    def __getattr__(self, field: str) -> Array:
        if (self._kind, field) == ("sensor", "data") or field in _UNFILLED:
            self._sim._bind("sensordata" if field == "data" else field)  # For its refusals.
        if self._kind == "body" and field in _FORCES + _MOMENTA:
            rows: Array = getattr(self._sim, field)[:, self._view.id]
        else:
            rows = self._sim._in_time(field, getattr(self._view, field))
        setattr(self, field, rows)
        return rows


class MujocoSimulations(ArraySimulations):
    def __init__(self, task: Any, count: int, threads: int) -> None:
        self._task, self._count = task, count
        refuse_python_callbacks()
        self._batch = batches.Batch(task.model, count, min(threads, count), task.persistent)
        self._everyone = np.arange(count)
        self._controls = self._batch.ctrl
        self._warnings = self._batch.warning[:, min(_FAULTS) : max(_FAULTS) + 1, 1]  # A live view of their counts.
        self._randomiser = Randomiser(task.model, task.randomize)
        self._errors: dict[int, str] = {}
        self._pushed = lookup(self._batch, "body", task.push.body).xfrc_applied[:, :3] if task.push else None
        self.sim = Sim(self._batch, bool(task.randomize))
        self.state = {
            "physics": self._batch.state,
            "seed": np.zeros(count, np.uint64),
            "time": np.zeros(count, np.uint64),
            "queue": np.zeros((count, task.delay, task.model.nu)),
        }
        self.sim.command_rows = np.zeros((count, 0))
        if task.commands:
            self.state["command"] = self.sim.command_rows = np.tile(task.commands.draw(0), (count, 1))
            self.sim.command = task.commands.view(self.state["command"])
        self._lengths = self._batch.bind("actuator_length") if task.delay and task.servos.any() else None
        self._randomise(self._everyone)  # Before any view of the model is taken, or it would show nominal values.
        self._bind_fields()

    def _bind_fields(self) -> None:
        """Call each function once, so that the batch computes what they read from the first step on."""
        task = self._task
        with np.errstate(all="ignore"):
            if task.track:
                self.sim.rate = np.zeros_like(task.track(self.sim), float)
                self.state["tracked"] = self.sim.rate.copy()
            self._measure(np.zeros((self._count, task.model.nu)))
        self.sim.started = True

    def reset(self, slots: Array, episode_seeds: Array) -> Array:
        task, batch, state = self._task, self._batch, self.state
        state["seed"][slots], state["time"][slots] = episode_seeds, 0
        self._randomise(slots)
        if self._errors:
            self._errors = {slot: message for slot, message in self._errors.items() if slot not in slots}
        batch.reset(slots, stage=0)
        if task.reset or task.commands:
            data = self.sim.scratch
            for slot, seed in zip(slots.tolist(), episode_seeds.tolist(), strict=True):
                self.sim.command_rows[slot] = task.begin(data, seed)
                mujoco.mj_getState(task.model, data, batch.state[slot], mujoco.mjtState.mjSTATE_INTEGRATION)
        batch.forward(slots)
        waiting = self._controls[slots]
        if self._lengths is not None:  # Until the first action arrives, servos that were given no control hold still.
            waiting = np.where(task.servos & (waiting == 0), set_points(task.model, self._lengths[slots]), waiting)
        state["queue"][slots] = waiting[:, None]
        self.sim.fill_forces(slots)
        self.sim.fill_momenta(slots)
        if "cfrc_ext" in self.sim.forces and not task.refresh:  # As in Gymnasium's tasks.
            self.sim.cfrc_ext[slots] = 0.0
        if task.track:
            state["tracked"][slots] = task.track(self.sim)[slots]
            self.sim.rate[slots] = 0.0
        return self._observe()[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        task, state, sim = self._task, self.state, self.sim
        if task.delay:
            self._controls[:] = state["queue"][:, 0]
            state["queue"][:] = np.concatenate([state["queue"][:, 1:], actions[:, None]], axis=1)
        else:
            self._controls[:] = actions
        if self._pushed is not None:
            self._pushed[:] = self._push_forces()
        self._advance(running)
        if task.push or task.noise is not None:  # Nothing else reads the time.
            state["time"] += 1
        if task.track:
            tracked = task.track(sim)
            sim.rate = (tracked - state["tracked"]) / task.dt
            state["tracked"][:] = tracked
        step = self._measure(actions)
        if np.count_nonzero(self._warnings):
            step.reward[self._warnings.any(axis=1)] = np.nan
        if self._errors:
            step.reward[list(self._errors)] = np.nan
        return step

    def _advance(self, running: Array | None) -> None:
        task, batch, sim = self._task, self._batch, self.sim
        self._call(batch.step, running, task.substeps, _VELOCITIES if task.refresh and not sim.forces else 0)
        if sim.forces or sim.momenta:
            slots = self._everyone if running is None else self._everyone[running]
            sim.fill_forces(slots)
            if sim.forces and task.refresh:
                self._call(batch.forward, running, _VELOCITIES)
            sim.fill_momenta(slots)

    def _call(self, function: Any, *arguments: Any) -> None:
        try:
            function(*arguments)
        except batches.SimulationError as error:
            self._errors |= {slot: self._batch.error(slot) for slot in error.ids.tolist()}

    def restore(self, slot: int, saved: Any) -> bool:
        self.state["seed"][slot] = saved["seed"]
        self._randomise(np.array([slot]))
        return super().restore(slot, saved) and not has_hidden_state(self._task.model)

    def fault(self, slot: int) -> str | None:
        counts = self._warnings[slot]
        return _FAULTS[min(_FAULTS) + counts.argmax()] if counts.any() else self._errors.get(slot)

    def true_states(self) -> dict[str, Array]:
        command = {"command": self.sim.command_rows.copy()} if self._task.commands else {}
        return {"qpos": self.sim.qpos.copy(), "qvel": self.sim.qvel.copy(), **command}

    def _measure(self, actions: Array) -> Step:
        task, sim = self._task, self.sim
        reward = self._column("reward", task.reward(sim, actions), float)
        ended = self._column("terminated", task.terminated(sim), bool) if task.terminated else None
        return Step(self._observe(), reward, np.zeros(self._count, bool) if ended is None else ended)

    def _column(self, name: str, values: Any, dtype: type) -> Array:
        column: Array = np.array(values, dtype)
        if column.shape == (self._count,):
            return column
        if isinstance(values, np.generic) and self._count > 1:  # What a reduction over the whole batch gives.
            raise mixing(name)
        if column.shape in ((), (self._count, 1)):
            return np.broadcast_to(column.ravel(), self._count).copy()
        raise SteepestError(
            f"The MujocoTask's `{name}` must give one value for each of the {self._count} simulations, not "
            f"shape {column.shape}. A joint's qpos is [N, 1]: take [:, 0] before mixing it with [N] arrays."
        )

    def _observe(self) -> Array:
        task, state = self._task, self.state
        seen = task.observe(self.sim)
        observation = np.array(seen, float) if type(seen) is np.ndarray else self._join(seen)
        if observation.ndim != 2 or len(observation) != self._count:
            raise SteepestError(
                f"The MujocoTask's `observe` must give one row for each of the {self._count} simulations, "
                f"not shape {observation.shape}. To join several arrays, return them in a list or a dict."
            )
        if task.bias is not None:
            observation += task.bias * seeds.normal(np, seeds.derive(state["seed"], _BIAS), len(task.bias))
        if task.noise is not None:
            stream = seeds.derive(state["seed"], _STEPS + state["time"])
            observation += task.noise * seeds.normal(np, stream, len(task.noise))
        return observation

    def _join(self, seen: Any) -> Array:
        given = seen.values() if isinstance(seen, Mapping) else seen if isinstance(seen, list | tuple) else [seen]
        parts = [leaf for part in given for leaf in (part.values() if isinstance(part, Mapping) else [part])]
        if any(np.shape(part)[:1] != (self._count,) for part in parts):
            raise mixing("observe")
        return np.concatenate([np.reshape(part, (self._count, -1)) for part in parts], axis=1, dtype=float)

    def _push_forces(self) -> Array:
        push, state = self._task.push, self.state
        period, length = (max(1, round(seconds / self._task.dt)) for seconds in (push.interval, push.duration))
        cycle, phase = np.divmod(state["time"], period)
        draws = seeds.uniform(np, seeds.derive(seeds.derive(state["seed"], _PUSH), cycle), 4)
        since = phase - np.floor(draws[:, 3] * max(period - length + 1, 1))
        limit = push.force if np.ndim(push.force) else (push.force, push.force, 0.0)
        return ((since >= 0) & (since < length))[:, None] * (2 * draws[:, :3] - 1) * limit

    def _randomise(self, slots: Array) -> None:
        if self._randomiser.fields:
            for field, values in self._randomiser.draw(seeds.derive(self.state["seed"][slots], _RANDOMISE)).items():
                self._batch.expand(field)[slots] = values
            self._batch.set_const(slots)


def mixing(function: str) -> SteepestError:
    return SteepestError(
        f"The MujocoTask's `{function}` mixes up simulations: one's result depends on the others in its batch. "
        "Each array has a row for each simulation, so index columns ([:, 2]), give sum, norm, any and the like "
        "an axis (axis=1), and draw no random numbers there."
    )
