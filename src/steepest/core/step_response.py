"""Figures of one step response, from its times, its error (signal less set point) and the size of the step."""

import numpy as np

from steepest.core.trees import Array


def overshoot(time: Array, error: Array, step: float) -> float:
    return float(np.maximum((error / step).max(), 0)) if step else 0.0


def rise_time(time: Array, error: Array, step: float) -> float:
    if not step:
        return 0.0
    begun, risen = (time[1 + error / step >= share] for share in (0.1, 0.9))
    return float(risen[0] - begun[0]) if len(risen) else np.inf


def settling_time(band: float, tolerance: float | None, time: Array, error: Array, step: float) -> float:
    outside = np.flatnonzero(~(abs(error) <= (tolerance or band * (abs(step) or abs(error).max()))))
    return float(np.append(time, np.inf)[outside.max(initial=-1) + 1] - time[0])
