"""The deterministic policy gradient: ∇J = E[∇ₐQ(s, π(s)) ∇π(s)], with Q fitted to recent experience.

The score function learns one number about an action from each step. A fitted Q gives a slope in every
direction of the action, and old steps still teach it, so far fewer steps are needed.

Where episodes never end early, the policy in training is a Gaussian whose width depends on the state. It maximises Q
within a budget for its mean KL divergence from a unit Gaussian, so it explores widely wherever that costs little, and
its mean is delivered. Where they do, such a mean falls too often. So from the first ending the noise is even, and the
mean itself must bear a fixed disturbance.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core import seeds
from steepest.core.batch import Batch, Moments
from steepest.core.trees import Array, Namespace
from steepest.estimators import action_value, critic, replay, whitening
from steepest.estimators.critic import Layers, Trained
from steepest.methods.learner import Info, Learner, rows
from steepest.methods.off_policy.explorer import Explorer, evened, narrowed, widened
from steepest.methods.off_policy.settings import DPG
from steepest.policy import normaliser
from steepest.policy.actors.base import Weights

_TYPICAL_VALUE = 10.0  # Of earning a typical reward for ever.
_CRITIC_STEPS = 2  # For each step of the policy.
_LOG_PRICES, _FIRST_LOG_PRICE, _PRICE_STEP = (-12.0, 0.0), -6.0, 0.02
_LEAST_BUDGET = 0.1  # Nats for each element of the action.
_TARGET_NOISE = 0.5  # Targets are for a policy between the one that explores and the one delivered.
_POLICY_DAMPING, _CRITIC_DAMPING = 1.0, 0.3
_EVEN = 3.0  # Up to this ratio of mean square to squared mean, rewards count as steady.
_DARING_UNTIL, _NEUTRAL_AT, _CAUTIOUS_FROM = 10_000, 40_000, 100_000  # Steps.
_OVERSHOOT_PENALTY = 5.0
_SMALL_BODY, _LARGE_BODY = 25, 60  # Inputs that vary.
_GENTLEST = {
    "step_size": 1 / 6,
    "initial_std": 0.375,
    "smoothing": 0.4,
    "lookahead": 0.4,
    "effort": 10,
    "average": 0.28,
}
_WHITENING_ROUNDS = 4  # The inputs of this many rounds measure what is to be whitened.


class Networks(NamedTuple):
    policy: Trained
    q: Trained
    slow_q: Layers
    log_price: Array  # Of a nat of divergence, in units of value: the multiplier that holds the budget.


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
    acting: Array  # The policy's latest parameters, as `Weights` holds them.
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


class Conditions(NamedTuple):
    """What stays the same throughout one update."""

    ends: Array  # Whether an episode has ever ended early.
    gentleness: Array
    gamma: Array
    future: Array
    slowing: Array
    std: Array
    noise: Array  # [minibatch, actions], of unit size.


class Factors(NamedTuple):
    """For each network, whether it is whitened, and each layer's factor."""

    policy: tuple[list[whitening.Factor], Array]
    q: tuple[list[whitening.Factor], Array]


