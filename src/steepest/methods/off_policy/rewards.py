"""What `dpg` measures of a task's rewards and endings, and the discount, unit and shaping that follow from it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from steepest.core.batch import Batch
from steepest.core.trees import Array
from steepest.estimators import action_value
from steepest.methods.off_policy.settings import DPG

TYPICAL_VALUE = 10.0  # Of earning a typical reward for as long as the discount looks ahead.
_EVEN = 3.0  # Up to this ratio of mean square to squared mean, rewards count as steady.
_CANCELLING = 2.0  # The same for the squared ratio of mean size to mean.
_STAGES = np.array([0.5, 2, 5])  # Times, in units of `explore`, for a whole refund, none, and a whole charge.
_DENSE = 0.4  # Where this share of steps pay better than usual, rewards need no finding.
_FINDS = 1000  # Better rewards than usual, after which curiosity has fallen by a factor e.


class Scale(NamedTuple):
    """Of recent rewards."""

    mean: Array
    mean_size: Array
    mean_square: Array
    lasting_square: Array  # The mean square of a slot's mean over one batch, in which spikes and swings count for less.
    largest: Array
    endings: Array  # The share of steps that terminate.
    finds: Array  # Steps, in all the run, that paid more than most of their batch.


def rescaled(scale: Scale, batch: Batch, charged: Array, rate: Array) -> Scale:
    """A simulation that is blowing up can raise the scale only so far in one batch."""
    ceiling = jnp.where(scale.largest > 0, 30 * scale.largest, jnp.inf)
    rewards = jnp.clip(batch.reward, -ceiling, ceiling)
    return Scale(
        scale.mean + rate * (rewards.mean() - scale.mean),
        scale.mean_size + rate * (jnp.abs(rewards).mean() - scale.mean_size),
        scale.mean_square + rate * (jnp.mean(rewards**2) - scale.mean_square),
        scale.lasting_square + rate * (jnp.mean(rewards.mean(0) ** 2) - scale.lasting_square),
        jnp.maximum((1 - rate) * scale.largest, jnp.minimum(jnp.abs(charged).max(), ceiling)),
        scale.endings + rate * (batch.terminated.mean() - scale.endings),
        scale.finds + (rewards > jnp.median(rewards)).sum(),
    )


def discount(settings: DPG, horizon: int, scale: Scale, gentleness: Array = 0.0) -> tuple[Array, Array]:
    """γ, and its view: the number of steps that it looks ahead.

    The view lengthens in two cases. Where episodes end early, it has to see an ending coming. Where gains and losses
    mostly cancel, a short one mistakes their swings for progress.
    """
    usual = float(min(1 / (1 - settings.gamma), horizon) if settings.gamma < 1 else horizon)
    if not settings.longest_view:
        return jnp.asarray(settings.gamma), jnp.float32(usual)
    cancelling = scale.mean_size**2 / (scale.mean**2 + 1e-30) / _CANCELLING
    longer = jnp.where(scale.endings > 0, settings.ending_view, jnp.maximum(cancelling, 1))
    view = jnp.minimum(usual * longer ** (1 - gentleness), max(settings.longest_view, usual))
    return 1 - 1 / view, view.astype(jnp.float32)


def unit(scale: Scale, view: Array) -> Array:
    """The reward that counts as 1 in Q. Too large a unit would blur the differences between actions."""
    until_ending = 1 / (1 / view + scale.endings)
    usual = jnp.maximum(jnp.abs(scale.mean) * view, jnp.sqrt(scale.lasting_square) * until_ending) / TYPICAL_VALUE
    found = jnp.maximum(usual, 1.2 * scale.largest / action_value.REACH)
    return jnp.where(found > 0, found, 1)


def ending_charge(settings: DPG, scale: Scale, steps: Array) -> Array:
    """What an early ending is made to cost, for each step of the view, where steps pay steadily.

    Pay for surviving teaches a young policy to stand still, so while it explores an ending refunds some of that. Later
    it costs extra, as it loses more steps than the discount sees. Where rewards are uneven, it may be the goal.
    """
    share = jnp.interp(steps / settings.explore, _STAGES, np.array([-settings.daring, 0, settings.caution], float))
    steadiness = jnp.minimum(_EVEN * scale.mean**2 / (scale.mean_square + 1e-30), 1)
    return share * jnp.maximum(scale.mean, 0) * steadiness


def curiosity(settings: DPG, scale: Scale, steps: Array) -> Array:
    """What a wholly new state is paid, in typical rewards. It fades as real ones are found."""
    rarity = jnp.maximum(1 - scale.finds / (_DENSE * steps), 0)
    return settings.curiosity * rarity * jnp.exp(-scale.finds / _FINDS)
