"""The deterministic policy gradient: ∇J = E[∇ₐQ(s, π(s)) ∇π(s)], with Q fitted to recent experience.

The score function learns one number about an action from each step. A fitted Q gives a slope in every
direction of the action, and a value for every choice, and old steps still teach it. So far fewer steps are needed.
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
from steepest.estimators.novelty import novelty
from steepest.methods.learner import Info, Learner, rows
from steepest.methods.off_policy import improvement, rewards
from steepest.methods.off_policy.explorer import Explorer
from steepest.methods.off_policy.improvement import Terms
from steepest.methods.off_policy.rewards import Scale
from steepest.methods.off_policy.settings import DPG
from steepest.policy import normaliser
from steepest.policy.actors.base import Weights

_CRITIC_STEPS = 2  # For each step of the policy.
_POLICY_DAMPING, _CRITIC_DAMPING = 1.0, 0.3
_WHITENING_ROUNDS = 4  # The inputs of this many rounds measure what is to be whitened.
_FEWEST_REWARDS, _SETTLING_SAMPLES = 2, 1.5e6
_SMALL_BODY, _LARGE_BODY = 25, 60  # Inputs that vary.
_GENTLEST = {
    "step_size": 1 / 6,
    "initial_std": 0.375,
    "smoothing": 0.4,
    "lookahead": 0.4,
    "effort": 10,
    "average": 0.28,
}


class Networks(NamedTuple):
    policy: Trained
    q: Trained
    slow_q: Layers
    log_price: Array  # Of a nat of divergence, in units of value: the multiplier that holds the budget.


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

    gentleness: Array
    gamma: Array
    view: Array
    slowing: Array
    averaging: Array  # The latest policy's share in the one delivered.
    terms: Terms


class Factors(NamedTuple):
    """For each network, each layer's factor, and whether it is whitened."""

    policy: tuple[list[whitening.Factor], Array]
    q: tuple[list[whitening.Factor], Array]


