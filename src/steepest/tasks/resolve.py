"""From whatever names a task to the task."""

import ast
import contextlib
import copy
import functools
import hashlib
import importlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import cloudpickle
import gymnasium

from steepest.core.errors import SteepestError, missing_extra, unknown, whole_number
from steepest.tasks.base import MAX_HORIZON, Origin, Task
from steepest.tasks.gym import copying
from steepest.tasks.gym.global_random import make_repeatably
from steepest.tasks.gym.simulations import layers
from steepest.tasks.twins.task import GymnasiumTask

TaskLike: TypeAlias = Any
"""A name, a path, a `Task`, a `gymnasium.Env`, or a function that makes a task or an environment."""

BUILT_IN = ("lqr/double-integrator", "lqr/laplacian")
SYSTEM_FILES = (".toml", ".npz", ".mat")


def resolve(task: TaskLike, args: Mapping[str, Any] | None = None) -> Task:
    with _no_mujoco_log():
        given = dict(args or {})
        return _from_name(str(task), given) if isinstance(task, str | Path) else _from_object(task, given)


def _from_name(name: str, args: dict[str, Any]) -> Task:
    source = ""
    if name.startswith("lqr/") or name.lower().endswith(SYSTEM_FILES):
        from steepest.tasks.linear import sources as linear_sources

        resolved: Task = linear_sources.from_name(name, args)
    elif ".py:" in name or name.endswith(".py"):
        resolved = _from_object(import_named(name), args)
        source = hashlib.sha256(Path(name.rpartition(":")[0]).read_bytes()).hexdigest()[:16]
    else:
        resolved = _from_id(name, args)
    resolved.origin, resolved.label = Origin(name, args, source), name
    return resolved


def split_pair(pair: str, form: str) -> tuple[str, str]:
    """A typed KEY=VALUE as a Python name and the value's text. `form` says what was expected, if it is not one."""
    key, equals, text = (part.strip() for part in pair.partition("="))
    if not (key and equals):
        raise SteepestError(f"{form}, not {pair!r}.")
    return key.replace("-", "_"), text


def parse_value(text: str) -> Any:
    """A value typed on the command line: a Python literal, true, false, none, inf, or else text."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (ast.literal_eval, float):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return parse(text)
    return text


def import_named(reference: str) -> Any:
    """The object that `file.py:name` points to."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise SteepestError(f"Name the object in the file as well: {reference.rstrip(':')}:name")
    path = Path(file).resolve()
    if not path.is_file():
        raise SteepestError(f"There is no file {file}.")
    module = _run_file(path, path.read_bytes())
    if not hasattr(module, name):
        raise unknown(f"name in {file}:", name, [found for found in vars(module) if not found.startswith("_")])
    return getattr(module, name)


