"""One gRPC call, with a deadline for each read and none for the whole."""

import functools
import math
import os
import queue
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from stepwell._errors import Error, Timeout, Unavailable, from_status
from stepwell._grpc import grpc, keep_in_children

T = TypeVar("T")

_WATCH_INTERVAL = 0.1


class Wait:
    """The deadline of one call of the user's, and what that call was last waiting for."""

    __slots__ = ("deadline", "reason", "timeout")

    def __init__(self, timeout: float, reason: str) -> None:
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.reason = reason

    def for_another(self, reason: str) -> "Wait":
        """The same deadline, for a thread that waits for something else."""
        other = Wait(self.timeout, reason)
        other.deadline = self.deadline
        return other

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def expired(self) -> Timeout:
        return Timeout(f"gave up after {self.timeout:g} s of waiting for {self.reason}")


class Call(ABC):
    """A stream of serialized messages each way. For one thread at a time; cancel it when done."""

    def __init__(self, abort: Callable[[], object], release: Callable[[], object]) -> None:
        #: Makes a read fail, from any thread.
        self.abort = abort
        self._watchdog = _Watchdog(abort)
        self._finalizer = weakref.finalize(self, self._watchdog.stop, os.getpid(), release)

    @abstractmethod
    def send(self, messages: Iterable[bytes]) -> None:
        """Returns at once. The messages are made as they are sent, at the latest during `read`."""

    @abstractmethod
    def end(self) -> None:
        """Says that nothing more will be sent."""

    def read(self, wait: Wait) -> bytes:
        """The next message. Ctrl-C interrupts it."""
        return self._within(wait, self._next)

    def flush(self, wait: Wait) -> None:
        """Sees that what was sent goes out, with no read. The next read may report a failure."""
        self._within(wait, self._push_out)

    def _within(self, wait: Wait, work: Callable[[], T]) -> T:
        self._watchdog.deadline = wait.deadline
        try:
            result = work()
        except Error:
            # It may have fired just as an earlier read succeeded, which leaves a broken call.
            if self._watchdog.fired and wait.remaining() <= 0:
                raise wait.expired() from None
            raise
        self._watchdog.deadline = math.inf
        return result

    def cancel(self) -> None:
        """Ends the call. No message that has yet to be made from what was sent will reach it."""
        self._finalizer()

    @abstractmethod
    def _next(self) -> bytes:
        """Blocks until there is a message, or raises why there will be none."""

    @abstractmethod
    def _push_out(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Route:
    """Where a call goes, and how."""

    channel: grpc.Channel
    path: str
    metadata: tuple[tuple[str, str], ...]
    wait_for_ready: bool  # If the server is down, the call waits for it instead of failing.


def why_it_ended(code: grpc.StatusCode, details: str | None, trailers: Any = None) -> Error:
    """For a call from which more was expected."""
    if code is grpc.StatusCode.OK:
        return Unavailable("the server ended the call without an answer")
    return from_status(code.name, details or "", trailers or ())


class ThreadedCall(Call):
    """On grpcio's public interface, whose threads send while the caller does other work."""

    def __init__(self, route: Route) -> None:
        self._outbox = _Outbox()
        # On the wire, every kind of call is a two-way stream.
        method: Any = route.channel.stream_stream(route.path)
        self._rpc = method(
            iter(self._outbox), metadata=route.metadata, wait_for_ready=route.wait_for_ready
        )
        keep_in_children(self._rpc)
        super().__init__(self._rpc.cancel, functools.partial(self._outbox.queue.put, None))

    def send(self, messages: Iterable[bytes]) -> None:
        self._outbox.queue.put(messages)

    def end(self) -> None:
        self._outbox.queue.put(None)

    def _push_out(self) -> None:
        """The threads do."""

    def _next(self) -> bytes:
        try:
            message: bytes = next(self._rpc)
        except grpc.RpcError as error:
            ended = why_it_ended(error.code(), error.details(), error.trailing_metadata())
            raise self._outbox.failure or ended from None
        except StopIteration:
            raise why_it_ended(grpc.StatusCode.OK, None) from None
        return message


class _Outbox:
    """What a call has yet to send. gRPC iterates over it, on a thread of its own."""

    def __init__(self) -> None:
        self.queue: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        #: Why a message could not be made. gRPC reports that as it does a broken connection.
        self.failure: Exception | None = None

    def __iter__(self) -> Iterator[bytes]:
        try:
            for messages in iter(self.queue.get, None):
                yield from messages
        except Exception as error:
            self.failure = error
            raise


class _Watchdog:
    """Aborts a call that passes its deadline. gRPC has deadlines only for whole streams.

    It polls, so that setting a deadline costs a step nothing.
    """

    def __init__(self, abort: Callable[[], object]) -> None:
        self.deadline = math.inf
        self.fired = False
        self._abort = abort
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="stepwell-deadline", daemon=True).start()

    def stop(self, pid: int, release: Callable[[], object]) -> None:
        if os.getpid() == pid:
            self._abort()
            self._stopped.set()
            release()

    def _watch(self) -> None:
        while (remaining := self.deadline - time.monotonic()) > 0:
            if self._stopped.wait(min(remaining, _WATCH_INTERVAL)):
                return
        self.fired = True
        self._abort()
