"""What a task or a controller is made of, as named facts that JSON can hold and another machine can confirm.

A fact is a number, a hash of text, or an array's [summary, tolerance]. Of the user's code, the facts are its
text and the values that it names. A name that the code updates holds state, and gives no fact. Nor does one
that only decides what is logged, or when the program stops.
"""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import math
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from steepest.core import trees
from steepest.core.trees import Array
from steepest.tasks import source

Facts: TypeAlias = dict[str, Any]

_ROUNDING = 1e-9
_MAX_DEPTH, _MAX_ITEMS, _MAX_ELEMENTS = 24, 100, 4_000_000
_LIBRARIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]), "<frozen")
_READERS = ("open", "load", "loadtxt", "loadmat", "genfromtxt", "read_csv", "read_text")
_CHANCE = {"random", "default_rng", "rng", "_rng", "np_random", "time"}
_APPEARANCE = re.compile("^(_|name|light_|mat_|tex_|skin_)|rgba|matid|texcoord|castshadow|pathadr")


def physical_constants(model: Any) -> dict[str, Any]:
    """Every array and option of the model, but for those that only name things or say how they look."""
    fields = {name: getattr(model, name) for name in dir(model) if not _APPEARANCE.search(name)}
    return {
        **{name: value for name, value in fields.items() if isinstance(value, np.ndarray)},
        **{f"opt.{name}": getattr(model.opt, name) for name in dir(model.opt) if not name.startswith("_")},
        "meaninertia": model.stat.meaninertia,  # It scales the solver's tolerance.
        "invisible": np.append(model.geom_rgba[:, 3], model.mat_rgba[:, 3]) == 0,  # Rays pass through these.
    }


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def scattered(count: int) -> Array:
    """Fixed numbers in [0, 1), which no library's version can change."""
    return np.arange(1.0, count + 1) ** 2 * (math.sqrt(5) - 1) / 2 % 1


def summary(values: Any, tolerance: float) -> list[float]:
    """A sum that moves with each element's size, sign and place. No term cancels or swamps another."""
    sizes = np.arcsinh(np.nan_to_num(np.asarray(values, float).ravel(), nan=-7.0, posinf=1e9, neginf=-1e9))
    total = float(((1 + scattered(sizes.size)) * (np.abs(sizes) + sizes / 2)).sum())
    return [total, tolerance * (total + 1e-5)]


def differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Among the facts that both hold: a library's version, or the means to find a fact, may have changed."""
    found = []
    for name, new in now.items():
        match stored.get(name, new), new:
            case [float(old), float(tolerance)], [float(value), _]:
                found += [name] * (abs(old - value) > tolerance)
            case int(old) | float(old), int() | float():
                same = old == new or (isinstance(old, float) and math.isclose(old, new, rel_tol=_ROUNDING))
                found += [f"{name} (was {old}, is {new})"] * (not same)
            case old, _:
                found += [name] * (old != new)
    return found


def arguments(instance: Any) -> dict[str, Any]:
    """The attributes that are named after the constructor's arguments."""
    names = inspect.signature(type(instance).__init__).parameters.keys() - {"self", "env", "render_mode"}
    own = getattr(instance, "__dict__", {})
    return {name: own[name] for name in own if name.lstrip("_") in names}