@functools.cache
def _run_file(path: Path, source: bytes) -> types.ModuleType:
    module = types.ModuleType(f"steepest_user_{hashlib.sha256(source).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # Its neighbours import as they would for a script.
    with _no_mujoco_log():
        exec(compile(source, path, "exec"), vars(module))
    cloudpickle.register_pickle_by_value(module)  # Workers cannot import it by name.
    return module


@contextlib.contextmanager
def _no_mujoco_log() -> Iterator[None]:
    """The user's code may load MuJoCo, and a model that warns, before the log can be turned off."""
    log = Path("MUJOCO_LOG.TXT")
    was_there = log.exists()
    yield
    if "mujoco" in sys.modules:
        importlib.import_module("steepest.tasks.mujoco.model")
        if not was_there:
            with contextlib.suppress(OSError):
                log.unlink()


def _from_object(task: Any, args: dict[str, Any]) -> Task:
    if isinstance(task, Task | gymnasium.Env):
        if args:
            raise SteepestError(f"This task is already built, so it cannot take the arguments {sorted(args)}.")
        return task if isinstance(task, Task) else GymnasiumTask(task, copying.copier(task))
    if isinstance(task, gymnasium.vector.VectorEnv):
        raise SteepestError("Pass one environment, not a vector environment: Steepest makes its own copies.")
    if all(hasattr(task, matrix) for matrix in "AB"):
        raise SteepestError("A state-space model needs a cost: use LinearSystem.from_state_space(model, Q, R).")
    if not callable(task):
        raise SteepestError(
            "A task is a Gymnasium id or environment, a LinearSystem, a Plant, a MujocoTask, or a function "
            f"that makes one; not a {type(task).__name__}."
        )
    limit = None if "max_episode_steps" in inspect.signature(task).parameters else args.get("max_episode_steps")
    own = {key: value for key, value in args.items() if key != "max_episode_steps" or limit is None}
    _check_arguments(task, own)
    make = functools.partial(_limited, task, own, limit)
    made = make_repeatably(make)
    if isinstance(made, gymnasium.Env):
        return GymnasiumTask(made, make, owned=True)
    return _from_object(made, {})


def _limited(make: Callable[..., Any], args: dict[str, Any], limit: int | None) -> Any:
    made = make(**args)
    if limit is None:
        return made
    if not isinstance(made, gymnasium.Env):
        raise SteepestError("max_episode_steps is for Gymnasium environments. Give this task a `horizon`.")
    limit = whole_number("max_episode_steps", limit, most=MAX_HORIZON)
    inner = [layer for layer in layers(made) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    for layer in inner:  # Another wrapper around them could only shorten episodes.
        layer._max_episode_steps = limit
    return made if inner else gymnasium.wrappers.TimeLimit(made, limit)


def _from_id(name: str, args: dict[str, Any]) -> Task:
    package, _, env_id = name.rpartition(":")
    if package:
        try:
            importlib.import_module(package)
        except ModuleNotFoundError as error:
            raise SteepestError(f"Cannot import {package!r} for the task {name}: {error}.") from error
    if env_id not in gymnasium.registry:
        raise unknown("task", env_id, [*gymnasium.registry, *BUILT_IN])
    spec: Any = copy.deepcopy(gymnasium.registry[env_id])  # Workers lack the ids that a script registered.
    entry = str(spec.entry_point)
    if "mujoco" in entry:
        importlib.import_module("steepest.tasks.mujoco.model")
    if "max_episode_steps" in args:
        args = args | {"max_episode_steps": whole_number("max_episode_steps", args["max_episode_steps"])}
    try:
        if isinstance(spec.entry_point, str):
            spec.entry_point = gymnasium.envs.registration.load_env_creator(spec.entry_point)
        own = {key: value for key, value in args.items() if key != "max_episode_steps"}
        _check_arguments(spec.entry_point, spec.kwargs | own)
        make = functools.partial(gymnasium.make, spec, disable_env_checker=True, **args)
        return GymnasiumTask(make_repeatably(make), make, owned=True)
    except gymnasium.error.DependencyNotInstalled as error:
        raise missing_extra(name, "box2d") if "box2d" in entry else SteepestError(str(error)) from error
    except ImportError as error:  # Gymnasium keeps some retired ids, which only say where they went.
        raise SteepestError(f"Cannot make {name}: {error}") from error
    except Exception as error:
        if isinstance(error, SteepestError) or not (args and entry.startswith("gymnasium.")):
            raise  # The user's own code shows its traceback.
        raise SteepestError(f"Cannot make {name} with {args}: {type(error).__name__}: {error}") from error


def _check_arguments(function: Any, args: Mapping[str, Any]) -> None:
    signatures = [inspect.signature(function)]
    if inspect.isclass(function) and function.__module__.startswith("gymnasium.envs.mujoco"):
        signatures.append(inspect.signature(function.__mro__[1]))  # These pass **kwargs to their base.
    parameters = [parameter for signature in signatures for parameter in signature.parameters.values()]
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signatures[-1].parameters.values()):
        known = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
        for name in args.keys() - set(known):
            raise unknown("task argument", name, [*known, "max_episode_steps"])
    for parameter in parameters:
        if isinstance(parameter.default, bool | float) and isinstance(args.get(parameter.name), str):
            raise SteepestError(
                f"The task argument {parameter.name} takes a value like {parameter.default!r}, "
                f"not the text {args[parameter.name]!r}."
            )
    try:
        signatures[0].bind(**args)
    except TypeError as error:
        raise SteepestError(f"Cannot make the task: {error}. Give it with --env-arg.") from error
