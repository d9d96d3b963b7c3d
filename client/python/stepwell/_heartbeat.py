"""Shows the server that a worker is alive, while the worker is busy with other things."""

import contextlib
import queue
import weakref

from stepwell._call import Call
from stepwell._connection import Connection, one_answer
from stepwell._errors import NotFound
from stepwell._threads import spawn
from stepwell.v1 import service_pb2 as pb

_LONGEST_WAIT = 30.0  # The server answers within ten seconds, unless it has frozen.
_PAUSE_AFTER_FAILURE = 0.25


class Heartbeat:
    """Beats until it is stopped or collected, or the session ends."""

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
        self._request = pb.HeartbeatRequest(session=session, hold=True)
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._call: Call | None = None

    def stop(self) -> None:
        self._stops.put(None)
        if (call := self._call) is not None:
            call.cancel()

    def run(self) -> None:
        while self._stops.empty() and self._keep_up():
            pass

    def _keep_up(self) -> bool:
        """Sends one heartbeat, and returns whether to send another."""
        try:
            return not self._beat().ended
        except NotFound:
            return False
        except Exception:  # The worker's own calls report what is wrong.
            self._connection.reopen_channels()
        with contextlib.suppress(queue.Empty):
            self._stops.get(timeout=_PAUSE_AFTER_FAILURE)
            return False
        return True

    def _beat(self) -> pb.HeartbeatResponse:
        call = self._call = self._connection.start("Heartbeat")
        try:
            if not self._stops.empty():  # It may have missed this call.
                return pb.HeartbeatResponse(ended=True)
            wait = self._connection.start_wait(_LONGEST_WAIT)
            return one_answer(call, self._request, pb.HeartbeatResponse, wait)
        finally:
            call.cancel()
