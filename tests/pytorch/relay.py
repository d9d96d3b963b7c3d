"""Counts the bytes between a worker and a server."""

import contextlib
import socket
import threading


class Relay:
    """Passes on the connections of workers that are given its `options`."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self._server = host, int(port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._sizes = []
        self.options = {
            "address": "{}:{}".format(*self._listener.getsockname()),
            "transport": "tcp",
        }
        threading.Thread(target=self._accept, daemon=True).start()

    def take(self):
        """The bytes in both directions since the last call."""
        sizes, self._sizes = self._sizes, []
        return sum(sizes)

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(self._server)]
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=pair, daemon=True).start()

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._sizes.append(len(data))
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
