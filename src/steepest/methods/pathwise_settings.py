"""Settings of the deterministic policy gradient. Nothing here imports JAX."""

from dataclasses import dataclass
from typing import Self

from steepest.methods.declare import count, number, positive
from steepest.methods.learner_settings import LearnerMethod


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
    smoothing: float = number(0.08, "noise on the actions whose value is judged")
    effort: float | None = number(None, "penalty on squared outputs, in units of a typical reward")
    average: int = count(7000, "the delivered policy is averaged over about this many steps", high=10**12)

    def suited(self, inputs: int, actions: int) -> Self:
        """With each setting that was left open chosen for a policy of this size.

        The larger the system, the more its exploration noise adds to a sum of several rewards, and the more
        ways the policy has to exploit an error in Q. So it looks less far ahead, and moves and acts more gently.
        """
        large = inputs > 40
        chosen = {
            "gamma": 0.99 if large else None,
            "replays": min(max(2400 // inputs, 8), 20),
            "lookahead": 2 if large else 5,
            "step_size": 5e-4 if large else 3e-3,
            "effort": 0.15 if large else 0.015,
            "critic_step_size": 4e-3 if large else 6e-3,
            "critic_width": 128 if large else 96,
            "initial_std": 0.3 if large else 0.8,
            "final_std": min(max(0.9 / actions, 0.15), 0.3),
            "correlation": 0.0 if large else 0.5,
        }
        return self.replace({name: value for name, value in chosen.items() if getattr(self, name) is None})
