"""The deterministic policy gradient: ∇J = E[∇ₐQ(s, π(s)) ∇π(s)], with Q fitted to recent experience.

The score function learns one number about an action from each step. A fitted Q gives a slope in every
direction of the action, and old steps still teach it, so far fewer steps are needed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steepest import seeds
from steepest.batch import Batch, Moments
from steepest.estimators import critic, returns
from steepest.estimators.critic import Layers, Trained
from steepest.methods.learner import Info, Learner, rows
from steepest.methods.pathwise_settings import DPG
from steepest.policy import normaliser
from steepest.policy.network import Weights
from steepest.trees import Array

_MEMORY_BYTES = 256 * 2**20
_VALUE_SIZE = 10.0  # Rewards are scaled so that values are about this large.
_CRITIC_STEPS = 2  # For each step of the policy.


class Experience(NamedTuple):
    """Rows of n-step transitions. Inputs are stored less `State.origin`, so float32 holds them."""

    inputs: Array
    later_inputs: Array
    action: Array
    reward: Array
    discount: Array
    age: Array
    later_age: Array


class State(NamedTuple):
    weights: Weights
    averaged: Array
    policy_adam: object
    q: Trained
    slow_q: Layers
    moments: Moments
    reward_power: Array  # The mean squared reward.
    origin: Array
    memory: Experience
    steps: Array


class Pathwise(Learner[DPG]):
    off_policy = True

    def initial(self, rng: np.random.Generator, start: Weights) -> State:
        settings, inputs, actions = self.settings, self.network.input_size, self.network.actions.size
        capacity = max(min(settings.memory, _MEMORY_BYTES // (4 * (2 * inputs + actions))), 2 * settings.batch)
        shapes = [(inputs,), (inputs,), (actions,), (), (), (), ()]
        memory = Experience._make(np.zeros((capacity, *shape), np.float32) for shape in shapes)
        q = critic.initial_layers(rng, inputs + self.finite_horizon + actions, settings.critic_width)
        return State(
            start._replace(spread=np.full(actions, settings.initial_std, np.float32)),
            start.params,
            critic.untrained(start.params).adam,
            critic.untrained(q),
            q,
            normaliser.empty(inputs),
            np.zeros(()),
            np.zeros(inputs),
            memory,
            np.zeros((), int),
        )

    def delivered(self, state: State) -> Weights:
        return state.weights._replace(params=state.averaged)

    def noise(self, rng: np.random.Generator, steps: int, slots: int) -> Array:
        noise, kept = super().noise(rng, steps, slots), self.settings.correlation
        for t in range(1, steps):
            noise[t] = kept * noise[t - 1] + (1 - kept**2) ** 0.5 * noise[t]
        return noise

    def update(self, state: State, batch: Batch, seed: Array, progress: Array) -> tuple[State, Info]:
        settings, fresh = self.settings, batch.reward.size
        power = jnp.mean(batch.reward**2)
        batch, moments = self.prepare(batch, state.moments)
        state = self._remember(state._replace(weights=self.follow(state.weights, moments), moments=moments), batch)
        power = jnp.where(state.reward_power > 0, jnp.minimum(power, 1e4 * state.reward_power), power)
        state = state._replace(reward_power=state.reward_power + (power - state.reward_power) * fresh / state.steps)
        state, loss = self._learn(
            state, seed, rounds=max(settings.replays * fresh // settings.minibatch // _CRITIC_STEPS, 1)
        )
        fading = jnp.exp(-state.steps / settings.explore)
        std = (settings.final_std + (settings.initial_std - settings.final_std) * fading).astype(jnp.float32)
        rate = jnp.minimum(fresh / jnp.minimum(settings.average, state.steps / 8), 1).astype(jnp.float32)
        return state._replace(
            weights=state.weights._replace(spread=jnp.full_like(state.weights.spread, std)),
            averaged=state.averaged + rate * (state.weights.params - state.averaged),
        ), {"std": std, "critic_loss": loss}

    def _remember(self, state: State, batch: Batch) -> State:
        origin = jnp.where(state.steps > 0, state.origin, state.moments.mean)
        reward, discount, until = returns.n_step(batch, self.gamma, self.settings.lookahead)
        later = (until, jnp.arange(until.shape[1])[None])
        new = Experience(
            batch.observation - origin[None, None],
            batch.next_observation[later] - origin[None, None],
            self._limit(batch.action),
            reward,
            discount,
            batch.age,
            batch.age[later] + 1,
        )
        places = (state.steps + jnp.arange(reward.size)) % len(state.memory.reward)
        memory = jax.tree.map(lambda old, add: old.at[places].set(rows(add).astype(old.dtype)), state.memory, new)
        return state._replace(origin=origin, memory=memory, steps=state.steps + reward.size)

    def _learn(self, state: State, seed: Array, rounds: int) -> tuple[State, Array]:
        settings, network, size = self.settings, self.network, self.settings.minibatch
        future = min(1 / (1 - self.gamma), self.horizon) if self.gamma < 1 else self.horizon
        reward_gain = _VALUE_SIZE / future * jnp.where(state.reward_power > 0, state.reward_power, 1) ** -0.5
        anneal = ((1 + state.steps / settings.anneal) ** -0.5).astype(jnp.float32)
        capacity = len(state.memory.reward)
        draws = seeds.uniform(jnp, seeds.derive(seed, np.uint64(0)), rounds * _CRITIC_STEPS * size)
        ago = (jnp.minimum(state.steps, capacity) * (1 - draws.astype(jnp.float32) ** (1 / settings.recency))).astype(
            int
        )
        drawn = jax.tree.map(
            lambda field: field[(state.steps - 1 - jnp.minimum(ago, state.steps - 1)) % capacity],
            state.memory,
        )
        jitter = seeds.normal(jnp, seeds.derive(seed, np.uint64(1)), size * network.actions.size)
        jitter = settings.smoothing * jitter.reshape(size, -1).astype(jnp.float32)

        def views(stored: Array, age: Array) -> tuple[Array, Array]:
            """The inputs as the policy and the critic each see them."""
            raw = stored + state.origin[None]
            x = network.normalise(jnp, raw, state.weights.centre[None], state.weights.gain[None])
            shared = self.adapts and network.hidden and not self.finite_horizon
            return x, x if shared else self.critic_inputs(raw, age, state.moments)

        def value(q: Layers, x: Array, action: Array) -> Array:
            return critic.forward(q, jnp.concatenate([x, action], axis=1))

        def output(params: Array, x: Array) -> Array:
            return network.forward(jnp, network.layers(params), x)

        def policy_loss(params: Array, q: Layers, now: tuple[Array, Array]) -> Array:
            u = output(params, now[0])
            legal = jax.lax.stop_gradient(self._limit(u))
            # The slope at a bound still reaches an output beyond it, and a penalty holds it near.
            worth = value(q, now[1], u + jax.lax.stop_gradient(legal - u) + jitter).mean()
            return _VALUE_SIZE / future * jnp.mean(settings.effort * u**2 + 2.0 * (u - legal) ** 2) - worth

        def one_round(carry: tuple[Trained, Trained, Layers], data: tuple[Array, ...]) -> tuple[object, Array]:
            policy, q, slow_q = carry
            now, later, action, reward, discount = data
            flat = jax.tree.map(rows, later)
            chosen = self._limit(self._limit(output(policy.params, flat[0])) + jnp.tile(jitter, (_CRITIC_STEPS, 1)))
            targets = reward + discount * value(slow_q, flat[1], chosen).reshape(reward.shape)

            def fit(q: Trained, sample: tuple[Array, Array, Array]) -> tuple[Trained, Array]:
                x, taken, target = sample
                loss, slope = jax.value_and_grad(lambda at: jnp.mean((value(at, x, taken) - target) ** 2))(q.params)
                return critic.descend(q, slope, anneal * settings.critic_step_size, settings.weight_decay), loss

            q, losses = jax.lax.scan(fit, q, (now[1], action, targets))
            slope = jax.grad(policy_loss)(policy.params, q.params, (now[0][0], now[1][0]))
            policy = critic.descend(policy, slope, anneal * settings.step_size, settings.weight_decay)
            slow_q = jax.tree.map(lambda slow, fast: slow + settings.tracking * (fast - slow), slow_q, q.params)
            return (policy, q, slow_q), losses

        reward = jnp.clip(drawn.reward * reward_gain, -100 * _VALUE_SIZE, 100 * _VALUE_SIZE).astype(jnp.float32)
        data = (
            views(drawn.inputs, drawn.age),
            views(drawn.later_inputs, drawn.later_age),
            drawn.action,
            reward,
            drawn.discount,
        )
        data = jax.tree.map(lambda field: field.reshape(rounds, _CRITIC_STEPS, size, *field.shape[1:]), data)
        carry = (Trained(state.weights.params, state.policy_adam), state.q, state.slow_q)
        (policy, q, slow_q), losses = jax.lax.scan(one_round, carry, data)
        weights = state.weights._replace(params=policy.params)
        return state._replace(weights=weights, policy_adam=policy.adam, q=q, slow_q=slow_q), losses.mean()

    def _limit(self, outputs: Array) -> Array:
        """Clip to the action's bounds, in the network's units."""
        offset, scale, low, high = (row[0].astype(float) for row in self.network.units)
        low, high = (((bound - offset) / np.where(scale > 0, scale, 1)).astype(np.float32) for bound in (low, high))
        return jnp.clip(outputs, jnp.broadcast_to(low, outputs.shape), jnp.broadcast_to(high, outputs.shape))
