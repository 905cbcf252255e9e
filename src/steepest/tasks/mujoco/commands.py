"""The command or goal that each episode of a `MujocoTask` draws."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError, unknown
from steepest.core.trees import Array
from steepest.policy.spaces import Fields, element_names

CommandLike: TypeAlias = Mapping[str, tuple[Any, Any]] | Callable[[np.random.Generator], Any]
UNNAMED = "command"


class Commands:
    """Each command is stored as one row."""

    def __init__(self, given: CommandLike) -> None:
        if not (callable(given) or (isinstance(given, Mapping) and given)):
            raise SteepestError(f'command must be ranges, such as {{"speed": (0, 1)}}, or a function, not {given!r}.')
        self._given = given if callable(given) else {name: _range(name, span) for name, span in given.items()}
        first = self._sample(np.random.default_rng(0))
        self._is_named = isinstance(first, Mapping)
        self._shapes = {name: part.shape for name, part in _parts(first).items()}
        self.names = [each for name, part in _parts(first).items() for each in element_names(name, part.size)]
        self.fixed: dict[str, Array] = {}

    def fixing(self, parts: Mapping[str, Any]) -> Self:
        """With these parts always the same. The others are drawn as before."""
        commands = copy.copy(self)
        commands.fixed = self.fixed | _parts(parts)
        for name, value in commands.fixed.items():
            if name not in self._shapes:
                raise unknown("command", name, self._shapes)
            if value.size != np.prod(self._shapes[name]):
                raise SteepestError(f"The command {name} has shape {self._shapes[name]}, not {value.shape}.")
        return commands

    def draw(self, seed: int) -> Array:
        parts = _parts(self._sample(seeds.generator(seed, seeds.Purpose.START)))
        if {name: part.shape for name, part in parts.items()} != self._shapes:
            raise SteepestError(f"Every command must have the names and shapes of the first, {self._shapes}.")
        return np.concatenate([(parts | self.fixed)[name].ravel() for name in self._shapes])

    def view(self, rows: Array) -> Any:
        """A row or several, in the form in which the user gave one. It is live, and cannot be written to."""
        rows = rows.view()
        rows.flags.writeable = False
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in self._shapes.values()])
        columns = zip(self._shapes.items(), np.split(rows, ends[:-1], axis=-1), strict=True)
        parts = Fields({name: part.reshape(rows.shape[:-1] + shape) for (name, shape), part in columns})
        return parts if self._is_named else parts[UNNAMED]

    def _sample(self, rng: np.random.Generator) -> Any:
        if callable(self._given):
            return self._given(rng)
        return {name: rng.uniform(low, high) for name, (low, high) in self._given.items()}


def _parts(command: Any) -> dict[str, Array]:
    named = command if isinstance(command, Mapping) else {UNNAMED: command}
    return {str(name): _numbers(name, part) for name, part in named.items()}


def _numbers(name: str, given: Any) -> Array:
    try:
        return np.asarray_chkfinite(np.array(given, float))
    except (TypeError, ValueError) as error:
        raise SteepestError(f"The command {name} must be finite numbers, not {given!r}.") from error


def _range(name: str, span: Any) -> Array:
    ends = _numbers(name, span)
    if ends.shape[:1] != (2,) or (ends[0] > ends[1]).any():
        raise SteepestError(f"command[{name!r}] must be a range (low, high), of numbers or of vectors, not {span!r}.")
    return ends
