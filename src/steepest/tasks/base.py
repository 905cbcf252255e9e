"""The interface between a task and the rollouts that run it."""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import gymnasium
import numpy as np

from steepest.core.errors import SteepestError, unknown
from steepest.core.objective import Outcomes
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor
from steepest.policy.policy import Policy
from steepest.policy.spaces import MAX_SIZE, Actions, Observations, Space
from steepest.tasks.identity import identify, naming

MAX_HORIZON = 10_000_000
CORNER_DRAWS = 4

Termination: TypeAlias = Literal["failure", "goal", "neutral"]


class Step(NamedTuple):
    """One step of every slot. The arrays are the caller's to keep."""

    observation: Array
    reward: Array
    terminated: Array
    truncated: Array | None = None  # Beyond the horizon, which rollouts enforce themselves.
    info: dict[str, Array] | None = None  # Named numbers, NaN for a slot that gave none. Only under `reports`.

    def then(self, later: "Step", going: Array) -> "Step":
        """This step and the next as one. Only the slots in the mask `going` took the next."""

        def latest(old: Array, new: Array) -> Array:
            return np.where(going.reshape(-1, *[1] * (new.ndim - 1)), new, old)

        info = later.info and {
            name: latest((self.info or {}).get(name, np.nan), new) for name, new in later.info.items()
        }
        observation, terminated = latest(self.observation, later.observation), latest(self.terminated, later.terminated)
        truncated = None if later.truncated is None else latest(self.truncated, later.truncated)
        return Step(observation, latest(self.reward, self.reward + later.reward), terminated, truncated, info)


class Traits(NamedTuple):
    """What rollouts may rely on. For the user's own simulator, it is established by trial."""

    repeatable: bool = True  # A seed decides an episode, in any copy.
    copyable: bool = True  # Copies may run side by side. Otherwise there is one episode at a time, in this process.
    guard: int | None = None  # Where episodes are cut, if no time limit was declared.
    longest: int | None = None  # How far an evaluation may follow one beyond that, in the hope that it ends.


def exit_error(error: SystemExit) -> SteepestError:
    """`sys.exit(0)` in the user's code would otherwise pass for a success."""
    return SteepestError(f"The task's code called sys.exit, with exit code {error.code!r}.")


@contextlib.contextmanager
def exit_named() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise exit_error(error) from error


class Simulations(abc.ABC):
    """A fixed number of slots, stepped from Python. No slot's results may depend on another slot."""

    reports = False  # Set to ask for `Step.info`.
    runs_on = False  # Set if episodes will stay open between calls.
    is_lockstep = False  # True if no slot can be reset alone.
    idle: Array | None = None  # The slots whose rows in the latest step were no transitions, in lockstep.

    @property
    def disturbed(self) -> bool:
        """Whether other simulations may have overwritten these since their last reset."""
        return False

    @abc.abstractmethod
    def reset(self, slots: Array, seeds: Array) -> Array:
        """Start an episode in each of `slots` (sorted), and return their flat observations."""

    def renew(self, slots: Array, seeds: Array) -> Array:
        """The same, for slots that have just ended an episode or been idle, while the others go on."""
        return self.reset(slots, seeds)

    @abc.abstractmethod
    def step(self, actions: Array, running: Array | None) -> Step:
        """Advance the slots in the mask `running`, or all. Other slots' results are meaningless."""

    @abc.abstractmethod
    def snapshot(self, slot: int) -> dict[str, Array]: ...

    @abc.abstractmethod
    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        """Put a slot back as it was; False if that proves impossible."""

    def fault(self, slot: int) -> str | None:
        """The simulator's own account of why a slot's last step was not finite."""
        return None

    def successes(self, slots: Array) -> Array | None:
        """`is_success` in each one's latest `info`, as 1 or 0, or NaN where there was none."""
        return None

    def close(self) -> None:  # noqa: B027 (most simulations hold nothing to release)
        pass


class ArraySimulations(Simulations):
    """Simulations whose whole state is the rows of the arrays in `self.state`."""

    state: dict[str, Array]

    def snapshot(self, slot: int) -> dict[str, Array]:
        return {name: rows[slot].copy() for name, rows in self.state.items()}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        for name, rows in self.state.items():
            rows[slot] = saved[name]
        return True


@dataclasses.dataclass(frozen=True)
class Origin:
    """How the user named a task, so that a run can be matched with it later."""

    name: str | None = None
    args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    source: str = ""  # A hash of the file that the name points to.


