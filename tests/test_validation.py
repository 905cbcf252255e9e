"""Which policy is delivered, and when a run may stop. A candidate's weights here are just its quality."""

import types
import typing

import gymnasium
import numpy as np
import pytest
from probes import Point, limited

import steepest
from steepest.core.batch import Episodes
from steepest.core.objective import Objective
from steepest.planning.plan import validation_sizes
from steepest.policy.actors.base import Weights
from steepest.training.allowance import Allowance
from steepest.training.driver import Candidate
from steepest.training.validation import Validator


class Scripted:
    path = "arrays"

    def __init__(self, horizon, outcome):
        self.task = types.SimpleNamespace(cheap=False, horizon=horizon, time_limited=True, termination="failure")
        self.task.is_deterministic = self.task.termination_assumed = False
        self.outcome = outcome

    def play(self, actor, quality, seeds, purpose, measure):
        returns, lengths, failed = np.broadcast_arrays(*self.outcome(quality, seeds), seeds)[:3]
        return Episodes(returns.astype(float), lengths, failed, np.zeros(len(seeds), bool), np.zeros(len(seeds)))


def validator_for(scripted, budget, target=None, seed=0):
    ask = types.SimpleNamespace
    wanted = ask(objective=Objective(), needs_search=False)
    recipe = ask(task=scripted.task, seed=seed, target=target, validate_every=None, specification=wanted)
    plan = ask(validation=validation_sizes(scripted.task, budget), episodes=0, checks=ask(closing=0))
    plan.patience = 150 * scripted.task.horizon
    return Validator(recipe, Allowance(recipe, plan, scripted))


def candidate(quality):
    return Candidate("any", types.SimpleNamespace(is_users=False), quality)


def stopping_point(horizon, quality_at):
    validator = validator_for(Scripted(horizon, lambda q, seeds: (q + seeds % 7, horizon, False)), 10**6)
    steps = 0
    while steps < 10**6 and not validator.has_converged(150 * horizon):
        steps += 512
        validator.allowance.ledger.credit += 512
        if validator.allowance.is_due(steps):
            validator.check(candidate(quality_at(steps)), steps)
    return steps, validator


@pytest.mark.parametrize("horizon", [50, 200, 1000])
def test_steady_progress_is_never_called_convergence(horizon):
    steps, validator = stopping_point(horizon, lambda steps: steps / 100)
    assert steps >= 10**6
    assert validator.allowance.ledger.steps < 0.1 * steps


def test_a_plateau_is_called_convergence():
    steps, validator = stopping_point(1000, lambda steps: min(steps, 100_000) / 100)
    assert steps < 500_000
    assert validator.best.candidate.weights == 1000


def test_a_passing_peak_is_kept_although_it_was_only_screened():
    _, validator = stopping_point(1000, lambda steps: 5000 if 60_000 < steps < 110_000 else 100)
    assert validator.best.candidate.weights == 5000


@pytest.mark.parametrize(("earlier", "kept"), [(0.5, "latest"), (40, "earlier")])
def test_on_few_noisy_episodes_an_earlier_policy_must_clearly_beat_the_latest(earlier, kept):
    def sparse(quality, seeds):
        return 1000 * (np.random.default_rng([*seeds, int(100 * quality)]).random(len(seeds)) < quality), 500, False

    qualities, wins = {"earlier": earlier, "latest": 0.6 if kept == "latest" else 0.0}, 0
    for seed in range(40):
        validator = validator_for(Scripted(500, sparse), 100_000, seed=seed)
        for steps, quality in zip((70_000, 100_000), qualities.values(), strict=True):
            validator.check(candidate(quality), steps, thorough=True)
        wins += validator.best.candidate.weights == qualities[kept]
    assert wins >= 33  # The higher mean would be the latest's in about half.


@pytest.mark.parametrize(("horizon", "steps"), [(20, 6000), (50, 12_000)])
def test_evaluation_takes_a_small_share_of_dear_steps(horizon, steps):
    run = steepest.train(limited(Point, horizon), "cma", steps=steps, workers=1)
    assert run.evaluation_steps <= 0.15 * (run.steps + run.evaluation_steps) and len(run.returns) >= 5


@pytest.mark.parametrize(("is_assumed", "kept"), [(True, 180), (False, 100)])
def test_a_fall_that_forfeits_rewards_only_outranks_them_if_it_was_declared_a_failure(is_assumed, kept):
    def walking(quality, seeds):
        falls = (seeds % 4 == 0) & (quality > 100)
        return np.where(falls, 0.8, 1) * quality, np.where(falls, 80, 100), falls

    scripted = Scripted(100, walking)
    scripted.task.termination_assumed = is_assumed
    validator = validator_for(scripted, 10**6)
    for steps, quality in ((500_000, 100), (10**6, 180)):
        validator.check(candidate(quality), steps, thorough=True)
    assert validator.best.candidate.weights == kept


