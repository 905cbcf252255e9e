"""Whether float32 can carry a policy's inputs and outputs."""

import numpy as np

from steepest.core.trees import Array
from steepest.policy.export import interface
from steepest.policy.policy import Policy

RESOLUTION = 5e-4
"""Rounding may move an action by this share of its half range: one step of a 12-bit converter."""

_MOST_WEIGHT = 32  # A steeper policy than this is a switch, which rounding only shifts.


def too_fine(policy: Policy) -> list[str]:
    """The names of a network's inputs, and of any policy's actions, whose offsets leave float32 too few digits."""
    actor, (params, centre, gain, _) = policy.actor, policy.weights
    names, now = [], actor.observations.size
    if len(gain):
        first = params[: actor.input_size * (*actor.hidden, actor.actions.outputs)[0]].reshape(len(gain), -1)
        steepness = np.clip(np.abs(first).max(axis=1), 1, _MOST_WEIGHT)
        moves = rounding(centre) * np.abs(gain) * steepness > RESOLUTION
        lags = [moves[at : at + now] for at in (0, *range(now, len(gain), now + actor.actions.size))]
        names += those(interface.observation_names(policy), np.any(lags, axis=0) & is_wide(policy))
    if actor.actions.dtype is np.float64:
        offset, scale = (row[0, interface.action_order(actor.actions)] for row in actor.units[:2])
        names += those(interface.action_names(policy), (rounding(offset) > RESOLUTION * scale) & (scale > 0))
    return names


def is_wide(policy: Policy) -> Array:
    """Which elements of the flat observation have more digits than a float32."""
    parts = interface.observation_parts(policy.actor.observations)
    wide = [leaf.kind == "Box" and not np.can_cast(leaf.dtype, np.float32) for leaf, _ in parts]
    return np.repeat(wide, [part.stop - part.start for _, part in parts])


def rounding(values: Array) -> Array:
    return np.ldexp(np.abs(np.sign(values)), np.frexp(values)[1] - 25)


def explanation(names: list[str]) -> str:
    shown = ", ".join(map(ascii, names[:5])) + (f" and {len(names) - 5} more" if names[5:] else "")
    return "Inputs and outputs are doubles" + (f", as a float has too few digits for {shown}." if names else ".")


def those(names: list[str], chosen: Array) -> list[str]:
    return [name for name, is_chosen in zip(names, chosen, strict=True) if is_chosen]
