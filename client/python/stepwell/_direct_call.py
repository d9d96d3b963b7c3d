"""A call that does its I/O on the caller's thread.

grpcio's public streams pass every message through two threads of their own, which is most of the
time that a small step takes. Its blocking unary calls do not: they poll a completion queue
directly. This does the same for a stream, through the layer beneath the public interface. Where
that layer is not as expected, `start_direct_call` says so and a ThreadedCall serves.
"""

import collections
import functools
import importlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from stepwell._call import Call, Route, why_it_ended
from stepwell._errors import Error
from stepwell._grpc import grpc, keep_in_children

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_START, _SEND, _RECEIVE, _STATUS = "start", "send", "receive", "status"


def start_direct_call(route: Route) -> Call | None:
    try:
        return _DirectCall(_Operations(route))
    except (ImportError, AttributeError, TypeError):
        return None


class _Operations:
    """The operations of one call. gRPC allows one of each kind at a time."""

    def __init__(self, route: Route) -> None:
        core = importlib.import_module("grpc._cython.cygrpc")
        flags = core.InitialMetadataFlags.wait_for_ready if route.wait_for_ready else 0
        self._send = core.SendMessageOperation
        self._end = core.SendCloseFromClientOperation
        self._receive = core.ReceiveMessageOperation
        first = (
            ((core.SendInitialMetadataOperation(route.metadata, flags),), _SEND),
            ((core.ReceiveInitialMetadataOperation(0),), _START),
            ((core.ReceiveStatusOnClientOperation(0),), _STATUS),
        )
        self._route = route  # Its channel must outlive the call.
        channel: Any = route.channel
        self._call = channel._channel.segregated_call(
            0, route.path.encode(), None, None, route.metadata, None, first
        )
        self.abort = functools.partial(self._call.cancel, core.StatusCode.cancelled, "cancelled")
        self.pending = {_SEND, _START, _STATUS}
        self.sending = True  # Until a send fails, or the call ends.
        self.message: bytes | None = None
        self.status: Any = None
        self._polling = threading.Lock()
        keep_in_children(self)

    def send(self, message: bytes | None) -> None:
        """None closes this side."""
        self._start(self._end(0) if message is None else self._send(message, 0), _SEND)

    def receive(self) -> None:
        self._start(self._receive(0), _RECEIVE)

    def finish(self, kind: str) -> None:
        """Blocks until no operation of that kind is pending."""
        while kind in self.pending:
            with self._polling:
                # After Ctrl-C in here gRPC has destroyed the queue, which must not be polled again.
                pending, self.pending = self.pending, set()
                event = self._call.next_event()
                pending.remove(event.tag)
                self.pending = pending
            if event.tag == _RECEIVE:
                self.message = event.batch_operations[0].message()
            elif event.tag == _STATUS:
                self.status = event.batch_operations[0]
            if event.tag == _STATUS or (event.tag == _SEND and not event.success):
                self.sending = False

    def drain(self) -> None:
        """Lets gRPC free an aborted call. At exit, another thread may still be reading it."""
        if not self._polling.locked():
            for kind in tuple(self.pending):
                self.finish(kind)

    def _start(self, operation: object, kind: str) -> None:
        if self._call.operate((operation,), kind):  # False once the call is over.
            self.pending.add(kind)


class _DirectCall(Call):
    def __init__(self, operations: _Operations) -> None:
        super().__init__(operations.abort, operations.drain)
        self._operations = operations
        self._outbox: collections.deque[Iterator[bytes | None]] = collections.deque()

    def send(self, messages: Iterable[bytes]) -> None:
        self._outbox.append(iter(messages))

    def end(self) -> None:
        self._outbox.append(iter([None]))

    def _push_out(self) -> None:
        self._send_all()
        self._operations.finish(_SEND)
        if not self._operations.sending:
            raise self._why_it_ended()

    def _next(self) -> bytes:
        operations = self._operations
        operations.receive()
        self._send_all()
        operations.finish(_RECEIVE)
        message, operations.message = operations.message, None
        if message is None:
            raise self._why_it_ended()
        return message

    def _send_all(self) -> None:
        operations = self._operations
        while self._outbox:
            for message in self._outbox.popleft():  # Made while the one before is on its way.
                operations.finish(_SEND)
                if not operations.sending:
                    break
                operations.send(message)

    def _why_it_ended(self) -> Error:
        operations = self._operations
        while operations.status is None and operations.pending:  # It comes after every message.
            operations.receive()
            operations.finish(_RECEIVE)
            if operations.message is None:
                operations.finish(_STATUS)
        if (status := operations.status) is None:
            return why_it_ended(grpc.StatusCode.CANCELLED, "the call was interrupted")
        code = _CODES.get(status.code(), grpc.StatusCode.UNKNOWN)
        return why_it_ended(code, status.details(), status.trailing_metadata())
