"""A hash of what defines a task: equal from one process to the next, and before and after it has run.

Code keeps counters and state beside its constants. They are told apart by reading the code: whatever it
assigns to, or calls a mutating method of, is left out.
"""

import ast
import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
import textwrap
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from steepest.core import trees

_LIBRARIES = ("abc", "builtins", "gymnasium", "jax", "jaxlib", "mujoco", "numpy", "scipy", "steepest", "typing")
_MUTATORS = (
    "add",
    "append",
    "appendleft",
    "clear",
    "extend",
    "fill",
    "insert",
    "pop",
    "remove",
    "setdefault",
    "update",
)
_MAX_DEPTH = 12


def identify(task: Any) -> dict[str, Any]:
    """What a run stores about its task."""
    return {
        "label": task.label,
        "name": task.origin.name,
        "args": trees.map_leaves(lambda _, value: _storable(value), dict(task.origin.args)),
        "source": task.origin.source,
        "fingerprint": task.fingerprint(),
    }


def _storable(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else f"<{type(value).__name__} object>"


def fingerprint(*parts: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(parts, 0, set()):
        digest.update(piece if isinstance(piece, bytes) else piece.encode())
        digest.update(b"\0")
    return digest.hexdigest()[:16]


def settings(instance: Any) -> dict[str, Any]:
    """The present values of the attributes that configure an object, as opposed to holding its state.

    They are its class's constants, its constructor's arguments, and what its constructor computes from
    those arguments or without a call, which might read a clock or draw a random number.
    """
    kind, own = type(instance), vars(instance).keys()
    arguments, methods = list(inspect.signature(kind.__init__).parameters)[1:], _methods(kind)
    constructor = list(_nodes(method for method in methods if method.__name__ == "__init__"))
    shared = _class_constants(kind).keys()
    counters = shared & _written(constructor) - own
    names = {name for name in own if name.lstrip("_") in arguments} | shared - counters
    for assignment in (list(ast.walk(node)) for node in constructor if isinstance(node, ast.Assign | ast.AnnAssign)):
        mentioned = {getattr(node, "id", getattr(node, "attr", "")) for node in assignment}
        calls = any(isinstance(node, ast.Call) for node in assignment)
        if mentioned.isdisjoint(counters) and not (calls and mentioned.isdisjoint(arguments)):
            names |= _written(assignment) & own
    names -= _written(_nodes(method for method in methods if method.__name__ != "__init__"))
    return {name: getattr(instance, name) for name in names - {"env", "render_mode", "metadata"}}


def _pieces(value: Any, depth: int, seen: set[Any]) -> Iterator[str | bytes]:
    """Data by its value, the user's code by its source, and anything else by its type alone."""
    if depth > _MAX_DEPTH:
        return
    children: Any = ()
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, np.generic):
        yield repr(value.item())
    elif value is None or isinstance(value, str | int | float):
        yield repr(value)
    elif isinstance(value, Mapping):
        children = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, tuple | list):
        children = value
    elif isinstance(value, functools.partial):
        children = (value.func, value.args, value.keywords)
    elif inspect.isfunction(value) or inspect.isclass(value):
        yield value.__name__
        if _is_users(value) and value not in seen:
            seen.add(value)
            children = _function_parts(value) if inspect.isfunction(value) else _class_parts(value)
    elif inspect.ismethod(value):
        children = (value.__func__, value.__self__)
    elif hasattr(type(value), "__array__") and np.asarray(value).dtype != object:
        yield np.asarray(value).tobytes()
    elif callable(value) and hasattr(value, "__wrapped__"):  # Such as a jitted function.
        children = (value.__wrapped__,)
    elif dataclasses.is_dataclass(value):
        names = {field.name for field in dataclasses.fields(value)} - _written(_nodes(_methods(type(value))))
        children = (type(value), {name: getattr(value, name, None) for name in names})
    elif _is_users(type(value)) and hasattr(value, "__dict__") and id(value) not in seen:
        seen.add(id(value))
        children = (type(value), settings(value))
    else:
        yield getattr(value, "__name__", type(value).__name__) if callable(value) else type(value).__name__
    for child in children:
        yield from _pieces(child, depth + 1, seen)


def _is_users(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] not in _LIBRARIES


def _members(kind: type) -> list[tuple[str, Any]]:
    return [item for base in kind.__mro__ if _is_users(base) for item in sorted(vars(base).items())]


def _methods(kind: type) -> list[Any]:
    """Read one by one, because a class from a notebook or another process has no source as a whole."""
    found = (getattr(member, "__func__", getattr(member, "fget", member)) for _, member in _members(kind))
    return [inspect.unwrap(member) for member in found if inspect.isfunction(member)]


def _class_constants(kind: type) -> dict[str, Any]:
    plain = (int, float, str, tuple, np.ndarray)
    return {name: value for name, value in _members(kind) if isinstance(value, plain) and not name.startswith("__")}


def _function_parts(function: Any) -> list[Any]:
    return [_source(function), function.__defaults__, _outer_constants([function])]


def _class_parts(kind: type) -> list[Any]:
    """Of outer values, only physical quantities: an environment also reads paths, flags and the like."""
    methods = _methods(kind)
    outer = _outer_constants(methods)
    quantities = {name: value for name, value in outer.items() if isinstance(value, float | np.ndarray)}
    return [*map(_source, methods), quantities] if methods else []


def _outer_constants(functions: list[Any]) -> dict[str, Any]:
    """The global and enclosed values that some of the functions read, and none of them changes."""
    outer: dict[str, Any] = {}
    changed = set()
    for function in functions:
        steps = list(_instructions(function.__code__))
        read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        outer |= {name: function.__globals__[name] for name in read & function.__globals__.keys()}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                outer[name] = cell.cell_contents
        changed |= {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        nodes = list(_nodes([function]))
        changed |= _written(nodes) if nodes else {name for name in outer if isinstance(outer[name], list | dict)}
    return {name: outer[name] for name in outer.keys() - changed}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _source(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function))
    except (OSError, TypeError):  # Code typed at a prompt has only its instructions.
        plain = (step for step in _instructions(function.__code__) if not isinstance(step.argval, types.CodeType))
        return "# " + " ".join(f"{step.opname}:{step.argrepr}" for step in plain if "frozenset" not in step.argrepr)


def _nodes(functions: Iterable[Any]) -> Iterator[ast.AST]:
    for function in functions:
        with contextlib.suppress(SyntaxError):  # A lambda's lines need not be a whole statement.
            for statement in ast.parse(_source(function)).body:
                yield from ast.walk(statement)


def _written(nodes: Iterable[ast.AST]) -> set[str]:
    """Every name along each path that is assigned to or mutated: `a.b[i] += 1` gives a and b."""
    names = set()
    for node in nodes:
        mutates = isinstance(node, ast.Attribute) and node.attr in _MUTATORS
        if mutates or isinstance(getattr(node, "ctx", None), ast.Store):
            while isinstance(node, ast.Attribute | ast.Subscript):
                names.add(getattr(node, "attr", ""))
                node = node.value
            names.add(getattr(node, "id", ""))
    return names
