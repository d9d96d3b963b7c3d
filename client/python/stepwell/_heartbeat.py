"""Shows the server that a worker is alive, while the worker is busy with other things."""

import contextlib
import queue
import weakref
from collections.abc import Callable
from typing import Any

from stepwell._call import Route
from stepwell._connection import Connection
from stepwell._grpc import grpc, keep_in_children
from stepwell._threads import spawn
from stepwell.v1 import service_pb2 as pb

_LONGEST_WAIT = 30.0  # The server answers within ten seconds, unless it has frozen.
_PAUSE_AFTER_FAILURE = 0.25
_PAUSE_BETWEEN_WATCHES = 0.5


class Heartbeat:
    """Sends heartbeats until it is stopped or garbage-collected, or the session ends."""

    def __init__(self, connection: Connection, session: pb.Session) -> None:
        self._beats = _Beats(connection, session)
        weakref.finalize(self, self._beats.stop).atexit = False
        spawn("heartbeat", self._beats.run)

    def stop(self) -> None:
        self._beats.stop()


class _Beats:
    """What a heartbeat shares with its thread, which does not keep the heartbeat itself alive."""

    def __init__(self, connection: Connection, session: pb.Session) -> None:
        self._connection = connection
        self._request = pb.HeartbeatRequest(session=session, hold=True).SerializeToString()
        self._is_stopped = False
        self._wakes: queue.SimpleQueue[object] = queue.SimpleQueue()

    def stop(self) -> None:
        self._is_stopped = True
        self._wakes.put(None)

    def run(self) -> None:
        while not self._is_stopped and self._keep_up():
            pass

    def _keep_up(self) -> bool:
        """Sends one heartbeat, and returns whether to send another."""
        try:
            return self._beat()
        except Exception as error:  # The worker's own calls report what is wrong.
            if isinstance(error, grpc.RpcError) and error.code() == grpc.StatusCode.NOT_FOUND:
                return False
            # The error may be the call itself, which its traceback would keep in a cycle.
            error.__traceback__ = None
        self._connection.recover()
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=_PAUSE_AFTER_FAILURE)
        return True

    def _beat(self) -> bool:
        # A future needs no thread, and wakes nobody while the server holds it. A process may have
        # hundreds of workers.
        route = self._connection.route("Heartbeat")
        method: Any = route.channel.unary_unary(route.path)
        rpc = method.future(self._request, timeout=_LONGEST_WAIT, metadata=route.metadata)
        keep_in_children(rpc)
        rpc.add_done_callback(lambda _: self._wakes.put(None))
        try:
            self._await_answer(route, rpc.done)
        finally:
            rpc.cancel()
        if self._is_stopped:
            return False
        return not pb.HeartbeatResponse.FromString(rpc.result()).ended

    def _await_answer(self, route: Route, is_answered: Callable[[], bool]) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=_PAUSE_BETWEEN_WATCHES if route.watch else None)
            if self._is_stopped or is_answered():
                return
            if route.watch:
                route.watch(None)