def test_screens_that_near_the_target_come_more_often_whatever_training_returns():
    near, far = (validator_for(Scripted(1000, lambda q, _: (q, 1000, False)), 10**6, 100.0) for _ in range(2))
    for validator, quality in ((near, 95), (far, 50)):
        validator.check(candidate(quality), 1)
        validator.allowance.ledger.credit += 6000
    assert near.allowance.is_due(6000) and not far.allowance.is_due(6000)


class Fixed(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,), np.float64)
    taken: typing.ClassVar = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1), {}

    def step(self, action):
        self.taken.append(action[0])
        return np.ones(1), -((action[0] - 1) ** 2), False, True, {}


@pytest.mark.parametrize("target", [None, -0.01])
def test_without_randomness_one_episode_validates_confirms_and_scores(target):
    task = lambda: gymnasium.wrappers.TimeLimit(Fixed(), 1)  # noqa: E731
    run = steepest.train(task, "cma", steps=200, target=target, workers=1)
    assert Fixed.taken.count(run.policy(np.ones(1))[0]) == len(run.returns) == 1 and run.score > -0.01
    assert run.stopped == ("target" if target else "budget") and run.interval.low == run.score
    Fixed.taken.clear()


def test_a_sparse_gain_is_sought_on_every_episode_of_the_score():
    def sparse(weights, seeds):
        return weights.params[0] * (seeds % 5 == 0), 100, False

    trained, blank = (Weights(np.full(1, value), *np.zeros((3, 1))) for value in (1.0, 0.0))
    for seed in range(5):
        validator = validator_for(Scripted(100, sparse), 100_000, seed=seed)
        score = validator.scorer.score(validator.check(candidate(trained), 100_000).candidate, 100_000)
        assert validator.scorer.beats(score, blank) and validator.allowance.ledger.steps < 17_000


def test_unlucky_screens_cannot_keep_a_met_target_from_being_confirmed():
    for seed in range(40):
        scripted = Scripted(200, lambda quality, seeds: (quality + seeds % 9 - 4.0, 13, False))
        validator = validator_for(scripted, 200_000, 7.0, seed)
        for steps in range(1, 13):
            if not validator.is_confirmed:
                validator.check(candidate(8), 1000 * steps)
        assert validator.is_confirmed  # One screen in ten has a mean under 7.


def test_with_costs_a_later_failure_beats_a_sooner_one_and_survival_beats_both():
    validator = validator_for(Scripted(100, lambda length, _: (-length, length, length < 100)), 10**5)
    kept = []
    for steps, length in enumerate([3, 90, 5, 100, 50], 1):
        validator.check(candidate(length), steps, thorough=True)
        kept.append(validator.best.candidate.weights)
    assert kept == [3, 90, 90, 100, 100]


@pytest.mark.parametrize(("mean", "confirmed"), [(9.9, False), (10.02, False), (11, True)])
def test_a_target_needs_a_margin_over_the_noise(mean, confirmed):
    def alternating(quality, seeds):
        return quality + (-1.0) ** np.arange(len(seeds)), 100, False

    validator = validator_for(Scripted(100, alternating), 10**6, 10.0)
    validator.check(candidate(mean), 1)
    assert validator.is_confirmed == confirmed


def test_trying_again_and_again_seldom_confirms_a_policy_that_sometimes_falls():
    def falling(quality, seeds):
        return np.where(seeds % 8 == 0, 0, quality), 1000, False

    passed = 0
    for seed in range(50):
        validator = validator_for(Scripted(1000, falling), 10**6, 100.0, seed)
        for steps in range(1, 11):
            validator.check(candidate(105), steps)
        passed += validator.is_confirmed
    assert passed <= 12  # Eighteen episodes at every try would let about half of those screened through.


@pytest.mark.parametrize(("fell_before", "quality", "episodes"), [(False, 101, 18), (True, 110, 18), (True, 102, 36)])
def test_a_thin_margin_takes_more_episodes_after_a_fall(fell_before, quality, episodes):
    validator = validator_for(Scripted(1000, lambda q, _: (q, 1000, False)), 10**6, 100.0)
    validator.check(candidate(0 if fell_before else 99), 1)
    validator.check(candidate(quality), 2)
    assert validator.is_confirmed and validator.allowance.ledger.steps == 1000 * (4 + episodes + 10)  # And the score.


def test_the_highest_possible_return_can_be_a_target():
    validator = validator_for(Scripted(1000, lambda q, _: (q, 1000, False)), 10**6, 100.0)
    for steps, quality in enumerate([0, 100], 1):
        validator.check(candidate(quality), steps)
    assert validator.is_confirmed
