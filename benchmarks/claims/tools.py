"""Steepest's parts, arranged for experiments on linear systems."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from steepest import Linear, LinearSystem, Policy
from steepest.analysis.gradients.sampling import Sample, Sampler, gather
from steepest.analysis.gradients.subject import Subject
from steepest.core.trees import Array
from steepest.methods.declare import Method
from steepest.planning import start
from steepest.planning.defaults import filled
from steepest.planning.start import Start
from steepest.rollouts import open_rollouts
from steepest.tasks import lqr
from steepest.tasks.base import Task
from steepest.tasks.resolve import resolve
from steepest.training.driver import open_driver

FIRST_SEED = 100  # Lower seeds were used to choose settings.
WHOLE_EPISODES = {"weighting": "to_go", "baseline": "time"}


def seeds(count: int, quick: bool) -> range:
    return range(FIRST_SEED, FIRST_SEED + (2 if quick else count))


def system(name: str, **arguments: Any) -> LinearSystem:
    found = resolve(f"lqr/{name}", arguments)
    assert isinstance(found, LinearSystem)
    return found


def at_gain(task: LinearSystem, gain: Array, rescale: Any = 1.0) -> Start:
    """The policy u = -Kx in training's own parameters, each state's divided by `rescale`."""
    fresh = start.fresh(Linear(), task, 0)
    input_gain = fresh.weights.gain * rescale
    params = (-np.asarray(gain).T / input_gain[:, None] / task.natural_scales()[1]).ravel().astype(np.float32)
    return fresh._replace(weights=fresh.weights._replace(params=params, gain=input_gain))


@contextlib.contextmanager
def subject_at(
    task: LinearSystem, gain: Array, action_std: float = 0.5, sigma: float = 0.1, kind: Any = Subject, **extra: Any
) -> Iterator[Subject]:
    begun = at_gain(task, gain)
    weights = begun.weights._replace(spread=np.float32(action_std) * begun.weights.spread)
    with open_rollouts(task, begun.actor, 1, 0) as rollouts:
        yield kind(rollouts, begun.actor, weights, sigma, task.horizon, **extra)


def samples(sampler: Sampler, task: Task, groups: int, seed: int) -> dict[str, Sample]:
    """Each estimator's gradient from `groups` groups, one in each row of `sums`."""
    steps = groups * (sampler.episodes // 2 * 2) * task.horizon
    found, _ = gather(sampler, steps, groups, task.horizon / 8, seed, 1)
    return {estimator.name: sample for estimator, sample in zip(sampler.estimators, found, strict=True)}


def variance(sample: Sample) -> float:
    return float(sample.sums.var(axis=0, ddof=1).sum())


@dataclasses.dataclass(frozen=True)
class Course:
    """The policy that a method would deliver after each of its updates, and before the first."""

    steps: Array
    policies: list[Policy]

    def gain_at(self, steps: float) -> Array:
        return self.policies[np.searchsorted(self.steps, steps, side="right") - 1].gain()[0]


def train(task: Task, method: Method, budget: int, seed: int, begun: Start | None = None) -> Course:
    """The method's own updates, with none of the validation that would pick the best of them."""
    begun = begun or start.fresh(Linear(), task, seed)
    with open_rollouts(task, begun.actor, 1, budget) as rollouts:
        driver = open_driver(filled(method, rollouts.task, begun), begun, rollouts, seed)
        steps, held = [0], [begun[:2]]
        while driver.fits(budget - steps[-1]):
            steps.append(steps[-1] + driver.advance(budget - steps[-1], steps[-1] / budget).steps)
            held.append(driver.candidates()[0][1:])
    return Course(np.array(steps), [Policy(*each) for each in held])


def episode_cost(task: LinearSystem, gain: Array) -> float:
    with np.errstate(over="ignore", invalid="ignore"):
        cost = float(lqr.episode_cost(np, task.problem, gain))
    return cost if np.isfinite(cost) else np.inf


def excess(task: LinearSystem, gain: Array) -> float:
    """Of the episode cost, over the best static gain's."""
    return episode_cost(task, gain) / episode_cost(task, task.best_static_gain) - 1


def draw_costs(axes: Any, task: LinearSystem, first: tuple[float, float], second: tuple[float, float]) -> None:
    """Contours of the episode cost over a gain of two entries, and a star at the best."""
    x, y = np.linspace(*first, 50), np.linspace(*second, 50)
    costs = [[excess(task, np.array([[a, b]])) for a in x] for b in y]
    axes.contour(x, y, np.log10(costs), np.arange(-1.5, 4, 0.5), colors="0.8", linewidths=0.8, linestyles="solid")
    axes.plot(*task.best_static_gain[0], "k*", markersize=9, zorder=5)
    axes.set(xlim=first, ylim=second)


def settings_of(method: Method) -> str:
    """As Python, with only what differs from the defaults."""
    changed = method.changes()
    return f"`{type(method).__name__}({', '.join(f'{name}={value!r}' for name, value in changed.items())})`"
