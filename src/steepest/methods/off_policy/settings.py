"""Settings of the deterministic policy gradient. Nothing here imports JAX."""

from dataclasses import dataclass
from typing import Self

from steepest.methods.declare import count, number, positive, switch
from steepest.methods.on_policy.settings import LearnerMethod

FEW_ACTIONS = 3


@dataclass(frozen=True, kw_only=True)
class DPG(LearnerMethod):
    """The deterministic policy gradient, through an action-value function fitted to recent experience."""

    name = "dpg"
    batch: int = 512
    slots: int = 32
    replays: int | None = count(
        None, "samples that the action-value function learns from, for each new step", high=1000
    )
    minibatch: int = count(128, "samples in each of its steps")
    memory: int = count(200_000, "steps of experience kept")
    recency: float = positive(4.0, "preference for recent experience; 1 is none")
    lookahead: int | None = count(None, "rewards in each target before it bootstraps", high=100)
    step_size: float | None = positive(None, "the policy's first Adam step size")
    critic_step_size: float | None = positive(None, "the action-value function's")
    critic_width: int | None = count(None, "units in each of its two layers", high=4096)
    tracking: float = positive(0.3, "how fast the copy that it bootstraps from follows it", high=1)
    anneal: int = count(500_000, "step sizes and noise variance are divided by 1 + steps / anneal", high=10**12)
    initial_std: float | None = positive(None, "first exploration noise, where an action's bounds are ±1")
    final_std: float | None = positive(None, "what the noise decays to")
    explore: int = count(20_000, "steps over which it decays by a factor e", high=10**12)
    correlation: float | None = number(None, "between one step's noise and the next", high=0.999)
    smoothing: float | None = number(None, "noise on the actions whose value is judged")
    effort: float | None = number(None, "penalty on squared outputs, in units of a typical reward")
    whiten: bool | None = switch(None, "step the policy in coordinates that decorrelate each layer's inputs")
    daring: float | None = number(
        None, "share of a steady reward's worth that an early ending refunds at first", high=1
    )
    caution: float | None = number(None, "share of it that an early ending costs extra later on", high=1)
    average: int | None = count(None, "the delivered policy is averaged over up to this many steps", high=10**12)

    def suited(self, inputs: int, actions: int) -> Self:
        """With each setting that was left open chosen for a policy of this size.

        The larger the system, the more its exploration noise adds to a sum of several rewards, and the more
        ways the policy has to exploit an error in Q. So it looks less far ahead, and moves and acts more gently.
        With few actions it guards against endings by a longer view, and with more by `smoothing` and `caution`.
        """
        large, few = inputs > 40, actions <= FEW_ACTIONS
        reshapes = not large and self.gamma is None  # A discount that was asked for is the objective.
        chosen = {
            "gamma": 0.99 if large else None,
            "replays": min(max(2400 // inputs, 8), 20),
            "lookahead": 2 if large else 5,
            "step_size": 5e-4 if large else 3e-3,
            "effort": 0.15 if large else 0.015,
            "critic_step_size": 4e-3 if large else 3e-3,
            "smoothing": 0.08 if large else 0.12 if few else 0.2,
            "average": 7000 if large else 25_000,
            "whiten": not large,
            "daring": 0.7 if reshapes else 0.0,
            "caution": (0.2 if few else 0.5) if reshapes else 0.0,
            "critic_width": 128 if large else 96,
            "initial_std": 0.3 if large else 0.8,
            "final_std": min(max(0.9 / actions, 0.15), 0.3),
            "correlation": 0.0 if large else 0.5,
        }
        return self.replace({name: value for name, value in chosen.items() if getattr(self, name) is None})
