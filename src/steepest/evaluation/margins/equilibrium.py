"""Each scenario's equilibrium by Newton's method, which finds an unstable one as readily as a stable one."""

from collections.abc import Iterator

import numpy as np

from steepest.core.trees import Array
from steepest.evaluation.margins.loop import Loop, Points
from steepest.evaluation.margins.structure import NEUTRAL, Structure, block, step_with_drift, structures
from steepest.policy.actors.base import Actor, Weights
from steepest.tasks.linear.system import LinearSystem

NOT_FOUND = "no equilibrium was found, as in a gait or under a steady drift"
OPEN = "the loop is open at its equilibrium, through saturation, a dead zone or quantisation"
FORCED = "the loop keeps changing with time, as with a ramp, a wave, a second sample rate or a ring buffer"

_ITERATIONS = 30
_TOLERANCE = 1e-6  # A network computes in float32.
_PROBES = 8
_SHORT_WATCH, _LONG_WATCH = 5, 64  # Steps for which the clocks run on, to see whether they disturb the loop.


class Equilibria:
    """Use it in a `jax_scope`. Making one probes the loop for what the action moves and the reward depends on."""

    def __init__(self, loop: Loop, weights: Weights) -> None:
        self.loop, rng, (*_, y, u) = loop, np.random.default_rng(0), loop.parts
        self._nudge, self.signals = rng.uniform(0.5, 1, u.stop), (y.start, u.start)
        self._unit = np.append(np.full(u.start, 0.1), loop.actor.units[1])
        # A gain of zero would hide an integrator, so the probes' parameters are nudged.
        (scale, low, high), params = loop.actor.search_box, np.atleast_2d(weights.params)[0]
        nudged = np.clip(params + 0.01 * scale * rng.normal(size=(_PROBES, len(params))), low, high)
        weights, self.driven = weights._replace(params=nudged.astype(params.dtype)), np.ones(u.stop, bool)
        first, last, *_ = loop.play(weights, np.arange(_PROBES, dtype=np.uint64), self.driven)
        probes = [last, *self._starts(weights, first, last, last.w)]
        probes += [at._replace(w=at.w + 0.3 * rng.normal(size=at.w.shape) * (abs(at.w) + 0.1)) for at in probes[:2]]
        slopes = np.nan_to_num(np.vstack([loop.image(weights, at).jacobian for at in probes]), posinf=1, neginf=1)
        rewarded = slopes[:, -1] / (np.linalg.norm(slopes[:, -1], axis=1, keepdims=True) + 1e-300)
        # A network may learn to use any observation, whereas a Controller's author has chosen.
        self.watch = np.vstack([rewarded, np.eye(u.stop)[u.start if loop.actor.controller else y.start :]])
        ((_, generic),) = self.structures(abs(slopes[:, :-1]).sum(axis=0, keepdims=True))
        self.driven, self._loops = np.isin(np.arange(u.stop), generic.reached), len(generic.inputs)
        changes = self._changes(weights, first, first, _LONG_WATCH).any(axis=2).sum(axis=0)
        self._watch_steps = _LONG_WATCH if ((changes > 1) & (changes <= _LONG_WATCH / 2)).any() else _SHORT_WATCH

    def structures(self, jacobians: Array) -> Iterator[tuple[Array, Structure]]:
        return structures(jacobians, self.watch.any(axis=0), self.signals)

    def linearise(self, weights: Weights, scenarios: Array) -> tuple[Array, Array, Array]:
        """Each row's Jacobian at its equilibrium; why it has none, or ""; and whether the episode outdoes rest there.

        Clocks stand at the episode's end. Of several equilibria, the one with the most loops closed counts, and then
        the one with the best reward: a pendulum that has fallen is judged upright.
        """
        first, last, mean, varied, late = self.loop.play(weights, scenarios, self.driven)
        best = _Best(last, ~varied)
        starts = [last, *self._starts(weights, first, last, mean)]
        for attempt, start in enumerate(starts):
            self._newton(weights, start, np.flatnonzero((attempt < 3) | (best.loops < self._loops)), best)
        # A high gain saturates everywhere but beside the equilibrium, which a gentle one shares if it integrates.
        gentle, rows = _Best(last, ~varied), np.flatnonzero(best.loops < self._loops)
        self._newton(weights, starts[1]._replace(params=last.params / 100), rows, gentle)
        self._newton(weights, last._replace(w=gentle.w), np.flatnonzero(gentle.loops > best.loops), best)
        low, high = self.loop.actor.units[2:]
        action = best.w[:, self.loop.parts[3]]
        is_idle = best.idle & ((low < action) & (action < high)).all(axis=1)
        reasons = np.where(best.loops < 0, NOT_FOUND, np.where((best.loops == 0) & ~is_idle, OPEN, "")).astype(object)
        changes = self._changes(weights, first, last._replace(w=best.w), self._watch_steps)
        reasons[(changes & best.solved).any(axis=2).sum(axis=0) > 1] = FORCED
        return best.jacobian, reasons, late - best.reward > 0.05 * (abs(late) + abs(best.reward)) + _TOLERANCE

    def _starts(self, weights: Weights, first: Points, last: Points, mean: Array) -> Iterator[Points]:
        """Guesses for a loop that does not settle. Newton's method needs one at which nothing is saturated."""
        _, memory, y, u = self.loop.parts
        begun, zero, quiet = first.w.copy(), np.zeros_like(mean), self.loop.image(weights, first).following.w
        known = y if self.loop.actor.controller else slice(memory.start, y.stop)  # A network's window fills at once.
        begun[:, known] = quiet[:, known]
        for guess, sees_zero in ((begun, False), (first.w, True), (mean, False), (zero, True)):
            w = np.where(self.driven, guess, last.w)
            w[:, y] *= not sees_zero
            w[:, u] = w[:, u] if guess is mean else self.loop.actor.units[0]
            yield last._replace(w=w)

    def _newton(self, weights: Weights, start: Points, rows: Array, best: "_Best") -> None:
        """A step is halved until it closes as many loops as before and leaves a shorter step to take."""
        base, step = start.w.copy(), np.zeros_like(start.w)
        share, length, closed = np.ones(len(base)), np.full(len(base), np.inf), best.loops.copy()
        for iteration in range(_ITERATIONS):
            if not len(rows):
                return
            w = base[rows] + share[rows, None] * step[rows]
            image = self.loop.image(weights, start.take(rows)._replace(w=w))
            jacobian, scale = image.jacobian[:, :-1], np.minimum(abs(w), 1e4) + self._unit
            proposed, residual, solved, loops = self._steps(
                jacobian, image.following.w - w, closed[rows] * (not iteration), best.idle[rows]
            )
            best.idle[rows] &= loops == 0
            size = (abs(proposed) / (abs(base[rows]) + self._unit)).max(axis=1)
            room = scale + (np.nan_to_num(abs(jacobian)) @ scale[..., None])[..., 0]
            at_rest = (abs(residual) <= _TOLERANCE * room).all(axis=1)
            done = at_rest & ((size <= _TOLERANCE) | (size >= length[rows]))  # Rounding may keep it from shrinking.
            failed = image.terminated & (self.loop.plant.termination == "failure")
            better = image.reward > best.reward[rows] + _TOLERANCE * (1 + abs(image.reward))
            kept = done & ~failed & ((loops > best.loops[rows]) | ((loops == best.loops[rows]) & better))
            for field, value in zip(best.fields, (w, jacobian, solved, loops, image.reward), strict=True):
                field[rows[kept]] = value[kept]
            taken = np.isfinite(size) & (((loops >= closed[rows]) & (size < length[rows])) | (share[rows] < 0.1))
            near = abs(w + proposed - best.w[rows]) <= 1e-4 * scale
            is_known = (best.loops[rows] >= loops) & (near | ~solved).all(axis=1)
            moved = rows[taken]
            base[moved], step[moved], closed[moved] = w[taken], proposed[taken], loops[taken]
            length[moved] = (abs(proposed) / (abs(w) + self._unit)).max(axis=1)[taken]
            share[rows] = np.where(taken, 1, share[rows] / 2)
            rows = rows[~done & ~is_known & (taken | (iteration > 0)) & (abs(step[rows]) > 0).any(axis=1)]

    def _steps(
        self, jacobians: Array, residuals: Array, least: Array, idle: Array
    ) -> tuple[Array, Array, Array, Array]:
        """(Newton's step, the residual that counts, what is solved, loops closed). NaN with fewer than `least`."""
        steps, counted = np.zeros_like(residuals), np.zeros_like(residuals)
        solved, loops = np.zeros(residuals.shape, bool), np.zeros(len(residuals), int)
        steps[:, self.signals[0] :] = residuals[:, self.signals[0] :]
        for rows, structure in self.structures(jacobians):
            at, loops[rows] = structure.solved, len(structure.inputs)
            solved[rows[:, None], at], steps[rows[:, None], at], counted[rows[:, None], at] = True, np.nan, np.nan
            rows = rows[loops[rows] >= least[rows]]
            a, r = block(jacobians[rows], at, at), residuals[rows][:, at]
            finite = np.isfinite(a).all(axis=(1, 2)) & np.isfinite(r).all(axis=1)
            rows, a, r, eye = rows[finite], a[finite], r[finite], np.eye(len(at))
            regular = np.linalg.slogdet(eye - a).sign != 0
            # The second right-hand side's solution is huge where the matrix is all but singular.
            sides = np.stack(np.broadcast_arrays(r, self._nudge[at]), axis=2)
            found = np.linalg.solve(eye - a * regular[:, None, None], sides)
            singular = ~(regular & (abs(found[..., 1]).max(axis=1) < 1 / NEUTRAL))
            found[singular] = np.nan
            for row in np.flatnonzero(singular & (idle[rows] | (loops[rows] > 0))):
                found[row, :, 0], r[row] = step_with_drift(a[row], r[row], self.watch[:, at])
            steps[rows[:, None], at], counted[rows[:, None], at] = found[..., 0], r
        return steps, counted, solved, loops

    def _changes(self, weights: Weights, first: Points, at: Points, steps: int) -> Array:
        """`[steps, rows, w]`: where F changes beside `at`, at a pace that matters, while only the clocks run."""
        import jax

        if self.driven[: self.signals[0]].all() and all(x.dtype.kind == "f" for x in jax.tree.leaves(at.episode.state)):
            return np.zeros((0, *at.w.shape), bool)
        beside = at.w + 1e-3 * self._nudge * (abs(at.w) + self._unit)

        def following(clocks: Points) -> Points:
            return self.loop.image(weights, clocks._replace(w=np.where(self.driven, beside, clocks.w)), False).following

        begun, now = following(first).w, following(at)
        least = 0.05 * abs(now.w - begun) / self.loop.plant.horizon + 1e-12 * (abs(now.w) + self._unit)
        values = [now.w, *((now := following(now)).w for _ in range(steps))]
        return (abs(np.diff(values, axis=0)) > least) & self.driven


