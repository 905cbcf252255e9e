"""The user's own control law, as an actor."""

import collections
import contextlib
import dataclasses
import functools
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from steepest.core import runtime, trees
from steepest.core.errors import SteepestError, unknown
from steepest.core.trees import Array, Namespace
from steepest.policy.actors import probing
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.spaces import Actions, Observations

Law: TypeAlias = Callable[[Any, Any, Any], tuple[Any, Any]]

_BLOCK = 32  # Rows in each call of a compiled law: one shape compiles once, and gives every row the same bits.


class Controller:
    """A control law in raw units, `function(params, observation, memory) -> (action, memory)`.

    `params` maps names to numbers or arrays, and is where tuning starts. `memory` is the state at each
    episode's start: numbers or arrays in any nesting. `bounds` maps names to (low, high), either of which
    may be None. `scale` maps names to the size of a sensible change; the default is the parameter's
    own size or, for one that starts at zero, a quarter of its range or 1.
    """

    def __init__(
        self,
        function: Law,
        params: Mapping[str, Any],
        memory: Any = None,
        bounds: Mapping[str, tuple[Any, Any]] | None = None,
        scale: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(function) or not isinstance(params, Mapping):
            raise SteepestError("Controller takes a function and a dict of named parameters, in that order.")
        self.function, self.memory = function, memory
        self.params = {name: _numbers(f"parameter {name!r}", value) for name, value in params.items()}
        for name in (*(bounds or {}), *(scale or {})):
            if name not in self.params:
                raise unknown("parameter", name, self.params)
        low, high, scales = [], [], []
        for name, value in self.params.items():
            try:
                least, most = (bounds or {}).get(name, (None, None))
            except (TypeError, ValueError) as error:
                raise SteepestError(f"The bounds of {name!r} must be a pair (low, high).") from error
            low.append(_like(name, value, -np.inf if least is None else least))
            high.append(_like(name, value, np.inf if most is None else most))
            if not np.all((low[-1] <= value) & (value <= high[-1])):
                raise SteepestError(f"Parameter {name!r} starts at {value}, outside its bounds {least, most}.")
            span = high[-1] - low[-1]
            default = np.where(value != 0, np.minimum(abs(value), span), np.where(span < np.inf, span / 4, 1))
            scales.append(_like(name, value, (scale or {}).get(name, default)))
            if not np.all((scales[-1] >= 0) & (scales[-1] < np.inf)):
                raise SteepestError(f"The scale of parameter {name!r} must be finite and not negative.")
        self.start, self.low, self.high, self.scale = (
            np.concatenate([np.zeros(0), *map(np.ravel, parts)]) for parts in (self.params.values(), low, high, scales)
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: value.shape for name, value in self.params.items()}


class NeedsController(SteepestError):
    """The file holds a Controller's parameters, and its function was not given."""


@dataclasses.dataclass(frozen=True)
class ControllerActor(Actor):
    """A controller on one task's spaces. Its memory is flattened to one float64 row for each episode.

    On the host, a law that JAX can trace is compiled if it uses JAX itself, or if `jit` is set.
    """

    kind: ClassVar = "controller"

    controller: Controller = dataclasses.field(compare=False)
    observations: Observations
    actions: Actions
    jit: bool = False
    # Compiled programs are kept by this: a copy in a worker reuses them, and a new actor sees edited constants.
    token: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    def __str__(self) -> str:
        return f"controller {getattr(self.controller.function, '__name__', '')}".strip()

    @functools.cached_property
    def first_memory(self) -> Any:
        return trees.map_leaves(lambda _, leaf: _numbers("memory", leaf), self.controller.memory)

    @functools.cached_property
    def _memory_leaves(self) -> dict[str, Array]:
        return trees.flatten(self.first_memory)

    def to_json(self) -> dict[str, Any]:
        return {"shapes": list(self.controller.shapes.items()), "memory": _to_json(self.first_memory)}

    @classmethod
    def from_json(cls, stored: Any, observations: Observations, actions: Actions, path: Path, controller: Any) -> Self:
        sizes = {name: tuple(shape) for name, shape in stored["shapes"]}
        if controller is None:
            raise NeedsController(
                f"{path} holds the parameters of a Controller ({', '.join(sizes)}) but, as it holds no code, "
                "not its function. Pass that as `controller=`, or on the command line as --controller file.py:name."
            )
        if not isinstance(controller, Controller):
            params = {name: np.broadcast_to(0.0, shape) for name, shape in sizes.items()}
            controller = Controller(controller, params, _from_json(stored["memory"]))
        if list(controller.shapes.items()) != list(sizes.items()):
            raise SteepestError(f"{path} holds the parameters {sizes}, but the Controller has {controller.shapes}.")
        return cls(controller, observations, actions)

    def on(self, observations: Observations, actions: Actions, jit: bool) -> Self:
        return type(self)(self.controller, observations, actions, jit)

    @property
    def size(self) -> int:
        return self.controller.start.size

    @property
    def search_box(self) -> tuple[Array, Array, Array]:
        return self.controller.scale, self.controller.low, self.controller.high

    @property
    def obstacle(self) -> str | None:
        """Why the law cannot be compiled, or None if it can."""
        return _probe(self)[1]

    @property
    def traceable(self) -> bool:
        return self.obstacle is None

    def named(self, params: Array) -> dict[str, Any]:
        """Single numbers are Python floats."""
        named = _unravel(self.controller.params, params)
        return {name: value if value.ndim else float(value) for name, value in named.items()}

    def initial(self) -> Weights:
        return Weights(self.controller.start, np.zeros(0), np.zeros(0), np.zeros(0, np.float32))

    def blank(self, xp: Namespace, count: int) -> Array:
        return xp.tile(_ravel(np, self._memory_leaves.values()), (count, 1))

    def act(
        self, xp: Namespace, bound: Array, inputs: Array, memory: Array, noise: Array | None
    ) -> tuple[Array, Array, Array]:
        params = xp.broadcast_to(bound, (len(inputs), bound.shape[-1]))
        if xp is np:
            # Outside this scope, a law written with jax.numpy would round its memory to float32.
            with runtime.jax_scope() if "jax" in sys.modules else contextlib.nullcontext():
                action, memory = self._act_on_host(params, inputs, memory)
        else:
            import jax

            action, memory = jax.vmap(functools.partial(self.act_once, xp))(params, inputs, memory)
        return action, action, memory

    def act_once(
        self, xp: Namespace, params: Array, inputs: Array, memory: Array, law: Law | None = None
    ) -> tuple[Array, Array]:
        named, nested = _unravel(self.controller.params, params), _unravel(self.first_memory, memory.copy())
        action, leaves = self.step(xp, named, inputs, nested, law)
        return action, _ravel(xp, leaves)

    def step(
        self, xp: Namespace, params: Any, inputs: Array, memory: Any, law: Law | None = None
    ) -> tuple[Array, list[Array]]:
        """The flat action and the next memory's leaves, from named parameters and nested memory."""
        function = self.controller.function
        law = law or (function if xp is np else functools.partial(_probe(self)[0].call, function))
        result = law(params, self.observations.unflatten(xp, inputs), memory)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise SteepestError("A Controller's function must return the pair (action, memory).")
        leaves, expected = trees.flatten(result[1]), self._memory_leaves
        if leaves.keys() == expected.keys():
            kept = [(xp.asarray(leaves[path], xp.float64), first) for path, first in expected.items()]
            if all(leaf.size == first.size for leaf, first in kept):
                return self.actions.encode(xp, result[0]), [leaf.reshape(first.shape) for leaf, first in kept]
        raise SteepestError(
            f"A Controller's function must return memory shaped like its `memory`, {self.controller.memory!r}."
        )

    def _act_on_host(self, *rows: Array) -> tuple[Array, ...]:
        verdict = _compiles(self)
        if not verdict:  # The first call shows whether the law uses JAX.
            row = [field[0] for field in rows]
            verdict.append("jax" in sys.modules and (self.jit or self._uses_jax(*row)) and self.traceable)
        if not verdict[0]:
            return tuple(map(np.array, zip(*map(functools.partial(self.act_once, np), *rows), strict=True)))
        count = len(rows[0])
        blocks = np.arange(count + -count % _BLOCK).reshape(-1, _BLOCK) % count
        compiled = [_act_in_turn(self, *(field[block] for field in rows)) for block in blocks]
        return tuple(np.concatenate(field)[:count] for field in zip(*compiled, strict=True))

    def _uses_jax(self, params: Array, inputs: Array, memory: Array) -> bool:
        import jax

        named, nested = _unravel(self.controller.params, params), _unravel(self.first_memory, memory.copy())
        try:
            result = probing.spare(self.controller.function)(named, self.observations.unflatten(np, inputs), nested)
        except Exception:  # It may need float32. A real fault is raised again, plainly, row by row.
            return True
        return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(result))


