"""Fitting the parameters and the first state of the user's own differential equations."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import scipy.optimize
import scipy.signal

from steepest.core import tracing
from steepest.core.errors import SteepestError, finite_number, unknown
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array, Namespace
from steepest.identification import held_back
from steepest.identification.logs import Log
from steepest.tasks.loop.transfer import Transfer
from steepest.tasks.plant.integration import runge_kutta

_SUBSTEPS = (1, 4, 16, 64)


class Physics:
    """Making one fits it. `theta` is the parameters and then the first state."""

    def __init__(
        self, equations: Callable[..., Any], measure: Any, params: Any, state: Any, bounds: Any, log: Log, rng: Any
    ) -> None:
        if not (callable(equations) and isinstance(params, Mapping) and params and state is not None):
            raise SteepestError("To fit equations(x, u, params), give guesses: params={name: value} and state=[...].")
        for name in (bounds or {}).keys() - params.keys():
            raise unknown("parameter", name, params)
        self._equations, self._names, self._log, self._count = equations, list(params), log, len(params)
        self._measure = measure or (lambda x, _: x[-log.y.shape[1] :])
        theta = np.array([finite_number("Each guess", value) for value in (*params.values(), *np.ravel(state))])
        usual = {name: (0 if value > 0 else None, 0 if value < 0 else None) for name, value in params.items()}
        limits = np.array([*(usual | dict(bounds or {})).values(), *[(None, None)] * np.size(state)], float)
        self._bounds = np.where(np.isnan(limits), [-np.inf, np.inf], limits).T
        if not np.all((self._bounds[0] <= theta) & (theta <= self._bounds[1]) & (self._bounds[0] < self._bounds[1])):
            raise SteepestError("Each parameter's guess must lie within its bounds, and each low below its high.")
        with jax_scope(), np.errstate(all="ignore"):
            sizes = [len(each) for each in self._sides(np, theta, theta[self._count :], log.u[0])]
            if sizes != [np.size(state), log.y.shape[1]]:
                raise SteepestError(f"The equations give {sizes[0]} rates and {sizes[1]} outputs, which do not fit.")
            self._compiles = not tracing.obstacle(functools.partial(_scanned, self, 1), theta, log.u[:2])
            for _ in range(2):  # The fitted dynamics may be faster than the guessed ones.
                self._substeps = self._enough_substeps(theta)
                found = self._solve(theta, slice(None), log.u, log.y)
                theta = found.x
                if self._enough_substeps(theta) <= self._substeps:
                    break
        self._theta, self.params = theta, dict(zip(self._names, theta.tolist(), strict=False))
        steps = held_back.draws(found.fun, found.jac, rng)
        self.deviations = dict(zip(self._names, steps.std(axis=0).tolist(), strict=False))
        # Parameters that the log cannot tell apart trade off along a curve, which a long straight step would leave.
        reach = (abs(steps) / (abs(theta) + 1e-300))[:, : self._count].max(axis=1, keepdims=True)
        self._draws = np.clip(theta + steps / np.maximum(reach / 0.3, 1), *self._bounds)

    def describe(self) -> list[str]:
        lines = [f"{name} = {value:.5g} ± {self.deviations[name]:.2g}" for name, value in self.params.items()]
        return [*lines, "Linearised, as `Loop` and a saved file have it:"]

    def simulate(self, u: Array, y: Array | None = None) -> Array:
        """From the log's first state, or from the one that best explains the first outputs `y`."""
        with jax_scope(), np.errstate(all="ignore"):
            theta = self._theta.copy()
            if y is not None:
                theta[self._count :] = self._solve(theta, slice(self._count, None), u[: len(y)], y[: len(u)]).x
            return self._run(theta, u, self._substeps)

    def linearised(self, u0: Array) -> tuple[list[list[Transfer]], Array, Array]:
        """At the equilibrium nearest to the inputs `u0` and the log's mean outputs: the plants, u0 and y0."""
        n, log = len(self._theta) - self._count, self._log

        def sides(theta: Array, z: Array) -> Array:
            return np.hstack(self._sides(np, theta, z[:n], z[n:]))

        def unrest(z: Array) -> Array:
            rates, y = np.split(sides(self._theta, z), [n])
            away = np.append((z[n:] - u0) / np.ptp(log.u, axis=0), 0.01 * (y / np.nanmean(log.y, axis=0) - 1))
            return np.append(rates * log.dt * len(log.u), 1e-4 * np.nan_to_num(away, posinf=0, neginf=0))

        with jax_scope(), np.errstate(all="ignore"):
            z = scipy.optimize.least_squares(unrest, np.append(self._theta[self._count :], u0), gtol=1e-14).x
            plants = []
            for theta in (self._theta, *self._draws):
                slopes = scipy.optimize.approx_fprime(z, functools.partial(sides, theta), 1e-7 * (abs(z) + 1e-2))
                a, b, c = slopes[:n, :n], slopes[:n, n:], slopes[n:, :n]
                plants.append(list(_transfers(a, b, c)))
            return plants, z[n:], sides(self._theta, z)[n:]

    def _sides(self, xp: Namespace, theta: Array, x: Array, u: Array) -> list[Array]:
        params = dict(zip(self._names, theta, strict=False))
        both = self._equations(x, u, params), self._measure(x, params)
        return [xp.hstack(each) if isinstance(each, list | tuple) else xp.ravel(xp.asarray(each)) for each in both]

    def sample(self, xp: Namespace, substeps: int, theta: Array, x: Array, u: Array) -> tuple[Array, Array]:
        """The next state, and the output now."""

        def substep(_: Any, at: Array) -> Any:
            return runge_kutta(lambda z: {"": self._sides(xp, theta, z, u)[0]}, at, self._log.dt / substeps)

        y = self._sides(xp, theta, x, u)[1]
        if xp is np:
            return functools.reduce(lambda at, index: substep(index, at), range(substeps), x), y
        import jax

        return jax.lax.fori_loop(0, substeps, substep, x), y

    def _run(self, theta: Array, u: Array, substeps: int) -> Array:
        if self._compiles:
            return np.asarray(_compiled(self, substeps, theta, u))
        x, outputs = theta[self._count :], np.full((len(u), self._log.y.shape[1]), np.nan)
        try:
            for at, now in enumerate(u):
                x, outputs[at] = self.sample(np, substeps, theta, x, now)
        except (ArithmeticError, ValueError):  # These parameters lead out of the equations' domain.
            outputs[at:] = np.nan
        return outputs

    def _enough_substeps(self, theta: Array) -> int:
        u, spread = self._log.u[:2000], np.nanstd(self._log.y, axis=0)
        for count in _SUBSTEPS:
            if (np.std(self._run(theta, u, count) - self._run(theta, u, 2 * count), axis=0) < 2e-3 * spread).all():
                return count
        raise SteepestError(
            "The equations cannot be integrated with these values: they are stiff, or leave their domain."
        )

    def _solve(self, theta: Array, free: slice, u: Array, y: Array) -> Any:
        seen, spread = np.isfinite(y), np.nanstd(self._log.y, axis=0)

        def residual(values: Array) -> Array:
            tried = theta.copy()
            tried[free] = values
            return np.nan_to_num(np.clip((self._run(tried, u, self._substeps) - y) / spread, -1e3, 1e3), nan=1e3)[seen]

        scale = np.where(theta == 0, 1, abs(theta))[free]
        return scipy.optimize.least_squares(
            residual, theta[free], bounds=self._bounds[:, free], x_scale=scale, ftol=1e-6, max_nfev=100
        )


def _transfers(a: Array, b: Array, c: Array) -> Iterator[Transfer]:
    for source in range(b.shape[1]):
        numerators, denominator = scipy.signal.ss2tf(a, b, c, np.zeros((len(c), b.shape[1])), source)
        for output, numerator in enumerate(numerators[:, 1:]):
            is_rounding = abs(numerator) <= 1e-12 * abs(denominator[1:])
            yield Transfer(output, source, np.where(is_rounding, 0.0, numerator), denominator, 0.0)


def _scanned(physics: Physics, substeps: int, theta: Array, u: Array) -> Any:
    import jax

    return jax.lax.scan(functools.partial(physics.sample, jax.numpy, substeps, theta), theta[physics._count :], u)[1]


_compiled = jit(static_argnums=(0, 1))(_scanned)
