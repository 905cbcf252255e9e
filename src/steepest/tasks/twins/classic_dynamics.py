"""The dynamics of Gymnasium's five classic-control tasks. Constants come from the live environment.

States and actions have their components first, so the same code steps one JAX episode or `[size, N]` in NumPy.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from steepest.core.trees import Array, Namespace
from steepest.tasks.plant.integration import runge_kutta

# The range of starting states, the step, and the observation of a state.
Definition: TypeAlias = tuple[
    list[float],
    list[float],
    Callable[[Namespace, Array, Array], tuple[Array, Array, Array]],
    Callable[[Namespace, Array], Array],
]


def _cart_pole(env: Any) -> Definition | None:
    def step(xp: Namespace, state: Array, action: Array) -> tuple[Array, Array, Array]:
        x, speed, angle, spin = state
        sin, cos = xp.sin(angle), xp.cos(angle)
        push = ((2 * action - 1) * env.force_mag + env.polemass_length * spin**2 * sin) / env.total_mass
        arm = env.length * (4 / 3 - env.masspole * cos**2 / env.total_mass)
        angular = (env.gravity * sin - cos * push) / arm
        linear = push - env.polemass_length * angular * cos / env.total_mass
        x, angle = x + env.tau * speed, angle + env.tau * spin
        fell = (xp.abs(x) > env.x_threshold) | (xp.abs(angle) > env.theta_threshold_radians)
        reward = -1.0 * fell if env._sutton_barto_reward else 1.0
        return xp.array([x, speed + env.tau * linear, angle, spin + env.tau * angular]), reward, fell

    if env.kinematics_integrator != "euler":
        return None
    return [-0.05] * 4, [0.05] * 4, step, _whole_state


def _pendulum(env: Any) -> Definition:
    def step(xp: Namespace, state: Array, action: Array) -> tuple[Array, Array, Array]:
        angle, spin = state
        torque = xp.clip(action[0], -env.max_torque, env.max_torque)
        cost = _wrapped(xp, angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = spin + env.dt * (1.5 * env.g / env.l * xp.sin(angle) + 3 * torque / (env.m * env.l**2))
        spin = xp.clip(spin, -env.max_speed, env.max_speed)
        return xp.array([angle + env.dt * spin, spin]), -cost, False

    return [-np.pi, -1], [np.pi, 1], step, lambda xp, s: xp.array([xp.cos(s[0]), xp.sin(s[0]), s[1]])


def _acrobot(env: Any) -> Definition | None:
    m1, m2, inertia, g = env.LINK_MASS_1, env.LINK_MASS_2, env.LINK_MOI, 9.8
    length, c1, c2 = env.LINK_LENGTH_1, env.LINK_COM_POS_1, env.LINK_COM_POS_2
    coupling, elbow_inertia = m2 * length * c2, m2 * c2**2 + inertia

    def rates(xp: Namespace, state: Array, torque: Array) -> Array:
        """Solves M(q) q'' = torque - bias for the two links."""
        q1, q2, v1, v2 = state
        cos, sin = coupling * xp.cos(q2), coupling * xp.sin(q2)
        m11, m12 = m1 * c1**2 + m2 * length**2 + inertia + elbow_inertia + 2 * cos, elbow_inertia + cos
        weight2 = m2 * c2 * g * xp.sin(q1 + q2)
        bias1 = (m1 * c1 + m2 * length) * g * xp.sin(q1) + weight2 - sin * v2 * (v2 + 2 * v1)
        a2 = (torque + m12 / m11 * bias1 - sin * v1**2 - weight2) / (elbow_inertia - m12**2 / m11)
        return xp.array([v1, v2, -(m12 * a2 + bias1) / m11, a2])

    def step(xp: Namespace, state: Array, action: Array) -> tuple[Array, Array, Array]:
        torque = xp.asarray(env.AVAIL_TORQUE)[action]
        state = runge_kutta(lambda at: {"": rates(xp, at, torque)}, state, env.dt)
        q1, q2 = _wrapped(xp, state[:2])
        v1, v2 = xp.clip(state[2], -env.MAX_VEL_1, env.MAX_VEL_1), xp.clip(state[3], -env.MAX_VEL_2, env.MAX_VEL_2)
        up = -xp.cos(q1) - xp.cos(q1 + q2) > 1
        return xp.array([q1, q2, v1, v2]), up - 1.0, up

    def observe(xp: Namespace, s: Array) -> Array:
        return xp.array([xp.cos(s[0]), xp.sin(s[0]), xp.cos(s[1]), xp.sin(s[1]), s[2], s[3]])

    if env.torque_noise_max > 0 or env.book_or_nips != "book":
        return None
    return [-0.1] * 4, [0.1] * 4, step, observe


def _drive(xp: Namespace, env: Any, state: Array, push: Array, gravity: float) -> tuple[Array, Array]:
    speed = xp.clip(state[1] + (push - gravity * xp.cos(3 * state[0])), -env.max_speed, env.max_speed)
    x = xp.clip(state[0] + speed, env.min_position, env.max_position)
    speed = xp.where((x == env.min_position) & (speed < 0), 0.0, speed)
    return xp.array([x, speed]), (x >= env.goal_position) & (speed >= env.goal_velocity)


def _mountain_car(env: Any) -> Definition:
    def step(xp: Namespace, state: Array, action: Array) -> tuple[Array, Array, Array]:
        state, arrived = _drive(xp, env, state, (action - 1) * env.force, env.gravity)
        return state, -1.0, arrived

    return [-0.6, 0], [-0.4, 0], step, _whole_state


def _continuous_mountain_car(env: Any) -> Definition:
    def step(xp: Namespace, state: Array, action: Array) -> tuple[Array, Array, Array]:
        push = env.power * xp.clip(action[0], env.min_action, env.max_action)
        state, arrived = _drive(xp, env, state, push, 0.0025)
        return state, 100.0 * arrived - 0.1 * action[0] ** 2, arrived

    return [-0.6, 0], [-0.4, 0], step, _whole_state


def _whole_state(xp: Namespace, state: Array) -> Array:
    return state


def _wrapped(xp: Namespace, angle: Array) -> Array:
    return angle - 2 * np.pi * xp.round(angle / (2 * np.pi))


DEFINITIONS: dict[str, Callable[[Any], Definition | None]] = {
    "CartPoleEnv": _cart_pole,
    "PendulumEnv": _pendulum,
    "AcrobotEnv": _acrobot,
    "MountainCarEnv": _mountain_car,
    "Continuous_MountainCarEnv": _continuous_mountain_car,
}
