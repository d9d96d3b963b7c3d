"""Threads that are safe to start and await where Ctrl-C may come at any instruction.

`Thread.start`, `Event` and `Future` take locks in Python code, which an exception from a signal's
handler can leave held. `SimpleQueue` and a plain lock are each one call into C.
"""

import _thread
import contextlib
import math
import queue
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

#: The longest wait, in seconds, between two chances for a signal's handler to run.
PAUSE = 0.1


def next_pause(remaining: float) -> float:
    """How long to block for. Handlers run on the main thread alone, so no other need wake."""
    on_main = threading.get_ident() == threading.main_thread().ident
    return min(remaining, PAUSE if on_main else threading.TIMEOUT_MAX)


def spawn(name: str, work: Callable[[], object]) -> None:
    """Runs `work` on a daemon thread, which does not hold up the exit of a script."""
    # `Thread.start` runs on a bare thread, where Ctrl-C cannot interrupt it. No variable holds the
    # Thread, or its finalizer might run here, and Python ignores a Ctrl-C that lands in a
    # finalizer.
    _thread.start_new_thread(
        threading.Thread(target=work, name=f"stepwell-{name}", daemon=True).start, ()
    )


class Task(Generic[T]):
    """Some work on a thread of its own."""

    def __init__(self, name: str, work: Callable[[], T]) -> None:
        self._name, self._work = name, work
        self._running = threading.Lock()
        self._is_dropped = False
        self._outcome: tuple[T] | BaseException | None = None
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def start(self) -> None:
        spawn(self._name, self._run)

    def wait(self) -> None:
        while self._outcome is None:
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=next_pause(math.inf))

    def result(self) -> T:
        """Waits, and returns or raises what the work did."""
        self.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        assert self._outcome is not None
        return self._outcome[0]

    def drop(self) -> None:
        """Waits for the work if it is running, and otherwise keeps it from starting."""
        with self._running:
            self._is_dropped = True

    def _run(self) -> None:
        with self._running:
            if self._is_dropped:
                return
            try:
                self._outcome = (self._work(),)
            except BaseException as error:
                self._outcome = error
        self._ended.put(None)
