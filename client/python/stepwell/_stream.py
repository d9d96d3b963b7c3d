"""A Step or Lookup call to one shard, which on one host may get shared memory and pipes."""

import functools
import itertools
from collections.abc import Sequence

from stepwell import _pipes, _shared
from stepwell._arrays import Array
from stepwell._call import Call, Messages, Wait
from stepwell._frames import Frame, Plan
from stepwell.v1 import service_pb2

# Each slot costs two messages, which are slow in Python, but all the slots should fit in the CPU's
# cache.
_SLOT_BYTES = 2 << 20

_Request = service_pb2.StepRequest | service_pb2.LookupRequest


class Stream:
    """For one thread at a time. After any failure, the only call that is safe is `close`."""

    def __init__(self, call: Call, first: _Request) -> None:
        """`first` has the fields that only the first message needs."""
        self.call: Messages = call
        self.slots: list[Array] = []
        #: Whether the next `send` first asks for shared memory. The server may offer none.
        self.wants_memory = False
        self._grpc_call = call
        self._request = type(first)
        self._first = first.SerializeToString()

    def send(self, plan: Plan, arrays: Sequence[Array], last: bytes, wait: Wait) -> None:
        """Sends `arrays` in the frames of `plan`. The last also has the fields in `last`."""
        if self.wants_memory:
            self._ask_for_memory(wait)
        if not self.slots:
            self.send_inline(plan, arrays, last)
            return
        frames = plan.cut(len(self.slots[0]))
        messages = (
            self._fill(number, frame, arrays) + (last if frame is frames[-1] else b"")
            for number, frame in enumerate(frames)
        )
        self.call.send(itertools.islice(messages, len(self.slots)))
        for _ in frames[len(self.slots) :]:
            self.call.read(wait)  # The release of a slot: nothing else comes before the last frame.
            self.call.send(itertools.islice(messages, 1))

    def send_inline(self, plan: Plan, arrays: Sequence[Array], last: bytes) -> None:
        self.call.send(plan.frames(arrays, self._take_first(), last))

    def close(self) -> None:
        self.call.cancel()
        if isinstance(self.call, _pipes.PipedCall):
            self.call.close()

    def _ask_for_memory(self, wait: Wait) -> None:
        self.wants_memory = False
        request = self._request(
            want_shared_memory=True, want_pipes=True, preferred_slot_bytes=_SLOT_BYTES
        )
        self.call.send([self._take_first() + request.SerializeToString()])
        offer = service_pb2.Update.FromString(self.call.read(wait)).shared_memory
        self.slots = _shared.attach(offer)
        if self.slots and (piped := _pipes.attach(self._grpc_call, offer)):
            self.call.send([self._request(use_pipes=True).SerializeToString()])
            self.call = piped

    def _take_first(self) -> bytes:
        first, self._first = self._first, b""
        return first

    def _fill(self, number: int, frame: Frame, arrays: Sequence[Array]) -> bytes:
        slot = number % len(self.slots)
        frame.fill(self.slots[slot], arrays)
        return shared_field(slot, frame.size) + frame.slices


@functools.lru_cache(maxsize=256)
def shared_field(slot: int, size: int) -> bytes:
    """A frame's serialized `shared` field, which has the same number in every kind of frame."""
    shared = service_pb2.SharedData(slot=slot, size=size)
    return service_pb2.StepRequest(shared=shared).SerializeToString()
