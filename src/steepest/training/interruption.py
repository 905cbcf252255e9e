"""Ctrl-C, and the SIGTERM that schedulers and containers send, deferred to the end of an iteration."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_UNCLAIMED = (signal.default_int_handler, signal.SIG_DFL)


@contextlib.contextmanager
def stop_signals(handler: Callable[..., Any] = signal.default_int_handler) -> Iterator[None]:
    """Both go to `handler`, which by default raises KeyboardInterrupt. A handler of the host's own is left alone."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restore:
        for number in (signal.SIGINT, signal.SIGTERM) if in_main_thread else ():
            if signal.getsignal(number) in _UNCLAIMED:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextlib.contextmanager
def interruption() -> Iterator[threading.Event]:
    """The first signal only sets a flag, so that the iteration ends cleanly. A second one raises."""
    flag = threading.Event()

    def handle(*_: object) -> None:
        if flag.is_set():
            raise KeyboardInterrupt
        flag.set()
        os.write(2, b"\nStopping, and scoring the best policy. Press Ctrl-C again to quit at once.\n")

    with stop_signals(handle):
        yield flag
