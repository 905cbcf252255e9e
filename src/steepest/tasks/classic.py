"""Gymnasium's five classic-control tasks as plants. Constants come from the live environment."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from steepest import seeds
from steepest.tasks.integration import runge_kutta
from steepest.tasks.plant import Plant, StepFunction
from steepest.trees import Array

# The range of starting states, the step, and the observation of a state.
Definition: TypeAlias = tuple[list[float], list[float], StepFunction, Callable[[Array], Array]]


def twin(env: Any, horizon: int) -> Plant | None:
    define = _DEFINITIONS.get(type(env).__name__)
    definition = define(env) if define else None
    if definition is None:
        return None
    low, high, step, observe = definition

    def reset(key: Array) -> Array:
        seed = key[0].astype(jnp.uint64) << 32 | key[1]
        return np.array(low) + np.subtract(high, low) * seeds.uniform(jnp, seed, len(low))

    def observe_rounded(state: Array, key: Array) -> Array:
        return observe(state).astype(jnp.float32)

    plant = Plant(reset, step, env.action_space, horizon, observe_rounded, termination="neutral")
    # Both are known, and finding them by tracing would delay a run that lasts about a second.
    plant.observation_space, plant.traceable = env.observation_space, True
    return plant


def _cart_pole(env: Any) -> Definition | None:
    def step(state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        x, speed, angle, spin = state
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = ((2 * action - 1) * env.force_mag + env.polemass_length * spin**2 * sin) / env.total_mass
        arm = env.length * (4 / 3 - env.masspole * cos**2 / env.total_mass)
        angular = (env.gravity * sin - cos * push) / arm
        linear = push - env.polemass_length * angular * cos / env.total_mass
        x, angle = x + env.tau * speed, angle + env.tau * spin
        fell = (jnp.abs(x) > env.x_threshold) | (jnp.abs(angle) > env.theta_threshold_radians)
        reward = -1.0 * fell if env._sutton_barto_reward else 1.0
        return jnp.stack([x, speed + env.tau * linear, angle, spin + env.tau * angular]), reward, fell

    if env.kinematics_integrator != "euler":
        return None
    return [-0.05] * 4, [0.05] * 4, step, jnp.asarray


def _pendulum(env: Any) -> Definition:
    def step(state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        angle, spin = state
        torque = jnp.clip(action[0], -env.max_torque, env.max_torque)
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin += env.dt * (1.5 * env.g / env.l * jnp.sin(angle) + 3 * torque / (env.m * env.l**2))
        spin = jnp.clip(spin, -env.max_speed, env.max_speed)
        return jnp.stack([angle + env.dt * spin, spin]), -cost, False

    return [-np.pi, -1], [np.pi, 1], step, lambda s: jnp.stack([jnp.cos(s[0]), jnp.sin(s[0]), s[1]])


def _acrobot(env: Any) -> Definition | None:
    m1, m2, inertia, g = env.LINK_MASS_1, env.LINK_MASS_2, env.LINK_MOI, 9.8
    length, c1, c2 = env.LINK_LENGTH_1, env.LINK_COM_POS_1, env.LINK_COM_POS_2
    coupling, elbow_inertia = m2 * length * c2, m2 * c2**2 + inertia

    def rates(state: Array, torque: Array) -> Array:
        """Solves M(q) q'' = torque - bias for the two links."""
        q1, q2, v1, v2 = state
        cos, sin = coupling * jnp.cos(q2), coupling * jnp.sin(q2)
        m11, m12 = m1 * c1**2 + m2 * length**2 + inertia + elbow_inertia + 2 * cos, elbow_inertia + cos
        weight2 = m2 * c2 * g * jnp.sin(q1 + q2)
        bias1 = (m1 * c1 + m2 * length) * g * jnp.sin(q1) + weight2 - sin * v2 * (v2 + 2 * v1)
        a2 = (torque + m12 / m11 * bias1 - sin * v1**2 - weight2) / (elbow_inertia - m12**2 / m11)
        return jnp.stack([v1, v2, -(m12 * a2 + bias1) / m11, a2])

    def step(state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        torque = jnp.asarray(env.AVAIL_TORQUE)[action]
        state = runge_kutta(lambda at: {"": rates(at, torque)}, state, env.dt)
        limit = np.array([env.MAX_VEL_1, env.MAX_VEL_2])
        state = jnp.concatenate([_wrapped(state[:2]), jnp.clip(state[2:], -limit, limit)])
        up = -jnp.cos(state[0]) - jnp.cos(state[0] + state[1]) > 1
        return state, up - 1.0, up

    def observe(s: Array) -> Array:
        return jnp.stack([jnp.cos(s[0]), jnp.sin(s[0]), jnp.cos(s[1]), jnp.sin(s[1]), s[2], s[3]])

    if env.torque_noise_max > 0 or env.book_or_nips != "book":
        return None
    return [-0.1] * 4, [0.1] * 4, step, observe


def _drive(env: Any, state: Array, push: Array, gravity: float) -> tuple[Array, Array]:
    speed = jnp.clip(state[1] + (push - gravity * jnp.cos(3 * state[0])), -env.max_speed, env.max_speed)
    x = jnp.clip(state[0] + speed, env.min_position, env.max_position)
    speed = jnp.where((x == env.min_position) & (speed < 0), 0.0, speed)
    return jnp.stack([x, speed]), (x >= env.goal_position) & (speed >= env.goal_velocity)


def _mountain_car(env: Any) -> Definition:
    def step(state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        state, arrived = _drive(env, state, (action - 1) * env.force, env.gravity)
        return state, -1.0, arrived

    return [-0.6, 0], [-0.4, 0], step, jnp.asarray


def _continuous_mountain_car(env: Any) -> Definition:
    def step(state: Array, action: Array, key: Array) -> tuple[Array, Array, Array]:
        push = env.power * jnp.clip(action[0], env.min_action, env.max_action)
        state, arrived = _drive(env, state, push, 0.0025)
        return state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived

    return [-0.6, 0], [-0.4, 0], step, jnp.asarray


def _wrapped(angle: Array) -> Array:
    return angle - 2 * np.pi * jnp.round(angle / (2 * np.pi))


_DEFINITIONS: dict[str, Callable[[Any], Definition | None]] = {
    "CartPoleEnv": _cart_pole,
    "PendulumEnv": _pendulum,
    "AcrobotEnv": _acrobot,
    "MountainCarEnv": _mountain_car,
    "Continuous_MountainCarEnv": _continuous_mountain_car,
}
