"""Which names in the user's code only decide what it logs, or when it stops the program. They are not the task."""

import ast
import builtins
import collections
import re
import textwrap
from collections.abc import Iterable
from typing import Any

_OUTCOME = "(the outcome)"
_ASIDE = re.compile(
    r"(.*\.)?(print|write|write_text|writerow|flush|touch|unlink|debug|info|warn|warning|sleep"
    r"|kill|killpg|raise_signal|interrupt_main|_?exit|abort)|os\.remove"
)


class Flows:
    """For each name that is read, the names that it can affect. Variables and attributes of one name count as one."""

    def __init__(self) -> None:
        self._affects: dict[str, set[str]] = collections.defaultdict(set)

    def add(self, function: Any, text: str, names: Iterable[str]) -> None:
        """Without a definition in `text`, all of `names` matter."""
        try:
            (definition,) = ast.parse(textwrap.dedent(text)).body
        except (SyntaxError, ValueError):
            definition = ast.Pass()
        if isinstance(definition, ast.FunctionDef) and definition.name == function.__code__.co_name:
            self._follow(definition.body, function.__code__.co_varnames)
        else:
            for name in names:
                self._affects[name].add(_OUTCOME)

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
            self._note(read, affected)
            for call in (node for part in read for node in ast.walk(part) if isinstance(node, ast.Call)):
                callee = ast.unparse(call.func)
                if not (callee in vars(builtins) or callee.startswith("os.") or _ASIDE.fullmatch(callee)):
                    self._note([*call.args, *call.keywords], {_OUTCOME})  # As in `assert simulator.set(GAIN) == 0`.
            everything |= affected
        return everything

    def _note(self, parts: list[ast.AST], affected: set[str]) -> None:
        for node in (node for part in parts for node in ast.walk(part)):
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                self._affects[node.id if isinstance(node, ast.Name) else node.attr] |= affected


def _target(node: ast.expr, local: tuple[str, ...]) -> str:
    """A write through a local name or another object may land anywhere."""
    match node:
        case ast.Name(name) | ast.Attribute(ast.Name("self"), name):
            return name
        case ast.Subscript(ast.Name(name)) if name not in local:
            return name
    return _OUTCOME
