"""Going on from a checkpoint that another release wrote.

The run is planned afresh. Each stage starts from its last policy, and takes every part of the stored state that still
fits: a normaliser, a critic, a replay ring, a covariance. So no release needs to remember another's defaults.
"""

import collections
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from steepest.core import trees
from steepest.core.trees import Array
from steepest.planning.plan import Plan, plan
from steepest.planning.recipe import Recipe
from steepest.planning.stage import ROLES
from steepest.policy import shapes
from steepest.policy.actors.base import Weights
from steepest.policy.shapes import MLP, Bilinear, Linear
from steepest.tasks.policies import network_for
from steepest.training.schedule import Schedule

Fields = TypeVar("Fields")
Checkpoint = tuple[dict[str, Any], dict[str, Array]]


def replanned(recipe: Recipe, header: Mapping[str, Any], has_gpu: Callable[[], bool]) -> Plan:
    """Today's plan, for the network that the run has been training."""
    planned = plan(recipe, has_gpu)
    stored = header["plan"]["stages"][0]["policy"]
    if recipe.policy is None and stored and shapes.from_json(stored) != planned.stages[0].policy:
        return plan(dataclasses.replace(recipe, policy=shapes.from_json(stored)), has_gpu)
    return planned


def known(kind: type[Fields], stored: Mapping[str, Any]) -> Fields:
    """A dataclass from those stored fields that it still has."""
    return kind(**{name: value for name, value in stored.items() if name in vars(kind)["__dataclass_fields__"]})


def fitted(saved: Mapping[str, Array], schedule: Schedule, inherited: dict[str, Weights]) -> dict[str, Array]:
    """Another release's snapshot as one of `schedule`, whose drivers start from what is put in `inherited`."""
    begun = [role for role in schedule.stages if f"{role}.standing.steps" in saved]
    last = int(saved["turn.last"]) if ROLES[saved["turn.last"]] in begun else 0
    result: dict[str, Any] = {"turn": {"last": last, "next": last % 2 * ("rival" in begun)}}
    for role in begun:
        own = trees.branch(saved, role)
        if weights := trees.branch(own, "delivered"):
            inherited[role] = Weights(**weights)
        result[role] = _merged(schedule.driver(role).snapshot(), own) | {"standing.steps": own["standing.steps"]}
    return {path: np.asarray(leaf) for path, leaf in trees.flatten(result).items()}


def _merged(fresh: Mapping[str, Array], stored: Mapping[str, Array]) -> dict[str, Array]:
    """A driver's `fresh` snapshot, with each part replaced by the stored one if all of that fits."""
    parts: dict[tuple[str, ...], dict[str, Array]] = collections.defaultdict(dict)
    for path, leaf in stored.items():
        parts[tuple(path.split(".")[: 1 + path.startswith("state.")])][path] = leaf
    result = dict(fresh)
    for part in parts.values():
        if all(path in fresh and np.shape(fresh[path]) == leaf.shape for path, leaf in part.items()):
            result |= part
    return result


def in_format_3(header: dict[str, Any], arrays: dict[str, Array], recipe: Recipe) -> Checkpoint:
    """Formats 1 and 2 name neither their stages nor their networks, so both are told from the arrays."""
    if header["version"] >= 3:
        return header, arrays
    driver, ledger = trees.branch(arrays, "driver"), header["ledger"]
    parts = {role: trees.branch(driver, name) for role, name in zip(ROLES, _PLACES, strict=False)}
    if "standings.turn" not in driver:
        parts["main"] = driver
    last = 2 if driver.get("opening.is_open") else int(driver.get("standings.last", 0))
    result = {"history": arrays["history"], "schedule.turn.last": last}
    for role, part in parts.items():
        is_search = "0.mean" in part or "0.members" in part
        for path, leaf in part.items():
            head, dot, rest = path.partition(".")
            result[f"schedule.{role}.{_SEARCH_PARTS[int(head)] if is_search else head}{dot}{rest}"] = leaf
        if part.get("iteration", part["3"].flat[0] if "3" in part else 0):
            result[f"schedule.{role}.standing.steps"] = json.loads(arrays["history"].tobytes())[-1]["steps"]

    def shape_of(params: Array) -> Any:
        known = [recipe.policy] if isinstance(recipe.policy, shapes.Shape) else []
        fitting = (s for s in (*known, Linear(), Bilinear(), MLP((64, 64))) if _size(s, recipe) == params.size)
        return None if header["recipe"]["policy"] == "start" else shapes.to_json(next(fitting))

    kept = {}
    for name, method in ledger.pop("methods").items():
        own = trees.branch(arrays, f"best.{name}")
        kept[name] = {"method": method, "policy": shape_of(own["candidate.params"])}
        own |= {"lengths": own["failed_at"], "failed": own["failed_at"] > 0}
        result |= {f"best.{name}.{path}": leaf for path, leaf in own.items()}
    learnt = parts["main"].get("delivered.params")
    stages = [{"policy": None if learnt is None else shape_of(learnt)}]
    updated = header | {"plan": {"stages": stages}, "validation": ledger | {"kept": kept}}
    return updated, {path: np.asarray(leaf) for path, leaf in result.items()}


_PLACES = ("drivers.0", "drivers.1", "opening.driver")
_SEARCH_PARTS = ("state.search", "state.moments", "average", "counters")


def _size(shape: shapes.Shape, recipe: Recipe) -> int:
    try:
        return network_for(shape, recipe.task).size
    except ValueError:  # Too large a policy, which this run therefore did not have.
        return 0
