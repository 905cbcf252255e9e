"""What may be said of a finished run."""

import numpy as np

from steepest.core.objective import Objective, Outcomes
from steepest.evaluation import paired
from steepest.policy.actors.base import Weights
from steepest.training.validation import Scored, Validator

ENDING_QUESTION = (
    "What does an early ending mean? It was taken as a failure, which training avoids. "
    'If it is the goal, give the task termination="goal".'
)


def untrained(weights: Weights) -> Weights:
    return weights._replace(params=np.zeros_like(weights.params))


def has_learnt(validator: Validator, score: Scored, start: Weights | None, objective: Objective) -> bool:
    """Whether the delivered policy beats the user's `start` or, without one, a policy that is all zeros."""
    delivered = score.candidate.weights
    first = start or untrained(delivered)
    if np.array_equal(delivered.params, first.params):
        return False
    for before in validator.rounds_beside(score.candidate._replace(weights=first), score):
        after = before._replace(**{name: getattr(score, name)[: len(before.returns)] for name in Scored._fields[2:]})
        if is_better(after, before, objective):
            return True
    return False


def is_better(after: Outcomes, before: Outcomes, objective: Objective) -> bool:
    """A few episodes cannot prove even a plain gain, so one that outweighs its own spread will do."""
    gains, ranks = after.returns - before.returns, [objective.rank(each) for each in (after, before)]
    return (gains.mean() > gains.std() and ranks[0] > ranks[1]) or paired.verdict(after, before, objective) == "better"


def nothing_learnt(score: Scored, is_warm: bool) -> str:
    if is_warm:
        return (
            f"On {len(score.returns)} episodes, the result is not clearly better than the policy that it started from."
        )
    return (
        f"The run learnt nothing: on {len(score.returns)} episodes, its policy is no better than an untrained one. "
        "Try another method, or a reward that shows the way to the goal."
    )


def missed_target(target: float, score: Scored, was_barred: bool) -> str:
    """`was_barred` says that failures or violations alone have kept a policy from being confirmed."""
    if score.mean < target:
        return f"The target of {target:g} was missed."
    if was_barred or score.failed.any():
        return (
            f"The return is above the target of {target:g}, but failures kept it from being confirmed: "
            "none may fail, be unstable or break a requirement."
        )
    return f"The return is above the target of {target:g}, but by too little for the episodes played to confirm it."


def passed_over(forgone: float) -> str:
    return (
        f"A policy that returned {forgone:.4g} in validation was passed over, because its loop was unstable. "
        'To allow that, require "spectral_radius <= 1.1".'
    )
