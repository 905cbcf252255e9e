"""`fit`: a model from a log, with the evidence for it."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError, finite_number
from steepest.core.runtime import one_blas_thread
from steepest.core.trees import Array
from steepest.identification import held_back, linear, logs, physical
from steepest.reports.charts import Chart, Series
from steepest.reports.page import Page, Section
from steepest.tasks.loop.model import Model, columns
from steepest.tasks.loop.transfer import Transfer

MIN_SAMPLES = 30
_SEARCHED, _REFINED = 3000, 2**16  # The most samples on which forms are compared, and on which the best is refined.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FittedModel(Model):
    """A model beside its log. `measured` and `simulated` are `[samples, outputs]`, and `applied` has the inputs."""

    applied: Array
    measured: Array
    simulated: Array
    physics: physical.Physics | None = None

    def __repr__(self) -> str:
        return "\n".join([*(self.physics.describe() if self.physics else []), super().__repr__()])

    def simulate(self, u: Any, y: Any = None) -> Array:
        if self.physics is None:
            return super().simulate(u, y)
        first = None if y is None else columns("y", y, self.outputs)
        found = self.physics.simulate(columns("u", u, self.inputs), first)
        return found[:, 0] if len(self.outputs) == 1 and np.shape(u)[1:] != (1,) else found

    def report(self, path: str | Path) -> None:
        """Write a page that shows measured against simulated output."""
        time, charts = self.dt * np.arange(len(self.applied)), []
        for name, *both in zip(self.outputs, self.measured.T, self.simulated.T, strict=True):
            series = [Series(label, time, y) for label, y in zip(("measured", "simulated"), both, strict=True)]
            charts.append(Chart(name, "time (s)", name, series))
        for name, u in zip(self.inputs, self.applied.T, strict=True):
            charts.append(Chart(name, "time (s)", name, [Series("", time, u)]))
        title = f"A model of {', '.join(self.outputs)}"
        Page(title, repr(self).splitlines(), [Section("The log, and a free run", charts=charts)]).write(Path(path))


def fit(
    log: Any,
    inputs: str | Sequence[str],
    outputs: str | Sequence[str],
    dt: float | None = None,
    *,
    time: str | None = None,
    decimal: str | None = None,
    equations: Callable[..., Any] | None = None,
    params: Mapping[str, float] | None = None,
    state: Any = None,
    measure: Callable[..., Any] | None = None,
    bounds: Mapping[str, tuple[Any, Any]] | None = None,
) -> FittedModel:
    """A linear model with dead times, or the parameters of the user's `equations`.

    Args:
        log: The path of a text table, a DataFrame or a dict of arrays.
        dt: Seconds between rows, in place of a time column. With `time`, the log is resampled to it.
        time: The time column, if its name does not show it.
        decimal: "." or ",", if the numbers do not show it.
        equations: `equations(x, u, params) -> dx/dt`, with `x` and `u` vectors. `params` and `state` are guesses of
            the parameters and the first state. `measure(x, params) -> y` defaults to the last entries of the state.
        bounds: (low, high) by parameter. By default each keeps the sign of its guess.
    """
    u_names, y_names = (tuple(map(str, [n] if isinstance(n, str) else n)) for n in (inputs, outputs))
    if not (u_names and y_names) or decimal not in (None, ".", ","):
        raise SteepestError('A fit needs at least one input and one output, and a decimal mark is "." or ",".')
    if equations is None and any(each is not None for each in (params, state, measure, bounds)):
        raise SteepestError("params, state, measure and bounds describe `equations`, which were not given.")
    dt = None if dt is None else finite_number("dt", dt, positive=True)
    data = _checked(logs.read(log, u_names, y_names, time, dt, decimal), u_names, y_names)
    rng, physics, u0 = np.random.default_rng(0), None, data.u.mean(axis=0)
    with one_blas_thread():
        if equations:
            physics = physical.Physics(equations, measure, params, state, bounds, data, rng)
            simulated, (plants, u0, y0) = physics.simulate(data.u), physics.linearised(u0)
        else:
            simulated, plants, u0, y0 = _linear(data, u0, rng)
    residual = data.y - simulated
    error = np.sqrt(np.nanmean(residual**2, axis=0))
    # Second differences remove what the model missed, which is slow, and leave six times the noise's variance.
    bends = [np.diff(each[np.isfinite(each)], 2) for each in residual.T]
    noise = np.minimum(np.array([each.std() for each in bends]) / 6**0.5, error)
    shares = 1 - (error / np.nanstd(data.y, axis=0)) ** 2
    advice = "Try other first guesses." if physics else "Check the columns, or log larger and longer steps."
    doubts = _doubts(plants, shares, u_names, y_names, len(data.y) * data.dt, advice)
    for doubt in doubts:
        logging.getLogger("steepest").warning(doubt)
    found = plants[0], plants[1:], u0, y0, np.ptp(data.u, axis=0), noise, error, physics.params if physics else {}
    return FittedModel(u_names, y_names, data.dt, *found, data.notes + doubts, data.u, data.y, simulated, physics)


def _checked(data: logs.Log, inputs: Sequence[str], outputs: Sequence[str]) -> logs.Log:
    if (count := np.isfinite(data.y).sum(axis=0).min()) < MIN_SAMPLES * len(inputs):
        raise SteepestError(f"The log has too few samples: {count}, and a fit needs {MIN_SAMPLES * len(inputs)}.")
    for name, u in zip(inputs, data.u.T, strict=True):
        if not np.ptp(u[:-3]):
            raise SteepestError(
                f"The input {name!r} never moves, so the log cannot show its effect. Log a step, and the time before."
            )
    if len(inputs) > 1 and np.linalg.eigvalsh(np.corrcoef(data.u.T))[0] < 1e-4:
        raise SteepestError("The inputs move together, so the log cannot tell their effects apart. Step each in turn.")
    for name, y in zip(outputs, data.y.T, strict=True):
        if np.nanmax(y) == np.nanmin(y):
            raise SteepestError(f"The output {name!r} never moves, so there is nothing to fit.")
    return data


def _linear(
    data: logs.Log, middle: Array, rng: np.random.Generator
) -> tuple[Array, list[list[Transfer]], Array, Array]:
    """The free run, the fitted plant and then its draws, and the operating point nearest to `middle`."""
    plants: list[list[Transfer]] = [[] for _ in range(held_back.DRAWS + 1)]
    runs, (levels, drifts) = np.empty_like(data.y), np.zeros((2, data.y.shape[1]))
    gains, slopes = np.zeros((2, len(levels), len(middle)))
    for output, measured in enumerate(data.y.T):
        centre, spread = np.nanmean(measured), np.nanstd(measured)
        y = (measured - centre) / spread
        coarse = _smooth_for(y)
        best, fine = _view(data, y, coarse, _SEARCHED).search(), min(coarse, -(-len(y) // _REFINED))
        if not best.at_rest and (late := max(sum(form.theta[:1]) for form in best.forms)) > 2:
            y[: round(late * coarse)] = np.nan  # These answer to inputs from before the log.
            best = _view(data, y, coarse, _SEARCHED).search()
        problem, at_rest = _view(data, y, fine, _REFINED), best.at_rest and len(y) <= fine * _REFINED
        best = problem.refine(_rescaled(best.forms, coarse / fine), at_rest, 1e-6)
        for plant, drawn in zip(plants, [best, *problem.draws(best, rng)], strict=True):
            plant += _transfers(drawn, output, spread, fine * data.dt)
        whole = linear.Problem(data.u, (measured - centre) / spread, data.restarts)
        free = whole.solve(_rescaled(best.forms, fine), at_rest)
        free = free._replace(coefficients=spread * free.coefficients, jacobian=None)
        runs[:, output] = centre + free.coefficients @ np.vstack(whole.blocks(free.forms, at_rest))
        levels[output] = centre + free.coefficients[0]
        for source, (form, part) in enumerate(zip(free.forms, free.parts, strict=True)):
            if form.zeros >= 0:  # The first starting state is the lasting effect of a step at the start.
                (slopes if form.integrates else gains)[output, source] = part[0]
                (drifts if form.integrates else levels)[output] += 0 if at_rest else part[form.zeros + 1]
    shift = middle - data.u[0]
    shift -= np.linalg.lstsq(slopes, slopes @ shift + drifts)[0]  # To where nothing drifts.
    return runs, plants, data.u[0] + shift, np.where(slopes.any(axis=1), runs[0], levels + gains @ shift)


def _transfers(fit: linear.Fit, output: int, size: float, dt: float) -> Iterator[Transfer]:
    for source, (form, numerator) in enumerate(zip(fit.forms, fit.numerators, strict=True)):
        if len(numerator):
            above, below = (each * dt ** np.arange(len(each))[::-1] for each in (size * numerator, form.denominator))
            below, above = (each / dt**form.integrates for each in (below, above))
            yield Transfer(output, source, above, below, dt * form.theta[0] * (form.theta[0] > 0.01))


def _smooth_for(y: Array) -> int:
    """How many samples of a long log can be averaged: over that many, the output moves little beyond its noise."""
    factor, noise = 1, np.nanmean(np.diff(y) ** 2) if np.isfinite(np.diff(y)).any() else 0
    while len(y) > factor * _SEARCHED:
        moves = (y[2 * factor :] - y[: -2 * factor]) ** 2
        if np.isfinite(moves).any() and np.nanmean(moves) - noise > 0.02:
            break
        factor *= 2
    return factor


def _view(data: logs.Log, y: Array, factor: int, most: int) -> linear.Problem:
    """Means of `factor` samples, over the stretch in which the inputs move most. An output's is centred on its time."""
    count, half = len(y) // factor, factor // 2
    u = data.u[: count * factor].reshape(count, factor, -1).mean(axis=1)
    windows = np.append(np.full(half, np.nan), y)[: count * factor].reshape(count, factor)
    seen = np.isfinite(windows).sum(axis=1)
    y = np.nansum(windows, axis=1) / np.where(seen, seen, np.nan)
    starts = range(0, max(count - most, 0) + 1, most // 8)
    first = max(starts, key=lambda at: np.prod(u[at : at + most].std(axis=0) / u.std(axis=0) + 0.01))
    restarts = [at // factor - first for at in data.restarts if 0 < at // factor - first < most]
    return linear.Problem(u[first : first + most], y[first : first + most], restarts)


def _rescaled(forms: tuple[linear.Form, ...], ratio: float) -> tuple[linear.Form, ...]:
    def scaled(theta: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(value + at % 2 * np.log(ratio) if at else value * ratio for at, value in enumerate(theta))

    return tuple(form._replace(theta=scaled(form.theta)) for form in forms)


def _doubts(
    plants: list[list[Transfer]], shares: Array, inputs: Sequence[str], outputs: Sequence[str], span: float, advice: str
) -> list[str]:
    """`shares` are of each output's variance that the fit explains, and `span` is the log's length in seconds."""
    doubts = []
    for output, (name, share) in enumerate(zip(outputs, shares, strict=True)):
        if share < 0.2 or not any(each.output == output for each in plants[0]):
            explained = f"the inputs explain {max(share, 0):.0%} of the variance of {name!r}"
            raise SteepestError(f"The fit is too poor to use: {explained}. {advice}")
        if share < 0.8:
            doubts.append(f"The fit is poor: it explains only {share:.0%} of the variance of {name}.")
    for each, *drawn in zip(*plants, strict=True):
        pair, poles = f"{inputs[each.input]} to {outputs[each.output]}", np.roots(np.trim_zeros(each.denominator, "b"))
        if np.std([other.gain for other in drawn]) > 0.25 * abs(each.gain):
            doubts.append(f"The gain from {pair} is uncertain by over a quarter. Log larger or longer steps.")
        elif (abs(poles) * span < 1).any():
            doubts.append(f"The log is shorter than the slowest lag from {pair}, so the steady gain is a guess.")
    return doubts
