"""What a run's page shows of the policy at work. It reuses the closing score's episodes where it can."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from steepest.core import objective
from steepest.core.batch import Batch, Episodes
from steepest.core.objective import Outcomes
from steepest.core.seeds import Purpose
from steepest.core.trees import Array
from steepest.evaluation import plots, sketch, video
from steepest.evaluation.trajectory import Recording
from steepest.policy.actors.base import Actor, Weights
from steepest.reports.page import Clip, Section
from steepest.reports.run import Behaviour, is_in_comparison
from steepest.reports.tables import show
from steepest.rollouts import Rollouts
from steepest.rollouts.cluster import is_portable
from steepest.rollouts.host import HostRollouts
from steepest.rollouts.pieces import pad
from steepest.tasks.base import Task
from steepest.training.run import Run

_MAX_NUMBERS = 2**23  # Of the inputs in all of a policy's recordings.
_REPLAY_SHARE = 0.01  # Of the training steps on a dear simulator: for the start's episodes, and again for a clip.
_LEAST_REPLAY = 100  # Steps.
_REPLAY_SECONDS = 0.5
_MOST_STEPPED = 5000  # A shorter episode of a compiled plant is stepped from Python sooner than a recording compiles.
_CLIP_AFTER, _CLIP_SHARE = 10, 0.05  # A renderer takes a second to start, so a run of fewer seconds gets none.
_LEADING, _LEADING_ACTIONS = 6, 2  # Charts of an episode that show without a click.


class Recorder:
    """Plays the episodes of the closing score and of the start beside it, and keeps them if `is_on`."""

    def __init__(self, task: Task, rollouts: Rollouts) -> None:
        self._task, self._rollouts, self.is_on, self._steps = task, rollouts, False, 0
        self._kept: dict[bytes, dict[int, Episodes]] = {}  # By policy, and then by scenario.

    def play(self, actor: Actor, weights: Weights, seeds: Array, purpose: Hashable, measure: bool = False) -> Episodes:
        rollouts = self._rollouts
        if not self.is_on:
            return rollouts.play(actor, weights, seeds, purpose, measure=measure)
        fits = (len(self._of(weights)) + len(seeds)) * rollouts.task.horizon * actor.input_size <= _MAX_NUMBERS
        # To record would take another compilation or, under a cap, an episode that has been played already.
        is_free = not (self._task.is_deterministic if rollouts.is_counted else _compiles_a_record(rollouts))
        played = rollouts.play(actor, weights, seeds, purpose, measure=measure, record=fits and is_free)
        self._keep([weights] * len(seeds), seeds, played)
        return played._replace(trajectories=None, step_info=None)

    def show(self, run: Run, score: Outcomes, scenarios: Array, start: Weights | None, seconds: float) -> Behaviour:
        """`score` holds the outcomes on `scenarios`, and `seconds` are left. Without a `start`, zeros stand for it."""
        try:
            return self._show(run, score, scenarios, start, seconds)
        except Exception as error:  # The run's result must not be lost with a picture of it.
            return Behaviour([Section("Episodes", [f"They could not be drawn: {error!r}"])], steps=self._steps)

    def _show(self, run: Run, score: Outcomes, scenarios: Array, start: Weights | None, seconds: float) -> Behaviour:
        task, actor, ours, worst = self._task, run.policy.actor, run.policy.weights, objective.worst(score)
        rival = start or ours._replace(params=np.zeros_like(ours.params))
        sides = {"policy": ours, "start" if start else "untrained": rival}
        typical = int(np.argsort(objective.fitness(score), kind="stable")[len(scenarios) // 2])
        chosen = {"A typical episode": typical} | ({"The worst episode": worst} if worst != typical else {})
        may_play = seconds > _REPLAY_SECONDS and task.repeatable
        if may_play:
            with contextlib.suppress(Exception):  # Such as a cap's refusal. What is recorded can still be shown.
                self._replay(run, list(sides.values()), scenarios[list(chosen.values())])
        sections: list[Section] = []
        others: list[Section] = []
        for heading, index in chosen.items():
            episodes = {name: one for name, own in sides.items() if (one := self._recorded(own, scenarios[index]))}
            if "policy" in episodes:
                leading, *rest = _sections(heading, task, actor, scenarios[index], episodes)
                if index == typical and video.renders(task):
                    spare = seconds if may_play and run.episodes_played is None else 0
                    leading = self._with_clip(leading, run, episodes["policy"], scenarios[index], spare)
                sections, others = [*sections, leading], others + rest
        theirs, returns = self._of(rival), dict(zip(scenarios.tolist(), score.returns, strict=True))
        pairs = [(returns[at], one.returns[0]) for at, one in theirs.items() if at in returns and not one.cut[0]]
        return Behaviour(sections, others, pairs, self._steps)

    def _of(self, weights: Weights) -> dict[int, Episodes]:
        """Only the latest two policies are remembered."""
        key = weights.params.tobytes()
        own = self._kept.pop(key, {})
        self._kept = dict(list(self._kept.items())[-1:]) | {key: own}
        return own

    def _keep(self, rows: Sequence[Weights], scenarios: Array, played: Episodes) -> None:
        for at, (weights, scenario) in enumerate(zip(rows, scenarios.tolist(), strict=True)):
            steps = played.trajectories and Batch._make(field[:, at, None] for field in played.trajectories)
            outcome = {name: getattr(played, name)[at, None] for name in ("returns", "lengths", "failed", "cut")}
            self._of(weights)[scenario] = Episodes(**outcome, trajectories=steps)

    def _recorded(self, weights: Weights, scenario: Array) -> Episodes | None:
        kept = self._of(weights).get(int(scenario))
        return kept if kept and kept.trajectories else None

    def _replay(self, run: Run, sides: list[Weights], scenarios: Array) -> None:
        """Whatever is not recorded yet, in one batch. A cap allows only what it has kept."""
        rollouts: Any = self._rollouts
        task, actor, limit = rollouts.task, run.policy.actor, None
        wanted = [(weights, at) for weights in sides for at in scenarios if not self._recorded(weights, at)]
        if not wanted or len(wanted) * task.horizon * actor.input_size > _MAX_NUMBERS:
            return
        rows, seeds = [weights for weights, _ in wanted], np.array([at for _, at in wanted])
        if run.episodes_played is not None:
            rollouts.limit = rollouts.played
        elif _compiles_a_record(rollouts) and not actor.is_users and task.horizon <= _MOST_STEPPED:
            rollouts = HostRollouts(task, threads=1)
        elif not task.cheap and all(weights is sides[1] for weights in rows):
            limit = min(_allowance(run) // len(seeds), task.max_steps)
        batch = rows[0]._replace(params=np.array([weights.params for weights in rows]))
        before = rollouts.overhead_steps  # It falls by the steps of any episode that was remembered.
        played = rollouts.play(actor, batch, seeds, Purpose.SCORE, record=True, limit=limit)
        self._steps += played.steps + rollouts.overhead_steps - before
        self._keep(rows, seeds, played)

    def _with_clip(self, section: Section, run: Run, episode: Episodes, scenario: Array, seconds: float) -> Section:
        reason = "This run had no time or episodes to spare for a clip. steepest eval makes one with --video."
        try:
            clip = self._clip(run, episode, scenario, seconds)
        except Exception as error:
            clip, reason = None, f"No clip could be drawn here. {str(error).rstrip('.')}."
        return dataclasses.replace(section, text=[*section.text, *[reason] * (not clip)], clip=clip)

    def _clip(self, run: Run, episode: Any, scenario: Array, seconds: float) -> Clip | None:
        """A sketch where there can be one, or else the task's own picture. With no `seconds`, nothing is played."""
        task, steps = self._task, pad(episode.trajectories, episode.steps)
        if sketch.is_classic(task):
            return sketch.of_classic(task, np.append(steps.observation[:1, 0], steps.next_observation[:, 0], axis=0))
        if seconds and sketch.is_robot(task):
            actions = run.policy.actor.legal(np, steps.action[: min(_allowance(run), sketch.most_steps(task))])
            self._steps += len(actions)
            return sketch.of_robot(task.fastest(False), scenario, actions)
        if min(run.seconds, seconds) >= _CLIP_AFTER and not is_in_comparison(run.out) and is_portable(task, run.policy):
            content, played = video.clip(run.policy, task, int(scenario), _CLIP_SHARE * min(run.seconds, seconds))
            self._steps += played
            return Clip("gif", content, f"Its first {played:,} steps.")
        return None


