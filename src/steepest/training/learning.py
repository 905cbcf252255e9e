"""Driving a learner: collect a batch, then update."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from steepest.core import seeds, trees
from steepest.core.batch import Batch
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array
from steepest.evaluation.endings import check_steps
from steepest.methods.learner import Info, Learner
from steepest.methods.learner_settings import LearnerMethod
from steepest.methods.registry import implementation
from steepest.planning.start import Start
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts import Rollouts, compiled
from steepest.rollouts.pieces import pad
from steepest.tasks.base import Task
from steepest.tasks.plant.task import Plant
from steepest.training.driver import Candidate, Driver, EpisodeBudget, Report
from steepest.training.running_returns import RunningReturns


def learner_for(settings: LearnerMethod, actor: Actor, task: Task) -> Learner[Any]:
    learner: Learner[Any] = implementation(settings)(settings, actor, task.horizon, task.finite_horizon)
    return learner


def drive(settings: LearnerMethod, start: Start, rollouts: Rollouts, seed: int) -> Driver:
    kind = EpisodeDriver if getattr(settings, "episodes", 0) else BatchDriver
    return kind(learner_for(settings, start.actor, rollouts.task), start, rollouts, seed)


class LearnerDriver(Driver):
    def __init__(self, learner: Learner[Any], start: Start, rollouts: Rollouts, seed: int) -> None:
        self._learner, self._rollouts, self._seed, self._iteration = learner, rollouts, seed, 0
        with jax_scope(rollouts.on_gpu):
            self._state = learner.initial(seeds.generator(seed, seeds.Purpose.START, 1), start.weights)
        self._info: Info = {}
        self._fetch()

    def candidates(self) -> list[Candidate]:
        return [Candidate(self._learner.settings.name, self._learner.network, self._delivered)]

    def _next_generator(self) -> np.random.Generator:
        self._iteration += 1
        return seeds.generator(self._seed, seeds.Purpose.TRAIN, self._iteration)

    def _fetch(self) -> dict[str, Any]:
        """Wait for the last update, and bring its policy to the host. Returns what it reported."""
        # Copies, because the next update reuses the state's memory.
        self._acting, self._delivered = (
            Weights._make(map(np.array, view(self._state))) for view in (self._learner.acting, self._learner.delivered)
        )
        return {k: np.asarray(v).item() for k, v in self._info.items()}

    def _learn(self, batch: Batch, rng: np.random.Generator, progress: float) -> dict[str, Any]:
        """An off-policy learner is left running, so that it works while the next batch is collected."""
        learner, seed = self._learner, seeds.draw(rng)
        with jax_scope(self._rollouts.on_gpu):
            if not learner.off_policy:
                self._state, self._info = _update(learner, self._state, batch, seed, np.float64(progress))
                return self._fetch()
            earlier = self._fetch()
            # Compiled as one program, these would take twice the memory: half a gigabyte.
            self._state, self._info = _learn(learner, *_remember(learner, self._state, batch, seed))
        return earlier

    def snapshot(self) -> dict[str, Array]:
        own = {"iteration": self._iteration, "acting": self._acting, "delivered": self._delivered}
        return trees.flatten(own | jax.device_get({"state": self._state, "info": self._info}))

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._state = trees.refill(self._state, trees.branch(saved, "state"))
        self._acting, self._delivered = (Weights(**trees.branch(saved, name)) for name in ("acting", "delivered"))
        self._iteration, self._info = (
            int(saved["iteration"]),
            dict(sorted(trees.branch(saved, "info").items())),
        )
        return True


class BatchDriver(LearnerDriver):
    """Batches of a fixed number of steps, across which episodes run on."""

    def __init__(self, learner: Learner[Any], start: Start, rollouts: Rollouts, seed: int) -> None:
        self._slots: int = learner.settings.slots
        self._steps: int = learner.settings.batch // self._slots
        super().__init__(learner, start, rollouts, seed)
        self._running, self._started = RunningReturns.empty(self._slots), False

    @property
    def cost(self) -> int:
        return self._steps * self._slots

    def advance(self, remaining: int, progress: float) -> Report:
        rng, rollouts, learner = self._next_generator(), self._rollouts, self._learner
        if not self._started or self._is_due_restart():
            self._start_slots(rng)
        noise, episode_seeds = (
            learner.noise(rng, self._steps, self._slots),
            seeds.draw(rng, self._steps, self._slots),
        )
        if isinstance(rollouts, compiled.CompiledRollouts):
            with jax_scope(rollouts.on_gpu):
                draws = (noise, episode_seeds, seeds.draw(rng), np.float64(progress))
                self._state, rollouts.slots, self._info, whole, found = _collect_and_update(
                    learner, rollouts.task, self._state, rollouts.slots, *draws
                )
            batch = jax.device_get(whole._replace(observation=None, action=None, next_observation=None))
            info, faults = self._fetch(), rollouts.describe(found, batch.failed)
        else:
            batch, faults = rollouts.collect(learner.actor, self._acting, noise, episode_seeds)
            whole = batch
            info = self._learn(batch, rng, progress)
        check_steps(rollouts.task, batch, bool(faults))
        self._running, returns = self._running.add(batch)
        level, promise = self._running.outlook(rollouts.task.horizon, rollouts.task.termination == "failure")
        steps, ends_early = int(batch.valid.sum()), self._running.has_terminations
        failures = int(batch.failed.sum())
        return Report(steps, returns, failures, level, info, tuple(faults), ends_early, promise, batch=whole)

    def _is_due_restart(self) -> bool:
        """Where nothing ends a long episode, a young policy gets stuck (on its back, say) and fills its memory
        with how to make the best of that. So at first the slots start afresh, at growing intervals."""
        until = getattr(self._learner.settings, "restart_until", 0)
        if not until or self._running.has_terminations:
            return False
        done, due = self._iteration - 1, 0
        while due < done and due * self.cost < until:
            due += -(-(64 + due * self.cost // 300) // self._steps)
        return due == done

    def _start_slots(self, rng: np.random.Generator) -> None:
        """Long first episodes are cut at random, so that the slots are not all at the same stage."""
        task = self._rollouts.task
        staggered = task.time_limited and self._steps < task.horizon and self._slots > 1 and not task.finite_horizon
        ages = rng.integers(task.horizon if staggered else 1, size=self._slots)
        self._rollouts.start(self._learner.network, seeds.draw(rng, self._slots), ages)
        self._running, self._started = self._running.reopened(ages > 0), True

    def snapshot(self) -> dict[str, Array]:
        slots = self._rollouts.snapshot() if self._started else []
        return super().snapshot() | trees.flatten({"running": self._running, "slots": slots})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        super().restore(saved)
        self._running, slots = RunningReturns(**trees.branch(saved, "running")), trees.branch(saved, "slots")
        if slots:
            by_slot: dict[str, dict[str, Array]] = {str(slot): {} for slot in range(self._slots)}
            for path, leaf in slots.items():  # In one pass, since there may be thousands of slots.
                slot, _, name = path.partition(".")
                by_slot[slot][name] = leaf
            self._started = self._rollouts.restore(self._learner.network, list(by_slot.values()))
        return self._started or not slots


class EpisodeDriver(LearnerDriver):
    """Batches of whole episodes, one in each column."""

    def __init__(self, learner: Learner[Any], start: Start, rollouts: Rollouts, seed: int) -> None:
        super().__init__(learner, start, rollouts, seed)
        self._budget = EpisodeBudget(rollouts.task, learner.settings.episodes)

    @property
    def cost(self) -> int:
        return self._budget.cost

    def advance(self, remaining: int, progress: float) -> Report:
        rng, count, horizon = self._next_generator(), self._budget.episodes, self._rollouts.task.horizon
        episodes = self._rollouts.play(
            self._learner.network,
            self._acting,
            seeds.draw(rng, count),
            seeds.Purpose.TRAIN,
            limit=self._budget.limit(remaining),
            noise=self._learner.noise(rng, horizon, count),
            record=True,
        )
        assert episodes.trajectories is not None
        self._budget.note(episodes)
        check_steps(self._rollouts.task, episodes.trajectories, bool(episodes.faults))
        # A few padded lengths keep both the padding and the number of compilations small.
        steps = horizon
        while steps // 4 >= max(episodes.lengths.max(), 16):
            steps //= 4
        info = self._learn(pad(episodes.trajectories, steps), rng, progress)
        return Report.of(episodes, float(episodes.returns.mean()), **info)

    def snapshot(self) -> dict[str, Array]:
        return super().snapshot() | {"longest": self._budget.longest}

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._budget.longest = int(saved["longest"])
        return super().restore(saved)


@jit(static_argnums=0, donate_argnums=1)
def _update(learner: Learner[Any], state: Any, batch: Batch, seed: Array, progress: Array) -> tuple[Any, Info]:
    return learner.update(state, batch, seed, progress)


@jit(static_argnums=0, donate_argnums=1)
def _remember(learner: Any, state: Any, batch: Batch, seed: Array) -> Any:
    return learner.remember(state, batch, seed)


@jit(static_argnums=0, donate_argnums=1)
def _learn(learner: Any, state: Any, *replayed: Any) -> Any:
    return learner.learn(state, *replayed)


@jit(static_argnums=(0, 1), donate_argnums=2)
def _collect_and_update(
    learner: Learner[Any],
    plant: Plant,
    state: Any,
    slots: compiled.Slots,
    noise: Array,
    episode_seeds: Array,
    seed: Array,
    progress: Array,
) -> tuple[Any, compiled.Slots, Info, Batch, compiled.Faults]:
    slots, batch, faults = compiled.collect(plant, learner.actor, slots, learner.acting(state), noise, episode_seeds)
    state, info = learner.update(state, batch, seed, progress)
    return state, slots, info, batch, faults