class Survey:
    """The facts about some named parts. `foreign` says whether code that Steepest does not know is among them.

    `on_trial` adds the arrays and objects that constructors compute, of which only a trial can say that they last.
    """

    def __init__(self, parts: Mapping[str, Any], on_trial: bool = False) -> None:
        self.foreign, self._on_trial = False, on_trial
        self._found: dict[tuple[str, ...], Any] = {}
        self._seen: dict[int, Any] = {}
        self._named: set[str] = set()
        self._state: set[str] = set()
        self._flows = source.Flows()
        self._functions: set[tuple[str, ...]] = set()
        self._waiting: dict[tuple[str, ...], Any] = {}  # A module's members count only once some code names them.
        for name, part in parts.items():
            self._visit((name,), part)
        while named := [path for path in self._waiting if path[-1] in self._named]:
            for path in named:
                self._visit(path, self._waiting.pop(path))
        self._state |= self._flows.idle()
        self.facts = {".".join(path): fact for path, fact in self._found.items() if not self._is_state(path)}

    def _is_state(self, path: tuple[str, ...]) -> bool:
        return any(path[i] in self._state and path[: i + 1] not in self._functions for i in range(1, len(path)))

    def _visit(self, path: tuple[str, ...], value: Any) -> None:
        with contextlib.suppress(Exception):  # Any object at all may be met here, and may refuse to be read.
            if (fact := _plain(value)) is not None:
                self._found[path] = fact
            elif len(path) < _MAX_DEPTH and (isinstance(value, tuple) or id(value) not in self._seen):
                self._seen[id(value)] = value
                if isinstance(value, types.SimpleNamespace | argparse.Namespace) or _is_users_module(value):
                    self._waiting |= {(*path, name): part for name, part in vars(value).items() if name[:2] != "__"}
                own = {} if inspect.ismodule(value) else {"": "an object"}
                self._functions.update([path] * inspect.isfunction(value))
                for name, part in sorted((own | self._parts(value)).items()):
                    self._visit((*path, *filter(None, name.split("."))), part)

    def _parts(self, value: Any) -> dict[str, Any]:
        """By name. The one named "" stands for `value` itself."""
        if isinstance(value, Mapping | tuple | list) and value is not os.environ:
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            parts = {str(key): part for key, part in items if " at 0x" not in str(key)}
            if len(parts) > _MAX_ITEMS:
                return {"": [leaf for leaf in trees.flatten(parts).values() if isinstance(leaf, int | float)]}
            return parts | {"": ascii(sorted(parts))}
        if isinstance(value, functools.partial):
            return {"(function)": value.func, "(arguments)": value.args} | value.keywords
        if inspect.ismethod(value):
            return {"(method)": value.__func__, "(self)": value.__self__}
        if inspect.isfunction(value) and _is_users(value.__code__.co_filename):
            return self._function(value)
        if inspect.isclass(value):
            self.foreign |= not _is_known(value)
            return (members := _members(value)) | {"": ascii([value.__name__, *sorted(members)])}
        if type(value).__name__ == "MjModel":
            constants = physical_constants(value).items()  # Less the search trees, which any release may lay out anew.
            return {name: part for name, part in constants if np.size(part) and not re.search("bvh|oct_|graph", name)}
        if dataclasses.is_dataclass(value) or isinstance(value, gymnasium.Env) or _members(type(value)):
            return self._instance(value)
        if type(value).__module__.startswith("scipy.interpolate"):
            return {name: getattr(value, name) for name in ("x", "y", "c", "values") if hasattr(value, name)}
        if callable(value):  # A library's function, or its wrapping of the user's.
            self.foreign |= inspect.isfunction(value) and not _is_known(value)
            return {"": getattr(value, "__name__", None), "(wrapped)": getattr(value, "__wrapped__", None)}
        return {}

    def _function(self, function: Any) -> dict[str, Any]:
        self.foreign = True
        codes, text = list(_nested(function.__code__)), source.text(function)
        self._state |= source.updated(function)
        names = {name for code in codes for name in code.co_names if name[:2] != "__"}
        self._named |= names
        self._flows.add(function, [*names, *function.__code__.co_freevars])
        scope = collections.ChainMap(function.__globals__, sys.modules if "import " in text else {})
        parts = {name: scope[name] for name in names if name in scope}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            parts |= {name: cell.cell_contents} if cell != types.CellType() else {}
        parts = {name: part for name, part in parts.items() if part is not None}  # A hook or a switch that is off.
        if not text:  # Nothing tells its counters and logs from its constants, but the way that they are spelt.
            parts = {name: part for name, part in parts.items() if name.isupper() or type(part) not in (list, dict)}
        if function.__defaults__ or function.__kwdefaults__:
            parts["(defaults)"] = function.__defaults__, function.__kwdefaults__
        if text and function.__name__ != "<lambda>":  # A lambda's text is all of the line that it stands in.
            return parts | {"": text.encode()}
        constants = [part for code in codes for part in code.co_consts if not re.search("0x|frozenset|@", ascii(part))]
        compiled = ascii([constants, [(code.co_code, code.co_names) for code in codes]])
        return parts | {f"({sys.implementation.cache_tag})": compiled.encode()}

    def _instance(self, value: Any) -> dict[str, Any]:
        """Its arguments, and what the user's constructor sets other than from a clock, a counter or the like."""
        kind, members = type(value), _members(type(value))
        given, own = arguments(value), getattr(value, "__dict__", {})
        methods = {name: member for name, member in members.items() if inspect.isfunction(member)}
        changing = _CHANCE.union(*map(source.updated, methods.values()))
        names = {name.rpartition(".")[2] for name in members} & own.keys()
        for constructor in (method for name, method in methods.items() if name.endswith("init__")):
            inputs = {*_READERS, *list(inspect.signature(constructor).parameters)[1:]}
            for name, read, has_call in source.assignments(constructor):
                is_steady = read.isdisjoint(changing) and not (has_call and read.isdisjoint(inputs))
                if name in own and (is_steady or (self._on_trial and not np.isscalar(own[name]))):
                    names.add(name)
        if any(base.__module__.startswith("gymnasium.envs.classic_control.") for base in kind.__mro__):
            names |= {name for name in own if type(own[name]) is float}
        names |= {name for name in own if type(own[name]).__name__ == "MjModel"}
        if dataclasses.is_dataclass(value):
            given = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value) if field.init}
        return given | {name: own[name] for name in names - {"env", "render_mode", "metadata"}} | {"class": kind}


