"""Keeps a worker's lease while it is busy with other things."""

import contextlib
import queue
import threading
import weakref

from stepwell._connection import Connection, one_answer
from stepwell._threads import spawn
from stepwell.v1 import service_pb2 as pb

_BEATS_PER_LEASE = 4


class Heartbeat:
    """Beats until it is stopped or collected."""

    def __init__(self, connection: Connection, session: pb.Session, lease: float) -> None:
        stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._stop = stop
        weakref.finalize(self, stop.put, None)
        request = pb.HeartbeatRequest(session=session)
        spawn("heartbeat", lambda: _keep_beating(connection, request, lease, stop))

    def stop(self) -> None:
        self._stop.put(None)


def _keep_beating(
    connection: Connection,
    request: pb.HeartbeatRequest,
    lease: float,
    stop: "queue.SimpleQueue[None]",
) -> None:
    while True:
        with contextlib.suppress(queue.Empty):
            return stop.get(timeout=min(lease / _BEATS_PER_LEASE, threading.TIMEOUT_MAX))
        # The next beat is the retry, and the worker's own calls report what is wrong.
        with contextlib.suppress(Exception):
            call = connection.start("Heartbeat")
            try:
                one_answer(call, request, pb.HeartbeatResponse, connection.start_wait(lease))
            finally:
                call.cancel()
