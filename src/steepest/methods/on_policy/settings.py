"""Settings of the methods that learn from trajectories. Nothing here imports JAX."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from steepest.core.errors import SteepestError
from steepest.methods.declare import choice, count, number, positive, switch
from steepest.methods.usual import Resizable, UsualCount


@dataclass(frozen=True, kw_only=True)
class LearnerMethod(Resizable):
    batch: int = count(2048, "steps for each update")
    slots: int = count(16, "simulations run side by side", high=65_536)
    gamma: float | None = positive(None, "discount", high=1)
    normalise: bool = switch(True, "normalise observations")


@dataclass(frozen=True, kw_only=True)
class OnPolicyMethod(LearnerMethod):
    """A "gain" is the linear policy of a linear system, which has defaults of its own."""

    batch: Any = count(None, "steps for each update: 2048, or 100 episodes' worth for a gain")
    slots: Any = count(None, "simulations run side by side: 16, or 100 for a gain", high=65_536)
    episodes: int | None = count(None, "learn from this many whole episodes, in place of a batch of steps")
    weighting: str = choice("gae", "each step's weight: whole return, return from t on, GAE", "whole", "to_go", "gae")
    baseline: str = choice("value", "subtracted from the weight", "none", "constant", "time", "value")
    gae_lambda: Any = number(None, "GAE's λ: 0.95, or 1 for a gain", high=1)
    discount_steps: bool = switch(False, "keep the exact gradient's γ^t on step t")
    standardise: bool = switch(True, "give the weights zero mean and unit spread")
    initial_std: Any = positive(None, "first exploration noise, where bounds are ±1: 0.5, or 2 for a gain")
    learn_std: Any = switch(None, "learn the exploration noise: true, except for a gain")
    entropy: float = number(0.0, "weight of an entropy bonus")
    schedule: str = choice("linear", "how the step shrinks over the budget", "constant", "linear", "cosine")
    critic_width: Any = count(None, "units in the value function's layers: 128, or 32 for a gain", high=4096)
    critic_epochs: Any = count(None, "its passes over each batch: 8, or 2 for a gain", high=1000)
    critic_minibatch: int = count(UsualCount(256), "samples in each of its steps")
    critic_step_size: float = positive(2e-3, "its Adam step size")

    # Each setting's usual default, and its default for a gain. The best gain hardly depends on the exploration
    # noise, and only wide noise shows an action's effect through the system's own. Quadratic costs have long
    # tails, which a small batch mostly misses, so that normalised steps settle on too low a gain.
    _suited: ClassVar[dict[str, tuple[Any, Any]]] = {
        "batch": (2048, None),
        "slots": (16, 100),
        "gae_lambda": (0.95, 1.0),
        "initial_std": (0.5, 2.0),
        "learn_std": (True, False),
        "critic_width": (128, 32),
        "critic_epochs": (8, 2),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weighting == "gae" and self.baseline != "value":
            raise SteepestError("The weighting gae needs baseline=value. Set weighting=to_go or whole as well.")

    def suited(self, is_gain: bool, horizon: int = 100) -> Self:
        """With a value for each setting that was left to suit the policy."""
        chosen = {name: pair[is_gain] for name, pair in self._suited.items()}
        chosen["batch"] = chosen["batch"] or min(100 * horizon, 20_000)
        return self.replace({name: value for name, value in chosen.items() if getattr(self, name) is None})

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


@dataclass(frozen=True, kw_only=True)
class PPO(FirstOrderMethod):
    """Proximal policy optimisation: several passes over each batch, on a clipped surrogate."""

    name = "ppo"
    clip: float = positive(0.2, "how far a probability ratio may stray from 1")
    epochs: int = count(10, "passes over each batch", high=1000)
    minibatch: int = count(UsualCount(128), "samples in each step")
    max_gradient_norm: float = positive(0.5, "longer gradients are shortened to this")


@dataclass(frozen=True, kw_only=True)
class NPG(OnPolicyMethod):
    """The natural policy gradient, with a step of fixed predicted KL."""

    name = "npg"
    max_kl: Any = positive(None, "size of a step: 0.03, or 0.01 for a gain")
    metric: str = choice("fisher", "identity gives normalised gradient ascent", "fisher", "identity")
    fisher: str = choice("analytic", "estimator of the Fisher matrix", "analytic", "sampled")
    subsample: float = positive(0.5, "share of the batch that estimates it", high=1)
    solver: str = choice("cg", "conjugate gradient, or a direct solve for small policies", "cg", "direct")
    cg_iterations: int = count(10, "conjugate-gradient iterations", high=10_000)
    damping: float = number(0.1, "added to the metric's diagonal")

    _suited: ClassVar[dict[str, tuple[Any, Any]]] = OnPolicyMethod._suited | {"max_kl": (0.03, 0.01)}


@dataclass(frozen=True, kw_only=True)
class TRPO(NPG):
    """The natural gradient, shrunk until the measured KL is within max_kl and the surrogate has risen."""

    name = "trpo"
    max_kl: Any = positive(None, "the largest step: 0.05, or 0.01 for a gain")
    backtracks: int = count(10, "step sizes to try before taking none", high=100)

    _suited: ClassVar[dict[str, tuple[Any, Any]]] = OnPolicyMethod._suited | {"max_kl": (0.05, 0.01)}
