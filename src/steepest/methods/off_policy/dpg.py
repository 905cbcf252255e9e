"""The deterministic policy gradient: ∇J = E[∇ₐQ(s, π(s)) ∇π(s)], with Q fitted to recent experience.

The score function learns one number about an action from each step. A fitted Q gives a slope in every
direction of the action, and old steps still teach it, so far fewer steps are needed.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core import seeds
from steepest.core.batch import Batch, Moments
from steepest.core.trees import Array
from steepest.estimators import action_value, critic, replay, whitening
from steepest.estimators.critic import Layers, Trained
from steepest.methods.learner import Info, Learner, rows
from steepest.methods.off_policy.settings import DPG
from steepest.policy import normaliser
from steepest.policy.actors.base import Weights

_TYPICAL_VALUE = 10.0  # Of earning a typical reward for ever.
_CRITIC_STEPS = 2  # For each step of the policy.
_OVERSHOOT_PENALTY = 5.0
_EVEN = 3.0  # Up to this ratio of mean square to squared mean, rewards count as steady.
_DARING_UNTIL, _NEUTRAL_AT, _CAUTIOUS_FROM = 10_000, 40_000, 100_000  # Steps.
_WHITENING_ROUNDS = 4  # The inputs of this many rounds measure what is to be whitened.


class Networks(NamedTuple):
    policy: Trained
    q: Trained
    slow_q: Layers


class Scale(NamedTuple):
    """Of recent rewards."""

    mean: Array
    mean_square: Array
    largest: Array
    endings: Array  # The share of steps that terminate.

    @property
    def unevenness(self) -> Array:
        return self.mean_square / (self.mean**2 + 1e-30)


class State(NamedTuple):
    networks: Networks
    delivered: Weights  # The policy averaged over recent updates, with the normaliser and the noise.
    moments: Moments
    scale: Scale
    memory: replay.Replay


class View(NamedTuple):
    """The same inputs, as each network sees them."""

    policy: Array
    q: Array


class Minibatches(NamedTuple):
    now: View
    later: View
    action: Array
    reward: Array
    discount: Array


class DeterministicGradient(Learner[DPG]):
    off_policy = True

    def initial(self, rng: np.random.Generator, start: Weights) -> State:
        settings, inputs, actions = self.settings, self.network.input_size, self.network.actions.size
        q = action_value.initial(rng, inputs + self.finite_horizon + actions, settings.critic_width)
        return State(
            Networks(critic.untrained(start.params), critic.untrained(q), q),
            start._replace(spread=np.full(actions, settings.initial_std, np.float32)),
            normaliser.empty(inputs),
            Scale(*np.zeros(4)),
            replay.empty(settings.memory, settings.batch, inputs, actions),
        )

    def acting(self, state: State) -> Weights:
        return state.delivered._replace(params=state.networks.policy.params)

    def delivered(self, state: State) -> Weights:
        return state.delivered

    def noise(self, rng: np.random.Generator, steps: int, slots: int) -> Array:
        noise, kept = super().noise(rng, steps, slots), self.settings.correlation
        for t in range(1, steps):
            noise[t] = kept * noise[t - 1] + (1 - kept**2) ** 0.5 * noise[t]
        return noise

    def update(self, state: State, batch: Batch, seed: Array, progress: Array) -> tuple[State, Info]:
        settings, fresh = self.settings, batch.reward.size
        charged, moments = self.prepare(batch, state.moments)
        taken = charged._replace(action=self._limit(charged.action))
        steps = (state.memory.added + fresh).astype(jnp.float32)
        scale = _rescale(state.scale, batch, charged.reward, jnp.minimum(2 * fresh / steps, 1))
        gamma, future = self.discount(scale)
        memory = replay.add(state.memory, taken, gamma, settings.lookahead)
        state = State(state.networks, self._renormalised(state, charged, moments), moments, scale, memory)

        draws = seeds.normal(jnp, seeds.derive(seed, np.uint64(0)), settings.minibatch * self.network.actions.size)
        jitter = settings.smoothing * draws.reshape(settings.minibatch, -1).astype(jnp.float32)
        slowing = 1 / (1 + steps / settings.anneal)
        replayed = self._replayed(state, seeds.derive(seed, np.uint64(1)), fresh)
        sample = replayed.now.policy[:_WHITENING_ROUNDS].reshape(-1, self.network.input_size)
        factors = whitening.factors(self.network, state.networks.policy.params, sample) if settings.whiten else None
        learn = functools.partial(self._learn, jitter=jitter, slowing=slowing, future=future, factors=factors)
        networks, losses = jax.lax.scan(learn, state.networks, replayed)
        sound = jnp.isfinite(losses).all() & jnp.isfinite(networks.policy.params).all()
        networks = jax.tree.map(lambda new, old: jnp.where(sound, new, old), networks, state.networks)

        std = settings.final_std + (settings.initial_std - settings.final_std) * jnp.exp(-steps / settings.explore)
        std *= jnp.sqrt(slowing)
        rate = jnp.minimum(fresh / jnp.minimum(settings.average, steps / 6), 1)
        averaged = state.delivered.params + rate * (networks.policy.params - state.delivered.params)
        delivered = state.delivered._replace(params=averaged, spread=jnp.full_like(state.delivered.spread, std))
        return state._replace(networks=networks, delivered=delivered), {
            "std": std,
            "gamma": gamma,
            "critic_loss": losses.mean(),
        }

    def _renormalised(self, state: State, batch: Batch, moments: Moments) -> Weights:
        followed = self.follow(state.delivered, moments)
        if not self.settings.normalise:
            return followed
        gain = normaliser.tempered_gain(jnp, state.delivered.gain, state.moments, moments, rows(batch.observation))
        return followed._replace(gain=gain)

    def _replayed(self, state: State, seed: Array, fresh: int) -> Minibatches:
        """Everything that one update learns from, as `[rounds, critic steps, minibatch, ...]`."""
        settings, weights = self.settings, state.delivered
        rounds = max(settings.replays * fresh // (_CRITIC_STEPS * settings.minibatch), 1)
        shape = (rounds, _CRITIC_STEPS, settings.minibatch)
        drawn, origin = replay.draw(state.memory, seed, int(np.prod(shape)), settings.recency), state.memory.origin

        def view(inputs: Array, age: Array) -> View:
            centre, gain = (row[None].astype(jnp.float32) for row in (weights.centre - origin, weights.gain))
            x = self.network.normalise(jnp, inputs, centre, gain)
            alike = self.settings.normalise and not self.network.is_linear and not self.finite_horizon
            return View(x, x if alike else self.critic_inputs(inputs + origin[None], age, state.moments))

        gamma, future = self.discount(state.scale)
        usual = jnp.sqrt(state.scale.mean_square) * future / _TYPICAL_VALUE
        unit = jnp.maximum(usual, 1.2 * state.scale.largest / action_value.REACH)
        reward = drawn.reward - (1 - drawn.goes_on) * future * self.ending_charge(state.scale, state.memory.added)
        reward = (reward / jnp.where(unit > 0, unit, 1)).astype(jnp.float32)
        now, later = view(drawn.inputs, drawn.age), view(drawn.later_inputs, drawn.later_age)
        replayed: Minibatches = jax.tree.map(
            lambda field: field.reshape(*shape, *field.shape[1:]),
            Minibatches(
                now,
                later,
                drawn.action,
                reward,
                drawn.goes_on * gamma.astype(jnp.float32) ** (drawn.later_age - drawn.age),
            ),
        )
        return replayed

    def _learn(
        self, networks: Networks, replayed: Minibatches, jitter: Array, slowing: Array, future: Array, factors: Any
    ) -> tuple[Networks, Array]:
        """A few steps of Q toward its targets, then one of the policy up Q's slope."""
        settings, (policy, q, slow_q) = self.settings, networks
        chosen = self._limit(self._outputs(policy.params, rows(replayed.later.policy)))
        chosen = self._limit(chosen + jnp.tile(jitter, (_CRITIC_STEPS, 1)))
        later = action_value.value(slow_q, rows(replayed.later.q), chosen).reshape(replayed.reward.shape)

        def fit(q: Trained, sample: tuple[Array, Array, Array]) -> tuple[Trained, Array]:
            loss, slope = jax.value_and_grad(action_value.loss)(q.params, *sample)
            return critic.descend(q, slope, slowing * settings.critic_step_size), loss

        q, losses = jax.lax.scan(fit, q, (replayed.now.q, replayed.action, replayed.reward + replayed.discount * later))
        now = View._make(x[0] for x in replayed.now)
        slope = jax.grad(self._policy_loss)(policy.params, q.params, now, jitter, future)
        back = None
        if factors:
            slope = whitening.apply(self.network, factors, slope)
            back = functools.partial(whitening.apply, self.network, factors, back=True)
        policy = critic.descend(policy, slope, slowing * settings.step_size, back)
        slow_q = jax.tree.map(lambda slow, fast: slow + settings.tracking * (fast - slow), slow_q, q.params)
        return Networks(policy, q, slow_q), losses

    def _policy_loss(self, params: Array, q: Layers, now: View, jitter: Array, future: Array) -> Array:
        outputs = self._outputs(params, now.policy)
        legal = jax.lax.stop_gradient(self._limit(outputs))
        # The slope at a bound still reaches an output beyond it, and a penalty holds that output near.
        worth = action_value.value(q, now.q, outputs + jax.lax.stop_gradient(legal - outputs) + jitter)
        penalty = self.settings.effort * outputs**2 + _OVERSHOOT_PENALTY * (outputs - legal) ** 2
        return _TYPICAL_VALUE / future * penalty.mean() - worth.mean()

    def discount(self, scale: Scale) -> tuple[Array, Array]:
        """γ, and the number of steps that it looks ahead.

        The view lengthens in two cases. Where episodes end early, it has to see an ending coming. Where rewards
        mostly cancel or are rare, a short one mistakes their swings for progress.
        """
        settings = self.settings
        usual = 1 / (1 - settings.gamma) if settings.gamma < 1 else self.horizon
        if not settings.longest_view:
            return jnp.asarray(settings.gamma), jnp.float32(min(usual, self.horizon))
        longer = jnp.maximum(scale.unevenness / _EVEN, jnp.where(scale.endings > 0, settings.ending_view, 1))
        future = jnp.minimum(usual * longer, max(settings.longest_view, usual))
        return 1 - 1 / future, future.astype(jnp.float32)

    def ending_charge(self, scale: Scale, steps: Array) -> Array:
        """What an early ending is made to cost, for each step of the view, where steps pay steadily.

        Pay for surviving teaches a young policy to stand still, so at first an ending refunds some of it. Later it
        costs extra, as it loses more steps than the discount sees. Where rewards are uneven, an ending may be the goal.
        """
        if self.finite_horizon:
            return jnp.zeros(())
        stages = np.array([_DARING_UNTIL, _NEUTRAL_AT, _CAUTIOUS_FROM], float)
        share = jnp.interp(steps, stages, np.array([-self.settings.daring, 0, self.settings.caution], float))
        return share * jnp.maximum(scale.mean, 0) * _EVEN / jnp.maximum(scale.unevenness, _EVEN)

    def _outputs(self, params: Array, x: Array) -> Any:
        return self.network.forward(jnp, self.network.layers(params), x)

    def _limit(self, outputs: Array) -> Array:
        """Clip to the action's bounds, in the network's units."""
        offset, scale, *bounds = (row.astype(float) for row in self.network.units)
        shape = (1,) * (outputs.ndim - 1) + (-1,)
        low, high = (((bound - offset) / np.where(scale > 0, scale, 1)).reshape(shape) for bound in bounds)
        return jnp.clip(outputs, low.astype(np.float32), high.astype(np.float32))


def _rescale(scale: Scale, batch: Batch, charged: Array, rate: Array) -> Scale:
    """A simulation that is blowing up can raise the scale only so far in one batch."""
    ceiling = jnp.where(scale.largest > 0, 30 * scale.largest, jnp.inf)
    rewards = jnp.clip(batch.reward, -ceiling, ceiling)
    return Scale(
        scale.mean + rate * (rewards.mean() - scale.mean),
        scale.mean_square + rate * (jnp.mean(rewards**2) - scale.mean_square),
        jnp.maximum((1 - rate) * scale.largest, jnp.minimum(jnp.abs(charged).max(), ceiling)),
        scale.endings + rate * (batch.terminated.mean() - scale.endings),
    )
