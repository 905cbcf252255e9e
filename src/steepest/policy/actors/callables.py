"""Any Python callable as an actor."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from steepest.core.trees import Array, Namespace
from steepest.policy.actors.base import Actor
from steepest.policy.spaces import Actions, Observations


@dataclasses.dataclass(frozen=True)
class CallableActor(Actor):
    """Any function of an observation. One that has `reset()`, or a method of such an object, has memory."""

    stays_here: ClassVar = True

    function: Callable[[Any], Any]
    observations: Observations
    actions: Actions

    @functools.cached_property
    def shares_memory(self) -> bool:
        """Whether it has memory and cannot be copied, so that episodes must run one at a time."""
        if _resetter(self.function) is None:
            return False
        try:
            return copy.deepcopy(self.function) is self.function
        except Exception:  # Locks, sockets and foreign handles each refuse in their own way.
            return True

    def blank(self, xp: Namespace, count: int) -> Array:
        functions = np.empty(count, object)
        for index in range(count):
            copied = _resetter(self.function) and not self.shares_memory
            functions[index] = copy.deepcopy(self.function) if copied else self.function
            if reset := _resetter(functions[index]):
                reset()
        return functions

    def act(
        self, xp: Namespace, bound: Array, inputs: Array, memory: Array, noise: Array | None
    ) -> tuple[Array, Array, Array]:
        chosen = [call(self.observations.unflatten(np, row)) for call, row in zip(memory, inputs, strict=True)]
        action = np.stack([self.actions.encode(np, choice) for choice in chosen])
        return action, action, memory


def _resetter(function: Any) -> Any:
    return getattr(function, "reset", None) or getattr(getattr(function, "__self__", None), "reset", None)
