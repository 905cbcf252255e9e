"""Output-error fits of one output: lags and dead times by least squares, and their number by held-back error.

Time is in samples. For given lags and dead times the output is linear in everything else, which is therefore solved
for directly (variable projection).
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.optimize

from steepest.core.trees import Array
from steepest.identification import held_back
from steepest.tasks.loop.transfer import responses


class Form(NamedTuple):
    """One input's effect. `theta` is the dead time, then log T and log ζ for each pair of lags, then log T."""

    integrates: bool
    zeros: int  # -1 for no effect.
    theta: tuple[float, ...]

    @property
    def denominator(self) -> Array:
        logs, polynomial = np.exp(self.theta[1:]), np.array([1.0, 0.0][: 1 + self.integrates])
        for lag, damping in itertools.zip_longest(logs[::2], logs[1::2]):
            polynomial = np.convolve(polynomial, [lag, 1] if damping is None else [lag**2, 2 * damping * lag, 1])
        return polynomial


NO_EFFECT = Form(False, -1, ())
# (integrates, zeros) to try at each order.
_KINDS = {1: [(0, 0), (1, 0), (0, 1)], 2: [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2)], 3: [(0, 0), (1, 0), (0, 1), (0, 2)]}
_KINDS |= {4: [(0, 0), (0, 2), (0, 3)]}


class Fit(NamedTuple):
    forms: tuple[Form, ...]
    at_rest: bool  # Whether the log starts at rest under its first inputs.
    coefficients: Array  # The offset; then for each input its numerator, lowest power first, and its starting states.
    residual: Array
    jacobian: Array  # By theta, and then by the coefficients.
    ends: Array  # Of the offset and of each input's part, among the coefficients.

    @property
    def parts(self) -> list[Array]:
        return np.split(self.coefficients, self.ends[:-1])[1:]

    @property
    def numerators(self) -> list[Array]:
        return [part[: form.zeros + 1][::-1] for form, part in zip(self.forms, self.parts, strict=True)]

    @property
    def cost(self) -> float:
        return float(np.mean(self.residual**2))


