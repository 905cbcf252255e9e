"""What to write when the thing that was given is nearly a task."""

import importlib.metadata
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium

from steepest.core.errors import SteepestError, unknown
from steepest.tasks.base import Task

_MARKS = ("action_spec", "step_env", "action_size")  # Of the environments of dm_env, gymnax and Brax.
MODEL_FILES = (".xml", ".mjcf", ".urdf")

_PORT = """{name} is not a gymnasium.Env, so it may follow the old gym's rules. Change these lines:

    import gymnasium as gym  # For its spaces too.

    class {name}(gym.Env):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)  # Then draw from self.np_random.
            ...
            return observation, {{}}

        def step(self, action):
            ...
            return observation, reward, done, False, {{}}

Or pip install shimmy and pass this as the task. It needs a seed() method; with a reset(seed=...), write GymV26.

    lambda: shimmy.GymV21CompatibilityV0(env={name}())"""

_ROBOT = """A robot's model is not yet a task: it has no reward. Write this as robot.py, and name robot.py:task instead:

    import mujoco
    import steepest

    spec = mujoco.MjSpec.from_file({file!r})
    if not spec.actuators:  # As in any URDF. Put a motor on each joint, with its limit in N or N m.
        for joint in spec.joints:
            if joint.type in (mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtJoint.mjJNT_SLIDE):
                joint.name = joint.name or f"joint{{len(spec.actuators)}}"
                spec.add_actuator(target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT, ctrlrange=(-10, 10))

    def reward(sim, action):  # One row for each simulation.
        return -(sim.qpos**2).sum(axis=1)

    task = steepest.MujocoTask(spec, reward=reward)"""


def for_object(given: Any) -> str | None:
    kind = given if isinstance(given, type) else type(given)
    if hasattr(given, "all_env_ids") and not issubclass(kind, gymnasium.Env):
        return "Make this pool with envpool.make_gymnasium."
    if issubclass(kind, gymnasium.Env | gymnasium.vector.VectorEnv | Task) or any(
        hasattr(kind, name) for name in _MARKS
    ):
        return None
    if hasattr(given, "num_envs"):
        return "A batch of environments must be a gymnasium.vector.VectorEnv. Or pass one, and Steepest will copy it."
    if hasattr(given, "transfers") or (hasattr(given, "poles") and not hasattr(given, "A")):
        return "A model is not yet a task. Close a loop around it: steepest.Loop(model, limits=(low, high))."
    if hasattr(given, "A") and hasattr(given, "B"):
        return "A state-space model needs a cost: use LinearSystem.from_state_space(model, Q, R), or Loop(model)."
    if kind.__name__ in ("MjModel", "MjSpec"):
        return "A robot's model needs a reward: use MujocoTask(model, reward=lambda sim, action: -sim.qpos[:, 0] ** 2)."
    if hasattr(given, "possible_agents"):
        return "Steepest trains one agent. Wrap this in a gymnasium.Env whose action holds every agent's."
    if hasattr(given, "reset") and hasattr(given, "step"):
        core = kind if given is kind else type(getattr(given, "unwrapped", given))
        return _PORT.format(name=core.__name__)
    return None


def for_name(name: str, known: list[str]) -> SteepestError:
    if name.lower().endswith(MODEL_FILES):
        return SteepestError(_ROBOT.format(file=name))
    if re.search(r"\.[A-Za-z]\w{0,5}$", name) and Path(name).is_file():
        return SteepestError(
            f"{name} is not a task. Write a Python file that makes an environment, a Plant or a MujocoTask from it, "
            "and name that as file.py:name."
        )
    nearest = unknown("task", name, known)
    if (stem := re.split("[-_/]", name)[0]) in {re.split("[-_/]", other)[0] for other in known} or not stem:
        return nearest
    ids = [f"{package}:{name}" for package in _packages_that_register(name)]
    if not ids and "Did you mean" in str(nearest):
        return nearest
    return SteepestError(f"{nearest} If a package registers it, name that too: {' or '.join(ids) or f'PACKAGE:{name}'}")


def _packages_that_register(name: str) -> list[str]:
    """Found by reading the installed packages that use Gymnasium. To import them all would run their code."""
    texts = list(_registering_files())
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)
    for stem in (name, re.split("[-/]", name)[0], *words[:1]):  # Some packages build their ids from parts.
        if found := {package for package, text in texts if re.search(f"[\"']{re.escape(stem)}", text)}:
            return sorted(found)
    return []


def _registering_files() -> Iterator[tuple[str, str]]:
    for distribution in importlib.metadata.distributions():
        if any(re.match(r"gymnasium\b(?!.*extra)", need) for need in distribution.requires or ()):
            for file in distribution.files or ():
                if file.suffix == ".py" and file.parts[0] != "steepest" and Path(str(file.locate())).is_file():
                    text = file.read_binary().decode(errors="replace")
                    yield from [(file.parts[0].removesuffix(".py"), text)] * ("register(" in text)
