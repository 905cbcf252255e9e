"""Every default that depends on the task, with its reason."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from steepest.core.trees import Array
from steepest.methods.declare import Method
from steepest.methods.first_order.settings import BPTT
from steepest.methods.learner_settings import LearnerMethod
from steepest.methods.model_based.settings import LQG_EPISODES, Nominal
from steepest.methods.off_policy.settings import DPG
from steepest.methods.on_policy.settings import NPG, PPO, REINFORCE, TRPO, OnPolicyMethod
from steepest.methods.registry import implementation
from steepest.methods.search.base import Search
from steepest.methods.search.settings import ARS, CMA, ES, GA, SearchMethod, Uniform
from steepest.planning.start import Start
from steepest.tasks.base import Task

DEFAULT_STEPS = 1_000_000
Settings = TypeVar("Settings", bound=Method)


def default_budget(iteration_steps: int) -> int:
    return max(DEFAULT_STEPS, 300 * iteration_steps)


def thoroughness(task: Task, is_hurried: bool) -> float:
    """0 where time is what counts for `dpg`, and 1 where steps are. More work did not help with discrete actions."""
    return 0.0 if task.cheap or is_hurried else task.actions.continuous / task.actions.size


def replaying_layers(task: Task, is_hurried: bool) -> tuple[int, ...]:
    """The hidden layers of `dpg`'s policy, unless the user names one."""
    return (_width(task, 64 * 2 ** thoroughness(task, is_hurried), 128),) * 2


