"""What the source of a user's function shows: which names it updates, and which only decide what it logs."""

import ast
import builtins
import collections
import contextlib
import functools
import inspect
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any

_MUTATORS = re.compile("(add|append|clear|extend|fill|insert|pop|remove|setdefault|update)(left)?")
_OUTCOME = "(the outcome)"
_ASIDE = re.compile(
    r"(.*\.)?(print|write|write_text|writerow|flush|touch|unlink|debug|info|warn|warning|sleep"
    r"|kill|killpg|raise_signal|interrupt_main|_?exit|abort)|os\.remove"
)


def text(function: Any) -> str:
    """Empty for code that has no source."""
    return _read(inspect.unwrap(function).__code__, function.__code__.co_filename)[0]


def updated(function: Any) -> set[str]:
    """The attributes, containers and outer variables that a function writes to, other than to build its object."""
    names: set[str] = set()
    for node in _nodes(_definitions(function)):
        match node:
            case ast.Global(declared) | ast.Nonlocal(declared):
                names.update(declared)
                continue
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                target: ast.expr = node
            case ast.Call(ast.Attribute(owner, method)) if _MUTATORS.fullmatch(method):
                target = owner
            case _:
                continue
        if not (function.__name__.endswith("init__") and ast.unparse(target).startswith("self.")):
            while isinstance(target, ast.Subscript):
                target = target.value
            names.add(ast.unparse(target).rpartition(".")[2])
    return names - {"np", "jnp"}


def assignments(constructor: Any) -> Iterator[tuple[str, set[str], bool]]:
    """Each attribute that it sets, the names that its value reads, and whether that value calls anything."""
    for node in _nodes(_definitions(constructor)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            has_call = any(isinstance(part, ast.Call) for part in ast.walk(node.value))
            for target in _nodes(node.targets if isinstance(node, ast.Assign) else [node.target]):
                if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                    yield target.attr, _names_read([node.value]), has_call


class Flows:
    """For each name that is read, the names that it can affect. Variables and attributes of one name count as one."""

    def __init__(self) -> None:
        self._affects: dict[str, set[str]] = collections.defaultdict(set)

    def add(self, function: Any, names: Iterable[str]) -> None:
        """Without a `def` of its own to read, all of `names` matter."""
        match _definitions(function):
            case [ast.FunctionDef(name, _, body)] if name == function.__code__.co_name:
                self._follow(body, function.__code__.co_varnames)
            case _:
                self._note(names, {_OUTCOME})

    def idle(self) -> set[str]:
        """Those that cannot reach an outcome. A name that the code only sets counts as one: a library may read it."""
        idle = set(self._affects)
        while reaching := {name for name in idle if not self._affects[name] <= idle}:
            idle -= reaching
        return idle

    def _follow(self, statements: list[ast.stmt], local: tuple[str, ...]) -> set[str]:
        """Notes what the names in each statement affect, and returns all that the statements do."""
        everything: set[str] = set()
        for statement in statements:
            read: list[ast.AST] = [statement]
            match statement:
                case ast.If(test, body, orelse):
                    read, affected = [test], self._follow(body + orelse, local)
                case ast.With(items, body) if all("open(" in ast.unparse(item) for item in items):
                    read, affected = [*items], self._follow(body, local)
                case ast.Assign(targets):
                    affected = {_target(target, local) for target in targets}
                case ast.AugAssign(target) | ast.AnnAssign(target):
                    affected = {_target(target, local)}
                case ast.Raise() | ast.Assert() | ast.Pass() | ast.Global() | ast.Nonlocal() | ast.Import():
                    affected = set()
                case ast.Expr(ast.Call(called)) if _ASIDE.fullmatch(ast.unparse(called)):
                    affected = set()
                case _:
                    affected = {_OUTCOME}
            self._note(_names_read(read), affected)
            for call in (node for node in _nodes(read) if isinstance(node, ast.Call)):
                callee = ast.unparse(call.func)
                if not (callee in vars(builtins) or callee.startswith("os.") or _ASIDE.fullmatch(callee)):
                    # As in `assert simulator.set(GAIN) == 0`.
                    self._note(_names_read([*call.args, *call.keywords]), {_OUTCOME})
            everything |= affected
        return everything

    def _note(self, names: Iterable[str], affected: set[str]) -> None:
        for name in names:
            self._affects[name] |= affected


def _nodes(parts: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for part in parts for node in ast.walk(part))


def _names_read(parts: Iterable[ast.AST]) -> set[str]:
    named = (node for node in _nodes(parts) if isinstance(node, ast.Name | ast.Attribute))
    return {node.id if isinstance(node, ast.Name) else node.attr for node in named if isinstance(node.ctx, ast.Load)}


def _definitions(function: Any) -> list[ast.AST]:
    return _read(inspect.unwrap(function).__code__, function.__code__.co_filename)[1]


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType, file: str) -> tuple[str, list[ast.AST]]:
    """Kept, since the file may be edited while the code runs on. Equal code may come from several files."""
    try:
        whole, own = "".join(inspect.findsource(code)[0]), inspect.getsource(code)
    except OSError:
        return "", []
    return own, _functions_in(whole)[code.co_firstlineno, code.co_name]


@functools.lru_cache(maxsize=16)
def _functions_in(text: str) -> dict[tuple[int, str], list[ast.AST]]:
    """By first line and name. A lambda's own line may not parse, and may hold several."""
    found: dict[tuple[int, str], list[ast.AST]] = collections.defaultdict(list)
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
                found[first, getattr(node, "name", "<lambda>")].append(node)
    return found


def _target(node: ast.expr, local: tuple[str, ...]) -> str:
    """A write through a local name or another object may land anywhere."""
    match node:
        case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
            return name
        case ast.Subscript(ast.Name(name)) if name not in local:
            return name
    return _OUTCOME