class DeterministicGradient(Learner[DPG]):
    off_policy = True

    @functools.cached_property
    def actor(self) -> Explorer:
        return Explorer.around(self.network)

    def initial(self, rng: np.random.Generator, start: Weights) -> State:
        settings, inputs, actions = self.settings, self.network.input_size, self.network.actions
        q = action_value.initial(rng, inputs + self.finite_horizon, actions, settings.critic_width)
        policy = self.actor.widened(self.network.layers(start.params))
        return State(
            Networks(critic.untrained(policy), critic.untrained(q), q, np.float32(improvement.FIRST_LOG_PRICE)),
            _flat(np, policy),
            start._replace(spread=self._spread(np, settings.initial_std)),
            normaliser.empty(inputs),
            Scale(*np.zeros(len(Scale._fields))),
            replay.empty(settings.memory, settings.batch, inputs, actions.size),
        )

    def acting(self, state: State) -> Weights:
        return state.delivered._replace(params=state.acting)

    def delivered(self, state: State) -> Weights:
        return state.delivered

    def noise(self, rng: np.random.Generator, steps: int, slots: int) -> Array:
        """Each step's noise leans on the last: a Gaussian by blending, and a Gumbel by sometimes staying as it was."""
        noise, kept, actions = super().noise(rng, steps, slots), self.settings.correlation, self.network.actions
        gaussian, gumbel = np.split(noise, [actions.continuous], axis=2)
        for t in range(1, steps):
            gaussian[t] = kept * gaussian[t - 1] + (1 - kept**2) ** 0.5 * gaussian[t]
            if actions.logits:
                gumbel[t] = np.where(rng.random((slots, 1)) < kept, gumbel[t - 1], gumbel[t])
        return noise

    def update(self, state: State, batch: Batch, seed: Array, progress: Array) -> tuple[State, Info]:
        return self.learn(*self.remember(state, batch, seed))

    def remember(self, state: State, batch: Batch, seed: Array) -> tuple[State, Conditions, Minibatches]:
        fresh = batch.reward.size
        charged, moments = self.prepare(batch, state.moments)
        steps = (state.memory.added + fresh).astype(jnp.float32)
        scale = rewards.rescaled(state.scale, batch, charged.reward, jnp.minimum(2 * fresh / steps, 1))
        given = self._conditions(scale, moments, steps, fresh, seeds.derive(seed, np.uint64(0)))
        taken = charged._replace(action=improvement.limit(self.actor, charged.action))
        memory = replay.add(state.memory, taken, given.gamma, self._lookahead(steps, given))
        state = State(state.networks, state.acting, self._renormalised(state, charged, moments), moments, scale, memory)
        return state, given, self._replayed(state, seeds.derive(seed, np.uint64(1)), fresh, given)

    def learn(self, state: State, given: Conditions, replayed: Minibatches) -> tuple[State, Info]:
        learn = functools.partial(self._round, given, self._factors(state.networks, replayed, given))
        networks, losses = jax.lax.scan(learn, state.networks, replayed)
        sound = jnp.isfinite(losses).all() & jnp.isfinite(_flat(jnp, networks.policy.params)).all()
        networks = jax.lax.cond(sound, lambda: networks, lambda: state.networks)

        old, latest, std = state.delivered, networks.policy.params, given.terms.std
        averaged = old.params + given.averaging * (_flat(jnp, self.actor.narrowed(latest)) - old.params)
        delivered = old._replace(params=averaged, spread=self._spread(jnp, std))
        acting = _flat(jnp, self.actor.evened(latest, given.terms.ends))
        info = {"std": std, "gamma": given.gamma, "critic_loss": losses.mean()}
        return state._replace(networks=networks, acting=acting, delivered=delivered), info

    def _spread(self, xp: Namespace, std: Array) -> Array:
        actions = self.network.actions
        return xp.where(np.arange(actions.outputs) < actions.continuous, std, 1).astype(np.float32)

    def _conditions(self, scale: Scale, moments: Moments, steps: Array, fresh: int, seed: Array) -> Conditions:
        settings, ends, gentleness = self.settings, scale.endings > 0, self.gentleness(scale, moments)
        gamma, view = rewards.discount(settings, self.horizon, scale, gentleness)
        slowing, final = 1 / (1 + steps / settings.anneal), jnp.where(ends, settings.ending_std, settings.final_std)
        std = final + (self._gentle("initial_std", gentleness) - final) * jnp.exp(-steps / settings.explore)
        shape = (settings.minibatch, self.network.actions.continuous)
        terms = Terms(
            ends,
            (std * jnp.sqrt(slowing)).astype(jnp.float32),
            self._gentle("smoothing", gentleness),
            self._gentle("effort", gentleness),
            rewards.TYPICAL_VALUE / view,
            seeds.normal(jnp, seed, shape[0] * shape[1]).astype(jnp.float32).reshape(shape),
        )
        averaging = jnp.minimum(fresh / jnp.minimum(self._gentle("average", gentleness), steps / 6), 1)
        return Conditions(gentleness, gamma, view, slowing, averaging, terms)

    def gentleness(self, scale: Scale, moments: Moments) -> Array:
        """From 0 to 1 as a body that can fall gets larger: more easily upset, and with more errors in Q to exploit."""
        varying = jnp.maximum((normaliser.gain(jnp, moments) > 0).sum(), 1)
        size = jnp.clip(jnp.log(varying / _SMALL_BODY) / np.log(_LARGE_BODY / _SMALL_BODY), 0, 1)
        has_slopes = self.network.actions.continuous > 0
        return (self.settings.gentleness * has_slopes * (scale.endings > 0) * size).astype(jnp.float32)

    def _gentle(self, setting: str, gentleness: Array) -> Array:
        return float(getattr(self.settings, setting)) * _GENTLEST[setting] ** gentleness

    def _lookahead(self, steps: Array, given: Conditions) -> Array:
        """More rewards teach a young Q sooner, and show an ending coming. Otherwise they only add noise."""
        first, last = self._gentle("lookahead", given.gentleness), min(self.settings.lookahead, _FEWEST_REWARDS)
        youth = jnp.where(given.terms.ends, 1, jnp.exp(-steps * self.settings.replays / _SETTLING_SAMPLES))
        return jnp.round(last + jnp.maximum(first - last, 0) * youth).astype(int)

    def _renormalised(self, state: State, batch: Batch, moments: Moments) -> Weights:
        followed = self.follow(state.delivered, moments)
        if not self.settings.normalise:
            return followed
        gain = normaliser.tempered_gain(jnp, state.delivered.gain, state.moments, moments, rows(batch.observation))
        return followed._replace(gain=gain)

    def _replayed(self, state: State, seed: Array, fresh: int, given: Conditions) -> Minibatches:
        """Everything that one update learns from, as `[rounds, critic steps, minibatch, ...]`."""
        settings, weights, scale = self.settings, state.delivered, state.scale
        rounds = max(settings.replays * fresh // (_CRITIC_STEPS * settings.minibatch), 1)
        shape = (rounds, _CRITIC_STEPS, settings.minibatch)
        drawn, origin = replay.draw(state.memory, seed, int(np.prod(shape)), settings.recency), state.memory.origin

        def view(inputs: Array, age: Array) -> View:
            centre, gain = (row[None].astype(jnp.float32) for row in (weights.centre - origin, weights.gain))
            x = self.network.normalise(jnp, inputs, centre, gain)
            alike = self.settings.normalise and not self.network.is_linear and not self.finite_horizon
            return View(x, x if alike else self.critic_inputs(inputs + origin[None], age, state.moments))

        now, later = view(drawn.inputs, drawn.age), view(drawn.later_inputs, drawn.later_age)
        steps = drawn.later_age - drawn.age
        charge = (1 - given.gentleness) * given.view * rewards.ending_charge(settings, scale, state.memory.added)
        reward = (drawn.reward - (1 - drawn.goes_on) * charge) / rewards.unit(scale, given.view)
        pay = given.terms.step_value * rewards.curiosity(settings, scale, state.memory.added)

        def bonus() -> Array:
            new = novelty(later.q) * jnp.sqrt(jnp.minimum(len(steps) / state.memory.added, 1))
            return (pay * steps * (new - new.mean())).astype(jnp.float32)

        reward = reward.astype(jnp.float32) + jax.lax.cond(pay > 1e-4, bonus, lambda: jnp.zeros_like(steps))
        flat = Minibatches(now, later, drawn.action, reward, drawn.goes_on * given.gamma.astype(jnp.float32) ** steps)
        replayed: Minibatches = jax.tree.map(lambda field: field.reshape(*shape, *field.shape[1:]), flat)
        return replayed

    def _factors(self, networks: Networks, replayed: Minibatches, given: Conditions) -> Factors:
        """Whitening Q does not repay its cost where episodes end early, nor the policy where it must be gentle."""
        actor, policy, whiten = self.actor, networks.policy.params, self.settings.whiten
        x, seen, action = (rows(rows(field[:_WHITENING_ROUNDS])) for field in (*replayed.now, replayed.action))
        inputs = [actor.features(jnp, x), *(jnp.tanh(actor.forward(jnp, policy[:n], x)) for n in range(1, len(policy)))]
        q_inputs = critic.layer_inputs(networks.q.params, action_value.inputs(actor.actions, seen, action))
        for_policy, for_q = whiten & (given.gentleness < 0.5), whiten & ~given.terms.ends
        return Factors(
            ([whitening.factor(own, _POLICY_DAMPING, actor.bias, for_policy) for own in inputs], for_policy),
            ([whitening.factor(own, _CRITIC_DAMPING, True, for_q) for own in q_inputs], for_q),
        )

    def _round(
        self, given: Conditions, factors: Factors, networks: Networks, replayed: Minibatches
    ) -> tuple[Networks, Array]:
        """A few steps of Q toward its targets, then one of the policy toward what Q prefers."""
        settings, actor, (policy, q, slow_q, log_price) = self.settings, self.actor, networks
        chosen = improvement.bootstrap_action(actor, policy.params, rows(replayed.later.policy), given.terms)
        later = action_value.estimate(slow_q, actor.actions, rows(replayed.later.q), chosen).value
        targets = replayed.reward + replayed.discount * later.reshape(replayed.reward.shape)

        def fit(q: Trained, sample: tuple[Array, Array, Array]) -> tuple[Trained, Array]:
            loss, slope = jax.value_and_grad(action_value.loss)(q.params, actor.actions, *sample)
            return whitening.descend(q, slope, given.slowing * settings.critic_step_size, *factors.q), loss

        q, losses = jax.lax.scan(fit, q, (replayed.now.q, replayed.action, targets))
        slope, log_price = jax.grad(improvement.loss, has_aux=True)(
            policy.params, actor, q.params, *(x[0] for x in replayed.now), log_price, given.terms
        )
        step_size = given.slowing * self._gentle("step_size", given.gentleness)
        policy = whitening.descend(policy, slope, step_size, *factors.policy)
        slow_q = jax.tree.map(lambda slow, fast: slow + settings.tracking * (fast - slow), slow_q, q.params)
        return Networks(policy, q, slow_q, log_price), losses


def _flat(xp: Namespace, layers: list[Any]) -> Array:
    return xp.concatenate([part.ravel() for part in jax.tree.leaves(layers)])
