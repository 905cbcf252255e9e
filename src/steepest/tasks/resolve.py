"""From whatever names a task to the task."""

import ast
import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium

from steepest.core.errors import SteepestError, missing_extra, unknown, whole_number
from steepest.tasks import advice, functional
from steepest.tasks.base import MAX_HORIZON, Origin, Task
from steepest.tasks.facts import digest
from steepest.tasks.gym import copying, dm
from steepest.tasks.gym.global_random import make_repeatably
from steepest.tasks.gym.simulations import layers
from steepest.tasks.gym.vector import VectorTask
from steepest.tasks.repeat import REPEAT, held, repeat_of
from steepest.tasks.twins.task import GymnasiumTask

TaskLike: TypeAlias = Any
"""A name, a path, a `Task`, an environment of Gymnasium, dm_env, gymnax or Brax, or a function that makes one."""

LIMIT = "max_episode_steps"
BUILT_IN = ("lqr/double-integrator", "lqr/laplacian")
SYSTEM_FILES = (".toml", ".npz", ".mat")


@dataclasses.dataclass(frozen=True)
class FileOrigin(Origin):
    files: Mapping[str, tuple[Path, str]] = dataclasses.field(default_factory=dict)  # It grows as they are imported.


def resolve(task: TaskLike, args: Mapping[str, Any] | None = None, policy: Any = None) -> Task:
    """A trained `policy` brings its action repeat, unless one is given."""
    given = dict(args or {})
    is_said = REPEAT in given or (isinstance(task, Task) and (task.action_repeat > 1 or REPEAT in task.origin.args))
    if not is_said and (repeat := repeat_of(policy)) not in (None, 1):
        given[REPEAT] = repeat
    with _no_mujoco_log():
        return _from_name(str(task), given) if isinstance(task, str | Path) else _from_object(task, given)


def _split(args: dict[str, Any], maker: Any = None) -> tuple[dict[str, Any], Any]:
    """The arguments for whatever makes a task, and the action repeat. A maker that has such an argument keeps it."""
    if REPEAT not in args or (maker and REPEAT in inspect.signature(maker).parameters):
        return dict(args), 1
    return {name: value for name, value in args.items() if name != REPEAT}, args[REPEAT]


def _from_name(name: str, args: dict[str, Any]) -> Task:
    origin, (own, repeat) = Origin(name, args), _split(args)
    if name.startswith("lqr/") or name.lower().endswith(SYSTEM_FILES):
        from steepest.tasks.linear import sources as linear_sources

        resolved: Task = held(linear_sources.from_name(name, own), repeat)
    elif name.lower().endswith(".json"):
        from steepest.tasks.loop.task import Loop

        _check_arguments(Loop, own | {"model": name})
        resolved = held(Loop(name, **own), repeat)
    elif ".py:" in name or name.endswith(".py"):
        named, run = _run_named(name, for_task=True)
        resolved = _from_object(named, args, run)
        origin = FileOrigin(name, args, digest(Path(name.rpartition(":")[0]).read_bytes()), run.files)
    else:
        resolved = _from_id(name, args)
    for each in filter(None, (resolved, resolved.unheld)):
        each.origin, each.label = origin, name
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
    with _no_mujoco_log():
        return _run_named(reference, for_task=False)[0]


def _run_named(reference: str, for_task: bool) -> tuple[Any, Any]:
    from steepest.tasks import scripts  # It adds a finder to the import system.

    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise SteepestError(f"Name the object in the file as well: {reference.rstrip(':')}:name")
    path = Path(file).resolve()
    if not path.is_file():
        raise SteepestError(f"There is no file {file}.")
    module, run = scripts.run_file(path, for_task)
    if not hasattr(module, name):
        raise unknown(f"name in {file}:", name, [found for found in vars(module) if not found.startswith("_")])
    return getattr(module, name), run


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


