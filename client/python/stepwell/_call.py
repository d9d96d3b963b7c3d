"""One gRPC call, with a deadline for each read and none for the whole."""

import os
import queue
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from stepwell._errors import Error, Timeout, Unavailable, from_status
from stepwell._grpc import grpc, keep_in_children
from stepwell._threads import PAUSE, next_pause, spawn

_MOST_UNREAD = 2  # Messages. Beyond these, gRPC's flow control holds the server back.


class Wait:
    """The deadline of one call of the user's, and what that call was last waiting for."""

    __slots__ = ("deadline", "reason", "timeout", "trouble")

    def __init__(self, timeout: float, reason: str) -> None:
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.reason = reason
        #: Why the last attempt failed, in brackets. It is kept for the Timeout's message, since the
        #: next attempt may run out of time before it fails.
        self.trouble = ""

    def for_another(self, reason: str) -> "Wait":
        """The same deadline, for a thread that waits for something else."""
        other = Wait(self.timeout, reason + self.trouble)
        other.deadline = self.deadline
        return other

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def elapsed(self) -> float:
        return self.timeout - self.remaining()

    def expired(self) -> Timeout:
        return Timeout(f"gave up after {self.timeout:g} s of waiting for {self.reason}")


@dataclass(frozen=True, slots=True)
class Route:
    """Where a call goes, and how."""

    channel: grpc.Channel
    path: str
    metadata: tuple[tuple[str, str], ...]
    #: Set if the server has standbys. It is called repeatedly while an answer is awaited, and
    #: raises Unavailable once a standby has replaced that server.
    watch: Callable[[Wait | None], None] | None = None


def method_path(method: str) -> str:
    return f"/stepwell.v1.ParameterServer/{method}"


def from_rpc_error(error: grpc.RpcError) -> Error:
    # The error may be the call itself, which its traceback would keep in a cycle.
    error.__traceback__ = None
    trailers: Any = error.trailing_metadata() or ()
    return from_status(error.code().name, error.details() or "", trailers)


class Messages(Protocol):
    """A two-way stream of messages: a `Call`, or a `PipedCall` on one host."""

    def send(self, messages: Iterable[bytes]) -> None: ...
    def read(self, wait: Wait) -> bytes: ...
    def cancel(self) -> None: ...


class Call:
    """A stream of serialized messages each way. For one thread at a time; cancel it when done.

    grpcio's Python code does not survive Ctrl-C, so only other threads run it.
    """

    def __init__(self, route: Route) -> None:
        self._watch = route.watch
        self._pipe = _Pipe(route)
        self._finalizer = weakref.finalize(self, self._pipe.cancel)
        self._finalizer.atexit = False
        spawn("call", self._pipe.run)

    def send(self, messages: Iterable[bytes]) -> None:
        """Returns at once. Another thread makes the messages, as it sends them."""
        self._pipe.outbox.put(messages)

    def end(self) -> None:
        """Says that nothing more will be sent."""
        self._pipe.outbox.put(None)

    def read(self, wait: Wait) -> bytes:
        """The next message. After any failure the call is fit only to be cancelled."""
        pipe = self._pipe
        while (remaining := wait.remaining()) > 0:
            pause = min(remaining, PAUSE) if self._watch else next_pause(remaining)
            try:
                message = pipe.inbox.get(timeout=pause)
            except queue.Empty:
                self.check_server(wait)
                continue
            if isinstance(message, Exception):
                raise message
            if pipe.room.empty():
                pipe.room.put(None)
            return message
        raise wait.expired()

    def check_server(self, wait: Wait) -> None:
        """Raises Unavailable if a standby has been promoted. Call it when a read is slow."""
        if self._watch:
            self._watch(wait)

    def cancel(self) -> None:
        """Ends the call, and fails any read. Any thread may do so.

        No message that has yet to be made from what was sent will reach the server.
        """
        self._pipe.cancel()
        self._finalizer.detach()


class _Pipe:
    """What a call shares with its threads. They do not keep the call itself alive."""

    def __init__(self, route: Route) -> None:
        self.outbox: queue.SimpleQueue[Iterable[bytes] | None] = queue.SimpleQueue()
        self.inbox: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()
        # Wakes the receiving thread when a message has been read.
        self.room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._route: Route | None = route
        self._pid = os.getpid()
        self._rpc: Any = None
        self._is_cancelled = False
        # The error from making a message. gRPC would report it as a broken connection.
        self._failure: Exception | None = None

    def run(self) -> None:
        try:
            self._receive()
        except grpc.RpcError as error:
            status = from_rpc_error(error)
            self.inbox.put(self._failure or status)
        except Exception as error:
            self.inbox.put(error)
        else:
            self.inbox.put(Unavailable("the server ended the call without an answer"))
        self._cancel_rpc()
        self._route = self._rpc = None  # So that their finalizers run on this thread.
        self.outbox.put(None)
        self._ended.put(None)

    def cancel(self) -> None:
        if os.getpid() != self._pid:  # A forked child has none of the threads.
            return
        self._is_cancelled = True
        self.inbox.put(Unavailable("the call was cancelled"))
        self.room.put(None)
        if self._rpc is not None:
            spawn("cancel", self._cancel_rpc)

    def _cancel_rpc(self) -> None:
        if (rpc := self._rpc) is not None:
            rpc.cancel()

    def _receive(self) -> None:
        assert self._route is not None
        # On the wire, every kind of call is a two-way stream.
        method: Any = self._route.channel.stream_stream(self._route.path)
        self._rpc = method(self._messages(), metadata=self._route.metadata)
        keep_in_children(self._rpc)
        while not self._is_cancelled and (message := next(self._rpc, None)) is not None:
            self.inbox.put(message)
            while self.inbox.qsize() >= _MOST_UNREAD and not self._is_cancelled:
                self.room.get()

    def _messages(self) -> Iterator[bytes]:
        """Yields the messages to send. gRPC iterates over them on a thread of its own."""
        try:
            for messages in iter(self.outbox.get, None):
                for message in messages:
                    if self._is_cancelled:
                        self._ended.get()  # To return now would say that all had been sent.
                        return
                    yield message
        except Exception as error:
            self._failure = error
            raise
