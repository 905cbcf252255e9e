"""Observation and action spaces as plain data, and their flat layouts."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from steepest.core.errors import SteepestError, whole_number
from steepest.core.trees import Array, Namespace

MAX_SIZE = 1_000_000
_DTYPES = {np.dtype(code).name for code in "?bhiqBHIQefdg"}
_UNBOUNDED = 1e9  # Environments write "no limit" as 1e10 or the largest float as often as infinity.
_LEAVE_OUT = """ To leave out a part of a Dict, write a function like this, and name it as the task (file.py:make):

    def make():
        return gymnasium.wrappers.FilterObservation(gymnasium.make(ID), KEYS)"""


class Fields(dict[str, Any]):
    """A Dict observation, which also answers to attribute access as a named tuple would."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def element_names(name: str, count: int) -> list[str]:
    """For the columns that one named array flattens to."""
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]


@dataclasses.dataclass(frozen=True)
class Space:
    """A Gymnasium space, hashable and storable. `low` and `high` are inclusive, one per element."""

    kind: str
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    keys: tuple[str, ...] = ()
    children: tuple["Space", ...] = ()

    @classmethod
    def describe(cls, space: Any, role: str) -> Self:
        """From a Gymnasium space; `role` is "observation" or "action"."""
        from gymnasium import spaces

        if isinstance(space, spaces.Dict):
            if not all(isinstance(key, str) for key in space):
                raise SteepestError(f"The {role} space is a Dict whose keys are not all strings.")
            try:
                children = tuple(cls.describe(child, role) for child in space.values())
            except SteepestError as error:
                usable = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
                keys = [key for key, child in space.items() if isinstance(child, usable)]
                raise SteepestError(str(error).replace("KEYS", str(keys))) from None
            return cls("Dict", keys=tuple(space), children=children)
        if isinstance(space, spaces.Tuple):
            return cls("Tuple", children=tuple(cls.describe(child, role) for child in space))
        low: Any
        high: Any
        if isinstance(space, spaces.Box):
            kind, (low, high) = "Box", (space.low, space.high) if role == "action" else ((), ())
        elif isinstance(space, spaces.Discrete):
            kind, low, high = "Discrete", space.start, space.start + space.n - 1
        elif isinstance(space, spaces.MultiDiscrete):
            kind, low, high = "MultiDiscrete", space.start, space.start + space.nvec - 1
        elif isinstance(space, spaces.MultiBinary):
            kind, low, high = "MultiBinary", np.zeros(space.shape), np.ones(space.shape)
        else:
            raise SteepestError(
                f"A {type(space).__name__} {role} space is not supported. Use Box, Discrete, "
                "MultiDiscrete or MultiBinary, or Dict and Tuple spaces of them." + _LEAVE_OUT * (role == "observation")
            )
        shape = tuple(map(int, space.shape))
        if math.prod(shape) > MAX_SIZE:
            raise SteepestError(f"The {role} space has shape {shape}; the limit is {MAX_SIZE:,} elements.")
        low, high = (tuple(np.asarray(bound, float).ravel().tolist()) for bound in (low, high))
        return cls(kind, shape, np.dtype(space.dtype).name, low, high)

    def to_json(self) -> dict[str, Any]:
        # Bounds are text because JSON has no infinity.
        bounds = {"low": list(map(repr, self.low)), "high": list(map(repr, self.high))}
        children = [child.to_json() for child in self.children]
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)} | (
            bounds | {"children": children}
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        low, high = (tuple(map(float, data[bound])) for bound in ("low", "high"))
        children = tuple(map(cls.from_json, data["children"]))
        shape = tuple(whole_number("A space's length", length, least=0, most=MAX_SIZE) for length in data["shape"])
        space = cls(data["kind"], shape, data["dtype"], low, high, tuple(data["keys"]), children)
        if not space._is_well_formed():
            raise ValueError("it describes a space that cannot exist")
        return space

    def _is_well_formed(self) -> bool:
        if self.kind in ("Dict", "Tuple"):
            named = len(set(self.keys)) == len(self.keys) == len(self.children) * (self.kind == "Dict")
            return named and all(isinstance(key, str) for key in self.keys)
        counts = (0, self.elements) if self.kind == "Box" else (self.elements,)
        return (
            self.kind in ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
            and self.dtype in _DTYPES
            and not (self.children or self.keys)
            and self.elements <= MAX_SIZE
            and len(self.low) == len(self.high) in counts
            and all(map(float.__le__, self.low, self.high))
        )

    def __str__(self) -> str:
        if self.kind == "Dict":
            return f"Dict({', '.join(f'{k}: {c}' for k, c in zip(self.keys, self.children, strict=True))})"
        if self.kind == "Tuple":
            return f"Tuple({', '.join(map(str, self.children))})"
        bounds = f" in [{min(self.low):g}, {max(self.high):g}]" if self.low else ""
        return f"{self.kind}{list(self.shape) or ''}{bounds}"

    def fits(self, other: "Space") -> bool:
        """Equal, but for the precision of its numbers."""
        return (
            (self.kind, self.shape, self.keys) == (other.kind, other.shape, other.keys)
            and np.allclose(self.low + self.high, other.low + other.high, rtol=1e-6, atol=0)
            and len(self.children) == len(other.children)
            and all(map(Space.fits, self.children, other.children))
        )

    def as_precise_as(self, value: Any) -> "Space":
        """With float64 where a value has it. Box is float32 unless told, and environments often forget to tell it."""
        if self.children:
            parts = [_field(value, key) for key in self.keys] or value
            return dataclasses.replace(self, children=tuple(map(Space.as_precise_as, self.children, parts)))
        is_wider = self.kind == "Box" and self.dtype in ("float16", "float32") and np.asarray(value).dtype == float
        return dataclasses.replace(self, dtype="float64") if is_wider else self

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def choices(self) -> list[int]:
        """How many values each element of a discrete leaf can take."""
        return [int(high - low) + 1 for low, high in zip(self.low, self.high, strict=True)]

    def leaves(self, path: str = "") -> Iterator[tuple[str, "Space"]]:
        """Each array-valued part with its dotted path, in the order of `gymnasium.spaces.flatten`."""
        if self.kind not in ("Dict", "Tuple"):
            yield path, self
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            yield from child.leaves(f"{path}.{key}" if path else str(key))

    def split(self, value: Any) -> Iterator[Any]:
        """The leaves of a value of this space."""
        if self.kind == "Dict":
            for key, child in zip(self.keys, self.children, strict=True):
                yield from child.split(_field(value, key))
        elif self.kind == "Tuple":
            for child, part in zip(self.children, value, strict=True):
                yield from child.split(part)
        else:
            yield value

    def join(self, parts: Iterator[Any], mapping: type[dict[str, Any]] = dict) -> Any:
        """The inverse of `split`."""
        if self.kind not in ("Dict", "Tuple"):
            return next(parts)
        children = tuple(child.join(parts, mapping) for child in self.children)
        return mapping(zip(self.keys, children, strict=True)) if self.kind == "Dict" else children


@dataclasses.dataclass(frozen=True)
class Observations:
    """An observation as one float64 vector: Discrete and MultiDiscrete parts are one-hot."""

    space: Space

    @functools.cached_property
    def leaves(self) -> list[Space]:
        return [leaf for _, leaf in self.space.leaves()]

    @functools.cached_property
    def size(self) -> int:
        return sum(sum(leaf.choices) if is_one_hot(leaf) else leaf.elements for leaf in self.leaves)

    def flatten(self, xp: Namespace, observation: Any) -> Array:
        try:
            if self.space.kind == "Box":
                return xp.asarray(observation, xp.float64).reshape(self.size)
            parts = []
            for leaf, value in zip(self.leaves, self.space.split(observation), strict=True):
                flat = xp.asarray(value, xp.float64).reshape(leaf.elements)
                if xp is np and leaf.kind != "Box":
                    _check_choices(leaf, flat)
                if is_one_hot(leaf):
                    parts += [flat[i] - leaf.low[i] == xp.arange(n) for i, n in enumerate(leaf.choices)]
                else:
                    parts.append(flat)
            return xp.concatenate(parts, dtype=xp.float64)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise SteepestError(f"An observation does not fit the space {self.space}: {error}") from error

    def unflatten(self, xp: Namespace, flat: Array) -> Any:
        parts, at = [], 0
        for leaf in self.leaves:
            if is_one_hot(leaf):
                ends = at + np.cumsum(leaf.choices)
                hot = [flat[end - n : end].argmax() for n, end in zip(leaf.choices, ends, strict=True)]
                part, at = xp.stack(hot) + np.array(leaf.low), ends[-1]
            else:
                part, at = flat[at : at + leaf.elements], at + leaf.elements
            parts.append(part.astype(leaf.dtype).reshape(leaf.shape)[()])
        return self.space.join(iter(parts), Fields)


def _field(value: Any, key: str) -> Any:
    return value[key] if isinstance(value, Mapping) else getattr(value, key)


def _check_choices(leaf: Space, flat: Array) -> None:
    """Any other value would be encoded as no choice at all."""
    for value, low, high in zip(flat.tolist(), leaf.low, leaf.high, strict=True):
        if not (low <= value <= high and value.is_integer()):
            raise ValueError(f"{value:.15g} is not a whole number from {low:.15g} to {high:.15g}")


def is_one_hot(leaf: Space) -> bool:
    return leaf.kind in ("Discrete", "MultiDiscrete")


class Units(NamedTuple):
    """Of a network's continuous outputs: action = offset + scale * output, clipped to the bounds."""

    offset: tuple[float, ...]
    scale: tuple[float, ...]

    @classmethod
    def of(cls, offset: Any, scale: Any) -> Self:
        return cls(*map(tuple, np.asarray_chkfinite([offset, scale], float).tolist()))


@dataclasses.dataclass(frozen=True)
class Actions:
    """An action as one vector: every Box element, then the index of every discrete choice.

    A network's outputs are the Box elements, in units where the bounds are ±1, then each choice's logits.
    """

    space: Space

    @functools.cached_property
    def leaves(self) -> list[Space]:
        return [leaf for _, leaf in self.space.leaves()]

    @functools.cached_property
    def _boxes(self) -> list[Space]:
        return [leaf for leaf in self.leaves if leaf.kind == "Box"]

    @functools.cached_property
    def continuous(self) -> int:
        return sum(leaf.elements for leaf in self._boxes)

    @functools.cached_property
    def logits(self) -> list[slice]:
        """Where each discrete choice lies among a network's outputs."""
        sizes = [n for leaf in self.leaves if leaf.kind != "Box" for n in leaf.choices]
        ends = self.continuous + np.cumsum(sizes, dtype=int)
        return [slice(int(end - n), int(end)) for n, end in zip(sizes, ends, strict=True)]

    @property
    def size(self) -> int:
        return self.continuous + len(self.logits)

    @property
    def outputs(self) -> int:
        return self.logits[-1].stop if self.logits else self.continuous

    @functools.cached_property
    def dtype(self) -> type:
        return np.float32 if all(leaf.dtype == "float32" for leaf in self._boxes) else np.float64

    @functools.cached_property
    def low(self) -> Array:
        return np.array([bound for leaf in self._boxes for bound in leaf.low], self.dtype)

    @functools.cached_property
    def high(self) -> Array:
        return np.array([bound for leaf in self._boxes for bound in leaf.high], self.dtype)

    @functools.cached_property
    def bounded(self) -> Array:
        return (self.low > -_UNBOUNDED) & (self.high < _UNBOUNDED)

    def units(self) -> tuple[Array, Array]:
        """(offset, scale) with action = offset + scale * output. Without two bounds, the scale is 1."""
        low, high = self.low.astype(float), self.high.astype(float)
        inner_low, inner_high = np.where(self.bounded, low, 0), np.where(self.bounded, high, 0)
        offset = np.where(self.bounded, (inner_low + inner_high) / 2, np.clip(0, low + 1, high - 1))
        return offset, np.where(self.bounded, (inner_high - inner_low) / 2, 1)

    @functools.cached_property
    def _plain(self) -> Any:
        """The dtype, if an action is the flat vector as it stands."""
        space = self.space
        is_vector = space.kind == "Box" and len(space.shape) == 1 and space.dtype.startswith("float")
        return np.dtype(space.dtype) if is_vector else None

    def decode(self, xp: Namespace, flat: Array) -> Any:
        """The action as the task takes it, sharing no memory with `flat`."""
        if self._plain is not None:
            return flat.astype(self._plain)
        if xp is np and self.space.kind == "Discrete":
            return np.dtype(self.space.dtype).type(int(flat[0]) + int(self.space.low[0]))
        parts, at = [], {True: 0, False: self.continuous}
        for leaf in self.leaves:
            is_box = leaf.kind == "Box"
            part = flat[at[is_box] : at[is_box] + leaf.elements]
            at[is_box] += leaf.elements
            if not is_box:
                part = part + np.array(leaf.low)
            elif not leaf.dtype.startswith("float"):
                part = xp.rint(part)
            parts.append(part.astype(leaf.dtype).reshape(leaf.shape))
            if leaf.kind == "Discrete":
                parts[-1] = parts[-1][()]
        return self.space.join(iter(parts)) if self.space.children else parts[0]

    def encode(self, xp: Namespace, action: Any) -> Array:
        """The flat form of an action that the user's code chose, clipped to what is legal."""
        boxes, choices = [], []
        try:
            for leaf, value in zip(self.leaves, self.space.split(action), strict=True):
                flat = xp.asarray(value, xp.float64).reshape(leaf.elements)
                legal = xp.minimum(xp.maximum(flat, np.array(leaf.low)), np.array(leaf.high))
                if leaf.kind == "Box":
                    boxes.append(legal)
                else:
                    choices.append(xp.rint(legal) - np.array(leaf.low))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise SteepestError(f"An action does not fit the space {self.space}: {error}") from error
        return xp.concatenate(boxes + choices).astype(self.dtype)
