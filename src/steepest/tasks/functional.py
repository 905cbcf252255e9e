"""Environments written in JAX, as compiled plants: gymnax's, and those with Brax's interface, as Playground's have."""

import functools
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from steepest.core.errors import SteepestError
from steepest.core.runtime import Function, Precision
from steepest.core.trees import Array
from steepest.tasks import witness
from steepest.tasks.base import Task
from steepest.tasks.plant.task import Plant
from steepest.tasks.repeat import held

_BRAX_HORIZON = 1000
_DONE_HERE = ("AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper", "EpisodeWrapper", "EvalWrapper")


def as_plant(given: Any, limit: Any) -> Task | None:
    """None if it is neither kind. `gymnax.make` gives a pair of an environment and its parameters."""
    env, params = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if hasattr(env, "step_env"):
        return _from_gymnax(env, env.default_params if params is None else params, limit)
    return _from_brax(env, limit) if all(hasattr(env, name) for name in ("action_size", "reset", "step")) else None


class JaxEnvironment(Plant):
    """Its state is the environment's own and then the observation. It runs in the precision of the user's program."""

    is_twin = True  # Its derivatives say nothing: gymnax stops them, and MJX's solver has none.
    wants_gpu = True

    def __init__(self, reset: Function, step: Function, action_space: Any, horizon: Any, **options: Any) -> None:
        import jax

        self._own_reset = jax.jit(reset)  # So that each is traced once: a physics engine's takes seconds.
        options |= {"observe": _observation, "termination": "neutral"}
        super().__init__(self._settled_reset, jax.jit(step), action_space, horizon, **options)
        self.precision, self.obstacle = Precision.of_host(), None

    def _settled_reset(self, key: Array) -> Any:
        """In the types that a step gives, since a reset may write a float as 0."""
        import jax

        state = self._own_reset(key)
        action = self.actions.decode(np, np.zeros(self.actions.size, self.actions.dtype))
        after, *_ = jax.eval_shape(self.step, state, action, key)
        return jax.tree.map(lambda old, new: old.astype(new.dtype) if old.weak_type else old, state, after)

    def fastest(self, allow_jax: bool = True) -> Task:
        return self

    def facts(self) -> dict[str, Any]:
        return {"its class": self.label, "its time limit": self.horizon} | witness.traced(self)


def _observation(state: Any, key: Array) -> Any:
    """A critic's privileged inputs are left out, since a robot would not have them."""
    seen = state[-1]
    if not isinstance(seen, Mapping):
        return seen
    return {name: part for name, part in seen.items() if not name.startswith("privileged")}


def _from_gymnax(env: Any, params: Any, limit: Any) -> Task:
    params = params if limit is None else params.replace(max_steps_in_episode=limit)
    reset, step = (functools.partial(function, env, params) for function in (_gymnax_reset, _gymnax_step))
    layout = _space(env.action_space(params)), np.asarray(params.max_steps_in_episode).item()
    return JaxEnvironment(reset, step, *layout, dt=_period(params), name=env.name)


def _gymnax_reset(env: Any, params: Any, key: Array) -> Any:
    seen, state = env.reset(key, params)
    return state, 0, seen


def _gymnax_step(env: Any, params: Any, before: Any, action: Any, key: Array) -> Any:
    """`step` hides an episode's last observation behind the next one's first, but it is all that a wrapper has."""
    import jax

    state, time, last_seen = before
    if hasattr(type(env), "step_env"):
        seen, state, reward, done, _ = env.step_env(key, state, action, params)
    else:
        seen, state, reward, done, _ = env.step(key, state, action, params)
        seen = jax.tree.map(functools.partial(jax.numpy.where, done), last_seen, seen)
    return (state, time + 1, seen), reward, jax.numpy.logical_and(done, time + 1 < params.max_steps_in_episode)


def _space(space: Any) -> gymnasium.Space[Any]:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if not hasattr(space, "spaces"):
        low, high = (np.broadcast_to(np.asarray(bound, space.dtype), space.shape) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    if isinstance(space.spaces, Mapping):
        return spaces.Dict([(name, _space(part)) for name, part in space.spaces.items()])
    return spaces.Tuple(map(_space, space.spaces))


def _from_brax(env: Any, limit: Any) -> Task:
    """The wrappers that batch, cut and restart episodes are taken off, since rollouts do all that."""
    config = getattr(env, "_config", {})
    horizon, repeat = getattr(env, "episode_length", config.get("episode_length", _BRAX_HORIZON)), 1
    while type(env).__name__ in _DONE_HERE:
        env, repeat = env.env, repeat * vars(env).get("action_repeat", 1)
    inner = env
    while inner := vars(inner).get("env"):
        if type(inner).__name__ in _DONE_HERE:
            raise SteepestError(f"Leave out the {type(inner).__name__}: Steepest batches and restarts episodes itself.")
    if "Vmap" in type(env).__name__:
        raise SteepestError(f"Leave out the {type(env).__name__}. To randomise a model, draw it in the reset.")
    if config.get("impl", "jax") != "jax":
        raise SteepestError('Load this environment with config_overrides={"impl": "jax"}: only that one is compiled.')
    reset, step = (functools.partial(function, env) for function in (_brax_reset, _brax_step))
    layout = spaces.Box(-1, 1, (env.action_size,)), horizon if limit is None else limit
    plant = JaxEnvironment(reset, step, *layout, dt=_period(env), name=type(getattr(env, "unwrapped", env)).__name__)
    plant.cheap = False
    return held(plant, repeat)


def _brax_reset(env: Any, key: Array) -> Any:
    state = env.reset(key)
    return state, state.obs


def _brax_step(env: Any, before: Any, action: Array, key: Array) -> Any:
    import jax

    state = env.step(jax.tree.map(lambda leaf: leaf, before[0]), action)  # Steps write into a state's dicts.
    return (state, state.obs), state.reward, state.done


def _period(holder: Any) -> float | None:
    """To the digits that float32 holds."""
    dt = getattr(holder, "dt", None)
    return None if dt is None else float(f"{float(dt):.6g}")
