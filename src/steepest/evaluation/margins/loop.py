"""A closed loop as one map w ↦ F(w), with w = (plant state, controller memory, observation, action).

Equilibria are its fixed points. With the observation and the action as entries of their own, the Jacobian holds
the plant's and the controller's slopes apart, so that the loop can be broken at either.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array, Namespace
from steepest.policy.actors.base import Actor, Weights
from steepest.tasks.base import Task
from steepest.tasks.linear.system import LinearSystem
from steepest.tasks.plant import vectors
from steepest.tasks.plant.probing import QUICK_TO_COMPILE
from steepest.tasks.plant.task import Plant

MAX_ENTRIES = 1000
_DIVERGED = 1e12


class Points(NamedTuple):
    """A row for each pair of a candidate and a scenario."""

    w: Array
    params: Array
    episode: Any  # Holds what is not in w: integers, flags, and arrays that a step leaves alone.

    def take(self, rows: Array) -> "Points":
        import jax

        taken: Points = jax.tree.map(lambda field: field[rows], self)
        return taken


class Image(NamedTuple):
    following: Points
    reward: Array
    terminated: Array
    jacobian: Array  # Of (F, reward) by w; None unless asked for.


def obstacle(task: Task, actor: Actor) -> str | None:
    """Why this task and actor can have no margins, or None if they may. It compiles nothing."""
    if not isinstance(task, Plant | LinearSystem):
        return f"{task.label} is neither a Plant nor a LinearSystem, so its equations are not known"
    if isinstance(task, Plant) and task.is_twin:
        return f"the derivatives of {task.label} cannot be trusted, since a JAX environment may stop them"
    if not vectors.is_continuous(task.actions):
        return "the actions are discrete, so the loop has no derivative"
    if actor.is_users and actor.controller is None:
        return "a plain function's memory is hidden. Wrap the law in a Controller"
    if isinstance(task, Plant) and not task.traceable:
        return f"the plant cannot be differentiated: {task.obstacle}"
    size = len(task.A) if isinstance(task, LinearSystem) else sum(_moving(task).values())
    if (size := size + actor.blank(np, 1).size + task.observations.size + task.actions.size) > MAX_ENTRIES:
        return f"the loop has {size:,} states and signals, and the limit is {MAX_ENTRIES:,}"
    return None


def as_plant(task: Any) -> Any:
    if isinstance(task, Plant):
        return task.fastest()

    def reset(key: Array) -> Array:
        return task.x0 + task.x0_std * seeds.normal(key.__array_namespace__(), key[0].astype(np.uint64), len(task.A))

    def step(x: Array, u: Array, key: Array) -> tuple[Array, Array, bool]:
        return task.A @ x + task.B @ u, -x @ task.Q @ x, False

    return Plant(reset, step, task.action_space, task.horizon, dt=task.dt)


@functools.lru_cache(maxsize=4)
def _moving(plant: Plant) -> dict[int, int]:
    """The size of each float array in the state that a step may change, by its place among the leaves."""
    import jax

    with jax_scope():
        episode = jax.eval_shape(functools.partial(plant.begin, jax.numpy), np.uint64(0))
        step = jax.make_jaxpr(lambda now, u: plant.advance(jax.numpy, now, u)[0].state)
        program = step(episode, np.zeros(plant.actions.size)).jaxpr
    floats = vectors.float_leaves(episode.state)
    return {at: program.invars[at].aval.size for at in floats if program.invars[at] is not program.outvars[at]}


@dataclasses.dataclass(frozen=True)
class Loop:
    """Call its methods in a `jax_scope`."""

    plant: Plant
    actor: Actor

    @functools.cached_property
    def parts(self) -> list[slice]:
        """Where the state, the memory, the observation and the action lie in w."""
        sizes = self.actor.blank(np, 1).size, self.plant.observations.size, self.plant.actions.size
        ends = np.cumsum([0, sum(_moving(self.plant).values()), *sizes]).tolist()
        return list(map(slice, ends, ends[1:]))

    @functools.cached_property
    def block(self) -> int:
        """Rows in each call of a program: one shape compiles once, and gives every row the same bits."""
        return int(np.clip(2**19 // self.parts[-1].stop ** 2, 1, 64))

    def play(self, weights: Weights, scenarios: Array, driven: Array) -> tuple[Points, Points, Array, Array, Array]:
        """Each episode at its start and before its last step, its mean w, whether its action ever changed, and
        its mean reward over the last quarter.

        Once an episode has failed, the `driven` entries stay put while its clocks run on.
        """
        if self.actor.traceable:
            program = functools.partial(_compiled(_play, optimise=True), self, weights._replace(params=None), driven)
            first, last = self._in_blocks(program, weights.params, scenarios)
        else:
            first = last = self._in_blocks(functools.partial(_compiled(_begun), self), weights.params, scenarios)
            for _ in range(self._steps):
                chosen = self._host_law(last.at, False)[0]
                last = self._in_blocks(functools.partial(_compiled(_ticked), self, driven), last, chosen)
        return first.at, last.at, last.total / self._steps, last.varied, last.late / (self._steps - self.late_from)

    def image(self, weights: Weights, at: Points, slopes: bool = True) -> Image:
        """F and its Jacobian, with every random draw at its median."""
        x, memory, y, u = self.parts
        program = functools.partial(_compiled(_image, (0, 1)), self, slopes, weights._replace(params=None))
        episode, terminated, (moved, by_plant), law = self._in_blocks(program, at)
        chosen, by_law = law or self._host_law(at, slopes)
        plants, laws, jacobian = np.r_[x, y, u.stop], np.r_[memory, u], None
        values = np.empty((len(moved), u.stop + 1))
        values[:, plants], values[:, laws] = moved, chosen
        if slopes:
            jacobian = np.zeros((len(moved), u.stop + 1, u.stop))
            jacobian[:, plants, x], jacobian[:, plants, u] = by_plant[..., x], by_plant[..., x.stop :]
            jacobian[:, laws, memory.start : y.stop] = by_law
        following = Points(values[:, :-1], at.params, at.episode._replace(state=episode.state))
        return Image(following, values[:, -1], terminated, jacobian)

    def pack(self, xp: Namespace, episode: Any) -> Array:
        return vectors.pack(xp, episode.state, _moving(self.plant))

    def unpack(self, x: Array, episode: Any) -> Any:
        return episode._replace(state=vectors.unpack(x, episode.state, _moving(self.plant)))

    @functools.cached_property
    def advance(self) -> Callable[..., Any]:
        """The plant's step, which is traced once for all of the loop's programs."""
        import jax

        step: Callable[..., Any] = jax.jit(functools.partial(self.plant.advance, jax.numpy))
        return step

    def law(self, weights: Weights, given: Array) -> Array:
        """From (memory, observation) to (next memory, action), for a law that JAX can trace."""
        import jax.numpy as jnp

        actor, size = self._precise, self.plant.observations.size
        memory, y = given[None, :-size], given[None, -size:]
        _, action, memory = actor.act(jnp, actor.bind(jnp, weights), actor.inputs(jnp, y, memory), memory, None)
        return jnp.concatenate([memory[0], action[0]], dtype=float)

    @property
    def late_from(self) -> int:
        return 3 * self._steps // 4

    @property
    def _steps(self) -> int:
        return max(self.plant.horizon - 1, 1)

    @functools.cached_property
    def _precise(self) -> Any:
        return self.actor.on(self.actor.observations, vectors.in_float64(self.actor.actions), False)

    def _in_blocks(self, program: Callable[..., Any], *rows: Any) -> Any:
        import jax

        count = len(jax.tree.leaves(rows)[0])
        blocks = np.arange(count + -count % self.block).reshape(-1, self.block) % count
        results = [jax.device_get(program(*jax.tree.map(operator.itemgetter(block), rows))) for block in blocks]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *results)

    def _host_law(self, at: Points, slopes: bool) -> tuple[Array, Array]:
        """A law that JAX cannot trace. Where its forward and backward differences disagree, it has no slope."""
        law, size = self._precise, self.plant.observations.size
        given = at.w[:, self.parts[1].start : self.parts[2].stop]
        rows, same = np.unique(np.hstack([at.params, given]), axis=0, return_inverse=True)
        population, given = np.split(rows, [law.size], axis=1)

        def call(params: Array, point: Array) -> Array:
            try:
                return np.concatenate(law.act_once(np, params, point[-size:], point[:-size])[::-1])
            except SteepestError:
                raise
            except (ArithmeticError, ValueError, IndexError):  # Newton's method has left the law's domain.
                return np.full(len(point) - size + self.plant.actions.size, np.nan)

        def differences(params: Array, point: Array, value: Array, nudge: float) -> Array:
            steps = point + nudge * (1 + abs(point)) - point
            return np.transpose([call(params, point + step) - value for step in np.diag(steps)]) / steps

        values = np.array(list(map(call, population, given)))
        if not slopes:
            return values[same], None
        each = list(zip(population, given, values, strict=True))
        ahead, behind = (np.array([differences(*row, nudge) for row in each]) for nudge in (1e-6, -1e-6))
        mean = (ahead + behind) / 2
        smooth = abs(ahead - behind) <= 1e-3 * (abs(mean).max(axis=2, keepdims=True) + 0.1)
        return values[same], np.where(smooth, mean, np.nan)[same]


@functools.cache
def _compiled(program: Callable[..., Any], static: tuple[int, ...] = (0,), optimise: bool = False) -> Any:
    """Compiling costs far more than running, and optimising only pays for a program that plays whole episodes."""
    import jax

    options = QUICK_TO_COMPILE | {"xla_backend_optimization_level": int(optimise)}
    if jax.__version_info__ < (0, 11):  # Its older code generator takes half the time.
        options["xla_cpu_use_fusion_emitters"] = False
    return jit(static_argnums=static, compiler_options=options)(program)


class _Playing(NamedTuple):
    at: Points
    total: Array
    varied: Array
    stopped: Array
    late: Array


def _begun(loop: Loop, params: Array, scenarios: Array) -> _Playing:
    import jax

    plant, jnp = loop.plant, jax.numpy

    def begin(params: Array, seed: Array) -> _Playing:
        episode, no = plant.begin(jnp, seed), jnp.zeros((), bool)
        parts = loop.pack(jnp, episode), loop.actor.blank(jnp, 1)[0], plant.see(jnp, episode), loop.actor.units[0][0]
        w = jnp.concatenate(parts, dtype=float)
        return _Playing(Points(w, params, episode), 0 * w, no, no, jnp.zeros(()))

    begun: _Playing = jax.vmap(begin)(params, scenarios)
    return begun


def _ticked(loop: Loop, driven: Array, now: _Playing, chosen: Array) -> _Playing:
    import jax

    plant, jnp, (x, _, _, u) = loop.plant, jax.numpy, loop.parts

    def tick(now: _Playing, chosen: Array) -> _Playing:
        (before, params, episode), (memory, action) = now.at, jnp.split(chosen, [len(chosen) - plant.actions.size])
        varied = now.varied | ((episode.time > 0) & (action != before[u]).any())
        episode, reward, terminated = loop.advance(loop.unpack(before[x], episode), action)
        w = jnp.concatenate([loop.pack(jnp, episode), memory, plant.see(jnp, episode), action])
        stopped = now.stopped | terminated | (driven & ~(abs(w) < _DIVERGED)).any()
        w = jnp.where(stopped & driven, before, w)
        late = jnp.where(stopped, -np.inf, now.late + jnp.where(episode.time > loop.late_from, reward, 0))
        return _Playing(Points(w, params, episode), now.total + w, varied, stopped, late)

    ticked: _Playing = jax.vmap(tick)(now, chosen)
    return ticked


def _play(loop: Loop, weights: Weights, driven: Array, params: Array, scenarios: Array) -> Any:
    import jax

    def law(at: Points) -> Array:
        return loop.law(weights._replace(params=at.params), at.w[loop.parts[1].start : loop.parts[2].stop])

    def step(_: Array, now: _Playing) -> _Playing:
        return _ticked(loop, driven, now, jax.vmap(law)(now.at))

    first = _begun(loop, params, scenarios)
    return first, jax.lax.fori_loop(0, loop._steps, step, first)


def _image(loop: Loop, slopes: bool, weights: Weights, at: Points) -> Any:
    import jax

    plant, jnp, (x, memory, y, u) = loop.plant, jax.numpy, loop.parts

    def differentiated(function: Callable[[Array], Any], z: Array) -> Any:
        # Forward mode, which unlike reverse mode passes through a while loop.
        return jax.jacfwd(function, has_aux=True)(z) if slopes else (None, function(z)[1])

    def image(at: Points) -> Any:
        def move(z: Array) -> Any:
            now = loop.unpack(z[x], at.episode)
            episode, reward, terminated = loop.advance(now, z[x.stop :])
            values = jnp.concatenate([loop.pack(jnp, episode), plant.see(jnp, now), reward[None]])
            return values, (values, episode, terminated)

        def choose(z: Array) -> Any:
            return (loop.law(weights._replace(params=at.params), z),) * 2

        by_plant, (moved, *outcome) = differentiated(_at_median(move), jnp.concatenate([at.w[x], at.w[u]]))
        law = differentiated(choose, at.w[memory.start : y.stop])[::-1] if loop.actor.traceable else None
        return *outcome, (moved, by_plant), law

    return jax.vmap(image)(at)


def _at_median(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`function` with the middle value for all random bits: normal draws are 0, and uniform ones mid-range."""
    import jax
    from jax.extend import core

    def rewrite(part: Any) -> Any:
        if hasattr(part, "consts") and part.jaxpr is not part:
            return part.replace(jaxpr=rewrite(part.jaxpr))
        if hasattr(part, "eqns"):
            return part.replace(eqns=list(map(equation, part.eqns)))
        return tuple(map(rewrite, part)) if type(part) is tuple else part

    def equation(old: Any) -> Any:
        if old.primitive.name != "random_bits":
            return old.replace(params={name: rewrite(value) for name, value in old.params.items()})
        bits = old.outvars[0].aval
        middle = bits.dtype.type(1 << (8 * bits.dtype.itemsize - 1))
        (filled,) = jax.make_jaxpr(lambda: jax.jit(lambda: jax.numpy.full(bits.shape, middle))())().eqns
        return filled.replace(outvars=old.outvars)

    def quiet(z: Array) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(z)
        return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(rewrite(program))(z))

    return quiet