class DeterministicGradient(Learner[DPG]):
    off_policy = True

    @functools.cached_property
    def actor(self) -> Explorer:
        return Explorer.around(self.network)

    def initial(self, rng: np.random.Generator, start: Weights) -> State:
        settings, inputs, actions = self.settings, self.network.input_size, self.network.actions.size
        q = action_value.initial(rng, inputs + self.finite_horizon + actions, settings.critic_width)
        policy = widened(self.network.layers(start.params))
        return State(
            Networks(critic.untrained(policy), critic.untrained(q), q, np.array(_FIRST_LOG_PRICE, np.float32)),
            _flat(np, policy),
            start._replace(spread=np.full(actions, settings.initial_std, np.float32)),
            normaliser.empty(inputs),
            Scale(*np.zeros(4)),
            replay.empty(settings.memory, settings.batch, inputs, actions),
        )

    def acting(self, state: State) -> Weights:
        return state.delivered._replace(params=state.acting)

    def delivered(self, state: State) -> Weights:
        return state.delivered

    def noise(self, rng: np.random.Generator, steps: int, slots: int) -> Array:
        noise, kept = super().noise(rng, steps, slots), self.settings.correlation
        for t in range(1, steps):
            noise[t] = kept * noise[t - 1] + (1 - kept**2) ** 0.5 * noise[t]
        return noise

    def update(self, state: State, batch: Batch, seed: Array, progress: Array) -> tuple[State, Info]:
        fresh = batch.reward.size
        charged, moments = self.prepare(batch, state.moments)
        taken = charged._replace(action=self._limit(charged.action))
        steps = (state.memory.added + fresh).astype(jnp.float32)
        scale = _rescale(state.scale, batch, charged.reward, jnp.minimum(2 * fresh / steps, 1))
        given = self._conditions(scale, moments, steps, seeds.derive(seed, np.uint64(0)))
        lookahead = jnp.maximum(jnp.round(self._gentle("lookahead", given.gentleness)), 1).astype(int)
        memory = replay.add(state.memory, taken, given.gamma, lookahead)
        state = State(state.networks, state.acting, self._renormalised(state, charged, moments), moments, scale, memory)

        replayed = self._replayed(state, seeds.derive(seed, np.uint64(1)), fresh, given)
        learn = functools.partial(self._learn, given, self._factors(state.networks, replayed, given))
        networks, losses = jax.lax.scan(learn, state.networks, replayed)
        sound = jnp.isfinite(losses).all() & jnp.isfinite(_flat(jnp, networks.policy.params)).all()
        networks = jax.tree.map(lambda new, old: jnp.where(sound, new, old), networks, state.networks)

        old, latest = state.delivered, networks.policy.params
        rate = jnp.minimum(fresh / jnp.minimum(self._gentle("average", given.gentleness), steps / 6), 1)
        averaged = old.params + rate * (_flat(jnp, narrowed(latest)) - old.params)
        delivered = old._replace(params=averaged, spread=jnp.full_like(old.spread, given.std))
        state = state._replace(networks=networks, acting=_flat(jnp, evened(latest, given.ends)), delivered=delivered)
        return state, {"std": given.std, "gamma": given.gamma, "critic_loss": losses.mean()}

    def _conditions(self, scale: Scale, moments: Moments, steps: Array, seed: Array) -> Conditions:
        settings, ends, gentleness = self.settings, scale.endings > 0, self.gentleness(scale, moments)
        slowing, final = 1 / (1 + steps / settings.anneal), jnp.where(ends, settings.ending_std, settings.final_std)
        std = final + (self._gentle("initial_std", gentleness) - final) * jnp.exp(-steps / settings.explore)
        noise = seeds.normal(jnp, seed, settings.minibatch * self.network.actions.size).astype(jnp.float32)
        std, noise = (std * jnp.sqrt(slowing)).astype(jnp.float32), noise.reshape(settings.minibatch, -1)
        return Conditions(ends, gentleness, *self.discount(scale, gentleness), slowing, std, noise)

    def gentleness(self, scale: Scale, moments: Moments) -> Array:
        """From 0 to 1 as a body that can fall gets larger: more easily upset, and with more errors in Q to exploit."""
        varying = jnp.maximum((normaliser.gain(jnp, moments) > 0).sum(), 1)
        size = jnp.clip(jnp.log(varying / _SMALL_BODY) / np.log(_LARGE_BODY / _SMALL_BODY), 0, 1)
        return (self.settings.gentleness * (scale.endings > 0) * size).astype(jnp.float32)

    def _gentle(self, setting: str, gentleness: Array) -> Array:
        return float(getattr(self.settings, setting)) * _GENTLEST[setting] ** gentleness

    def _renormalised(self, state: State, batch: Batch, moments: Moments) -> Weights:
        followed = self.follow(state.delivered, moments)
        if not self.settings.normalise:
            return followed
        gain = normaliser.tempered_gain(jnp, state.delivered.gain, state.moments, moments, rows(batch.observation))
        return followed._replace(gain=gain)

    def _replayed(self, state: State, seed: Array, fresh: int, given: Conditions) -> Minibatches:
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

        gamma, future = given.gamma, given.future
        usual = jnp.sqrt(state.scale.mean_square) * future / _TYPICAL_VALUE
        unit = jnp.maximum(usual, 1.2 * state.scale.largest / action_value.REACH)
        charge = (1 - given.gentleness) * future * self.ending_charge(state.scale, state.memory.added)
        reward = drawn.reward - (1 - drawn.goes_on) * charge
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

    def _factors(self, networks: Networks, replayed: Minibatches, given: Conditions) -> Factors:
        """Whitening Q does not repay its cost where episodes end early, nor the policy where it must be gentle."""
        actor, policy, whiten = self.actor, networks.policy.params, self.settings.whiten
        x, seen, action = (rows(rows(field[:_WHITENING_ROUNDS])) for field in (*replayed.now, replayed.action))
        inputs = [actor.features(jnp, x), *(jnp.tanh(actor.forward(jnp, policy[:n], x)) for n in range(1, len(policy)))]
        q_inputs = critic.layer_inputs(networks.q.params, jnp.hstack([seen, action]))
        for_policy, for_q = whiten & (given.gentleness < 0.5), whiten & ~given.ends
        return Factors(
            ([whitening.factor(own, _POLICY_DAMPING, actor.bias, for_policy) for own in inputs], for_policy),
            ([whitening.factor(own, _CRITIC_DAMPING, True, for_q) for own in q_inputs], for_q),
        )

    def _learn(
        self, given: Conditions, factors: Factors, networks: Networks, replayed: Minibatches
    ) -> tuple[Networks, Array]:
        """A few steps of Q toward its targets, then one of the policy up Q's slope."""
        settings, (policy, q, slow_q, log_price) = self.settings, networks
        mean, std = self._gaussian(policy.params, rows(replayed.later.policy), given)
        noise = jnp.tile(given.noise, (_CRITIC_STEPS, 1))
        chosen = self._limit(jnp.where(given.ends, self._limit(mean) + std * noise, mean + _TARGET_NOISE * std * noise))
        later = action_value.value(slow_q, rows(replayed.later.q), chosen).reshape(replayed.reward.shape)

        def fit(q: Trained, sample: tuple[Array, Array, Array]) -> tuple[Trained, Array]:
            loss, slope = jax.value_and_grad(action_value.loss)(q.params, *sample)
            return whitening.descend(q, slope, given.slowing * settings.critic_step_size, *factors.q), loss

        q, losses = jax.lax.scan(fit, q, (replayed.now.q, replayed.action, replayed.reward + replayed.discount * later))
        now = View._make(x[0] for x in replayed.now)
        slope, divergence = jax.grad(self._policy_loss, has_aux=True)(policy.params, q.params, now, log_price, given)
        step_size = given.slowing * self._gentle("step_size", given.gentleness)
        policy = whitening.descend(policy, slope, step_size, *factors.policy)
        excess = divergence - jnp.maximum(-jnp.log(given.std), _LEAST_BUDGET)
        slow_q = jax.tree.map(lambda slow, fast: slow + settings.tracking * (fast - slow), slow_q, q.params)
        return Networks(policy, q, slow_q, jnp.clip(log_price + _PRICE_STEP * excess, *_LOG_PRICES)), losses

    def _gaussian(self, policy: Any, x: Array, given: Conditions) -> tuple[Array, Array]:
        """The mean and the spread of the actions whose value is judged."""
        mean, factor = self.actor.split(jnp, self.actor.forward(jnp, policy, x))
        return mean, jnp.where(given.ends, self._gentle("smoothing", given.gentleness), given.std * factor)

    def _policy_loss(
        self, policy: Any, q: Layers, now: View, log_price: Array, given: Conditions
    ) -> tuple[Array, Array]:
        """Also the mean divergence for each element of the action. One without bounds may have any mean."""
        mean, std = self._gaussian(policy, now.policy, given)
        beyond, noise = jax.lax.stop_gradient(mean - self._limit(mean)), std * given.noise
        # With endings, the slope at a bound still reaches an output beyond it, and a penalty holds that output near.
        action = jnp.where(given.ends, mean - beyond + noise, self._limit(mean + noise))
        effort = (
            self._gentle("effort", given.gentleness) * mean**2 + _OVERSHOOT_PENALTY * (mean - self._limit(mean)) ** 2
        )
        squares = self.actor.actions.bounded[None] * mean**2 + std**2
        divergence = ((squares - 1) / 2 - jnp.log(jnp.where(given.ends, 1, std))).mean()
        price = jnp.exp(log_price) * mean.shape[1]
        penalty = jnp.where(given.ends, _TYPICAL_VALUE / given.future * effort.mean(), price * divergence)
        return penalty - action_value.value(q, now.q, action).mean(), divergence

    def discount(self, scale: Scale, gentleness: Array = 0.0) -> tuple[Array, Array]:
        """γ, and the number of steps that it looks ahead.

        The view lengthens in two cases. Where episodes end early, it has to see an ending coming. Where rewards
        mostly cancel or are rare, a short one mistakes their swings for progress.
        """
        settings = self.settings
        usual = 1 / (1 - settings.gamma) if settings.gamma < 1 else self.horizon
        if not settings.longest_view:
            return jnp.asarray(settings.gamma), jnp.float32(min(usual, self.horizon))
        longer = jnp.maximum(scale.unevenness / _EVEN, jnp.where(scale.endings > 0, settings.ending_view, 1))
        future = jnp.minimum(usual * longer ** (1 - gentleness), max(settings.longest_view, usual))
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

    def _limit(self, outputs: Array) -> Array:
        """Clip to the action's bounds, in the network's units."""
        offset, scale, *bounds = (row.astype(float) for row in self.network.units)
        shape = (1,) * (outputs.ndim - 1) + (-1,)
        low, high = (((bound - offset) / np.where(scale > 0, scale, 1)).reshape(shape) for bound in bounds)
        return jnp.clip(outputs, low.astype(np.float32), high.astype(np.float32))


def _flat(xp: Namespace, layers: list[Any]) -> Array:
    return xp.concatenate([part.ravel() for part in jax.tree.leaves(layers)])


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
