"""Whether a control law may be compiled, found out on a copy so that the law's own state is left alone."""

import contextlib
import functools
import inspect
import io
import pickle
import types
from collections.abc import Callable
from typing import Any, TypeAlias

from steepest.core import tracing
from steepest.core.runtime import WIDE, Precision

Function: TypeAlias = Callable[..., Any]


def probe(law: Function, around: Callable[[Function], Function], *arguments: Any) -> tuple[Precision, str | None]:
    """The precision in which `around(law)` can be traced on `arguments`, or else why it cannot."""
    reasons = []
    for precision in (WIDE, Precision.of_host()):
        traced = around(functools.partial(precision.call, copy := spare(law)))
        reasons.append(tracing.obstacle(traced, *arguments))
        if not reasons[-1]:
            is_pure = copy is law or not _changes(copy, functools.partial(tracing.digest, traced, *arguments))
            return precision, None if is_pure else "it draws random numbers, or keeps state outside its memory"
    return WIDE, reasons[0]


def spare(law: Function) -> Function:
    """A copy with its own variables, global ones too; or the law itself, if it cannot be copied."""
    import cloudpickle

    twin = law
    if isinstance(law, types.FunctionType):  # One that its module does not name is pickled by value.
        twin = types.FunctionType(law.__code__, law.__globals__, None, law.__defaults__, law.__closure__)
        twin.__kwdefaults__ = law.__kwdefaults__
    file, codes = io.BytesIO(), dict[int, types.CodeType]()

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> int | None:
            """Code is shared, so that errors name the user's lines."""
            return id(codes.setdefault(id(value), value)) if isinstance(value, types.CodeType) else None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return codes[key]

    with contextlib.suppress(Exception):  # Locks, sockets and foreign handles each refuse in their own way.
        Pickler(file).dump(twin)
        law = Unpickler(io.BytesIO(file.getvalue())).load()
    return law


def _changes(law: Function, call: Callable[[], Any]) -> bool:
    """A counter or a rare draw need not show in two traces, but it changes the law. Adding to a log does not count."""
    import cloudpickle

    scopes = inspect.getclosurevars(law)[:2] if isinstance(law, types.FunctionType) else ()
    logs = [(each, len(each)) for scope in scopes for each in scope.values() if isinstance(each, list)]
    try:
        before = cloudpickle.dumps(law)
        call()
        for log, length in logs:
            del log[length:]
        return bool(cloudpickle.dumps(law) != before)
    except Exception:  # It has kept a traced value, which cannot be pickled.
        return True
