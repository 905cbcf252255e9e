"""A system given as reset and step functions."""

import copy
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from steepest.core import tracing, trees
from steepest.core.errors import SteepestError, finite_number, unknown, whole_number
from steepest.core.runtime import Precision, jax_scope
from steepest.core.trees import Array, Namespace
from steepest.policy.spaces import element_names
from steepest.tasks.base import MAX_HORIZON, Simulations, Task, Termination, Traits, checked_termination
from steepest.tasks.gym.global_random import make_repeatably
from steepest.tasks.gym.task import EnvironmentTask
from steepest.tasks.plant.dynamics import Dynamics, Episode, StepFunction
from steepest.tasks.plant.integration import sampled_step
from steepest.tasks.plant.simulations import PlantEnvironment, PlantSimulations, StepwiseSimulations


class Plant(Dynamics):
    """A system in physical units, written for one episode with `jax.numpy`.

    `reset(key) -> state` gives any nesting of arrays; `step(state, action, key) -> (state, reward,
    terminated)`; `observe(state, key)` defaults to the whole state. Floats are float64, unless the functions
    only work in float32. `horizon` is in steps. Functions that JAX cannot trace are run step by step in
    worker processes instead; there, `np.random.default_rng(key)` gives random numbers.

    `termination` says what ending early means: a "failure" never beats surviving, whereas with "goal" or
    "neutral" the rewards alone decide. If it is not said, ending is taken as a failure, and training stops
    to ask when the step that ends an episode pays more than ordinary steps.
    """

    cheap = True
    max_slots = 1024
    is_twin = False  # Of another library's environment: it is neither probed nor differentiated unasked.

    def __init__(
        self,
        reset: Callable[[Array], Any],
        step: StepFunction,
        action_space: gymnasium.Space[Any],
        horizon: int,
        observe: Callable[[Any, Array], Any] | None = None,
        *,
        dt: float | None = None,
        termination: Termination | None = None,
        name: str = "Plant",
    ) -> None:
        if not (callable(reset) and callable(step) and (observe is None or callable(observe))):
            raise SteepestError("A Plant's reset, step and observe must be functions.")
        if not isinstance(action_space, gymnasium.Space):
            raise SteepestError("action_space must be a Gymnasium space, such as gymnasium.spaces.Box(-1, 1, (2,)).")
        self.reset, self.step, self.observe = reset, step, observe
        self.action_space, self.label = action_space, name
        self.horizon = whole_number("horizon", horizon, most=MAX_HORIZON)
        self.dt = None if dt is None else finite_number("dt", dt, positive=True)
        self.termination, self.termination_assumed = checked_termination(termination or "failure"), not termination

    @classmethod
    def continuous(
        cls,
        reset: Callable[[Array], Any],
        derivative: Callable[[Any, Any], Any],
        reward: Callable[[Any, Any], Array],
        action_space: gymnasium.Space[Any],
        horizon: int,
        dt: float,
        *,
        substeps: int = 4,
        terminated: Callable[[Any], Array] | None = None,
        disturb: Callable[[Any, Array], Any] | None = None,
        **options: Any,
    ) -> Self:
        """A plant from dx/dt = `derivative(state, action)`, with the action held for `dt` seconds.

        Each sample takes `substeps` RK4 steps. A dict of derivatives may leave out the constant entries
        of a dict state. `reward(state, action)` and `terminated(state)` see the state after the sample.
        `disturb(state, key) -> state` runs before each sample, for process noise and other jumps.
        """
        substeps = whole_number("substeps", substeps, most=100_000)
        step = functools.partial(sampled_step, derivative, reward, terminated, disturb, dt, substeps)
        return cls(reset, step, action_space, horizon, dt=dt, **options)

    def with_corners(self, corners: Any) -> Self:
        """A copy whose `corner_scenarios` start with these entries in their state, such as [{"mass": 2.0}]."""
        if not (isinstance(corners, list | tuple) and all(isinstance(corner, Mapping) for corner in corners)):
            raise SteepestError('corners must be a list of dicts of entries of the state, such as [{"mass": 2.0}].')
        import jax

        begin = functools.partial(self.begin, jax.numpy if self.traceable else np, np.zeros((), np.uint64))
        with jax_scope():
            state = trees.flatten((jax.eval_shape(begin) if self.traceable else make_repeatably(begin)).state)

        def checked(name: str, value: Any) -> Array:
            if name not in state:
                raise unknown("entry of the state", str(name), state)
            try:
                return np.broadcast_to(np.asarray_chkfinite(value, float), np.shape(state[name]))
            except (TypeError, ValueError):
                raise SteepestError(f"A corner's {name} must be finite, of shape {np.shape(state[name])}.") from None

        plant = copy.copy(self)
        plant.corners = tuple({name: checked(name, value) for name, value in corner.items()} for corner in corners)
        return plant

    def first_states(self, scenarios: Array) -> Array:
        """A row for each scenario, with up to 64 of the entries that differ among them. The plant must be traceable."""
        import jax

        def flat(seed: Array) -> Array:
            leaves = jax.tree.leaves(self.begin(jax.numpy, seed).state)
            return jax.numpy.concatenate([np.zeros(0), *(leaf.ravel() for leaf in leaves if leaf.dtype.kind in "biuf")])

        with jax_scope():
            program = jax.jit(jax.vmap(flat))
            blocks = (np.asarray(program(block)) for block in scenarios.reshape(-1, 512))
            first = next(blocks)
            varied = np.flatnonzero(np.ptp(first, axis=0) > 0)[:64]
            return np.nan_to_num(np.vstack([first[:, varied], *(block[:, varied] for block in blocks)]))

    @functools.cached_property
    def observation_space(self) -> gymnasium.Space[Any]:  # type: ignore[override]
        with jax_scope():
            if self.traceable:
                import jax

                return _space_of(jax.eval_shape(functools.partial(self._first_sight, jax.numpy), np.uint64(0)))
            return _space_of(make_repeatably(functools.partial(self._first_sight, np, np.zeros((), np.uint64))))

    @functools.cached_property
    def observation_names(self) -> tuple[str, ...]:  # type: ignore[override]
        leaves = self.observations.space.leaves() if self.observations.space.children else ()
        return tuple(name for path, leaf in leaves for name in element_names(path, leaf.elements))

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why this plant cannot be compiled, or None if it can. Finding out settles its `precision`."""
        return make_repeatably(self._examine)  # The trials' draws are not the host's, nor the host's theirs.

    def _examine(self) -> str | None:
        if not self._obstacle():
            return None
        own, start = Precision.of_host(), (np.zeros((), np.uint64), self._probing_action)
        found = self._in(own)._obstacle()
        self.precision = tracing.precision(lambda tried: self._in(tried)._first_step(*start)) if found else own
        return found

    def _obstacle(self) -> str | None:
        """The step is traced twice with no reset between, which could hide what it keeps outside its state."""
        import jax

        begun: list[Episode] = []

        def begin(seed: Array) -> Episode:
            episode = self.begin(jax.numpy, seed)
            begun.append(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), episode))
            return episode

        probe = functools.partial(tracing.obstacle, watched=(self.reset, self.step, self.observe))
        return probe(begin, np.uint64(0)) or probe(self._step_and_look, begun[0], self._probing_action)

    def _in(self, precision: Precision) -> Self:
        plant = copy.copy(self)
        plant.precision = precision
        return plant

    @property
    def _probing_action(self) -> Array:
        offset, scale = self.actions.units()
        return np.append(offset + scale / 2, [0] * len(self.actions.logits)).astype(self.actions.dtype)

    @functools.cached_property
    def traceable(self) -> bool:
        return self.obstacle is None

    def _first_sight(self, xp: Namespace, seed: Array) -> Any:
        return self.sight(xp, self.begin(xp, seed))

    def _first_step(self, seed: Array, action: Array) -> Any:
        return self._step_and_look(self.begin(seed.__array_namespace__(), seed), action)

    def _step_and_look(self, episode: Episode, action: Array) -> Any:
        xp = episode.seed.__array_namespace__()
        episode, *outcome = self.advance(xp, episode, action)
        return self.sight(xp, episode), outcome

    def simulations(self, count: int, threads: int) -> Simulations:
        return PlantSimulations(self, count) if self.traceable else StepwiseSimulations(self, count)

    @property
    def traits(self) -> Traits:
        return Traits() if self.traceable else self._stepwise.traits

    def fastest(self, allow_jax: bool = True) -> Task:
        if not self.traceable:
            return self._stepwise
        # Compiled programs are kept by plant, so one whose constants were edited since must become a new plant.
        traced = tracing.digest(self._first_step, np.uint64(0), self._probing_action)
        versions = self._versions
        return versions.setdefault((traced, self.horizon, self.termination), copy.copy(self) if versions else self)

    @functools.cached_property
    def _versions(self) -> dict[Any, Task]:
        return {}

    @functools.cached_property
    def _stepwise(self) -> Task:
        make = functools.partial(PlantEnvironment, self)
        is_shared = make_repeatably(self._drives_one_simulator)
        task = EnvironmentTask(make(), None if is_shared else make, owned=True, limit=self.horizon)
        task.termination, task.termination_assumed = self.termination, self.termination_assumed
        task.dt, task.label, task.observation_names = self.dt, self.label, self.observation_names
        _announce(f"{self.label} runs step by step, far slower than a compiled plant: {self.obstacle}.")
        return task

    def _drives_one_simulator(self) -> bool:
        """Whether a step changes a variable outside the state that a reset puts back. Episodes cannot share that."""
        read, seed = tracing.reader((self.reset, self.step, self.observe)), np.zeros((), np.uint64)
        with jax_scope():
            episode, begun = self.begin(np, seed), read()
            _, stepped = self._step_and_look(episode, self._probing_action), read()
            _, again = self.begin(np, seed), read()
        return any(first == last != between for first, between, last in zip(begun, stepped, again, strict=False))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_stepwise", "_versions")}


@functools.cache
def _announce(message: str) -> None:
    logging.getLogger("steepest").warning(message)


def _space_of(sight: Any) -> gymnasium.Space[Any]:
    if hasattr(sight, "_asdict"):
        return spaces.Dict([(name, _space_of(part)) for name, part in sight._asdict().items()])
    if dataclasses.is_dataclass(sight):
        return spaces.Dict([(field.name, _space_of(getattr(sight, field.name))) for field in dataclasses.fields(sight)])
    if isinstance(sight, Mapping):
        return spaces.Dict([(name, _space_of(sight[name])) for name in sorted(sight)])
    if isinstance(sight, tuple | list):
        return spaces.Tuple(map(_space_of, sight))
    if not (hasattr(sight, "shape") or isinstance(sight, int | float)):
        raise SteepestError(
            f"A Plant's observation must be arrays, in dicts or tuples, not a {type(sight).__name__}. "
            "Give it an `observe` function that picks them out."
        )
    return spaces.Box(-np.inf, np.inf, getattr(sight, "shape", ()), np.float64)
