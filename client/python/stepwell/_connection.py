"""gRPC: the channel, calls with deadlines, and riding out a restart."""

import functools
import math
import os
import queue
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from google.protobuf.message import Message

from stepwell._errors import Error, InvalidArgument, Timeout, Unavailable, from_status

# gRPC's fork handlers tear down and rebuild its threads around every fork, which stalls or crashes
# DataLoader's workers. Without them a child merely inherits a channel that it must leave alone.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

T = TypeVar("T")
M = TypeVar("M", bound=Message)

_MAX_MESSAGE_BYTES = 32 << 20
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    # Workers in one process should not share a socket, nor each other's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC's own retries would hold on to every frame of a push.
    ("grpc.enable_retries", 0),
    # Find a restarted server at once, even if its name now stands for another machine.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Notice a machine that vanishes without closing its sockets.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_WATCH_INTERVAL = 0.1

# What a forked child has inherited. It keeps them alive, as finalizing one would write to a socket
# that the parent is using.
_grpc_objects: "weakref.WeakSet[Any]" = weakref.WeakSet()
_inherited: list[Any] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_grpc_objects))


@functools.cache
def _grpc_process() -> int:
    """The process that started gRPC. Its threads outlive every channel, and no child has them."""
    return os.getpid()


def _keep_frames_mapped() -> None:
    """Keeps glibc from returning each frame's memory to the kernel, only to fault it in again.

    Freeing one large block raises its thresholds, unless the application has set them itself.
    """
    bytes(30 << 20)


class Wait:
    """The deadline of one call of the user's, and what that call was last waiting for."""

    __slots__ = ("deadline", "reason", "timeout")

    def __init__(self, timeout: float, reason: str) -> None:
        self.timeout = timeout
        self.deadline = time.monotonic() + timeout
        self.reason = reason

    def remaining(self) -> float:
        return self.deadline - time.monotonic()

    def expired(self) -> Timeout:
        return Timeout(f"gave up after {self.timeout:g} s of waiting for {self.reason}")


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


class Call:
    """A stream of serialized messages each way. For one thread at a time; cancel it when done."""

    def __init__(self, method: Any) -> None:
        self._outbox = _Outbox()
        self._rpc = method(iter(self._outbox))
        _grpc_objects.add(self._rpc)
        self._watchdog = _Watchdog(self._rpc, self._outbox)
        self._finalizer = weakref.finalize(self, self._watchdog.stop, os.getpid())

    def send(self, messages: Iterable[bytes]) -> None:
        """Returns at once. Another thread runs through `messages`, as fast as they can be sent."""
        self._outbox.queue.put(messages)

    def end(self) -> None:
        """Says that nothing more will be sent."""
        self._outbox.queue.put(None)

    def read(self, wait: Wait) -> bytes:
        """The next message. Ctrl-C interrupts it."""
        self._watchdog.deadline = wait.deadline
        try:
            message: bytes = next(self._rpc)
        except grpc.RpcError as error:
            if self._outbox.failure is not None:
                raise self._outbox.failure from None
            # It may have fired just as an earlier read succeeded, which leaves a broken call.
            if self._watchdog.fired and wait.remaining() <= 0:
                raise wait.expired() from None
            raise from_status(error.code().name, error.details() or "") from None
        except StopIteration:
            raise Unavailable("the server ended the call without an answer") from None
        self._watchdog.deadline = math.inf
        return message

    def cancel(self) -> None:
        """Ends the call. No message that has yet to be made from what was sent will reach it."""
        self._finalizer()


class _Watchdog:
    """Cancels a call that passes its deadline. gRPC has deadlines only for whole streams.

    It polls, so that setting a deadline costs a step nothing.
    """

    def __init__(self, rpc: Any, outbox: _Outbox) -> None:
        self.deadline = math.inf
        self.fired = False
        self._rpc = rpc
        self._outbox = outbox
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="stepwell-deadline", daemon=True).start()

    def stop(self, pid: int) -> None:
        if os.getpid() == pid:
            self._rpc.cancel()
            self._outbox.queue.put(None)
            self._stopped.set()

    def _watch(self) -> None:
        while (remaining := self.deadline - time.monotonic()) > 0:
            if self._stopped.wait(min(remaining, _WATCH_INTERVAL)):
                return
        self.fired = True
        self._rpc.cancel()


class Connection:
    """A channel to one server. Thread-safe, and only for the process that made it."""

    def __init__(self, address: str, timeout: float, transport: str = "auto") -> None:
        if transport not in ("auto", "tcp"):
            raise InvalidArgument(f'transport must be "auto" or "tcp", not {transport!r}')
        match = isinstance(address, str) and re.fullmatch(r"[^/\s]+:(\d{1,5})", address)
        if not match or not 0 < int(match[1]) < 65536:
            raise InvalidArgument(f"the address must be HOST:PORT, not {address!r}")
        if os.getpid() != _grpc_process():
            raise Error(
                "this process was forked from one that had connected, and gRPC does not survive "
                'that; start it with multiprocessing\'s "spawn", or fork before connecting'
            )
        _keep_frames_mapped()
        self.address = address
        self.transport = transport
        self._timeout = timeout
        self._pid = os.getpid()
        self._answer = f"the server at {address} to answer"
        loopback = address.startswith(("127.", "localhost:", "[::1]:"))
        options = [*_CHANNEL_OPTIONS, ("grpc.enable_http_proxy", int(not loopback))]
        self._channel = grpc.insecure_channel(address, options)
        _grpc_objects.add(self._channel)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy."""
        return os.getpid() != self._pid

    def start_wait(self, timeout: float | None = None) -> Wait:
        """Every call of the user's starts here."""
        if self.inherited:
            raise Error("a forked child cannot use its parent's Stepwell connection")
        return Wait(self._timeout if timeout is None else timeout, self._answer)

    def start(self, method: str) -> Call:
        # On the wire, every kind of call is a two-way stream.
        return Call(self._channel.stream_stream(f"/stepwell.v1.ParameterServer/{method}"))

    def retry(self, wait: Wait, attempt: Callable[[], T]) -> T:
        """Repeats `attempt` for as long as the server is unavailable and there is time."""
        pause = 0.01
        while True:
            try:
                return attempt()
            except Unavailable as error:
                wait.reason = f"{self._answer} ({error})"
            time.sleep(max(0, min(pause, wait.remaining())))
            if wait.remaining() <= 0:
                raise wait.expired()
            pause = min(2 * pause, 0.25)

    def exchange(self, method: str, wait: Wait, converse: Callable[[Call], T]) -> T:
        """Has a whole conversation on a new call, starting over if the server restarts."""

        def attempt() -> T:
            call = self.start(method)
            try:
                return converse(call)
            finally:
                call.cancel()

        return self.retry(wait, attempt)

    def ask(self, method: str, request: Message, response: type[M], wait: Wait | None = None) -> M:
        """A call with one message each way."""
        wait = wait or self.start_wait()
        return self.exchange(method, wait, lambda call: one_answer(call, request, response, wait))


def one_answer(call: Call, request: Message, response: type[M], wait: Wait) -> M:
    call.send([request.SerializeToString()])
    call.end()
    return response.FromString(call.read(wait))
