"""The pipes that carry a stream's messages on one host. service.proto has the rules.

The caller's own thread reads and writes them, where gRPC would pass each message through three.
"""

import contextlib
import os
import select
import struct
import weakref
from collections.abc import Iterable

from stepwell._call import Call, Wait
from stepwell._errors import Error, Unavailable
from stepwell._threads import PAUSE
from stepwell.v1 import service_pb2

_LENGTH = struct.Struct("<I")
_PIPE_BYTES = 64 << 10


class _Pipe:
    """One end of a pipe that the server has offered, which never blocks."""

    def __init__(self, pid: int, offer: service_pb2.SharedMemory.Pipe, mode: int) -> None:
        path = f"/proc/{pid}/fd/{offer.descriptor_number}"
        if os.readlink(path) != f"pipe:[{offer.inode}]":
            raise FileNotFoundError(path)
        self.descriptor = os.open(path, mode | os.O_NONBLOCK)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        self.close.atexit = False
        if os.fstat(self.descriptor).st_ino != offer.inode:
            raise FileNotFoundError(path)


class PipedCall:
    """Carries a `Call`'s messages through pipes. The gRPC call then only reports how it ended."""

    def __init__(self, call: Call, offer: service_pb2.SharedMemory) -> None:
        self._call = call
        # Being a reader of its own requests, a client gets no SIGPIPE when the server dies.
        self._requests = _Pipe(offer.pid, offer.requests, os.O_RDWR)
        self._updates = _Pipe(offer.pid, offer.updates, os.O_RDONLY)
        self._poll = select.poll()
        self._poll.register(self._updates.descriptor, select.POLLIN)
        self._unsent = bytearray()
        self._received = bytearray()
        self._is_cancelled = False

    def send(self, messages: Iterable[bytes]) -> None:
        """Makes the messages on this thread. Later reads send what the pipe has no room for."""
        for message in messages:
            self._unsent += _LENGTH.pack(len(message)) + message
            self._write()

    def read(self, wait: Wait) -> bytes:
        received = self._received
        while len(received) < 4 or len(received) < (end := 4 + _LENGTH.unpack_from(received)[0]):
            self._receive(wait)
        message = bytes(received[4:end])
        del received[:end]
        return message

    def cancel(self) -> None:
        self._is_cancelled = True
        self._call.cancel()

    def close(self) -> None:
        """Closes the pipes, which the server notices at once. No other thread may be using them."""
        self._requests.close()
        self._updates.close()

    def _write(self) -> None:
        if not self._is_cancelled:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: os.write(self._requests.descriptor, self._unsent)]

    def _receive(self, wait: Wait) -> None:
        if self._is_cancelled:
            raise Unavailable("the call was cancelled")
        if (remaining := wait.remaining()) <= 0:
            raise wait.expired()
        if self._unsent:
            self._poll.register(self._requests.descriptor, select.POLLOUT)
        ready = self._poll.poll(1000 * min(remaining, PAUSE))
        if self._unsent:
            self._poll.unregister(self._requests.descriptor)
            self._write()
        if self._updates.descriptor not in dict(ready):
            self._call.check_server(wait)
            return
        if more := os.read(self._updates.descriptor, _PIPE_BYTES):
            self._received += more
        else:
            self._call.read(wait)  # It raises the reason why the server has closed the pipe.
            raise Error("the server sent a message after it had closed its pipe")


def attach(call: Call, offer: service_pb2.SharedMemory) -> PipedCall | None:
    """Opens the offer's pipes, or returns None if it cannot. Attach to its memory first."""
    try:
        return PipedCall(call, offer)
    except OSError:
        return None
