"""`Loop`: follow a set point and reject a load, on a linear plant with dead time."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from steepest.core import seeds, step_response
from steepest.core.errors import SteepestError, finite_number, whole_number
from steepest.core.trees import Array
from steepest.policy.actors.ready import PID, ReadyActor
from steepest.policy.policy import Policy
from steepest.tasks.loop import design
from steepest.tasks.loop.model import Model
from steepest.tasks.loop.system import System, from_library
from steepest.tasks.plant.task import Plant

_NOISES = 8192
MAX_DELAY = 400  # Samples, over all inputs.
_LONGEST_PHASE, _LONGEST_DELAY = 2000, 100  # Samples, beyond which a log's period is too short to control at.


class Loop(Plant):
    """A set point steps at the start, then a load on an input, and in the last ninth the sensors turn noisy.

    The observation is the set points and then the measurements. The return is minus the mean absolute error as a
    share of `set_point`, less `effort` times the mean square of each move of an input as a share of `load`.

    Args:
        model: A fitted model or its path; a python-control or SciPy system; or rows of such transfer functions.
        limits: (low, high) for the inputs: numbers, or one for each input.
        dt: The control period. By default it is the log's, unless that is far shorter than the plant needs.
        delay: Dead time in seconds: one, one for each input, or one for each transfer function.
        noise: Each sensor's standard deviation. By default it is the log's, or 0.5% of `set_point`.
        set_point: The largest step of each set point. By default it is what `load` can hold.
        load: The size of a large move of each input. The load that steps is half of this at most.
        duration: Seconds allowed for each response.
    """

    u0: Array
    y0: Array
    outputs: tuple[str, ...]

    def __init__(
        self, model: Any, limits: Any = None, *, dt: float | None = None, delay: Any = None, noise: Any = None,
        set_point: Any = None, load: Any = None, duration: float | None = None, effort: float = 0.05,
    ) -> None:  # fmt: skip
        model = Model.load(model) if isinstance(model, str | Path) else model
        fitted, dt = isinstance(model, Model), None if dt is None else finite_number("dt", dt, positive=True)
        self.model = _systems_of(model, delay) if fitted else [from_library(model, delay, dt)]
        p, m = len(self.model[0].C), self.model[0].inputs
        needed, integrates = _response_time(self.model[0])
        duration = needed if duration is None else finite_number("duration", duration, positive=True)
        dt = self._sample(dt or self.model[0].period, model.dt if fitted else None, duration)

        self.u0, self.y0 = (model.u0, model.y0) if fitted else (np.zeros(m), np.zeros(p))
        self.limits = low, high = _limits(limits, m)
        self._move_within_limits()
        room, span = np.minimum(self.u0 - low, high - self.u0) / 2, model.span if fitted else np.inf
        self.load = _each("load", load, np.nan_to_num(np.minimum(room, span), posinf=1), m, positive=True)
        gains = self.plants[0].response(np.exp([(8j if integrates else 1j) / max(needed / dt, 60)]))[0] * self.load
        if not (abs(gains).any(axis=1).all() and np.isfinite(gains).all()):
            raise SteepestError("An output of this plant answers to no input, so no loop can hold it.")
        self.set_point = _each("set_point", set_point, 1 / abs(np.linalg.pinv(gains)).max(axis=0), p, positive=True)
        self.noise = _each("noise", noise, model.noise if fitted else 0.005 * self.set_point, p)
        self.effort = float(_each("effort", effort, 0, 1)[0])
        # Noise is read from a random place in a table: a generator would take longer to compile than a run takes.
        self._noises = np.random.default_rng(0).normal(size=(_NOISES, p))

        actions, horizon = spaces.Box(low, high, dtype=np.float64), 9 * self.phase // 4
        super().__init__(self._reset, self._step, actions, horizon, self._observe, dt=dt, termination="neutral")
        self.label = "Loop"
        self.action_names, self.outputs = (model.inputs, model.outputs) if fitted else (_names("u", m), _names("y", p))
        self.observation_names = (*(f"{name} set point" for name in self.outputs), *self.outputs)

    def _sample(self, dt: float, logged: float | None, duration: float) -> float:
        """Sample every plant with one window of past inputs. Returns the period, which is chosen if `dt` is 0."""
        longest, m = max(each.delay.max() for each in self.model), self.model[0].inputs
        dt = dt or _period(logged, duration, longest * m, self.model[0])
        if longest * m / dt > MAX_DELAY:
            raise SteepestError(f"The dead time is over {MAX_DELAY // m} samples of {dt:g} s. Give a longer dt.")
        self.phase = whole_number("The samples in each response", max(round(duration / dt), 60), most=100_000)
        self.plants = [each.sampled(dt, math.ceil(longest / dt - 1e-9) + 1).causal() for each in self.model]
        self._steps = np.array([np.block([[a, b], [c @ a, c @ b + d]]) for a, b, c, d, _ in self.plants])
        return dt

    def _move_within_limits(self) -> None:
        """An operating point near a limit leaves no room to step. An integrator, though, has only the one."""
        (low, high), gains = self.limits, self.plants[0].response([1 + 1e-7 / self.phase, 1 + 2e-7 / self.phase]).real
        margin = np.nan_to_num((high - low) / 4, posinf=1)
        is_free = np.isclose(gains[0], gains[1], rtol=0.01, atol=0).all(axis=0)
        shift = np.where(is_free, np.clip(self.u0, low + margin, high - margin) - self.u0, 0)
        self.u0, self.y0 = self.u0 + shift, self.y0 + gains[0] @ shift
        if not np.all((low < self.u0) & (self.u0 < high)):
            raise SteepestError(
                f"This plant integrates, and only rests at the input {self.u0}. The limits must surround it."
            )

    def _reset(self, key: Array) -> dict[str, Array]:
        xp, (p, m) = key.__array_namespace__(), self.plants[0].direct.shape
        plant, noise, output, source, *sizes = seeds.uniform(xp, key[0].astype(np.uint64), 6)
        step, load = (xp.where(size < 0.5, -0.6 - 0.8 * size, 0.2 + 0.8 * size) for size in sizes)
        return {
            "plant": (plant * len(self.plants)).astype(int),
            "noise": (noise * _NOISES).astype(int),
            "time": xp.zeros((), int),
            "x": xp.zeros(len(self.plants[0].A)),
            "window": xp.zeros(self.plants[0].B.shape[1]),
            "last": xp.asarray(self.u0),
            "output": xp.asarray(self.y0),
            "set_point": self.y0 + step * self.set_point * (xp.arange(p) == (output * p).astype(int)),
            "load": load / 2 * self.load * (xp.arange(m) == (source * m).astype(int)),
        }

    def _step(self, state: dict[str, Array], u: Array, key: Array) -> tuple[dict[str, Array], Array, bool]:
        xp = state["x"].__array_namespace__()
        pushed = u - self.u0 + state["load"] * (state["time"] >= self.phase)
        window = xp.concatenate([pushed, state["window"][: -len(u)]])
        both = (xp.asarray(self._steps)[state["plant"]] * xp.concatenate([state["x"], window])[None]).sum(axis=1)
        x, y = xp.split(xp.clip(both, -1e60, 1e60), [len(state["x"])])  # An unstable loop keeps a finite return.
        y = self.y0 + y
        moves = ((u - state["last"]) / self.load) ** 2 * xp.where(state["time"] >= 2 * self.phase, 8, 1)
        cost = abs((state["set_point"] - y) / self.set_point).sum() + self.effort * moves.sum()
        moved = {"time": state["time"] + 1, "x": x, "window": window, "last": u, "output": y}
        return state | moved, -cost / self.horizon, False

    def _observe(self, state: dict[str, Array], key: Array) -> Array:
        xp, time = state["x"].__array_namespace__(), state["time"]
        is_noisy = (2 * self.phase < time) & (time < self.horizon - 2)  # Margins are taken at a quiet end.
        noise = xp.asarray(self._noises)[(state["noise"] + time) % _NOISES] * self.noise * is_noisy
        return xp.concatenate([state["set_point"], state["output"] + noise])

    def design(self, kind: str) -> Policy:
        """A "pid", "pi" or "lqg" from the model alone, before any tuning."""
        if kind == "lqg":
            lqg = design.lqg(self)
            controller = lqg.controller(design.lqg_gains(self, lqg, design.lqg_start(self)))
        else:
            law, params = design.pid(self, kind == "pid")
            controller = law.controller(params)
        actor = ReadyActor(controller, self.observations, self.actions)
        return Policy(actor, actor.initial(), self.about())

    def requirements(self) -> list[str]:
        return ["peak_sensitivity <= 2"]

    def measures(self) -> dict[str, Callable[[Any], float]]:
        names = "overshoot", "rise_time", "settling_time", "steady_error", "peak_effort", "load_error", "iae"
        return {name: functools.partial(self._measure, name) for name in names + ("interaction",) * (len(self.y0) > 1)}

    def _measure(self, name: str, episode: Any) -> float:
        """Of the true outputs, before the noise begins."""
        phase, set_point = self.phase, episode.states["set_point"][0]
        errors, steps = episode.states["output"][: 2 * phase + 1] - set_point, set_point - self.y0
        if len(errors) <= 2 * phase:
            return np.inf
        at = abs(steps).argmax()
        response = episode.time[: phase + 1], errors[: phase + 1, at], steps[at]
        figures: dict[str, Callable[[], Any]] = {
            "overshoot": lambda: step_response.overshoot(*response),
            "rise_time": lambda: step_response.rise_time(*response),
            "settling_time": lambda: step_response.settling_time(0.02, None, *response),
            "interaction": lambda: abs(np.delete(errors[: phase + 1], at, 1) / steps[at]).max(),
            "steady_error": lambda: abs(errors[-(phase // 20) :]).mean(axis=0).max(),
            "load_error": lambda: abs(errors[phase:]).max(),
            "iae": lambda: abs(errors).sum() * episode.time[1],
            "peak_effort": lambda: abs(episode.actions - self.u0).max(),
        }
        return float(figures[name]())

    def assess(self, policy: Policy) -> dict[str, Any]:
        law, facts = getattr(policy.actor.controller, "function", None), {"control_period": f"{self.dt:g} s"}
        if isinstance(law, PID):
            gains = {name: np.atleast_1d(value) for name, value in policy.params.items()}
            for at, (source, output) in enumerate(law.pairs.astype(int)):
                own = {name: value[at] for name, value in gains.items()}
                pair = f" of {self.action_names[source]} from {self.outputs[output]}" * (len(law.pairs) > 1)
                with np.errstate(all="ignore"):
                    times = {"Ti": own["kp"] / own["ki"]} | ({"Td": own["kd"] / own["kp"]} if "kd" in own else {})
                facts[f"parallel_form{pair}"] = ", ".join(f"{name} = {value:.5g}" for name, value in own.items())
                standard = [f"K = {own['kp']:.5g}", *(f"{name} = {time:.5g} s" for name, time in times.items())]
                facts[f"standard_form{pair}"] = ", ".join(standard)
        return facts


def _systems_of(model: Model, delay: Any) -> list[System]:
    """The fitted plant and then its draws, each with `delay` added."""
    more = _each("delay", delay, 0, len(model.inputs))
    systems = (System.of(plant, len(model.outputs), len(model.inputs)) for plant in (model.transfers, *model.draws))
    return [each._replace(delay=each.delay + more[each.source]) for each in systems]


def _response_time(system: System) -> tuple[float, bool]:
    """Time enough for a well-tuned loop to settle, and whether the plant integrates."""
    poles, delay = system.poles, system.delay.max()
    moving = poles[abs(poles) > 1e-7 * max(abs(poles).max(initial=0), 1e-3)]
    lags = np.sort(1 / np.maximum(abs(moving.real), abs(moving) / 20) / (1 + (moving.imag != 0)))[-3:].sum()
    integrates = len(moving) < len(poles)
    return float(30 * (lags + delay) if integrates else 4 * lags + 8 * delay), integrates


def _period(logged: float | None, duration: float, delay: float, system: System) -> float:
    if logged:
        return logged * math.ceil(max(duration / _LONGEST_PHASE / logged, delay / _LONGEST_DELAY / logged, 1))
    if not duration:
        raise SteepestError("This plant has no time scale of its own. Give the control period as dt.")
    return float(f"{max(min(duration / 200, 0.5 / (abs(system.poles).max(initial=0) + 1e-300)), duration / 1000):.0e}")


def _limits(given: Any, count: int) -> tuple[Array, Array]:
    try:
        low, high = (None, None) if given is None else given
        low, high = (np.broadcast_to(np.array(end if each is None else each, float), count)
                     for each, end in ((low, -np.inf), (high, np.inf)))  # fmt: skip
        if np.all(low < high):
            return low.copy(), high.copy()
    except (TypeError, ValueError):
        pass
    raise SteepestError(f"limits must be (low, high), each one number or {count}, with low below high; not {given!r}.")


def _each(name: str, given: Any, default: Any, count: int, positive: bool = False) -> Array:
    values = [finite_number(name, value, positive) for value in np.ravel(default if given is None else given).tolist()]
    if len(values) not in (1, count) or min(values) < 0:
        raise SteepestError(f"{name} must be one number or {count}, and not negative; not {given!r}.")
    return np.array(values) * np.ones(count)


def _names(letter: str, count: int) -> tuple[str, ...]:
    return tuple(f"{letter}{at + 1}" for at in range(count)) if count > 1 else (letter,)