class Origin(Equilibria):
    """The equilibrium of a gain on a linear system, which needs neither a search nor JAX."""

    def __init__(self, system: LinearSystem, actor: Actor) -> None:
        self._system, self._actor, states = system, actor, len(system.A)
        self.signals, self.watch = (states, 2 * states), np.eye(2 * states + system.actions.size)[states:]

    def linearise(self, weights: Weights, scenarios: Array) -> tuple[Array, Array, Array]:
        (y, u), size = self.signals, self.watch.shape[1]
        jacobians = np.zeros((len(scenarios), size, size))
        jacobians[:, :y, :y], jacobians[:, :y, u:], jacobians[:, y:u, :y] = self._system.A, self._system.B, np.eye(y)
        jacobians[:, u:, y:u] = [-self._actor.gain(weights._replace(params=row))[0] for row in weights.params]
        reasons = np.where(np.isfinite(jacobians).all(axis=(1, 2)), "", NOT_FOUND).astype(object)
        return jacobians, reasons, np.zeros(len(scenarios), bool)


class _Best:
    """The best equilibrium so far for each row. `loops` is how many are closed there, or -1 before one is found.

    An `idle` controller has not been seen to react to anything, as with a gain of zero.
    """

    def __init__(self, start: Points, idle: Array) -> None:
        count, size = start.w.shape
        self.w, self.solved, self.idle = start.w.copy(), np.zeros((count, size), bool), idle
        self.jacobian, self.loops, self.reward = np.zeros((count, size, size)), np.full(count, -1), np.zeros(count)
        self.fields = self.w, self.jacobian, self.solved, self.loops, self.reward
