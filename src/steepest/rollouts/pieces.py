"""Cutting a set of episodes into pieces, and joining the pieces' results."""

from collections.abc import Sequence

import numpy as np

from steepest.core.batch import Batch, Episodes, Extremes, Moments
from steepest.core.trees import Array, Namespace
from steepest.policy.actors.base import Weights


def select(weights: Weights, noise: Array | None, chosen: Array | slice) -> tuple[Weights, Array | None]:
    """The weights and the noise of the chosen episodes."""
    params = weights.params[chosen] if weights.params.ndim == 2 else weights.params
    return weights._replace(params=params), None if noise is None else noise[:, chosen]


def join_batches(pieces: Sequence[Batch], order: Array | slice = slice(None)) -> Batch:
    steps = max(len(piece.reward) for piece in pieces)
    fields = zip(*(pad(piece, steps) for piece in pieces), strict=True)
    return Batch._make(np.concatenate(field, axis=1)[:, order] for field in fields)


def join_episodes(pieces: Sequence[Episodes], order: Array | slice = slice(None)) -> Episodes:
    if len(pieces) == 1:
        return pieces[0]

    def join(groups: Sequence[Sequence[Array]]) -> list[Array]:
        return [np.concatenate(field)[order] for field in zip(*groups, strict=True)]

    moments = [piece.inputs for piece in pieces if piece.inputs]
    batches = [piece.trajectories for piece in pieces if piece.trajectories]
    inputs = Moments(*join(moments)) if moments else None
    faults = tuple(fault for piece in pieces for fault in piece.faults)
    trajectories = join_batches(batches, order) if batches else None
    info, step_info = {}, {}
    for name in sorted({name for piece in pieces for name in piece.info or ()}):
        blanks = [Extremes(*np.full((3, len(piece.lengths)), np.nan)) for piece in pieces]
        info[name] = Extremes(*join([(p.info or {}).get(name, blank) for p, blank in zip(pieces, blanks, strict=True)]))
        if trajectories:
            step_info[name] = np.hstack([_steps_of(piece, name, len(trajectories.reward)) for piece in pieces])[
                :, order
            ]
    outcome = join([piece[:5] for piece in pieces])
    flags = [np.full(len(piece.lengths), np.nan) if piece.successes is None else piece.successes for piece in pieces]
    successes = if_any(np.concatenate(flags)[order])
    return Episodes._make([*outcome, inputs, trajectories, faults, info or None, step_info or None, None, successes])


def if_any(successes: Array) -> Array | None:
    return None if np.isnan(successes).all() else successes


def _steps_of(piece: Episodes, name: str, steps: int) -> Array:
    given = (piece.step_info or {}).get(name, np.zeros((0, len(piece.lengths))))
    return np.pad(given, [(0, steps - len(given)), (0, 0)], constant_values=np.nan)


def pad(batch: Batch, steps: int) -> Batch:
    """`batch` cut or lengthened to `steps`, with steps that are not valid."""
    missing = steps - len(batch.reward)
    if missing <= 0:
        return Batch._make(field[:steps] for field in batch)
    return Batch._make(np.pad(field, [(0, missing)] + [(0, 0)] * (field.ndim - 1)) for field in batch)


def episode_moments(
    xp: Namespace, lengths: Array, faulted: Array, origin: Array, total: Array, squares: Array
) -> Moments:
    """From sums of (inputs - origin) and its square. An episode that blew up counts for nothing."""
    clean, count = ~faulted[:, None], lengths[:, None]
    shift = xp.where(clean, total, 0) / count
    variance = xp.maximum(xp.where(clean, squares, 0) / count - shift**2, 0)
    return Moments(xp.where(faulted, 0.0, lengths), xp.where(clean, origin, 0) + shift, variance)
