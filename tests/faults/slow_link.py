"""A slow link to a server. It loses nothing, so only its rate and its queue decide a test."""

import contextlib
import queue
import socket
import threading
import time

from tests.cluster import private_address

_PACKET_BYTES = 4096


def _split(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


class SlowLink:
    """Passes connections to `address` on to `far_address`. Answers come back at full speed.

    All connections share `rate` bytes a second, and one queue that holds `queue_seconds` of them.
    """

    def __init__(self, address, rate, queue_seconds):
        self.far_address = private_address()
        self.bytes_carried = 0
        self._rate, self._queue_seconds = rate, queue_seconds
        self._lock = threading.Lock()
        self._idle_at = 0.0
        self._packets = queue.SimpleQueue()
        self._sockets = [socket.create_server(_split(address))]
        _start(self._accept)
        _start(self._deliver)

    def close(self):
        self._packets.put(None)
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._sockets[0].accept()[0]
                self._sockets.append(near)
                far = socket.create_connection(_split(self.far_address))
                self._sockets.append(far)
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _start(self._enqueue, near, far)
                _start(self._answer, far, near)

    def _enqueue(self, near, far):
        with contextlib.suppress(OSError):
            while packet := near.recv(_PACKET_BYTES):
                with self._lock:
                    due = max(self._idle_at, time.monotonic()) + len(packet) / self._rate
                    self._idle_at = due
                    self._packets.put((due, far, packet))
                time.sleep(max(0, due - self._queue_seconds - time.monotonic()))

    def _deliver(self):
        for due, far, packet in iter(self._packets.get, None):
            time.sleep(max(0, due - time.monotonic()))
            self.bytes_carried += len(packet)
            with contextlib.suppress(OSError):
                far.sendall(packet)

    def _answer(self, far, near):
        with contextlib.suppress(OSError):
            while packet := far.recv(1 << 16):
                near.sendall(packet)
