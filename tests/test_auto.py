"""The rule behind `auto`, the race between its methods, and what `dpg` adapts by itself."""

import itertools
import signal

import numpy as np
import pytest
from probes import planned

import steepest
from steepest.planning.stage import Stage
from steepest.policy import normaliser
from steepest.training.driver import Candidate, Driver, Report
from steepest.training.schedule import Schedule


@pytest.mark.parametrize(
    ("task", "policy", "methods"),
    [
        ("CartPole-v1", None, ["trpo", "cma"]),
        ("Taxi-v4", None, ["dpg"]),
        ("Pendulum-v1", None, ["dpg", "cma"]),
        ("Pendulum-v1", steepest.MLP(), ["dpg"]),
        ("Hopper-v5", None, ["dpg", "ars"]),
        ("Walker2d-v5", None, ["dpg"]),
        ("lqr/laplacian", None, ["cma", "nominal"]),
    ],
)
def test_the_choice_follows_sizes_and_spaces(task, policy, methods):
    assert [stage.method.name for stage in planned(task, policy=policy).stages] == methods


class Scripted(Driver):
    cost = 100
    adopted = snapshot = restore = None

    def candidates(self):
        return [Candidate("scripted", None, self.steps)]

    def adopt(self, weights):
        self.adopted = weights

    def __init__(self, level_at):
        self.level_at, self.steps = level_at, 0

    def advance(self, remaining, progress):
        self.steps += self.cost
        return Report(self.cost, np.zeros(0), 0, self.level_at(self.steps), {})


def racing(drivers, head_start=0):
    stages = [Stage("main", None, None, 0, 1000, 1000), Stage("rival", None, None, head_start, 1000, 1000)]
    return Schedule(stages, lambda stage: drivers[stages.index(stage)] or pytest.fail("It was built too soon."))


def shares(*levels, total=100_000):
    drivers = [Scripted(level) for level in levels]
    race = racing(drivers)
    for _ in range(total // 100):
        race.advance(total, 0)
    return [driver.steps / total for driver in drivers]


def test_a_leader_that_keeps_improving_is_never_interrupted():
    assert shares(lambda steps: 1.1 ** (steps / 100), lambda _: 0, total=20_000) == [1, 0]


def test_a_stalled_leader_gives_way_to_a_better_method():
    assert shares(lambda steps: min(steps, 500), lambda steps: steps)[1] > 0.85


def test_a_worse_method_gets_a_dwindling_share():
    assert 0 < shares(lambda steps: min(steps, 500), lambda steps: steps / 1000)[1] < 0.1


def test_one_wild_return_does_not_freeze_the_standings():
    assert shares(lambda _: -100, lambda steps: -1e12 if steps == 100 else -10)[1] > 0.6


def test_a_search_that_leads_cannot_starve_a_learner_with_a_long_plateau():
    assert shares(lambda steps: 900 * (steps > 8000), lambda _: 300)[0] > 0.6


def test_a_learner_that_is_behind_keeps_its_turn_while_it_improves():
    slow = shares(lambda steps: max(steps - 1500, 0) / 10, lambda _: 300, total=9000)
    assert slow[1] * 9000 < 2500


@pytest.mark.parametrize(("steps", "methods"), [(100_000, ["dpg"]), (None, ["dpg", "ars"])])
def test_a_small_budget_of_dear_steps_is_all_the_learners(steps, methods):
    assert [stage.method.name for stage in planned("Swimmer-v5", steps=steps).stages] == methods


def test_a_finish_takes_up_the_policy_of_a_learner_that_stalls_ahead_of_the_opening():
    def roles(learner):
        levels = {"opening": lambda _: 5, "main": learner, "finish": lambda steps: min(steps, 900)}
        stages = [Stage(role, None, None, 500, 300) for role in levels]
        schedule = Schedule(stages, lambda stage: Scripted(levels[stage.role]))
        order = [schedule.advance(10**6, 0) and schedule.role for _ in range(40)]
        return [role for role, _ in itertools.groupby(order)], schedule.driver("finish").adopted

    assert roles(lambda steps: min(steps, 600)) == (["opening", "main", "finish", "main"], 900)
    assert roles(lambda _: 4) == (["opening", "main"], None)


def test_a_gradient_that_has_settled_creeps_once_it_has_long_gained_little():
    class Settled(Scripted):
        def advance(self, remaining, progress):
            return super().advance(remaining, progress)._replace(settled=1.0)

    stages = [Stage("main", None, None), Stage("opening", None, None, 500, 300)]
    schedule = Schedule(stages, lambda stage: Settled(lambda steps: min(steps, 200) + steps / 1000))
    creeps = [schedule.advance(10**6, 0) and schedule.is_creeping for _ in range(15)]
    assert (creeps.index(True), schedule.begun) == (11, ["opening"])


def test_the_head_start_goes_to_the_last_entrant_and_builds_no_other():
    search = Scripted(lambda _: 0)
    race = racing([None, search], 500)
    for _ in range(5):
        race.advance(10**6, 0)
    assert search.steps == 500


def test_a_race_resumes_exactly_across_a_change_of_turn(tmp_path):
    job = {"task": "Pendulum-v1", "steps": 16_000, "env_args": {"max_episode_steps": 50}}
    unbroken = steepest.train(**job)
    switch = [row["method"] for row in unbroken.history].index("dpg")
    for stop_at in (switch, switch + 3):

        def interrupt(row, stop_at=stop_at):
            if row["iteration"] == stop_at:
                signal.raise_signal(signal.SIGINT)

        assert steepest.train(**job, out=tmp_path / str(stop_at), callback=interrupt).stopped == "interrupted"
        resumed = steepest.resume(tmp_path / str(stop_at))
        assert (resumed.score, resumed.steps) == (unbroken.score, unbroken.steps)
        assert np.array_equal(resumed.last_policy.params, unbroken.last_policy.params)


def test_a_rare_input_is_the_same_size_however_rare_and_ordinary_ones_keep_their_gain():
    rng, moments, gain = np.random.default_rng(0), normaliser.empty(5), np.ones(5)
    for _ in range(200):
        rare = rng.random((512, 2)) < [0.05, 0.002]
        rows = np.column_stack([rare * [1e3, 1e-3], rng.normal(7, 100, 512), rng.random(512), np.full(512, 3.0)])
        old, moments = moments, normaliser.merge(np, moments, normaliser.of_rows(np, rows, np.ones(512)))
        gain = normaliser.tempered_gain(np, gain, old, moments, rows)
    assert gain[:2] * [1e3, 1e-3] == pytest.approx(2 / 0.75, rel=0.1)  # Of 0 or 1: deviation 2p(1-p), variance p(1-p).
    assert gain[2:] == pytest.approx(normaliser.gain(np, moments)[2:], rel=0.01)


@pytest.mark.parametrize(
    ("task", "method", "steps", "directions"),
    [
        ("Hopper-v5", steepest.ARS(), 300_000, 16),
        ("Hopper-v5", steepest.ARS(), 100_000, 6),
        ("Hopper-v5", steepest.ARS(step_size=1.5), 300_000, 6),
        ("Swimmer-v5", steepest.ARS(), 300_000, 4),
    ],
)
def test_default_ars_widens_only_with_room(task, method, steps, directions):
    assert planned(task, method, steps=steps).stages[0].method.directions == directions
