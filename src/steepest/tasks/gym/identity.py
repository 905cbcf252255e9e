"""What defines a Gymnasium environment."""

from typing import Any

from steepest.tasks.gym.simulations import TRANSPARENT, layers
from steepest.tasks.identity import fingerprint, settings


def environment_fingerprint(env: Any, horizon: int) -> str:
    telling = [layer for layer in layers(env) if type(layer) not in TRANSPARENT]
    return fingerprint(horizon, [(type(layer), _arguments(layer)) for layer in telling])


def _arguments(layer: Any) -> dict[str, Any]:
    """The present values of a layer's settings, and a MuJoCo environment's model."""
    found = settings(layer)
    if type(layer).__module__.startswith("gymnasium.envs.classic_control."):
        found |= {name: value for name, value in vars(layer).items() if type(value) is float}
    if type(vars(layer).get("model")).__name__ == "MjModel":
        from steepest.tasks.mujoco.model import physical_constants

        found["model"] = physical_constants(layer.model)
    made_with = layer.spec.kwargs if layer is layer.unwrapped and layer.spec else vars(layer).get("_saved_kwargs", {})
    # A list or a dict that the layer keeps may be a log, and `settings` has already judged it.
    kept = [id(value) for value in vars(layer).values() if isinstance(value, list | dict)]
    recorded = {name: value for name, value in made_with.items() if name != "render_mode" and id(value) not in kept}
    return found | {"recorded": recorded}
