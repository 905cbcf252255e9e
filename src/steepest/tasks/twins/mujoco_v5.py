"""Gymnasium's v5 locomotion tasks on `MujocoTask`. Models and constants come from the live environment."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from steepest.core.trees import Array
from steepest.tasks.mujoco.model import has_hidden_state, python_callbacks
from steepest.tasks.mujoco.simulations import Sim
from steepest.tasks.mujoco.task import MujocoTask

_SLOWEST, _FASTEST = np.array(-10.0), np.array(10.0)  # The planar walkers' observed speeds are clipped to these.


def twin(env: Any, horizon: int) -> MujocoTask | None:
    define = _DEFINITIONS.get(type(env).__module__.rpartition(".")[2])
    task = define(env, horizon) if define and not (python_callbacks() or has_hidden_state(env.model)) else None
    if task:
        task.may_need_memory = False
    return task


def _locomotion(
    env: Any,
    horizon: int,
    *,
    ground_coordinates: int,
    more_inputs: Callable[[Sim], list[Array]] = lambda sim: [sim.qvel],
    healthy: Callable[[Sim], Array] | None = None,
    position: Callable[[Sim], Array] = lambda sim: sim.qpos[:, 0],
    contact_cost: Callable[[Sim], Array] | None = None,
    gaussian_speeds: bool = False,
) -> MujocoTask:
    """What all six share: go forward, spend little, and stay healthy."""
    hidden = ground_coordinates if env._exclude_current_positions_from_observation else 0
    size = env._reset_noise_scale
    # NumPy converts a Python number at every use, which takes as long as the arithmetic.
    pay, wage = np.array(env._forward_reward_weight, float), np.array(getattr(env, "_healthy_reward", 0), float)

    def reset(data: Any, rng: np.random.Generator) -> None:
        data.qpos = env.init_qpos + rng.uniform(-size, size, env.model.nq)
        speeds = size * rng.standard_normal(env.model.nv) if gaussian_speeds else rng.uniform(-size, size, env.model.nv)
        data.qvel = env.init_qvel + speeds

    def reward(sim: Any, action: Array) -> Array:
        total = pay * sim.rate - env._ctrl_cost_weight * np.vecdot(action, action)
        if healthy:
            sim.healthy = healthy(sim)  # Kept for `terminated`, which runs next.
            np.add(total, wage, out=total, where=sim.healthy)
        return total - contact_cost(sim) if contact_cost else total

    return MujocoTask(
        env.model,
        observe=lambda sim: np.concatenate([sim.qpos[:, hidden:], *more_inputs(sim)], axis=1),
        reward=reward,
        terminated=(lambda sim: ~sim.healthy) if healthy and env._terminate_when_unhealthy else None,
        reset=reset,
        track=position,
        dt=env.dt,
        horizon=horizon,
        termination="neutral",
        refresh=False,
    )


def _planar_walker(env: Any, horizon: int) -> MujocoTask:
    """Hopper and Walker2d. Only Hopper limits the rest of its state."""
    low, high = np.full((2, env.model.nq + env.model.nv - 1), [[-np.inf], [np.inf]])
    low[1:], high[1:] = getattr(env, "_healthy_state_range", (-np.inf, np.inf))
    ranges = np.array([env._healthy_z_range, env._healthy_angle_range])
    low[:2], high[:2] = np.maximum(low[:2], ranges[:, 0]), np.minimum(high[:2], ranges[:, 1])

    def healthy(sim: Sim) -> Array:
        state = np.concatenate([sim.qpos[:, 1:], sim.qvel], axis=1)
        return np.logical_and.reduce((low < state) & (state < high), axis=1)

    def speeds(sim: Sim) -> list[Array]:
        return [np.minimum(np.maximum(sim.qvel, _SLOWEST), _FASTEST)]

    return _locomotion(env, horizon, ground_coordinates=1, more_inputs=speeds, healthy=healthy)


def _ant(env: Any, horizon: int) -> MujocoTask:
    lowest, highest = env._healthy_z_range

    def forces(sim: Sim) -> Array:
        return _rows(sim.cfrc_ext.clip(*env._contact_force_range))

    return _locomotion(
        env,
        horizon,
        ground_coordinates=2,
        more_inputs=lambda sim: [sim.qvel] + [forces(sim)[:, 6:]] * env._include_cfrc_ext_in_observation,
        healthy=lambda sim: (lowest <= sim.qpos[:, 2]) & (sim.qpos[:, 2] <= highest),
        position=lambda sim: sim.body(env._main_body).xpos[:, 0],
        contact_cost=lambda sim: env._contact_cost_weight * np.square(forces(sim)).sum(axis=1),
        gaussian_speeds=True,
    )


def _humanoid(env: Any, horizon: int) -> MujocoTask:
    lowest, highest = env._healthy_z_range
    mass_share = env.model.body_mass / env.model.body_mass.sum()
    first_rows = {"cinert": 1, "cvel": 1, "qfrc_actuator": 6, "cfrc_ext": 1}
    observed = {name: row for name, row in first_rows.items() if getattr(env, f"_include_{name}_in_observation")}

    def contact_cost(sim: Sim) -> Array:
        cost = env._contact_cost_weight * np.square(_rows(sim.cfrc_ext)).sum(axis=1)
        return np.clip(cost, *env._contact_cost_range)

    return _locomotion(
        env,
        horizon,
        ground_coordinates=2,
        more_inputs=lambda sim: [
            sim.qvel,
            *(_rows(getattr(sim, name)[:, row:]) for name, row in observed.items()),
        ],
        healthy=lambda sim: (lowest < sim.qpos[:, 2]) & (sim.qpos[:, 2] < highest),
        position=lambda sim: (sim.xipos[:, :, 0] * mass_share).sum(axis=1),
        contact_cost=contact_cost,
    )


def _rows(array: Array) -> Array:
    return array.reshape(len(array), -1)


_DEFINITIONS: dict[str, Callable[[Any, int], MujocoTask]] = {
    "swimmer_v5": functools.partial(_locomotion, ground_coordinates=2),
    "half_cheetah_v5": functools.partial(_locomotion, ground_coordinates=1, gaussian_speeds=True),
    "hopper_v5": _planar_walker,
    "walker2d_v5": _planar_walker,
    "ant_v5": _ant,
    "humanoid_v5": _humanoid,
}