def is_worth_recording(task: Task, cap: int | None) -> bool:
    """Capped and without randomness, a policy is played once, before it is known to be the one to show."""
    return bool(cap) and task.is_deterministic and task.horizon * task.observations.size <= _MAX_NUMBERS // 500


def _compiles_a_record(rollouts: Rollouts) -> bool:
    """A dear plant's one program always records."""
    return rollouts.path == "compiled" and rollouts.task.cheap


def _allowance(run: Run) -> int:
    return max(int(_REPLAY_SHARE * run.steps), _LEAST_REPLAY)


def _sections(heading: str, task: Task, actor: Actor, scenario: Array, episodes: dict[str, Episodes]) -> list[Section]:
    """The leading charts of one scenario, and any others under a fold."""
    trajectories = {name: Recording(task, actor, scenario[None], one).trajectory(0) for name, one in episodes.items()}
    seen, (*done, earned) = plots.charts(task, trajectories)
    actions = max(_LEADING_ACTIONS, _LEADING - 1 - len(seen))
    inputs = _LEADING - 1 - len(done[:actions])
    text = " ".join(
        f"The {name}{' policy' * (name == 'untrained')} returns {show(one.returns[0])} in "
        f"{'its first ' * bool(one.cut[0])}{one.steps:,} steps{', and fails' * bool(one.failed[0])}."
        for name, one in episodes.items()
    )
    rest = [*seen[inputs:][:_LEADING], *done[actions:][:_LEADING]]
    folded = [Section(f"{heading}: more signals", charts=rest, folded=True)] if rest else []
    return [Section(heading, [text], [*seen[:inputs], *done[:actions], earned]), *folded]
