"""Ctrl-C, deferred to the end of an iteration."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def interruption() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets a flag, so that the iteration ends cleanly. A second one raises."""
    flag = threading.Event()
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield flag
        return

    def handle(*_: object) -> None:
        flag.set()
        os.write(2, b"\nStopping, and scoring the best policy. Press Ctrl-C again to quit at once.\n")
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, handle)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
