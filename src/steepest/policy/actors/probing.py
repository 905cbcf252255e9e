"""Whether a control law may be compiled, found out on a copy so that the law's own state is left alone."""

import contextlib
import functools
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
        reasons.append(tracing.obstacle(traced, *arguments, watched=copy))
        if not reasons[-1]:
            return precision, None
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
