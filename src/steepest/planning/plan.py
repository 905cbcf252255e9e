"""From what the user asked for to everything that a run will do."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

import steepest
from steepest.core.errors import SteepestError, finite_number, whole_number
from steepest.evaluation.margins import obstacle
from steepest.methods.declare import PYTHON_OBJECT, Method
from steepest.methods.first_order.settings import BPTT
from steepest.methods.on_policy.settings import PPO
from steepest.methods.registry import Auto, settings_for
from steepest.methods.search.settings import ARS, SearchMethod, Surrogate
from steepest.planning import auto
from steepest.planning.defaults import default_budget, filled
from steepest.planning.recipe import Recipe
from steepest.planning.sizing import Sizes, gpu_sizes
from steepest.planning.stage import ROLES, Stage
from steepest.planning.start import Start
from steepest.policy import shapes
from steepest.policy.policy import Policy
from steepest.policy.shapes import Linear
from steepest.tasks.base import Task
from steepest.tasks.rationing import too_few

ENDLESS = 10**12  # Steps, for a run that only the clock ends.

_MANY_STEPS = 5_000_000  # From here, thousands of slots on a GPU leave an on-policy learner enough updates.


class Validation(NamedTuple):
    episodes: int  # In the full set. Without a time limit there are more, if `steps` holds them.
    steps: int
    screens: int  # A screen takes one in this many of them.
    round_eighths: int  # Eighths of them in each round that confirms a target; 0 for a screen's worth.
    rounds: int  # The most such rounds.
    discount: int  # How many of its steps cost as much as one of training's.


class Checks(NamedTuple):
    """How stability and requirements are upheld."""

    validates: bool  # Whether validation ranks by them.
    steers: bool  # Whether searches rank by them too.
    hard: int  # The hardest scenarios found, which every candidate replays.
    analysed: int  # How many of those are kept for the margins.
    audit: int  # Scenarios on which a search's centre is examined for harder ones,
    every: int  # once in this many generations.
    closing: int  # Fresh scenarios for the final answer.


@dataclasses.dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]
    budget: int
    patience: int  # Steps without progress after which the run has converged; 0 to go on regardless.
    validation: Validation
    compiles: bool  # Whether a task that also runs in NumPy is compiled.
    gpu: Sizes | None  # The settings that were sized for a GPU, if the run uses one.
    checks: Checks
    specification: dict[str, Any]  # What is required, the task's own bounds included; the objective; the corners.
    episodes: int = 0  # The cap on every episode played; 0 for none.
    seconds: float = 0.0  # By when the run must be over; 0 for no limit.

    def closing_episodes(self, recipe: Recipe) -> tuple[int, int]:
        """Under a cap: what is kept back to validate one last candidate, and to score the best."""
        corners = len(recipe.task.corner_scenarios)
        return self.validation.episodes + corners, self.checks.closing + corners

    def with_budget(self, recipe: Recipe) -> Self:
        """For a resume, whose recipe may have new totals."""
        caps: Any = {"episodes": recipe.episodes or 0, "seconds": recipe.seconds or 0.0}
        patience = 0 if _most_steps(recipe) else self.patience
        return dataclasses.replace(self, budget=_most_steps(recipe) or self.budget, patience=patience, **caps)

    def describe(self, recipe: Recipe, begun: Collection[str] | None = None) -> str:
        """What will run or, given the roles that have `begun`, what did."""
        names = {
            s.role: f"{s.method.name} ({recipe.actor(s.policy)})" for s in self.stages if s.role in (begun or ROLES)
        }
        opening, finish = names.pop("opening", None), names.pop("finish", None) and begun
        racers = (", raced against " if begun else ", taking turns as needed with ").join(names.values())
        return ", after a try of ".join(filter(None, [racers, opening])) + ", finished by bptt" * bool(finish)

    def notes(self, recipe: Recipe) -> list[str]:
        """What `auto` found out about the task."""
        shape = self.stages[0].policy
        if recipe.policy or not shape or shape.history == 1:
            return []
        return [
            "Earlier observations and actions tell what the present observation does not, so the policy remembers "
            f"{shape.history} steps. Call policy.reset() at the start of each episode."
        ]

    def to_json(self) -> dict[str, Any]:
        stages = [
            stage._asdict()
            | {"method": stage.method.name, "policy": shapes.to_json(stage.policy) if stage.policy else "start"}
            | {"settings": stage.method.to_json()}
            for stage in self.stages
        ]
        parts = {
            "stages": stages,
            "validation": self.validation._asdict(),
            "checks": self.checks._asdict(),
            "gpu": False if self.gpu is None else self.gpu,
        }
        return {"release": steepest.__version__, **vars(self) | parts}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], asked: Method) -> Self:
        """`asked` supplies the settings that are Python objects. Damage raises a built-in error."""
        stages = tuple(_stored_stage(asked, **stage) for stage in stored["stages"])
        roles = [stage.role for stage in stages]
        if roles != sorted({"main", *roles}, key=ROLES.index):
            raise ValueError("its stages do not make a run")
        counts = {name: whole_number(name, n, int(name != "round_eighths")) for name, n in stored["validation"].items()}
        budget, patience = whole_number("budget", stored["budget"]), whole_number("patience", stored["patience"], 0)
        gpu = None if stored["gpu"] is False else dict(stored["gpu"])
        checks: Any = {k: n if isinstance(n, bool) else whole_number(k, n, 0) for k, n in stored["checks"].items()}
        rest = bool(stored["compiles"]), gpu, Checks(**checks), dict(stored["specification"])
        caps = (
            whole_number("episodes", stored.get("episodes", 0), 0),
            finite_number("seconds", stored.get("seconds", 0)),
        )
        return cls(stages, budget, patience, Validation(**counts), *rest, *caps)


def plan(recipe: Recipe, has_gpu: Callable[[], bool] = bool) -> Plan:
    """Fill in every setting, or refuse the run. `has_gpu` is only asked if the run would suit one."""
    compiles = not isinstance(recipe.method, Auto)  # `auto` often ends before JAX could load.
    task, specification, cap = recipe.task.fastest(compiles), recipe.specification, recipe.episodes
    steps = min(recipe.steps or ENDLESS, cap * task.horizon) if cap else recipe.steps
    is_free = not (cap or specification.needs_search or specification.requirements)
    is_at_home = is_free and task.wants_gpu and has_gpu()  # A JAX environment uses a GPU, however small the run.
    if is_at_home and not compiles and (steps or 0) >= _MANY_STEPS and not isinstance(recipe.policy, Policy):
        return plan(dataclasses.replace(recipe, method=PPO()), has_gpu)
    stages, costs, checks, sizes = [], [], _checks(recipe, task), None
    for stage in _stages(recipe, task, steps):
        start = recipe.start(stage.policy)
        start = start._replace(adapts=False, warm=True) if stage.role == "finish" else start
        settings, actor = _settings(stage.method, recipe, task, start, steps), start.actor
        if compiles and is_free and (sizes := gpu_sizes(task, stage.method, settings, actor, steps)) is not None:
            sizes = sizes if has_gpu() else None
            settings = filled(stage.method.replace(sizes), task, start, steps) if sizes else settings
        settings.check(task, actor)
        stages.append(stage._replace(method=settings, step_cost=_step_cost(task, settings, actor.size)))
        costs.append(_first_iteration(settings, actor.size, task, checks, specification.needs_episodes))
    first = next((n for n, stage in enumerate(stages) if stage.role == "rival" and stage.head_start), 0)
    # An opening that may come to nothing takes none of the others' default steps.
    extra = sum(stage.head_start for stage in stages if stage.role == "opening" and stage.patience)
    budget = _most_steps(recipe) or default_budget(costs[first]) * (1 if recipe.target is None else 3) + extra
    if budget < min(costs):
        raise SteepestError(
            f"A budget of {budget:,} steps is too small: one iteration of {stages[int(np.argmin(costs))].method.name} "
            f"on this task needs {min(costs):,}."
        )
    open_ended = steps is None and recipe.target is None and recipe.validate_every != 0
    patience = 150 * min(task.horizon, 1000) * open_ended
    sizes = {} if is_at_home and sizes is None else sizes
    if sizes is not None:  # Analysing loops on the host would keep the GPU waiting.
        checks = checks._replace(validates=False, steers=False)
    held = specification.to_json() | {"require": [each.text for each in specification.requirements]}
    planned = Plan(tuple(stages), budget, patience, validation_sizes(task, budget), compiles, sizes, checks, held)
    planned = planned.with_budget(recipe)
    return _capped(planned, recipe, task, stages[first].method, costs[first]) if cap else planned


def _stages(recipe: Recipe, task: Task, steps: int | None) -> list[Stage]:
    method = recipe.method
    if isinstance(method, Auto):
        return auto.stages(task, recipe, steps)
    if recipe.specification.needs_search and method.family not in ("search", "model" * hasattr(task, "design")):
        raise SteepestError(
            f"{method.name} can only raise the mean return. For requirements, corners or another objective, leave the "
            f"method to auto or name a search, such as cma. It can start from what {method.name} has learnt."
        )
    return [Stage("main", method, auto.shape_for(method, task, recipe))]


def _settings(asked: Method, recipe: Recipe, task: Task, start: Start, steps: int | None) -> Method:
    if not start.actor.size:
        raise SteepestError("This Controller has no parameters to tune.")
    settings = filled(_with_scenarios(asked, recipe, task), task, start, steps, recipe.is_hurried)
    if not (recipe.episodes and settings.family == "learner"):
        return settings
    # A young policy's episodes may be a tenth as long.
    most = {"batch": max(recipe.episodes * min(task.horizon, 1000) // 100, 256), "slots": max(recipe.episodes // 50, 1)}
    left_open = (name for name in most if getattr(asked, name) is None)
    return settings.replace({name: min(getattr(settings, name), most[name]) for name in left_open})


def _first_iteration(settings: Method, size: int, task: Task, checks: Checks, needs_episodes: bool) -> int:
    """Its steps, with those of the episodes on which requirements are examined."""
    length, examined = task.horizon if task.time_limited else 1, 0
    if isinstance(settings, Surrogate):
        examined = len(task.corner_scenarios)
    elif isinstance(settings, SearchMethod) and needs_episodes:
        examined = (settings.candidates(size) + 1) * checks.hard + checks.audit + len(task.corner_scenarios)
    return settings.least_steps(size, length) + examined * length


def _most_steps(recipe: Recipe) -> int:
    """By what the user asked for; 0 if that leaves it to the default."""
    by_episodes = recipe.episodes and recipe.episodes * recipe.task.fastest(allow_jax=False).max_steps
    return int(recipe.steps or by_episodes or ENDLESS * bool(recipe.seconds))


def _sample(recipe: Recipe, share: int, least: int) -> int:
    """Scenarios that take one in `share` of a cap's episodes."""
    return 1 if recipe.task.is_deterministic else int(np.clip(recipe.episodes // share, least, 64))


def _capped(planned: Plan, recipe: Recipe, task: Task, method: Method, cost: int) -> Plan:
    """With the fewest checks that will do. `cost` is that of the first iteration, by `method`."""
    size, checks = _sample(recipe, 30, 3), planned.checks._replace(closing=_sample(recipe, 20, 4))
    validation = Validation(size, size * task.horizon, 1, 0, 3, 1)
    planned = dataclasses.replace(planned, validation=validation, checks=checks)
    is_by_episode = task.time_limited or isinstance(method, SearchMethod)
    iteration = math.ceil(cost / (task.horizon if task.time_limited or not is_by_episode else 1))
    check, score = planned.closing_episodes(recipe)
    normalises = any(getattr(stage.method, "normalise", False) for stage in planned.stages)
    least = recipe.task.trials + normalises + 2 * check + iteration + getattr(method, "slots", 0) + score
    if recipe.episodes < least:
        raise SteepestError(too_few(recipe.episodes, least))
    return planned


def _checks(recipe: Recipe, task: Task) -> Checks:
    """With nothing asked for, only a loop that the user designed is steered: a gain, or a Controller."""
    specification, start = recipe.specification, recipe.policy if isinstance(recipe.policy, Policy) else None
    has_margins = not obstacle(recipe.task, start.actor if start else recipe.actor(Linear()))
    is_designed = bool(start and (start.actor.controller or start.actor.is_gain))
    steers = bool(specification.needs_search or specification.requirements or (has_margins and is_designed))
    analysed = (3 if specification.names("margin") or not specification.needs_episodes else 2) * has_margins
    played = min(len(specification.names("measure", "info", "return")) + 2, 8) * specification.needs_episodes
    played = min(played, _sample(recipe, 200, 1)) if recipe.episodes else played
    return Checks(
        validates=steers or has_margins,
        steers=steers,
        hard=analysed + played,
        analysed=analysed,
        audit=_sample(recipe, 50, 2) if recipe.episodes else 32 if task.cheap else 12,
        every=4,
        closing=(300 if task.cheap else 60) if specification.requirements else 100,
    )


def _with_scenarios(method: Method, recipe: Recipe, task: Task) -> Method:
    """Where the run, and not the task alone, says how many scenarios each candidate should meet."""
    share = recipe.specification.objective.share
    if isinstance(method, BPTT) and recipe.task.is_deterministic:
        return method.replace({"episodes": method.episodes or 1})
    if not isinstance(method, SearchMethod) or method.episodes:
        return method
    if recipe.episodes or recipe.task.is_deterministic:  # Some 200 results to model, or 40 generations.
        episodes = _sample(recipe, 150 if isinstance(method, Surrogate) else 400, 1 if share == 1 else 3)
        return method.replace({"episodes": min(episodes, 8), "max_rounds": method.max_rounds or 1})
    if recipe.specification.needs_search:  # Along a bound returns differ little, and a worst share needs members.
        episodes = int(np.clip(math.ceil(2 / (share or 1)), *((8, 64) if task.cheap else (2, 16))))
        return method.replace({"episodes": episodes, "max_rounds": method.max_rounds or 4})
    return method


def _step_cost(task: Task, method: Method, size: int) -> float:
    """Learning outweighs a cheap step. Wide `ars` moves its policy seldom, and so needs validating less often."""
    if task.cheap:
        return {"learner": 4.0, "first_order": 2.0}.get(method.family, 1.0)
    return 0.5 if isinstance(method, ARS) and method.candidates(size) >= 32 else 1.0


def validation_sizes(task: Task, budget: int) -> Validation:
    if not task.cheap:
        steps = max(min(16_000, budget // 8), 1)
        return Validation(int(np.clip(steps // task.horizon, 4, 256)), steps, 8, 3, 12, 1)
    # Cheap steps cost by the call, so a screen is as large as a call allows. Tuning goes up to the edge of what it
    # is shown, and a rare failure takes many episodes to show.
    screen = int(np.clip(20_000 // (task.horizon * max(task.observations.size // 10, 1)), 32, 256))
    screens = 8 if task.termination == "failure" else 1
    return Validation(screen * screens, screen * screens * task.horizon, screens, 0, 2, 5)


def _stored_stage(
    asked: Method, role: str, method: str, policy: Any, settings: Any, step_cost: float, **steps: int
) -> Stage:
    objects = {name: getattr(asked, name) for name, value in settings.items() if value == PYTHON_OBJECT}
    chosen = settings_for(method, settings | objects)
    if None in vars(chosen).values():
        raise ValueError("its plan leaves a setting open")
    counts = {name: whole_number(name, value, least=0) for name, value in steps.items()}
    shape = None if policy == "start" else shapes.from_json(policy)
    return Stage(role, chosen, shape, **counts, step_cost=finite_number("step_cost", step_cost, positive=True))
