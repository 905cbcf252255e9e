"""Settings of the methods that learn from trajectories. Nothing here imports JAX."""

from dataclasses import dataclass
from typing import Any

from steepest.errors import SteepestError
from steepest.methods.declare import Method, choice, count, number, positive, switch


@dataclass(frozen=True, kw_only=True)
class LearnerMethod(Method):
    batch: int = count(2048, "steps for each update")
    slots: int = count(16, "simulations run side by side", high=65_536)
    gamma: float | None = positive(None, "discount", high=1)
    normalise: bool = switch(True, "normalise observations")


@dataclass(frozen=True, kw_only=True)
class OnPolicyMethod(LearnerMethod):
    episodes: int | None = count(None, "learn from this many whole episodes, in place of a batch of steps")
    weighting: str = choice("gae", "each step's weight: whole return, return from t on, GAE", "whole", "to_go", "gae")
    baseline: str = choice("value", "subtracted from the weight", "none", "constant", "time", "value")
    gae_lambda: float = number(0.95, "GAE's λ", high=1)
    discount_steps: bool = switch(False, "keep the exact gradient's γ^t on step t")
    standardise: bool = switch(True, "give the weights zero mean and unit spread")
    initial_std: float = positive(0.5, "first exploration noise, where an action's bounds are ±1")
    learn_std: bool = switch(True, "learn the exploration noise")
    entropy: float = number(0.0, "weight of an entropy bonus")
    schedule: str = choice("linear", "how the step shrinks over the budget", "constant", "linear", "cosine")
    critic_width: int = count(128, "units in each of the value function's two layers", high=4096)
    critic_epochs: int = count(8, "passes of the value function over each batch", high=1000)
    critic_minibatch: int = count(256, "samples in each of its steps")
    critic_step_size: float = positive(2e-3, "its Adam step size")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighting == "gae" and self.baseline != "value":
            raise SteepestError("The weighting gae needs baseline=value. Set weighting=to_go or whole as well.")

    @property
    def whole_episodes(self) -> bool:
        return self.episodes is not None or self.weighting == "whole" or self.baseline != "value"


@dataclass(frozen=True, kw_only=True)
class FirstOrderMethod(OnPolicyMethod):
    optimizer: Any = choice("adam", "or, in Python, any optax optimiser", "adam", "rmsprop", "sgd", objects=True)
    step_size: Any = positive(None, "or, in Python, a function of the step count", objects=True)


@dataclass(frozen=True, kw_only=True)
class REINFORCE(FirstOrderMethod):
    """The plain policy gradient, one optimiser step for each batch."""

    name = "reinforce"
    batch: int = 1024


@dataclass(frozen=True, kw_only=True)
class PPO(FirstOrderMethod):
    """Proximal policy optimisation: several passes over each batch, on a clipped surrogate."""

    name = "ppo"
    clip: float = positive(0.2, "how far a probability ratio may stray from 1")
    epochs: int = count(10, "passes over each batch", high=1000)
    minibatch: int = count(128, "samples in each step")
    max_gradient_norm: float = positive(0.5, "longer gradients are shortened to this")


@dataclass(frozen=True, kw_only=True)
class NPG(OnPolicyMethod):
    """The natural policy gradient, with a step of fixed predicted KL."""

    name = "npg"
    max_kl: float = positive(0.03, "size of a step")
    metric: str = choice("fisher", "identity gives normalised gradient ascent", "fisher", "identity")
    fisher: str = choice("analytic", "estimator of the Fisher matrix", "analytic", "sampled")
    subsample: float = positive(0.5, "share of the batch that estimates it", high=1)
    solver: str = choice("cg", "conjugate gradient, or a direct solve for small policies", "cg", "direct")
    cg_iterations: int = count(10, "conjugate-gradient iterations", high=10_000)
    damping: float = number(0.1, "added to the metric's diagonal")


@dataclass(frozen=True, kw_only=True)
class TRPO(NPG):
    """The natural gradient, shrunk until the measured KL is within max_kl and the surrogate has risen."""

    name = "trpo"
    max_kl: float = 0.05
    backtracks: int = count(10, "step sizes to try before taking none", high=100)
