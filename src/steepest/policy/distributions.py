"""The action distribution: a diagonal Gaussian times any number of categoricals."""

from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array, Namespace
from steepest.policy.spaces import Actions


class Distribution(NamedTuple):
    mean: Array  # [B, continuous]
    log_std: Array  # [1, continuous]
    log_probs: tuple[Array, ...]  # [B, choices] for each categorical


def from_outputs(xp: Namespace, actions: Actions, outputs: Array, log_std: Array) -> Distribution:
    log_probs = tuple(_log_softmax(xp, outputs[:, part]) for part in actions.logits)
    return Distribution(outputs[:, : actions.continuous], log_std[None], log_probs)


def log_prob(xp: Namespace, p: Distribution, sample: Array) -> Array:
    continuous = p.mean.shape[1]
    z = (sample[:, :continuous] - p.mean) * xp.exp(-p.log_std)
    total = -(0.5 * z * z + p.log_std + 0.5 * float(np.log(2 * np.pi))).sum(1)
    for column, log_probs in enumerate(p.log_probs, continuous):
        chosen = sample[:, column, None] == xp.arange(log_probs.shape[1])[None]
        total += xp.where(chosen, log_probs, 0).sum(1)
    return total


def kl(xp: Namespace, p: Distribution, q: Distribution) -> Array:
    """KL(p ‖ q) for each row."""
    log_ratio = p.log_std - q.log_std
    shift = (p.mean - q.mean) * xp.exp(-q.log_std)
    total = (0.5 * (xp.expm1(2 * log_ratio) + shift * shift) - log_ratio).sum(1)
    for log_p, log_q in zip(p.log_probs, q.log_probs, strict=True):
        total += (xp.exp(log_p) * (log_p - log_q)).sum(1)
    return total


def entropy(xp: Namespace, p: Distribution) -> Array:
    total = (xp.zeros_like(p.mean) + p.log_std + 0.5 * (1 + float(np.log(2 * np.pi)))).sum(1)
    for log_p in p.log_probs:
        total -= (xp.exp(log_p) * log_p).sum(1)
    return total


def unit_noise(rng: np.random.Generator, actions: Actions, *shape: int) -> Array:
    """Noise for which `mode(outputs + spread * noise)` is a sample: Gaussian, then Gumbel for logits."""
    gaussian = rng.standard_normal((*shape, actions.continuous), np.float32)
    if not actions.logits:
        return gaussian
    gumbel = rng.gumbel(size=(*shape, actions.outputs - actions.continuous))
    return np.concatenate([gaussian, gumbel], axis=-1, dtype=np.float32)


def mode(xp: Namespace, actions: Actions, outputs: Array) -> Array:
    if not actions.logits:
        return outputs
    picks = [outputs[..., part].argmax(-1)[..., None] for part in actions.logits]
    return xp.concatenate([outputs[..., : actions.continuous], *picks], axis=-1, dtype=outputs.dtype)


def _log_softmax(xp: Namespace, logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(1, keepdims=True))
