"""Whether a policy needs a history, told from transitions.

Where an observation holds the whole state, earlier observations and actions say nothing more about the next one. So a
network predicts each step from the present alone, and its errors on held-out steps are compared with those that are
left once the past is known too. The past also mends some of any model's own errors, so only strong evidence counts.
"""

import numpy as np

from steepest.core.batch import OVERFLOW, Batch
from steepest.core.trees import Array
from steepest.policy.spaces import Actions

SAMPLE = 6144  # Transitions.
HISTORIES = (4, 8, 16)
MOST_INPUTS = 512  # Of a window: with more, the sample could not tell which of them matter.

_BLOCK, _FOLDS = 37, 4  # One run of this many steps in four is held out. A prime falls in step with no horizon.
_FLOOR = 0.003  # Of a target's variance: an error below this is as good as none.
_CLEAR = 3.5  # The factor by which the past must shrink an error.
_UNFORESEEN = 0.4  # Of a target's variance.
_NOISY, _NOTICEABLE = -0.2, 0.01  # The autocorrelation of a noisy sensor's moves; the noise's share of its variance.
_FILTERED = 0.95  # Of such a sensor's error, what the past may leave: most of it is new noise.
_UPDATES, _WIDTH, _MINIBATCH = 600, 64, 128


def needed_history(batch: Batch, actions: Actions) -> int:
    """1 if the present suffices. `batch` is of a policy without memory, and with noise on its actions."""
    seen, after, sample, reward, ended, valid = map(_by_slot, _fields(batch))
    valid = valid & (np.abs(np.column_stack([seen, after, reward])).max(axis=1) < OVERFLOW)
    if valid.sum() < SAMPLE / 4:
        return 1
    rows, acted = np.flatnonzero(valid), _encoded(sample, actions)
    follows = np.append(False, valid[:-1] & ~ended[:-1] & (after[:-1] == seen[1:]).all(axis=1))
    ages = rows - np.maximum.accumulate(np.where(follows, 0, np.arange(len(seen))))[rows]
    moves = after[rows] - seen[rows]
    targets, present = _standard(np.column_stack([moves, reward[rows]])), _standard(np.hstack([seen, acted])[rows])
    held = np.arange(len(rows)) // _BLOCK % _FOLDS == 0

    def error(residuals: Array) -> Array:
        """As a variance, but from absolute errors, in which a rare collision counts for little."""
        return np.abs(residuals[held]).mean(axis=0) ** 2 * np.pi / 2 + _FLOOR

    def window(history: int) -> Array:
        """With changes for earlier observations, since those are nearly alike."""
        earlier = [seen[rows - np.minimum(lag, ages)] for lag in range(history)]
        done = [acted[rows - np.minimum(lag, ages)] * (ages >= lag)[:, None] for lag in range(1, history)]
        return np.hstack([present, _standard(np.hstack([*np.diff(earlier, axis=0), *done]))])

    def verdict(effort: int) -> int:
        linear = _linear_residuals(present, targets, held)
        left = _network_residuals(present, linear, held, effort)
        left = np.where(error(left) < error(linear), left, linear)
        best, errors = 1, error(left)
        for history in (h for h in HISTORIES if h * present.shape[1] <= MOST_INPUTS):
            both = _linear_residuals(inputs := window(history), np.hstack([left, targets]), held)
            new = np.minimum(*np.split(error(both), 2))
            if new[-1] > _UNFORESEEN:  # A reward may hang on an earlier cue and the present action together.
                new[-1] = min(new[-1], *error(_network_residuals(inputs, targets[:, -1:], held, effort)))
            is_noisy = best == 1 and _noisy(errors[:-1], ages, moves, seen[rows]) & (new < _FILTERED * errors)[:-1]
            is_helped = _CLEAR * new < errors
            if is_helped[-1] or _is_common(is_helped[:-1] | is_noisy, targets[:, :-1]):
                best, errors = history, new
        return best

    # A longer fit mends a model's own errors, but cannot find what is hidden.
    return verdict(4) if verdict(1) > 1 else 1


