"""Naming, on stderr, a call of an environment that does not return."""

import faulthandler
import os
import sys
import threading
import time
import weakref

SECONDS = 30.0

_watched: weakref.WeakSet["Watch"] = weakref.WeakSet()
_lock, _watching = threading.Lock(), threading.Event()


class Watch:
    """`call` is (the episode's seed, the step or 0 for its reset) while the environment runs, and otherwise None."""

    call: tuple[int, int] | None = None

    def __init__(self, label: str) -> None:
        self._label, self._seen, self._since, self._is_named = label, self.call, 0.0, False
        with _lock:
            if not _watched:
                _postpone_traceback()
            _watched.add(self)
            if not _watching.is_set():
                _watching.set()
                threading.Thread(target=_watch, daemon=True).start()

    def close(self) -> None:
        with _lock:
            _watched.discard(self)
            if not _watched:
                faulthandler.cancel_dump_traceback_later()

    def look(self) -> None:
        call, now = self.call, time.monotonic()
        if call is not self._seen:
            self._seen, self._since = call, now
        elif call and now - self._since >= SECONDS and not self._is_named:
            self._is_named, what = True, f"step {call[1]:,}" if call[1] else "the reset"
            message = f"Still waiting: {self._label} has been silent for {SECONDS:g} seconds, in {what} of the episode"
            os.write(2, f"{message} with seed {call[0]}. It may have hung.\n".encode())


def _postpone_traceback() -> None:
    """C code that holds the GIL stops our thread too. Python's own timer then shows the line that called it."""
    faulthandler.dump_traceback_later(SECONDS + 1, file=2)


def _before_fork() -> None:
    """A child has neither thread, and would wait for the timer's for ever."""
    _lock.acquire()
    if _watched:
        faulthandler.cancel_dump_traceback_later()


def _forget() -> None:
    _watched.clear()
    _watching.clear()
    _lock.release()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_lock.release, after_in_child=_forget)


def _watch() -> None:
    while True:
        time.sleep(min(SECONDS / 4, 1))
        with _lock:
            if not _watched:
                faulthandler.cancel_dump_traceback_later()
                _watching.clear()
                return
            _postpone_traceback()
            for watch in _watched:
                watch.look()
