"""Settings of the deterministic policy gradient. Nothing here imports JAX."""

from dataclasses import dataclass

from steepest.methods.declare import count, number, positive, switch
from steepest.methods.learner_settings import LearnerMethod


@dataclass(frozen=True, kw_only=True)
class DPG(LearnerMethod):
    """The deterministic policy gradient, through an action-value function fitted to recent experience."""

    name = "dpg"
    replays: int = count(None, "samples that the action-value function learns from, for each new step", high=1000)
    minibatch: int = count(None, "samples in each of its steps")
    memory: int = count(200_000, "steps of experience kept")
    recency: float = positive(None, "preference for recent experience; 1 is none")
    lookahead: int = count(None, "rewards in each target before it bootstraps, at first", high=100)
    step_size: float = positive(None, "the policy's first Adam step size")
    critic_step_size: float = positive(None, "the action-value function's")
    critic_width: int = count(None, "units in each of its two layers", high=4096)
    tracking: float = positive(None, "how fast the copy that it bootstraps from follows it", high=1)
    anneal: int = count(500_000, "step sizes and noise variance are divided by 1 + steps / anneal", high=10**12)
    initial_std: float = positive(None, "first exploration noise, where an action's bounds are ±1")
    final_std: float = positive(None, "what it decays to; the policy learns in which states to use more or less")
    ending_std: float = positive(None, "what it decays to where episodes end early")
    explore: int = count(20_000, "steps over which it decays by a factor e", high=10**12)
    correlation: float = number(None, "between one step's noise and the next", high=0.999)
    curiosity: float = number(1.0, "pay for reaching a new state, in typical rewards, until real ones are found")
    smoothing: float = number(None, "where episodes end early, noise on the actions whose value is judged")
    effort: float = number(None, "and a penalty on squared outputs, in units of a typical reward")
    gentleness: float = number(1.0, "how far a large body that can fall gets less noise and smaller steps", high=1)
    whiten: bool = switch(None, "step in coordinates that decorrelate each layer's inputs")
    daring: float = number(None, "share of a steady reward's worth that an early ending refunds at first", high=1)
    caution: float = number(None, "share of it that an early ending costs extra later on", high=1)
    average: int = count(None, "the delivered policy is averaged over up to this many steps", high=10**12)
    longest_view: float = number(None, "steps up to which rewards that cancel lengthen the discount's view; 0 fixes it")
    ending_view: float = positive(None, "factor by which early endings lengthen it")
    restart_until: int = count(None, "steps during which episodes that never end are restarted early", low=0)

    @property
    def rows_per_step(self) -> int:
        return 2 * self.replays
