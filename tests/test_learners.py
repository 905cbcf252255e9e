"""What is particular to the methods that learn from trajectories."""

import jax
import numpy as np
import optax
import pytest
from probes import Point, Probe, limited

import steepest
from steepest.core.runtime import jax_scope
from steepest.methods.on_policy.natural import Natural
from steepest.planning import start
from steepest.planning.defaults import filled
from steepest.rollouts import open_rollouts
from steepest.tasks.resolve import resolve
from steepest.training.learning import learner_for

NO_CRITIC = {"weighting": "to_go", "baseline": "time", "episodes": 20}


def train(method, steps, kind=Point, **options):
    return steepest.train(limited(kind), method, "linear", steps, workers=1, validate_every=0, **options)


class Drifting(Point):
    def observe(self):
        return np.array([self.x + 10 * self.time])


def played(learner, task, weights, noise):
    with open_rollouts(task, learner.network, 1, 1) as rollouts:
        episode_seeds = np.arange(noise.shape[1], dtype=np.uint64)
        return rollouts.play(learner.network, weights, episode_seeds, 0, noise=noise, record=True).trajectories


def first_state(method, kind=Point):
    task = resolve(limited(kind))
    begun = start.fresh(steepest.Linear(), task, 0)
    learner = learner_for(filled(method, task, begun), begun.actor, task)
    return task, learner, learner.initial(np.random.default_rng(0), begun.weights)


def test_textbook_reinforce_steps_by_the_return_times_the_sum_of_scores():
    method = steepest.REINFORCE(
        episodes=1,
        weighting="whole",
        baseline="none",
        standardise=False,
        gamma=1,
        optimizer="sgd",
        step_size=0.01,
        schedule="constant",
        learn_std=False,
    )
    task, learner, state = first_state(method)
    batch = played(learner, task, state.weights, learner.noise(np.random.default_rng(0), 10, 1))
    with jax_scope():
        after, _ = jax.jit(learner.update)(state, batch, np.uint64(0), 0.5)
    scores = np.column_stack([batch.observation[:, 0], np.ones(10)]) * batch.action[:, 0] / 0.5**2
    np.testing.assert_allclose(after.theta, 0.01 * batch.reward.sum() * scores.sum(0), rtol=1e-5)
    assert [row["episodes"] for row in train(method, 30).history] == [1, 1, 1]


def test_an_update_starts_from_the_distribution_that_sampled_though_observations_drift():
    task, learner, state = first_state(steepest.TRPO(**NO_CRITIC), Drifting)
    noise = learner.noise(np.random.default_rng(0), 10, 20)
    with jax_scope():
        state, _ = jax.jit(learner.update)(state, played(learner, task, state.weights, noise), np.uint64(0), 0.0)
        state = jax.device_get(state)
        batch = played(learner, task, state.weights, noise)
        samples = jax.jit(learner.samples)(state.weights, batch, batch.reward)
        p = jax.jit(learner.distribution)(state.theta, samples.x)
    assert state.weights.params.all()
    assert state.weights.centre[0] > 40
    np.testing.assert_allclose((samples.action - p.mean) / np.exp(p.log_std), noise.reshape(-1, 1), atol=1e-4)


@pytest.mark.parametrize("kind", [Point, Probe], ids=["every step is too long", "every advantage is zero"])
def test_a_rejected_step_changes_no_bit_and_the_history_says_so(kind):
    run = train(steepest.TRPO(max_kl=500, backtracks=1, **NO_CRITIC), 400, kind)
    assert [(row["accepted"], row["kl"], row["std"]) for row in run.history] == [(False, 0, 0.5)] * 2
    assert not run.last_policy.weights.params.any()


def test_trpo_keeps_within_its_kl_and_traces_its_update_once(monkeypatch):
    traces, improve = [], Natural.improve
    monkeypatch.setattr(Natural, "improve", lambda *arguments: traces.append(1) or improve(*arguments))
    method = steepest.TRPO(max_kl=0.0123, schedule="constant", batch=200, critic_width=8)
    for seed, steps in enumerate((1000, 2000)):
        assert all(0.005 < row["kl"] <= 0.0123 for row in train(method, steps, seed=seed).history)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "settings", [{"solver": "direct"}, {"fisher": "sampled", "solver": "cg"}, {"metric": "identity"}], ids=str
)
def test_npg_takes_a_step_of_the_size_asked_for(settings):
    method = steepest.NPG(max_kl=1e-4, damping=0, subsample=1, normalise=False, **NO_CRITIC | settings)
    run = train(method, 200)
    step = np.append(run.last_policy.weights.params, np.log(run.history[0]["std"] / 0.5))
    size = step @ step / 2 if method.metric == "identity" else run.history[0]["kl"]
    assert size == pytest.approx(1e-4, rel=0.3 if method.fisher == "sampled" else 0.03)


def test_a_minibatch_that_does_not_divide_the_batch_is_harmless():
    run = train(steepest.PPO(batch=65, slots=5, minibatch=64, critic_minibatch=64, critic_width=8), 650)
    assert np.isfinite(run.last_policy.weights.params).all()
    assert run.last_policy.weights.params[0] < 0


def test_a_step_size_may_be_a_schedule():
    method = steepest.REINFORCE(step_size=lambda count: 0.1 * (count < 1), **NO_CRITIC)
    np.testing.assert_allclose(abs(train(method, 1000).last_policy.weights.params), 0.1, rtol=1e-4)


def test_any_optax_optimiser_serves_and_is_not_shrunk():
    run = train(steepest.REINFORCE(optimizer=optax.lion(0.05, weight_decay=0), **NO_CRITIC), 800)
    assert run.last_policy.weights.params[0] == pytest.approx(-0.2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: steepest.NPG(baseline="time"), "needs baseline=value"),
        (lambda: steepest.TRPO(max_kl=0), "above 0"),
        (lambda: steepest.PPO(epochs=1.5), "whole number"),
        (lambda: steepest.NPG(learn_std="no"), "true or false"),
        (lambda: steepest.NPG(solver="drect"), "Did you mean 'direct'"),
        (lambda: steepest.ARS().replace({"direction": 2}), "Did you mean 'directions'"),
        (lambda: steepest.train(limited(Point), steepest.NPG(solver="direct", **NO_CRITIC), "mlp"), "up to 2000"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(steepest.SteepestError, match=message):
        make()
