"""A plant near an operating point as a linear system, and that system's gains as policies for the plant."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError, unknown
from steepest.core.trees import Array
from steepest.policy.policy import Policy
from steepest.tasks import lqr
from steepest.tasks.linear import matrices
from steepest.tasks.linear.derivatives import Derivatives, differentiate
from steepest.tasks.linear.system import LinearSystem
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import as_policy

_SLIGHT = 0.01  # Beside the lightest weight in Q, the weight for a state that would otherwise drift.


def linearize(
    plant: Plant, state: Any, action: Any, Q: Any = None, R: Any = None, *, hold: Sequence[str] = (), **options: Any
) -> "Linearization":
    """The linear system in deviations from (`state`, `action`), by automatic differentiation.

    Entries of the state that no input can change, such as time, set points and parameters, are left out, as
    are those named in `hold`. Q and R default to the reward's curvature. `options` go to `LinearSystem`.
    """
    if not isinstance(plant, Plant):
        raise SteepestError(f"linearize takes a Plant, not a {type(plant).__name__}.")
    found = differentiate(plant, state, action)
    kept = _dynamic(found, [hold] if isinstance(hold, str) else hold)
    a, b = found.by_state[np.ix_(kept, kept)], found.by_action[kept]
    q, r = _costs(plant, found, kept)
    q, r, sources = _first_valid(a, b, q if Q is None else {"given": Q}, r if R is None else {"given": R})
    defaults = {"horizon": plant.horizon, "dt": plant.dt, "input_names": plant.action_names or None}
    defaults |= {"state_names": np.array(found.names)[kept].tolist()}
    start = {"x0": (found.start_mean - found.state)[kept], "x0_std": found.start_std[kept]}
    if np.any(list(start.values())) and not options.keys() & start.keys():
        defaults |= start
    return Linearization(plant, found, kept, sources, a, b, q, r, **defaults | options)


class Linearization(LinearSystem):
    """A `LinearSystem` whose x and u are deviations from a plant's operating point.

    Attributes:
        cost_sources: Where Q and R each came from.
        drift: How far each state moves in one step from the operating point: zero at an equilibrium.
    """

    def __init__(
        self, plant: Plant, found: Derivatives, kept: Array, sources: dict[str, str], *parts: Array, **options: Any
    ) -> None:
        super().__init__(*parts, **options)
        self._plant, self._found, self._kept = plant, found, kept
        self.cost_sources, self.drift = sources, (found.following - found.state)[kept]

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, Q: {self.cost_sources['Q']}, R: {self.cost_sources['R']})"

    def lqr(self) -> Policy:
        """The Riccati gain as a policy for the plant."""
        return self.on_plant(self.K)

    def on_plant(self, gain: Any) -> Policy:
        """A gain K for this system, or a linear policy trained on it, as the plant's policy u = u₀ - K (x - x₀).

        It reads x from the plant's observation, and follows a set point or parameter that it can see there.
        """
        found, kept = self._found, self._kept
        gain = as_policy(gain, self).gain()[0]
        if gain.shape != self.K.shape:
            raise SteepestError("Only a policy without history can be moved to the plant.")
        by_observation = _through_observation(found, kept, gain, self._feedforward(gain))
        policy = as_policy(by_observation, self._plant)
        network, params = policy.actor, policy.weights.params.copy()
        offset, scale = (row[0] for row in network.units[:2])
        params[-len(offset) :] = (found.action - offset) / np.where(scale > 0, scale, 1)
        return Policy(network, policy.weights._replace(params=params, centre=found.sight), self._plant.about())

    def _feedforward(self, gain: Array) -> Array:
        """The gain on each entry left out, which moves the operating point to the cheapest equilibrium."""
        found, kept, (states, inputs) = self._found, self._kept, self.B.shape
        moving = np.append(kept, np.ones(inputs, bool))
        curvature = found.curvature
        if not _is_cost(curvature[np.ix_(moving, moving)]) or not np.isfinite(curvature).all():
            return np.zeros((inputs, np.sum(~kept)))
        balance = np.hstack([self.A - np.eye(states), self.B])
        conditions = np.block([[curvature[np.ix_(moving, moving)], balance.T], [balance, np.zeros((states, states))]])
        pull = np.vstack([curvature[np.ix_(moving, ~moving)], found.by_state[np.ix_(kept, ~kept)]])
        shift = -np.linalg.lstsq(conditions, pull)[0]
        is_constant = (found.following == found.state)[~kept]  # A clock has no equilibrium to offer.
        return -(shift[states : states + inputs] + gain @ shift[:states]) * is_constant


def _dynamic(found: Derivatives, hold: Sequence[str]) -> Array:
    """Which entries of the state belong in the linear system."""
    reached = found.by_action.any(axis=1)
    for _ in found.state:
        reached = reached | found.by_state[:, reached].any(axis=1)
    # What no input reaches still belongs if it decays, as a filtered disturbance does.
    kept = reached | (np.abs(np.diag(found.by_state) - 1) > 1e-12)
    for name in hold:
        matches = [entry == name or entry.startswith((f"{name}[", f"{name}.")) for entry in found.names]
        if not any(matches):
            raise unknown("entry of the state", name, found.names)
        kept &= ~np.array(matches)
    if not found.by_action[kept].any():
        raise SteepestError("At this operating point the action has no effect on the state. Is it saturated?")
    return kept


def _costs(plant: Plant, found: Derivatives, kept: Array) -> tuple[dict[str, Array], dict[str, Array]]:
    """Candidates for Q and for R by their source, the most faithful first."""
    a, b, states = found.by_state[np.ix_(kept, kept)], found.by_action[kept], int(kept.sum())
    moving = np.append(kept, np.ones(b.shape[1], bool))
    curvature = found.curvature[np.ix_(moving, moving)]
    qs, rs = {}, {}
    if _is_cost(curvature):
        q, cross, r = curvature[:states, :states], curvature[:states, states:], curvature[states:, states:]
        # A reward on the state after the step shows here as AᵀQA, AᵀQB and R + BᵀQB.
        back = np.linalg.pinv(a)
        after = back.T @ q @ back
        if np.linalg.norm(left := cross - a.T @ after @ b) < np.linalg.norm(cross) / 2:
            cross = left
            q, r = (after + after.T) / 2, _without_rounding(r - b.T @ after @ b, r)
        weights = np.diag(q)
        is_coupled = (cross**2 > 1e-6 * np.abs(np.outer(weights, np.diag(r))) + 1e-12 * curvature.max() ** 2).any()
        source = "the reward" + " less its cross term" * bool(is_coupled)
        if (charged := weights > 1e-9 * weights.max()).any():
            slight = np.diag(_SLIGHT * weights[charged].min() * ~charged)
            qs = {source: q, f"{source}, with a slight weight on the other states": q + slight}
        rs = {source: r}
    scale = plant.actions.units()[1]
    return qs | {"the identity": np.eye(states)}, rs | {"the bounds": np.diag(np.where(scale > 0, scale, 1) ** -2.0)}


def _is_cost(curvature: Array) -> bool:
    return bool(np.isfinite(curvature).all() and curvature.any() and matrices.is_positive(curvature, False))


def _without_rounding(difference: Array, whole: Array) -> Array:
    return np.where(np.abs(difference) > 1e-8 * np.abs(whole), difference, 0)


def _first_valid(a: Array, b: Array, qs: dict[str, Any], rs: dict[str, Any]) -> tuple[Array, Array, dict[str, str]]:
    """The first Q and R that give a stabilising gain."""
    for r_source, r in rs.items():
        for q_source, q in qs.items():
            try:
                weights = matrices.weight("Q", q, len(a), False), matrices.weight("R", r, len(b.T), True)
                lqr.riccati(a, b, *weights)
            except SteepestError as error:
                refusal = error
            else:
                return *weights, {"Q": q_source, "R": r_source}
    if "stabilisable" in str(refusal):
        raise SteepestError(f"{refusal} If that mode is a set point or a disturbance, name its states in `hold`.")
    raise refusal


def _through_observation(found: Derivatives, kept: Array, gain: Array, feedforward: Array) -> Array:
    """L for which L (y - y₀) is exactly `gain` on the states, and as near `feedforward` as can be on the rest."""
    sizes = np.linalg.norm(found.sight_by_state[:, kept], axis=1)
    sizes = np.where(sizes > 0, sizes, 1)
    sensed = found.sight_by_state / sizes[:, None]
    on_states, on_rest = sensed[:, kept], sensed[:, ~kept]
    inverse = np.linalg.pinv(on_states)
    hidden = np.abs(np.diag(inverse @ on_states) - 1) > 1e-6
    if hidden.any():
        raise SteepestError(
            f"LQR feeds back the whole state, but the plant's observation does not reveal "
            f"{', '.join(np.array(found.names)[kept][hidden])}. Observe it, or train a policy with history."
        )
    direct = gain @ inverse
    # The combinations of observations that no state moves are free to carry the feedforward.
    free = np.linalg.svd(on_states)[0][:, on_states.shape[1] :].T
    seen = free @ on_rest
    seen = np.where(np.abs(seen) > 1e-9 * np.abs(on_rest).max(axis=0), seen, 0)
    return (direct + (feedforward - direct @ on_rest) @ np.linalg.pinv(seen, rtol=1e-9) @ free) / sizes