@runtime.jit(static_argnums=0)
def _act_in_turn(actor: ControllerActor, *rows: Array) -> Any:
    import jax

    return jax.lax.map(lambda row: actor.act_once(jax.numpy, *row), rows)


@functools.lru_cache(maxsize=16)
def _compiles(actor: ControllerActor) -> list[bool]:
    """Where the answer is kept for an actor and its copies, once there is one."""
    return []


@functools.lru_cache(maxsize=16)
def _probe(actor: ControllerActor) -> tuple[runtime.Precision, str | None]:
    import jax

    rows = actor.controller.start[None], np.zeros((1, actor.observations.size)), actor.blank(np, 1)
    return probing.probe(
        actor.controller.function, lambda law: jax.vmap(functools.partial(actor.act_once, jax.numpy, law=law)), *rows
    )


def _from_json(data: Any) -> Any:
    """A stored controller's first memory. A named tuple comes back as one with the same fields."""
    if data is None:
        return None
    ((kind, content),) = data.items()
    if kind == "array":
        return np.array(content, float)
    if kind in ("tuple", "list"):
        return (tuple if kind == "tuple" else list)(map(_from_json, content))
    fields = {name: _from_json(value) for name, value in content}
    return fields if kind == "dict" else collections.namedtuple("Memory", fields)(**fields)


