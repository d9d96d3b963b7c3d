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

from stepwell._call import Call, why_it_ended
from stepwell._grpc import grpc, keep_in_children

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_START, _SEND, _RECEIVE, _STATUS = "start", "send", "receive", "status"


def start_direct_call(channel: grpc.Channel, path: str, wait_for_ready: bool) -> Call | None:
    try:
        return _DirectCall(_Operations(channel, path, wait_for_ready))
    except (ImportError, AttributeError, TypeError):
        return None


class _Operations:
    """The operations of one call. gRPC allows one of each kind at a time."""

    def __init__(self, channel: Any, path: str, wait_for_ready: bool) -> None:
        core = importlib.import_module("grpc._cython.cygrpc")
        flags = core.InitialMetadataFlags.wait_for_ready if wait_for_ready else 0
        self._send = core.SendMessageOperation
        self._end = core.SendCloseFromClientOperation
        self._receive = core.ReceiveMessageOperation
        first = (
            ((core.SendInitialMetadataOperation((), flags),), _SEND),
            ((core.ReceiveInitialMetadataOperation(0),), _START),
            ((core.ReceiveStatusOnClientOperation(0),), _STATUS),
        )
        self._channel = channel  # Which closes when it is collected.
        self._call = channel._channel.segregated_call(
            0, path.encode(), None, None, None, None, first
        )
        self.abort = functools.partial(self._call.cancel, core.StatusCode.cancelled, "cancelled")
        self.pending = {_SEND, _START, _STATUS}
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

    def _next(self) -> bytes:
        operations = self._operations
        # Posted first, so that a message that came before the status is not lost with the call.
        operations.receive()
        while self._outbox:
            for message in self._outbox.popleft():  # Made while the one before is on its way.
                operations.finish(_SEND)
                if operations.status is not None:
                    break
                operations.send(message)
        operations.finish(_RECEIVE)
        message, operations.message = operations.message, None
        if message is not None:
            return message
        operations.finish(_STATUS)
        status = operations.status
        if status is None:
            raise why_it_ended(grpc.StatusCode.CANCELLED, "the call was interrupted")
        raise why_it_ended(_CODES.get(status.code(), grpc.StatusCode.UNKNOWN), status.details())
