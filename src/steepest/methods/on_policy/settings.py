"""Settings of the score-function policy gradients. Nothing here imports JAX."""

from dataclasses import dataclass
from typing import Any

from steepest.core.errors import SteepestError
from steepest.methods.declare import choice, count, number, positive, switch
from steepest.methods.learner_settings import LearnerMethod
from steepest.policy.actors.base import Actor
from steepest.tasks.base import Task

MAX_DIRECT = 2000


@dataclass(frozen=True, kw_only=True)
class OnPolicyMethod(LearnerMethod):
    episodes: int = count(None, "learn from this many whole episodes, or with 0 from a batch of steps", low=0)
    weighting: str = choice("gae", "each step's weight: whole return, return from t on, GAE", "whole", "to_go", "gae")
    baseline: str = choice("value", "subtracted from the weight", "none", "constant", "time", "value")
    gae_lambda: float = number(None, "GAE's lambda", high=1)
    discount_steps: bool = switch(False, "keep the exact gradient's gamma^t on step t")
    standardise: bool = switch(True, "give the weights zero mean and unit spread")
    initial_std: float = positive(None, "first exploration noise, where bounds are ±1")
    learn_std: bool = switch(None, "learn the exploration noise")
    entropy: float = number(0.0, "weight of an entropy bonus")
    schedule: str = choice("linear", "how the step shrinks over the budget", "constant", "linear", "cosine")
    critic_width: int = count(None, "units in the value function's layers", high=4096)
    critic_epochs: int = count(None, "its passes over each batch", high=1000)
    critic_minibatch: int = count(None, "samples in each of its steps")
    critic_step_size: float = positive(2e-3, "its Adam step size")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighting == "gae" and self.baseline != "value":
            raise SteepestError("The weighting gae needs baseline=value. Set weighting=to_go or whole as well.")

        if self.episodes == 0 and (self.weighting == "whole" or self.baseline != "value"):
            raise SteepestError("This weighting and baseline need whole episodes, so episodes cannot be 0.")

    def least_steps(self, size: int, episode_steps: int) -> int:
        return self.episodes * episode_steps or super().least_steps(size, episode_steps)


@dataclass(frozen=True, kw_only=True)
class FirstOrderMethod(OnPolicyMethod):
    optimizer: Any = choice("adam", "or, in Python, any optax optimiser", "adam", "rmsprop", "sgd", objects=True)
    step_size: Any = positive(None, "or, in Python, a function of the step count", objects=True)


@dataclass(frozen=True, kw_only=True)
class REINFORCE(FirstOrderMethod):
    """The plain policy gradient, one optimiser step for each batch."""

    name = "reinforce"


@dataclass(frozen=True, kw_only=True)
class PPO(FirstOrderMethod):
    """Proximal policy optimisation: several passes over each batch, on a clipped surrogate."""

    name = "ppo"
    clip: float = positive(0.2, "how far a probability ratio may stray from 1")
    epochs: int = count(10, "passes over each batch", high=1000)
    minibatch: int = count(None, "samples in each step")
    max_gradient_norm: float = positive(0.5, "longer gradients are shortened to this")


@dataclass(frozen=True, kw_only=True)
class NPG(OnPolicyMethod):
    """The natural policy gradient, with a step of fixed predicted KL."""

    name = "npg"
    max_kl: float = positive(None, "size of a step")
    metric: str = choice("fisher", "identity gives normalised gradient ascent", "fisher", "identity")
    fisher: str = choice("analytic", "estimator of the Fisher matrix", "analytic", "sampled")
    subsample: float = positive(0.5, "share of the batch that estimates it", high=1)
    solver: str = choice("cg", "conjugate gradient, or a direct solve for small policies", "cg", "direct")
    cg_iterations: int = count(10, "conjugate-gradient iterations", high=10_000)
    damping: float = number(0.1, "added to the metric's diagonal")

    def check(self, task: Task, actor: Actor) -> None:
        super().check(task, actor)
        if self.solver == "direct" and (size := actor.size + self.learn_std * task.actions.continuous) > MAX_DIRECT:
            raise SteepestError(f"solver=direct takes up to {MAX_DIRECT} parameters, not {size}. Use cg.")


@dataclass(frozen=True, kw_only=True)
class TRPO(NPG):
    """The natural gradient, shrunk until the measured KL is within max_kl and the surrogate has risen."""

    name = "trpo"
    backtracks: int = count(10, "step sizes to try before taking none", high=100)