def _is_common(chosen: Array, targets: Array) -> bool:
    """Whether it holds for a quarter of the elements that vary."""
    return bool(chosen.any() and 4 * chosen.sum() >= targets.any(axis=0).sum())


def _noisy(errors: Array, ages: Array, moves: Array, seen: Array) -> Array:
    """A sensor's noise makes moves that cannot be foreseen, and that the next ones take back."""
    later, centred = np.flatnonzero(ages > 0), moves - moves.mean(axis=0)
    covariance = (centred[later] * centred[later - 1]).sum(axis=0) / max(len(later), 1)
    is_noticeable = (errors > _UNFORESEEN) & (errors * moves.var(axis=0) > _NOTICEABLE * seen.var(axis=0))
    return is_noticeable & (covariance < _NOISY * moves.var(axis=0))


def _fields(batch: Batch) -> tuple[Array, ...]:
    ended = batch.terminated | batch.truncated
    return batch.observation, batch.next_observation, batch.action, batch.reward, ended, batch.valid


def _by_slot(field: Array) -> Array:
    return field.swapaxes(0, 1).reshape(-1, *field.shape[2:])


def _encoded(sample: Array, actions: Actions) -> Array:
    """As the task got them: within their bounds, and with a column for each choice."""
    boxes, indices = np.split(sample, [actions.continuous], axis=1)
    choices = (index[:, None] == np.unique(index) for index in indices.T)
    return np.hstack([np.where(actions.bounded, boxes.clip(-1, 1), boxes), *choices])


def _standard(columns: Array) -> Array:
    """Outliers, such as an angle that wraps, are cut first, lest they hide all else."""
    centred = columns - columns.mean(axis=0)
    reach = 5 * centred.std(axis=0)
    spread = (centred := centred.clip(-reach, reach)).std(axis=0)
    varies = spread > 1e-12 * np.abs(columns).max(axis=0)
    return (centred / np.where(varies, spread, np.inf)).clip(-5, 5).astype(np.float32)


def _linear_residuals(inputs: Array, targets: Array, held: Array) -> Array:
    x = np.column_stack([inputs, np.ones(len(inputs), np.float32)])
    known = x[~held]
    gram = known.T @ known + 1e-5 * len(known) * np.eye(x.shape[1])
    return targets - x @ np.linalg.solve(gram, known.T @ targets[~held]).astype(np.float32)


def _network_residuals(inputs: Array, targets: Array, held: Array, effort: int) -> Array:
    """Of two rectified layers, fitted by Adam. In NumPy that takes less time than JAX would to compile it."""
    rng, updates, known = np.random.default_rng(0), effort * _UPDATES, np.flatnonzero(~held)
    x = np.column_stack([inputs, np.ones(len(inputs), np.float32)])
    shapes = ((x.shape[1], _WIDTH, 0.5), (_WIDTH, _WIDTH, 1), (_WIDTH, targets.shape[1], 0.1))
    a, b, c = layers = [rng.normal(0, gain / m**0.5, (m, n)).astype(np.float32) for m, n, gain in shapes]
    moments = [np.zeros((2, *layer.shape), np.float32) for layer in layers]
    for update, rows in enumerate(rng.choice(known, (updates, _MINIBATCH))):
        first = np.maximum(x[rows] @ a, 0)
        second = np.maximum(first @ b, 0)
        miss = second @ c - targets[rows]
        back = miss @ c.T * (second > 0)
        gradients = x[rows].T @ (back @ b.T * (first > 0)), first.T @ back, second.T @ miss
        for layer, (mean, square), gradient in zip(layers, moments, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            layer -= 0.01 * (1 - update / updates) * mean / (np.sqrt(square) + 1e-6)
    return targets - np.maximum(np.maximum(x @ a, 0) @ b, 0) @ c