def _to_json(memory: Any) -> Any:
    if hasattr(memory, "_fields"):
        return {"named": [[name, _to_json(value)] for name, value in memory._asdict().items()]}
    if isinstance(memory, dict):
        return {"dict": [[name, _to_json(value)] for name, value in memory.items()]}
    if isinstance(memory, tuple | list):
        return {type(memory).__name__: list(map(_to_json, memory))}
    return None if memory is None else {"array": memory.tolist()}


def _numbers(what: str, value: Any) -> Array:
    try:
        array = np.array(value, float)
    except (TypeError, ValueError) as error:
        raise SteepestError(f"A Controller's {what} must be a number or an array, not {value!r}.") from error
    if not np.isfinite(array).all():
        raise SteepestError(f"A Controller's {what} must be finite, not {value!r}.")
    return array


def _like(name: str, value: Array, given: Any) -> Array:
    try:
        return np.broadcast_to(np.asarray(given, float), value.shape)
    except (TypeError, ValueError) as error:
        raise SteepestError(f"The bounds and scale of {name!r} must fit its shape {value.shape}.") from error


def _ravel(xp: Namespace, leaves: Iterable[Any]) -> Array:
    return xp.concatenate([np.zeros(0), *(leaf.ravel() for leaf in leaves)])


def _unravel(template: trees.Tree, flat: Array) -> trees.Tree:
    at = 0

    def take(_: str, leaf: Array) -> Array:
        nonlocal at
        at += leaf.size
        return flat[at - leaf.size : at].reshape(leaf.shape) if leaf.ndim else flat[at - 1]

    return trees.map_leaves(take, template)