class Task(abc.ABC):
    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    horizon: int
    label: str
    origin = Origin()
    dt: float | None = None
    action_repeat = 1  # `dt` and `horizon` allow for it.
    unheld: "Task | None" = None  # The same task without its action repeat, if it has one.
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    termination: Termination = "neutral"
    termination_assumed = False  # True when the user did not say what an early ending means.
    time_limited = True  # False when `horizon` is only a guard against endless episodes.
    finite_horizon = False  # True when nothing after the horizon matters, so that it ends the return.
    path = "arrays"  # What the host's rollouts call themselves on this task.
    has_info = False  # Whether its steps can give named numbers beside the reward.
    wants_gpu = False  # True for a simulator that was written for one.
    may_need_memory = True  # False when it shows its state, or adds noise that a policy is only meant to bear.
    cheap = False  # True when a step costs far less than learning from it.
    max_slots = 128  # The most simulations worth stepping side by side.
    overhead_steps = 0  # Spent on examining it, and not yet counted by any rollouts.
    corners: tuple[dict[str, Array], ...] = ()  # Entries of the first state, which `corner_scenarios` have.
    episodes_begun = 0  # In this process, by the host's rollouts.
    is_rationed = False  # True under a cap on episodes, which leaves none for trials that can be done without.
    is_deterministic = False  # True once it is known that every seed gives the same episode.
    trials = 0  # Episodes begun to examine it.

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def repeatable(self) -> bool:
        return self.traits.repeatable

    @property
    def copyable(self) -> bool:
        return self.traits.copyable

    @property
    def max_steps(self) -> int:
        """Where rollouts cut an episode. It is beyond `horizon` if that was only observed."""
        return self.traits.guard or self.horizon

    @property
    def corner_scenarios(self) -> Array:
        """The highest seeds: a few for each corner, which draw whatever it leaves open."""
        return np.arange(2**32 - CORNER_DRAWS * len(self.corners), 2**32, dtype=np.uint64)

    @functools.cached_property
    def observations(self) -> Observations:
        return self._declared_observations()

    def _declared_observations(self) -> Observations:
        layout = Observations(Space.describe(self.observation_space, "observation"))
        _check_size("observation", layout.size)
        return layout

    @functools.cached_property
    def actions(self) -> Actions:
        layout = Actions(Space.describe(self.action_space, "action"))
        _check_size("action", layout.outputs)
        return layout

    @abc.abstractmethod
    def simulations(self, count: int, threads: int) -> Simulations: ...

    def fastest(self, allow_jax: bool = True) -> "Task":
        """The quickest task that is provably this one."""
        return self

    def reporting(self) -> "Task":
        """This task in a form whose steps give their `info`."""
        return self

    def holding(self, repeat: int) -> "Task | None":
        """This task with an action repeat, if it has a way of its own to hold actions."""
        return None

    def skip(self, episodes: int) -> None:  # noqa: B027 (a seed decides most tasks' episodes)
        """Go on from where `episodes_begun` once stood, so that a resumed run meets none of its episodes again."""

    def fork(self) -> "Task":
        """A task whose next episodes are this one's next, for a rival to meet."""
        return self

    def natural_scales(self) -> tuple[Array, Array] | None:
        """Typical sizes of (observation, action), for a task whose policies must have no offset."""
        return None

    def assess(self, policy: Policy) -> dict[str, Any]:
        """Exact facts about a policy that a run on this task should report."""
        return {}

    def measures(self) -> Mapping[str, Callable[[Any], float]]:
        """Functions of a `Trajectory` that a requirement may name. The user's own replace them."""
        return {}

    def requirements(self) -> Sequence[str]:
        """Held where the user's own leave room. One of the user's on the same name replaces its namesake here."""
        return ()

    def notes(self, episodes: Outcomes) -> list[str]:
        """What every result from these episodes must say."""
        unseeded = (
            "A seed does not decide this task's episodes, so they were played in turn on one environment, and "
            "may not repeat. For speed and repeatability, let reset(seed=...) set all of its state."
        )
        return self.cut_notes(episodes) + [unseeded] * (not self.repeatable)

    def cut_notes(self, episodes: Outcomes) -> list[str]:
        length = int(episodes.lengths.max())
        cut = f"The environment showed no time limit, so episodes were cut at {length:,} steps. "
        is_cut = length in (self.traits.guard, self.traits.longest)
        return [cut + "Set one with --env-arg max_episode_steps=N."] * is_cut

    def facts(self) -> dict[str, Any]:
        return dict(identify(self)["facts"])

    def identity(self) -> dict[str, Any]:
        return self._naming() | {"facts": {"its action repeat": self.action_repeat} | self.facts()}

    def _naming(self) -> dict[str, Any]:
        return naming(self) | {"action_repeat": self.action_repeat}

    def about(self) -> dict[str, Any]:
        return {
            "task": self._naming(),
            "dt": self.dt,
            "observation_names": list(self.observation_names),
            "action_names": list(self.action_names),
        }

    def check_fits(self, actor: Actor) -> None:
        for role, theirs, ours in (
            ("observations", actor.observations.space, self.observations.space),
            ("actions", actor.actions.space, self.actions.space),
        ):
            if not theirs.fits(ours):
                raise SteepestError(
                    f"The policy does not fit {self.label}: its {role} are {theirs}, and the task's are {ours}."
                )


def checked_termination(termination: Termination) -> Termination:
    if termination not in ("failure", "goal", "neutral"):
        raise unknown("termination", str(termination), ("failure", "goal", "neutral"))
    return termination


def _check_size(role: str, size: int) -> None:
    if not 0 < size <= MAX_SIZE:
        raise SteepestError(f"The {role} space flattens to {size:,} numbers; it must be 1 to {MAX_SIZE:,}.")