def gradient_episodes(task: Task, steps: int | None) -> int:
    return int(np.clip((steps or DEFAULT_STEPS) // (200 * task.horizon), 2, np.clip(800 // task.horizon, 8, 64)))


@dataclasses.dataclass
class Case:
    """What a default may depend on. A search over a plain function has only a size."""

    asked: Any
    now: Any  # The same settings, filled in as far as the rows above.
    size: int
    task: Any = None
    start: Any = None
    steps: int = DEFAULT_STEPS
    is_hurried: bool = False  # By a target or a deadline.

    @property
    def is_gain(self) -> bool:
        """Whether the policy is a linear system's gain matrix."""
        actor = self.start.actor
        return bool(self.task.finite_horizon and actor.is_gain and not (actor.bias or self.now.normalise))

    @property
    def thoroughness(self) -> float:
        return thoroughness(self.task, self.is_hurried)

    @property
    def scarcity(self) -> float:
        """The factor on `dpg`'s work for each step, which fills about a minute when the budget is small."""
        return float(np.clip(math.sqrt(DEFAULT_STEPS / self.steps), 1, 3) ** self.thoroughness)

    @property
    def continuous_share(self) -> float:
        return float(self.task.actions.continuous / self.task.actions.size)

    def by_actuators(self, few: float, many: float) -> float:
        """From `few`, for up to 3 continuous elements in an action, to `many` for 6 and more."""
        return float(np.interp(self.task.actions.continuous, (3, 6), (few, many)))

    @property
    def adapts_discount(self) -> bool:
        """A discount that was asked for is the objective."""
        return self.asked.gamma is None

    @property
    def widens(self) -> bool:
        """Whether `ars` has the policy and the budget for 8 generations of 16 directions, on a dear simulator."""
        asked = self.asked
        if not self.task or self.task.cheap or self.start.warm or asked.directions or asked.top or asked.step_size:
            return False
        return bool(self.size >= 30 and self.steps >= 8 * 32 * self.now.episodes * self.task.horizon)


class Default(NamedTuple):
    rule: Callable[[Case], Any]
    reason: str


def _sigma(c: Case) -> float:
    actor = c.start.actor
    sigma = 0.3 / math.sqrt(actor.fan_in)
    if not isinstance(c.now, ARS):
        return sigma
    if not actor.has_distribution or c.start.warm or not actor.actions.bounded.all():
        return sigma / 5
    return float(np.clip(3 / actor.size, sigma / 2, 2 * sigma))


def _scenarios(c: Case) -> int:
    least = 4 if c.task.termination == "failure" else 2 if c.start.warm else 1
    affordable = max(c.steps // (400 * c.task.horizon), 2)  # Some 40 generations of 10 candidates.
    return int(np.clip(min(400 // c.task.horizon, affordable), least, 8))


def _discount(c: Case, furthest: int) -> float:
    return 1.0 if c.task.finite_horizon else 1 - 1 / min(max(c.task.horizon / 2, 20), furthest)


def _by_gain(usual: Any, for_gain: Any, reason: str) -> Default:
    return Default(lambda c: for_gain if c.is_gain else usual, f"{usual}; {for_gain} for a gain, {reason}")


def _by_thoroughness(quick: float, thorough: float, reason: str) -> Default:
    text = f"{quick:g}; {thorough:g} where steps count for more than time, {reason}"
    return Default(lambda c: type(quick)(round(quick * (thorough / quick) ** c.thoroughness, 6)), text)


def _width(task: Task, usual: float, most: int) -> int:
    """Grows with the elements of an action beyond 6. Inputs are no guide, since many may say nothing."""
    return min(16 * round(usual * max(task.actions.size / 6, 1) ** 0.6 / 16), most)


def _on_a_cpu(value: float) -> Default:
    return Default(lambda c: value, f"{value:g}, unless a GPU has room for more")


# A method gets the rows of each class that it derives from, in this order. A setting that has a value keeps it.
# fmt: off
DEFAULTS: dict[type[Method], dict[str, Default]] = {
    SearchMethod: {
        "sigma": Default(_sigma, "moves each output alike however many inputs there are; less for ars, whose sigma "
                         "never adapts and blurs the optimum, unless a small policy's actions saturate"),
        "episodes": Default(_scenarios, "up to 8, as far as the budget allows: a short episode says little, and "
                            "failures hide in the hard cases"),
        "max_rounds": Default(lambda c: 16 if c.asked.episodes is None and c.now.episodes > 1 else 1,
                              "16, unless episodes is set or is 1: it takes two scenarios to show the noise"),
        "bonus_share": Default(lambda c: 0.9 * (c.asked.survival_bonus is None and not c.start.warm
                                                and c.task.termination == "neutral"),
                               "0.9 for a fresh policy, which pay for surviving teaches to stand still"),
        "survival_bonus": Default(lambda c: 0.0, "0, since bonus_share estimates it"),
    },
    ES: {"population": _on_a_cpu(32), "step_size": _on_a_cpu(1.0)},
    GA: {"population": _on_a_cpu(32)},
    Uniform: {"population": _on_a_cpu(32)},
    CMA: {"population": Default(lambda c: 4 + int(3 * math.log(c.size)), "Hansen's 4 + 3 ln n for n parameters")},
    ARS: {
        "directions": Default(lambda c: 16 if c.widens else min(max(c.size // 6, 4), 8),
                              "4 to 8 by size; 16 with room for them, which keeps a simulator's threads full"),
        "top": Default(lambda c: 8 if c.widens else c.now.directions, "all, or the better half of a default 16"),
        "step_size": Default(lambda c: 2.5 if c.widens else 1.5, "1.5; that better half bears 2.5"),
        "offset_sigma": Default(lambda c: 0.1 if c.task and c.task.actions.continuous and c.start.actor.bias
                                and not c.start.actor.hidden else 1.0,
                                "0.1 without hidden layers: offsets that wander would pin actions at their bounds"),
    },
    Nominal: {
        "episodes": Default(lambda c: math.ceil(2 * (c.task.observations.size + c.task.actions.size) / c.task.horizon)
                            if c.start.actor.is_gain else LQG_EPISODES,
                            "twice as many steps as a row of the fit has unknowns; on a Loop, two for each design"),
        "growth": Default(lambda c: 0.0 if c.asked.episodes else 0.1,
                          "0.1, unless episodes is set: a fit changes little until its data have grown"),
        "excitation": Default(lambda c: 1.0, "1, before anything is known of the system"),
        "match_noise": Default(lambda c: c.asked.excitation is None, "unless excitation is set: noise would hide B"),
    },
    BPTT: {
        "episodes": Default(lambda c: gradient_episodes(c.task, c.steps),
                            "8, or up to 64 short ones; down to 2 where the budget would not hold 200 updates"),
        "step_size": Default(lambda c: (0.1 if c.start.actor.is_users else 0.1 / math.sqrt(c.start.actor.fan_in))
                             / (3 if c.start.warm and not c.start.actor.is_users else 1),
                             "moves each output alike however many inputs there are; a third for a trained network"),
    },
    OnPolicyMethod: {
        "batch": Default(lambda c: min(100 * c.task.horizon, 20_000) if c.is_gain else 2048,
                         "2048; 100 episodes for a gain, as a small batch misses the long tail of a quadratic cost"),
        "slots": _by_gain(16, 100, "whose steps are cheap"),
        "episodes": Default(lambda c: max(c.now.batch // c.task.horizon, 8) * (
                                c.now.weighting == "whole" or c.now.baseline != "value"),
                            "0, unless the weights need whole episodes: then a batch of them, and at least 8"),
        "gamma": Default(lambda c: _discount(c, 200), "looks half an episode ahead, from 20 to 200 steps"),
        "gae_lambda": _by_gain(0.95, 1.0, "whose optimum a critic's bias would move"),
        "initial_std": _by_gain(0.5, 2.0, "where only wide noise shows through the system's own"),
        "learn_std": _by_gain(True, False, "whose optimum hardly depends on the noise"),
        "critic_width": _by_gain(128, 32, "whose value is a quadratic"),
        "critic_epochs": _by_gain(8, 2, "whose batches are large"),
        "critic_minibatch": _on_a_cpu(256),
    },
    REINFORCE: {
        "step_size": Default(lambda c: 3e-3 if c.start.actor.hidden else 0.1 if c.is_gain else 3e-2,
                             "0.003 for an MLP, 0.1 for a gain and else 0.03: fewer weights must each move further"),
    },
    PPO: {
        "step_size": Default(lambda c: 5e-4 if c.start.actor.hidden else 2e-3,
                             "0.0005 for an MLP and else 0.002: fewer weights must each move further"),
        "minibatch": _on_a_cpu(128),
    },
    TRPO: {"max_kl": _by_gain(0.05, 0.01, "which must settle closely")},
    NPG: {"max_kl": _by_gain(0.03, 0.01, "which must settle closely")},
    DPG: {
        "gamma": Default(lambda c: _discount(c, 100),
                         "looks half an episode ahead, from 20 to 100 steps"),
        "longest_view": Default(lambda c: min(c.task.horizon / 2, 500) * (c.adapts_discount and c.now.gamma < 1),
                                "half an episode, up to 500: a short view mistakes uneven rewards for progress"),
        "ending_view": Default(lambda c: c.by_actuators(2, 1) ** c.continuous_share,
                               "2, to see a fall coming; down to 1 for 6 actions, where that teaches a cautious gait, "
                               "and for discrete ones"),
        "daring": Default(lambda c: 0.7 * c.adapts_discount, "0.7: pay for surviving teaches standing still"),
        "caution": Default(lambda c: c.by_actuators(0.2, 0.5) * c.adapts_discount,
                           "0.2, up to 0.5 for 6 actions: an ending loses more steps than the discount sees"),
        "restart_until": Default(lambda c: 40_000 * (c.task.horizon >= 500 and c.task.copyable),
                                 "40,000 for long episodes, in which a young policy gets stuck"),
        "batch": Default(lambda c: 512, "512, so that the policy that acts is never far behind"),
        "slots": Default(lambda c: min(32, c.task.max_slots), "32, or 16 copies of an environment, which may be large"),
        "critic_width": Default(lambda c: _width(c.task, 96 * 1.8**c.thoroughness, 256),
                                "96, rising above 6 actions; 1.8 times that where steps count for more; at most 256"),
        "replays": Default(lambda c: round(20 * 1.4**c.thoroughness * c.scarcity * min(176 / c.now.critic_width, 1)),
                           "20; from 28 to 84 as fewer steps must be made the most of; fewer for a very wide Q"),
        "minibatch": _by_thoroughness(128, 256, "which a wider Q fits more cheaply"),
        "recency": Default(lambda c: 2 ** (1 + c.continuous_share - c.thoroughness) / c.scarcity**0.5,
                           "4; 2 for discrete actions, whose rare states must not be forgotten; down to 1.2 as Q has "
                           "room and time for more"),
        "tracking": _by_thoroughness(0.3, 0.2, "whose updates take more steps"),
        "step_size": _by_thoroughness(3e-3, 2e-3, "whose updates take more steps"),
        "critic_step_size": _by_thoroughness(3e-3, 2e-3, "whose updates take more steps"),
        "average": Default(lambda c: round((8000 + 17_000 * c.continuous_share) / c.scarcity**2),
                           "25,000; 8,000 for discrete actions; down to a ninth on a small budget, at whose end the "
                           "policy is still improving"),
        "lookahead": Default(lambda c: 5, "5: further rewards would owe too much to the noise"),
        "effort": Default(lambda c: 0.015, "0.015, which keeps outputs off their bounds where Q is flat"),
        "whiten": Default(lambda c: True, "true: inputs that move together slow Adam down"),
        "initial_std": Default(lambda c: 0.8, "0.8, which tries the whole of an action's range"),
        "correlation": Default(lambda c: 0.5 * c.scarcity**0.17 * min(6 / c.task.actions.size, 1),
                               "0.5, up to 0.6 on a small budget; falling above 6 actions as their noise adds up"),
        "smoothing": Default(lambda c: c.by_actuators(0.12, 0.2),
                             "0.12; up to 0.2 for 6 actions, as their guard against endings"),
        "ending_std": Default(lambda c: c.asked.final_std or 0.2 + c.continuous_share * c.by_actuators(0.1, -0.05),
                              "final_std if set; else 0.3, falling to 0.15 as the noise of more actions adds up; 0.2 "
                              "for discrete ones"),
        "final_std": Default(lambda c: 0.28, "0.28, which leaves the policy 1.3 nats for each element of the action"),
    },
}
# fmt: on


def rows_for(kind: type[Method]) -> dict[str, Default]:
    rows: dict[str, Default] = {}
    for base, own in DEFAULTS.items():
        if issubclass(kind, base):
            rows |= {name: row for name, row in own.items() if name not in rows}
    return rows


def filled(method: Settings, task: Task, start: Start, steps: int | None = None, is_hurried: bool = False) -> Settings:
    """With nothing left open, for a task in the form in which it will run."""
    now = method if start.adapts or "normalise" not in method.rules() else method.replace({"normalise": False})
    now = _fill(
        Case(method, now, start.actor.size, task, start, steps or DEFAULT_STEPS, is_hurried), rows_for(type(method))
    )
    if isinstance(now, LearnerMethod):
        now = now.replace(
            {"slots": min(now.slots, now.batch)} if task.copyable else _in_lockstep(method, now, task, steps)
        )
    return now


def _in_lockstep(asked: Any, now: LearnerMethod, task: Task, steps: int | None) -> dict[str, int]:
    """A vector environment steps all its copies anyway, so each gets a slot, if the budget lets it play an episode."""
    affordable = (steps or DEFAULT_STEPS) // int(np.clip(task.horizon, 320, 1000))
    slots = min(asked.slots or max(affordable, now.slots), task.max_slots)
    batch = asked.batch or max(now.batch, slots * min(now.batch // now.slots // 2, 16))
    return {"slots": min(slots, batch), "batch": batch}


def open_search(method: SearchMethod, x0: Array, sigma: Array, low: Array, high: Array, seed: int) -> Search[Any]:
    """A search over a plain function. The settings that all searches share are for policies, and stay open."""
    rows = {name: row for name, row in rows_for(type(method)).items() if name not in SearchMethod.rules()}
    search: Search[Any] = implementation(method)(_fill(Case(method, method, x0.size), rows), x0, sigma, low, high, seed)
    return search


def _fill(case: Case, rows: dict[str, Default]) -> Any:
    for name, row in rows.items():
        if getattr(case.now, name) is None:
            case.now = case.now.replace({name: row.rule(case)})
    return case.now