def _plain(value: Any) -> Any:
    """The fact that `value` is, or None if it has parts."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, enum.Enum):
        return str(value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, str) and re.match(r"[/\\~]|\w:\\", value):
        return "a path"  # It differs from one machine to the next.
    if value is None or isinstance(value, str | bytes | float | complex | range):
        return digest(value if isinstance(value, bytes) else ascii(value).encode())
    if isinstance(value, set | frozenset):
        return _plain(ascii(sorted(ascii(part) for part in value if " at 0x" not in ascii(part))))
    is_table = isinstance(value, list | tuple) and len(value) > _MAX_ITEMS and all(map(np.isscalar, value))
    if not (is_table or hasattr(type(value), "__array__")):
        return None
    array = np.ravel(value)[:: 1 + np.size(value) // _MAX_ELEMENTS]
    if array.dtype.hasobject:  # Such as a table with a column of dates.
        array = np.array([part for part in array if isinstance(part, int | float)], float)
    if array.dtype.kind == "f":
        return summary(array, _ROUNDING if array.itemsize == 8 else 2e-7)
    return digest(array.tobytes())


def _is_users(file: str) -> bool:
    return not (file.startswith(_LIBRARIES) or re.search("(site|dist)-packages", file))


def _is_users_module(value: Any) -> bool:
    names = vars(value) if inspect.ismodule(value) else {}
    return _is_users(next(iter(names.get("__path__", ())), names.get("__file__") or "<frozen"))


def _is_known(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] in ("gymnasium", "steepest", "numpy") and "@" not in code.__module__


def _members(kind: type) -> dict[str, Any]:
    """The methods and constants that the user gave a class and its bases."""
    found = {}
    for base in kind.__mro__:
        home = sys.modules.get(base.__module__)
        if home is None or base.__module__ == "__main__" or _is_users_module(home):
            for name, member in vars(base).items():
                member = member.fget if isinstance(member, property) else member
                member = member.__func__ if isinstance(member, staticmethod | classmethod) else member
                is_method = inspect.isfunction(member) and name in ("__init__", "__post_init__", "__call__")
                if is_method or not (name.startswith(("__", "_abc_")) or name == "metadata"):
                    found[name if base is kind else f"{base.__name__}.{name}"] = member
    return found


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, types.CodeType) else ()