class Problem:
    def __init__(self, u: Array, y: Array, restarts: list[int]) -> None:
        self.u, self.y, self.seen, self._restarts = (u - u[0]).T, y, np.isfinite(y), restarts
        self._measured = y[self.seen]
        self._own = functools.lru_cache(2 * u.shape[1] if len(y) < 200_000 else 0)(self._regressors)

    def _regressors(self, source: int, form: Form, at_rest: bool) -> Array:
        """An unknown state, at the start or after a gap, is an unknown step there, and a response under way."""
        if form.zeros < 0:
            return np.zeros((0, len(self.y)))
        steps = np.arange(len(self.y)) >= np.array([0] * (not at_rest) + self._restarts)[:, None]
        found = responses(form.denominator, form.theta[0], 1, np.vstack([self.u[source], steps]))
        first, later = found[:-1, 1 : 2 - at_rest], found[:, 2 - at_rest :]
        later = later * (abs(later) > 1e-7 * abs(later).max(axis=2, keepdims=True))  # Rounding must not be fitted.
        under_way = responses(form.denominator, 0, 1, steps[:1] * 1.0)[1:] if not at_rest else []
        return np.vstack([found[: form.zeros + 1, 0], *first, *under_way, *later])

    def blocks(self, forms: tuple[Form, ...], at_rest: bool) -> list[Array]:
        return [np.ones((1, len(self.y))), *(self._own(at, form, at_rest) for at, form in enumerate(forms))]

    def solve(self, forms: tuple[Form, ...], at_rest: bool) -> Fit:
        """With the Jacobian of the coefficients alone."""
        rows = np.vstack(blocks := self.blocks(forms, at_rest))
        rows = rows if len(self._measured) == len(self.y) else rows[:, self.seen]
        gram = rows @ rows.T
        sizes = np.sqrt(np.diagonal(gram)) + 1e-150
        scaled = gram / np.outer(sizes, sizes) + 1e-11 * np.eye(len(gram))
        coefficients = np.linalg.solve(scaled, rows @ self._measured / sizes) / sizes
        ends = np.cumsum([len(block) for block in blocks])
        return Fit(forms, at_rest, coefficients, coefficients @ rows - self._measured, rows.T, ends)

    def bounds(self, forms: tuple[Form, ...]) -> Array:
        limits = [(0, len(self.y) / 2), *[np.log([0.1, 10 * len(self.y)]), np.log([0.002, 100])] * 2]
        return np.reshape([each for form in forms for each in limits[: len(form.theta)]], (-1, 2)).T

    def moved(self, forms: tuple[Form, ...], theta: Array) -> tuple[Form, ...]:
        values = iter(theta.tolist())
        return tuple(form._replace(theta=tuple(itertools.islice(values, len(form.theta)))) for form in forms)

    def refine(self, forms: tuple[Form, ...], at_rest: bool, tolerance: float = 1e-3) -> Fit:
        low, high = self.bounds(forms)
        if not len(low):
            return self.solve(forms, at_rest)
        found = scipy.optimize.least_squares(
            lambda theta: self.solve(self.moved(forms, theta), at_rest).residual,
            np.clip(np.hstack([form.theta for form in forms]), low + 1e-3, high - 1e-3),
            bounds=(low, high), x_scale="jac", ftol=tolerance, max_nfev=30,
        )  # fmt: skip
        fit = self.solve(self.moved(forms, found.x), at_rest)
        # A starting state rests on a few samples, so it is projected out rather than held back with them.
        is_start = np.hstack([False, *(np.arange(len(p)) > f.zeros for f, p in zip(forms, fit.parts, strict=True))])
        starts = fit.jacobian[:, is_start] / (np.linalg.norm(fit.jacobian[:, is_start], axis=0) + 1e-150)
        rest = fit.jacobian - starts @ np.linalg.lstsq(starts, fit.jacobian, 1e-5)[0]
        return fit._replace(jacobian=np.hstack([found.jac, rest * ~is_start]))

    def search(self) -> Fit:
        """Each input in turn gets the form that predicts held-back samples best. Several get a rough pass first."""
        count = len(self.u)
        best = self.solve((NO_EFFECT,) * count, True)
        for highest, source in itertools.product([1, 4] if count > 1 else [4], range(count)):
            forms = best.forms
            without = self.refine((*forms[:source], NO_EFFECT, *forms[source + 1 :]), best.at_rest)
            fits, guesses = [without, self.refine(forms, best.at_rest)], self._scan(source, -without.residual)
            for order in range(1, highest + 1):
                leaders = sorted((fit for fit in fits if fit.forms[source].zeros >= 0), key=lambda fit: fit.cost)[:2]
                known = guesses + [fit.forms[source] for fit in leaders]
                for kind, at_rest in itertools.product(_KINDS[order], [True, False] if order < 3 else [best.at_rest]):
                    starts = dict.fromkeys(_starts(known, order, *kind, len(self.y)))
                    tried = [self.solve((*forms[:source], each, *forms[source + 1 :]), at_rest)[:4] for each in starts]
                    fits.append(self.refine(min(tried, key=lambda each: each[3] @ each[3])[0], at_rest))
                best = _simplest(fits)
                if order > 2 and len(best.forms[source].denominator) <= order:
                    break
        return best

    def _scan(self, source: int, target: Array) -> list[Form]:
        """The best of a grid of each kind of plant. One FFT tries every dead time."""
        length, y = len(self.y), np.zeros(len(self.y))
        y[self.seen] = target - target.mean()
        size, kept = scipy.fft.next_fast_len(2 * length, True), length - np.arange(length // 3 + 1)
        spectrum = np.fft.rfft(y, size)

        def best_delay(form: Form) -> tuple[float, Form]:
            u = self.u[source]
            x = responses(form.denominator, 0, 1, np.array([u, u - u.mean()][: 1 + form.integrates]))[0]
            product = np.fft.irfft(spectrum * np.fft.rfft(x, size).conj(), size)[:, : len(kept)]
            spread = np.cumsum(x**2, 1)[:, kept - 1] - np.cumsum(x, 1)[:, kept - 1] ** 2 / length
            # A periodic input fits as well a period later, so the shorter dead time is favoured.
            scores = (product**2 / (spread + 1e-6 * spread.max() + 1e-300)).max(axis=0) * (kept / length) ** 0.1
            return scores.max(), form._replace(theta=(float(scores.argmax()), *form.theta[1:]))

        lags, periods = (np.linspace(-0.5, np.log(length / 3), count) for count in (10, 24))
        grids = [[Form(integrates, 0, (0, lag)) for lag in lags] for integrates in (False, True)]
        grids += [[Form(False, 0, (0, lag, log)) for lag in each] for each, log in ((lags, -0.2), (periods, -1.7))]
        return [max(map(best_delay, grid))[1] for grid in grids]

    def draws(self, fit: Fit, rng: np.random.Generator) -> Iterator[Fit]:
        """A draw is pulled in until it fits about as well as the linearised theory says that it should."""
        theta = np.hstack([form.theta for form in fit.forms])
        for step in held_back.draws(fit.residual, fit.jacobian, rng):
            allowed = fit.cost + 2 * np.mean((fit.jacobian @ step) ** 2)
            for share in 0.5 ** np.arange(12):
                shifted = np.clip(theta + share * step[: len(theta)], *self.bounds(fit.forms))
                drawn = self.solve(self.moved(fit.forms, shifted), fit.at_rest)
                if drawn.cost <= allowed:
                    break
            yield drawn._replace(coefficients=drawn.coefficients + step[len(theta) :])


def _starts(known: list[Form], order: int, integrates: int, zeros: int, length: int) -> Iterator[Form]:
    """Known forms, cut or padded to this order. A new lag or a zero may stand for a part of their dead time."""
    for form in known:
        delay, roots = form.theta[0], sorted(np.roots(form.denominator), key=abs)
        for share in (1, 0.5, 0) if zeros or len(roots) < order else (1,):
            added = -1 / max((1 - share) * delay / (1 + zeros), 0.5 if share else 0.1 / (abs(roots[-1]) + 3 / length))
            poles = [*roots, *[added] * order][integrates:order]
            pairs = [pole for pole in poles if pole.imag and pole.conjugate() in poles]
            poles = pairs + [-max(abs(pole), 1 / length) for pole in poles if pole not in pairs]
            logs: list[float] = []
            for one, other in itertools.zip_longest(poles[::2], poles[1::2]):
                lag = abs(one * (other or one)) ** -0.5
                logs += np.log([lag] if other is None else [lag, abs(one + other) * lag / 2]).tolist()
            yield Form(bool(integrates), zeros, (share * delay, *logs))


def _simplest(fits: list[Fit]) -> Fit:
    """Held-back error alone would keep one useless parameter in six, so each must also pay Schwarz's price."""
    length, floor = len(fits[0].residual), 1e-9 * max(fit.cost for fit in fits)
    block = held_back.block_length(min(fits, key=lambda fit: fit.cost).residual)
    price = np.log(length / block) / (length / block)

    def merit(fit: Fit) -> float:
        if any((abs(np.roots(numerator)) * length < 3).any() for numerator in fit.numerators):
            return np.inf  # So slow a zero only follows a drift, and could give the steady gain either sign.
        poles = np.hstack([np.roots(form.denominator) for form in fit.forms])
        if ((poles != 0) & (abs(poles) * length < 0.2)).any():
            return np.inf  # As far as this log shows, that is an integrator.
        # A dead time within a sample is free, and a lag that short pays double: it is dead time in disguise.
        idle = [at == 0 and value < 1 for form in fit.forms for at, value in enumerate(form.theta)]
        error = held_back.jackknife(fit.residual, np.delete(fit.jacobian, np.flatnonzero(idle), 1), block)[0]
        count = idle.count(False) + sum(form.zeros + 1 for form in fit.forms) + 2 * (not fit.at_rest)
        count += int(np.sum(abs(poles) > 1))
        return float(np.log(error + floor) + price * count)

    return min(fits, key=merit)
