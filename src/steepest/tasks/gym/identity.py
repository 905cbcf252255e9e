"""What defines a Gymnasium environment."""

from typing import Any

from steepest.tasks.identity import fingerprint


def environment_fingerprint(env: Any, horizon: int) -> str:
    return fingerprint(horizon, env.unwrapped)
