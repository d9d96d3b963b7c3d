"""Keeps a worker's lease while it is busy with other things."""

import contextlib
import os
import threading
import weakref

from stepwell._connection import Connection, one_answer
from stepwell.v1 import service_pb2 as pb

_BEATS_PER_LEASE = 4


class Heartbeat:
    """Beats until it is stopped or collected."""

    def __init__(self, connection: Connection, session: pb.Session, lease: float) -> None:
        stopped = threading.Event()
        self._finalizer = weakref.finalize(self, _stop, stopped, os.getpid())
        arguments = (connection, pb.HeartbeatRequest(session=session), lease, stopped)
        threading.Thread(
            target=_keep_beating, args=arguments, name="stepwell-heartbeat", daemon=True
        ).start()

    def stop(self) -> None:
        self._finalizer()


def _stop(stopped: threading.Event, pid: int) -> None:
    if os.getpid() == pid:  # A forked child may have been left with the event's lock held.
        stopped.set()


def _keep_beating(
    connection: Connection, request: pb.HeartbeatRequest, lease: float, stopped: threading.Event
) -> None:
    while not stopped.wait(min(lease / _BEATS_PER_LEASE, threading.TIMEOUT_MAX)):
        # The next beat is the retry, and the worker's own calls report what is wrong.
        with contextlib.suppress(Exception):
            call = connection.start("Heartbeat")
            try:
                one_answer(call, request, pb.HeartbeatResponse, connection.start_wait(lease))
            finally:
                call.cancel()