def _from_object(given: Any, args: dict[str, Any], run: Any = None) -> Task:
    maker = given if _is_maker(given) else None
    own, repeat = _split(args, maker)
    limit = None if maker and LIMIT in inspect.signature(maker).parameters else own.pop(LIMIT, None)
    if maker:
        _check_arguments(maker, own)
        make = functools.partial(_make, maker, own, limit)
        make = functools.partial(run.call, make) if run else make
        task = _as_task(make_repeatably(make), make, limit)
    elif own:
        raise SteepestError(f"This task is already built, so it cannot take the arguments {sorted(own)}.")
    else:
        task = _as_task(_adapted(given, limit, is_ours=False), None, limit)
    return held(task, repeat) if REPEAT in args.keys() - own.keys() else task


def _is_maker(given: Any) -> bool:
    """Some environments and models can be called too."""
    return callable(given) and (inspect.isclass(given) or not hasattr(given, "step")) and not advice.for_object(given)


def _as_task(made: Any, make: Callable[[], Any] | None, limit: Any) -> Task:
    """`make` made it, and can make more. An environment already has its `limit`."""
    if isinstance(made, gymnasium.vector.VectorEnv):
        return VectorTask(made, make, limit)
    if isinstance(made, gymnasium.Env):
        return GymnasiumTask(made, make or copying.copier(made), owned=bool(make))
    if plant := functional.as_plant(made, limit):
        return plant
    if _is_maker(made):
        return _from_object(made, {} if limit is None else {LIMIT: limit})
    if not isinstance(made, Task):
        raise SteepestError(
            advice.for_object(made)
            or "A task is a Gymnasium id or environment, a dm_env, a JAX environment, a LinearSystem, a Plant, "
            f"a MujocoTask, or a function that makes one; not a {type(made).__name__}."
        )
    if limit is not None:
        raise SteepestError("max_episode_steps is for environments. Give this task a `horizon`.")
    return made


def _make(maker: Callable[..., Any], args: dict[str, Any], limit: Any) -> Any:
    return _adapted(maker(**args), limit, is_ours=True)


def _adapted(made: Any, limit: Any, is_ours: bool) -> Any:
    """A single environment as Gymnasium's, with any time limit that was asked for."""
    env = dm.adapt(made) if dm.is_dm_env(made) else made
    if limit is None or not isinstance(env, gymnasium.Env) or isinstance(env, gymnasium.vector.VectorEnv):
        return env
    limit = whole_number(LIMIT, limit, most=MAX_HORIZON)
    inner = [layer for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    if inner and not is_ours:
        raise SteepestError(f"This environment is already built with a time limit, so it cannot take {LIMIT}.")
    for layer in inner:  # Another wrapper around them could only shorten episodes.
        layer._max_episode_steps = limit
    return env if inner else gymnasium.wrappers.TimeLimit(env, limit)


def _from_id(name: str, args: dict[str, Any]) -> Task:
    package, _, env_id = ("", "", name) if Path(name).suffix.lower() in advice.MODEL_FILES else name.rpartition(":")
    if package:
        try:
            module = importlib.import_module(package)
        except ModuleNotFoundError as error:
            raise SteepestError(f"Cannot import {package!r} for the task {name}: {error}.") from error
        if env_id not in gymnasium.registry and hasattr(module, env_id):
            return _from_object(getattr(module, env_id), args)
    if env_id not in gymnasium.registry:
        known = [*gymnasium.registry, *BUILT_IN]
        raise unknown("task", env_id, known) if package else advice.for_name(name, known)
    spec: Any = copy.deepcopy(gymnasium.registry[env_id])  # Workers lack the ids that a script registered.
    entry = str(spec.entry_point)
    if "mujoco" in entry:
        importlib.import_module("steepest.tasks.mujoco.model")
    if LIMIT in args:
        args = args | {LIMIT: whole_number(LIMIT, args[LIMIT])}
    try:
        if isinstance(spec.entry_point, str):
            spec.entry_point = gymnasium.envs.registration.load_env_creator(spec.entry_point)
        args, repeat = _split(args, spec.entry_point)
        own = {key: value for key, value in args.items() if key != LIMIT}
        _check_arguments(spec.entry_point, spec.kwargs | own)
        make = functools.partial(gymnasium.make, spec, disable_env_checker=True, **args)
        return held(GymnasiumTask(make_repeatably(make), make, owned=True), repeat)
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
            raise unknown("task argument", name, [*known, LIMIT, REPEAT])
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
