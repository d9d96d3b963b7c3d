"""The Step call that a worker keeps from one push to the next."""

import itertools

from stepwell import _shared
from stepwell._arrays import Array
from stepwell._call import Call, Wait
from stepwell._frames import Frame
from stepwell._push import Push
from stepwell._replica import Replica
from stepwell.v1 import service_pb2

# Each slot costs two messages, which are dear in Python.
_SLOT_BYTES = 8 << 20


class StepStream:
    """For one thread at a time. After any failure it is fit only to be cancelled."""

    def __init__(self, call: Call, session: service_pb2.Session) -> None:
        self._call = call
        self._first = service_pb2.StepRequest(session=session).SerializeToString()
        self._slots: list[Array] = []
        #: The gradients of the next push that have been sent already.
        self.ahead: set[str] = set()

    @property
    def shares_memory(self) -> bool:
        return bool(self._slots)

    def try_to_share_memory(self, wait: Wait) -> None:
        request = service_pb2.StepRequest(want_shared_memory=True, preferred_slot_bytes=_SLOT_BYTES)
        self._call.send([self._take_first() + request.SerializeToString()])
        answer = service_pb2.Update.FromString(self._call.read(wait))
        self._slots = _shared.attach(answer.shared_memory)

    def send_ahead(self, names: set[str], part: Push) -> None:
        """Starts to send a part of the next push, and returns at once. Not with shared memory."""
        self.ahead |= names
        self._call.send(part.plan.frames(part.arrays, self._take_first(), b""))

    def exchange(self, push: Push, replica: Replica, wait: Wait) -> None:
        """Sends `push`, which is the rest of whatever went ahead, and reads the update."""
        self.ahead.clear()
        last = push.request.SerializeToString()
        if self._slots:
            self._send_shared(push, last, wait)
        else:
            self._call.send(push.plan.frames(push.arrays, self._take_first(), last))
        replica.receive(self._call, wait, self._slots)

    def cancel(self) -> None:
        self._call.cancel()

    def _take_first(self) -> bytes:
        first, self._first = self._first, b""
        return first

    def _send_shared(self, push: Push, last: bytes, wait: Wait) -> None:
        frames = push.plan.cut(len(self._slots[0]))
        messages = (
            self._fill(n, frame, push, last if frame is frames[-1] else b"")
            for n, frame in enumerate(frames)
        )
        self._call.send(itertools.islice(messages, len(self._slots)))
        for _ in frames[len(self._slots) :]:
            self._call.read(wait)  # The release of a slot: nothing else comes in mid-push.
            self._call.send(itertools.islice(messages, 1))

    def _fill(self, number: int, frame: Frame, push: Push, last: bytes) -> bytes:
        slot = number % len(self._slots)
        frame.fill(self._slots[slot], push.arrays)
        shared = service_pb2.SharedData(slot=slot, size=frame.size)
        return service_pb2.StepRequest(shared=shared).SerializeToString() + frame.slices + last
