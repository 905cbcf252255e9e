"""Settings of the deterministic policy gradient. Nothing here imports JAX."""

from dataclasses import dataclass

from steepest.methods.declare import count, number, positive
from steepest.methods.learner_settings import LearnerMethod


@dataclass(frozen=True, kw_only=True)
class DPG(LearnerMethod):
    """The deterministic policy gradient, through an action-value function fitted to recent experience."""

    name = "dpg"
    batch: int = 512
    slots: int = 32
    replays: int = count(20, "samples that the action-value function learns from, for each new step", high=1000)
    minibatch: int = count(128, "samples in each of its steps")
    memory: int = count(200_000, "steps of experience kept")
    recency: float = positive(4.0, "preference for recent experience; 1 is none")
    lookahead: int = count(5, "rewards in each target before it bootstraps", high=100)
    step_size: float = positive(3e-3, "the policy's first Adam step size")
    critic_step_size: float = positive(6e-3, "the action-value function's")
    critic_width: int = count(128, "units in each of its two layers", high=4096)
    tracking: float = positive(0.3, "how fast the copy that it bootstraps from follows it", high=1)
    anneal: int = count(200_000, "step sizes are divided by 1 + steps / anneal", high=10**12)
    initial_std: float = positive(0.8, "first exploration noise, where an action's bounds are ±1")
    final_std: float = positive(0.1, "what the noise decays to")
    explore: int = count(20_000, "steps over which it decays by a factor e", high=10**12)
    correlation: float = number(0.5, "between one step's noise and the next", high=0.999)
    smoothing: float = number(0.08, "noise on the actions whose value is judged")
    effort: float = number(0.015, "penalty on squared outputs, in units of a typical reward")
    average: int = count(7000, "the delivered policy is averaged over about this many steps", high=10**12)
