"""Control laws that come with Steepest, so that a file can name one. Each observes set points, then measurements."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from steepest.core.trees import Array
from steepest.policy.actors.controller import Controller, ControllerActor
from steepest.policy.spaces import Actions, Observations


@dataclasses.dataclass(frozen=True, eq=False)
class Law:
    """About the operating point (u0, y0), with actions from `low` to `high`.

    `rest` maps a measurement to the memory with which the plant would have been resting there. The first sample
    starts from that, so that closing the loop gives no bump.
    """

    dt: Array
    u0: Array
    y0: Array
    low: Array
    high: Array
    rest: Array


@dataclasses.dataclass(frozen=True, eq=False)
class PID(Law):
    """u = kp (b r - y) + ki ∫(r - y) - kd s y / (tf s + 1), for each of the `pairs` (input, output). A PI has no kd."""

    pairs: Array

    def __call__(self, params: Any, observation: Array, memory: Any) -> tuple[Array, Any]:
        xp, (inputs, outputs) = observation.__array_namespace__(), self.pairs.astype(int).T
        into, picked = np.eye(len(self.u0))[inputs], np.eye(len(self.y0))[outputs]
        r, y = (picked @ (each - self.y0) for each in xp.split(observation, 2))
        kp, step, b, is_first = params["kp"], params["ki"] * self.dt, params["b"], memory["started"] == 0
        integral = xp.where(is_first, self.rest @ y + kp * (1 - b) * y, memory["integral"])
        wanted, kept = kp * (b * r - y) + integral, {"started": xp.ones(())}
        if "kd" in params:
            filtered = xp.where(is_first, y, memory["filtered"])
            slope = (y - filtered) / (params["tf"] + self.dt)
            wanted, kept["filtered"] = wanted - params["kd"] * slope, filtered + self.dt * slope
        free = self.u0 + wanted @ into
        u = xp.clip(free, self.low, self.high)
        # Anti-windup by back-calculation, in b integral times: the integral is then what would hold this output.
        unwound = into @ (u - free) * abs(step) / (abs(b * kp) + abs(step) + 1e-30)
        return u, kept | {"integral": integral + step * (r - y) + unwound}

    def controller(self, params: Mapping[str, Array]) -> Controller:
        """Gains keep their signs."""
        signs = np.sign(params["ki"])
        signed = np.where(signs > 0, 0, -np.inf), np.where(signs > 0, np.inf, 0)
        bounds = {name: {"b": (0, 1), "tf": (0, None)}.get(name, signed) for name in params}
        memory = dict.fromkeys(["integral", "filtered"][: 1 + ("kd" in params)], np.zeros(len(self.pairs)))
        # The start is nearly right, and the best gains lie on a bound, so wide steps would seldom improve on it.
        scale = {name: 0.35 * (abs(value) + self.dt * (name == "tf")) for name, value in params.items()}
        return Controller(self, params, memory | {"started": 0.0}, bounds, scale)


@dataclasses.dataclass(frozen=True, eq=False)
class LQG(Law):
    """u = N r - K z, where a Kalman filter with the gain L estimates z: the state, and a load on each input.

    Cancelling that load is the integral action. The filter sees the clipped action, so nothing winds up.
    """

    A: Array
    B: Array
    C: Array

    def __call__(self, params: Any, observation: Array, memory: Any) -> tuple[Array, Any]:
        xp = observation.__array_namespace__()
        r, y = (each - self.y0 for each in xp.split(observation, 2))
        z = xp.where(memory["started"] == 0, self.rest @ y, memory["estimate"])
        z = z + params["L"] @ (y - self.C @ z)
        u = xp.clip(self.u0 + params["N"] @ r - params["K"] @ z, self.low, self.high)
        return u, {"estimate": self.A @ z + self.B @ (u - self.u0), "started": xp.ones(())}

    def controller(self, params: Mapping[str, Array]) -> Controller:
        scale = {name: 0.1 * abs(value) for name, value in params.items()}
        return Controller(self, params, {"estimate": np.zeros(len(self.A)), "started": 0.0}, scale=scale)


@dataclasses.dataclass(frozen=True)
class ReadyActor(ControllerActor):
    kind: ClassVar = "ready"

    def __str__(self) -> str:
        name = type(self.controller.function).__name__
        return name if name == "LQG" or "kd" in self.controller.params else "PI"

    def to_json(self) -> dict[str, Any]:
        law, params = self.controller.function, self.controller.params
        constants = {field.name: getattr(law, field.name) for field in dataclasses.fields(law)}  # type: ignore[arg-type]
        listed = {name: np.asarray(value).tolist() for name, value in constants.items()}
        return {"law": type(law).__name__, "constants": listed, "start": [[k, v.tolist()] for k, v in params.items()]}

    @classmethod
    def from_json(cls, stored: Any, observations: Observations, actions: Actions, path: Path, controller: Any) -> Self:
        constants = {name: np.array(value, float) for name, value in stored["constants"].items()}
        law = {"PID": PID, "LQG": LQG}[stored["law"]](**constants)
        actor = cls(law.controller({name: np.array(v, float) for name, v in stored["start"]}), observations, actions)
        # A law that does not fit its spaces is damage, and shows here.
        actor.act_once(np, actor.controller.start, np.zeros(observations.size), actor.blank(np, 1)[0])
        return actor
