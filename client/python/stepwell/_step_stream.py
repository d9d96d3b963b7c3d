"""The Step calls that a worker keeps from one push to the next, one to each shard."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from stepwell import _pipes, _shared
from stepwell._arrays import Array
from stepwell._call import Call, Messages, Wait
from stepwell._connection import Connection, one_answer
from stepwell._fan import on_each_shard
from stepwell._frames import FRAME_BYTES, Frame, Plan
from stepwell._push import Push
from stepwell._receiver import Followers, Receiver, Source
from stepwell.v1 import service_pb2

# Each slot costs two messages, which are dear in Python, and all should stay in cache.
_SLOT_BYTES = 2 << 20
# A push of more starts with a frame that has no data, so that the server can make the rest wait.
_UNANNOUNCED_BYTES = 128 << 10


class StepStreams:
    """For one thread at a time. After any failure it is fit only to be cancelled."""

    def __init__(self, connection: Connection, session: service_pb2.Session, wait: Wait) -> None:
        self._connection = connection
        if connection.shards > 1:
            _check_all_answer(connection, wait)
        self._streams = [
            _Stream(connection.start("Step", shard), session, connection.transport)
            for shard in range(connection.shards)
        ]
        #: The gradients of the next push that have been sent already.
        self.ahead: set[str] = set()

    @property
    def shares_memory(self) -> bool:
        return any(stream.slots for stream in self._streams)

    def send_ahead(self, names: set[str], part: Push, await_values: Callable[[], None]) -> None:
        """Starts to send a part of the next push, and returns at once. Not with shared memory.

        The threads that send call `await_values` before they read any.
        """

        def nothing_until_ready() -> Iterator[bytes]:
            await_values()
            yield from ()

        self.ahead |= names
        for stream, plan in zip(self._streams, part.plans, strict=True):
            stream.call.send(nothing_until_ready())
            stream.send_inline(plan, part.arrays, b"")

    def exchange(self, push: Push, replica: Receiver, wait: Wait) -> None:
        """Sends `push`, which is the rest of whatever went ahead, and reads the update."""
        self.ahead.clear()
        lead = self._streams[0]
        if len(self._streams) == 1:
            lead.send(push.plans[0], push.arrays, push.request.SerializeToString(), wait)
            replica.receive(Source(lead.call, lead.slots), wait)
            return
        self._stage(push, wait)
        # This is what puts the push in its round, so it comes after every shard has its part.
        lead.send_empty_frame(push.request)
        followers = Followers(self._connection, self._claim)
        replica.receive(Source(lead.call, lead.slots), wait, followers)

    def cancel(self) -> None:
        for stream in self._streams:
            stream.close()

    def _stage(self, push: Push, wait: Wait) -> None:
        whole = push.request.push
        brief = service_pb2.Push(sequence=whole.sequence, skip=whole.skip, encoding=whole.encoding)
        ending = service_pb2.StepRequest(push=brief).SerializeToString()

        def stage(shard: int, wait: Wait) -> None:
            stream = self._streams[shard]
            stream.send(push.plans[shard], push.arrays, ending if shard > 0 else b"", wait)
            while shard > 0 and not service_pb2.Update.FromString(stream.call.read(wait)).staged:
                pass  # The release of a slot.

        on_each_shard(self._connection, [stream.call for stream in self._streams], wait, stage)

    def _claim(self, claim: bytes) -> list[Source]:
        for stream in self._streams[1:]:
            stream.call.send([service_pb2.StepRequest(claim=claim).SerializeToString()])
        return [Source(stream.call, stream.slots) for stream in self._streams[1:]]


def _check_all_answer(connection: Connection, wait: Wait) -> None:
    """So that while one shard is down, the others are not sent the same push over and over."""
    calls = [connection.start("GetCluster", shard) for shard in range(connection.shards)]

    def ask(shard: int, wait: Wait) -> None:
        request = service_pb2.GetClusterRequest()
        one_answer(calls[shard], request, service_pb2.GetClusterResponse, wait)
        calls[shard].cancel()

    on_each_shard(connection, calls, wait, ask)


class _Stream:
    """The call to one shard, with its shared memory if it gets any."""

    def __init__(self, call: Call, session: service_pb2.Session, transport: str) -> None:
        self.call: Messages = call
        self._grpc_call = call
        self.slots: list[Array] = []
        self._first = service_pb2.StepRequest(session=session).SerializeToString()
        self._wants_memory = transport == "auto"

    def send(self, plan: Plan, arrays: Sequence[Array], last: bytes, wait: Wait) -> None:
        """`last` is serialized fields to add to the last frame."""
        if self._wants_memory:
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
            self.call.read(wait)  # The release of a slot: nothing else comes in mid-push.
            self.call.send(itertools.islice(messages, 1))

    def send_inline(self, plan: Plan, arrays: Sequence[Array], last: bytes) -> None:
        first = self._take_first()
        if plan.cut(FRAME_BYTES)[0].size > _UNANNOUNCED_BYTES:
            self.call.send([first])
            first = b""
        self.call.send(plan.frames(arrays, first, last))

    def send_empty_frame(self, request: service_pb2.StepRequest) -> None:
        shared = service_pb2.StepRequest(shared=service_pb2.SharedData() if self.slots else None)
        self.call.send([request.SerializeToString() + shared.SerializeToString()])

    def close(self) -> None:
        self.call.cancel()
        if isinstance(self.call, _pipes.PipedCall):
            self.call.close()

    def _ask_for_memory(self, wait: Wait) -> None:
        self._wants_memory = False
        request = service_pb2.StepRequest(
            want_shared_memory=True, want_pipes=True, preferred_slot_bytes=_SLOT_BYTES
        )
        self.call.send([self._take_first() + request.SerializeToString()])
        answer = service_pb2.Update.FromString(self.call.read(wait))
        self.slots = _shared.attach(answer.shared_memory)
        if self.slots:
            self.call = _pipes.attach(self._grpc_call, answer.shared_memory) or self.call

    def _take_first(self) -> bytes:
        first, self._first = self._first, b""
        return first

    def _fill(self, number: int, frame: Frame, arrays: Sequence[Array]) -> bytes:
        slot = number % len(self.slots)
        frame.fill(self.slots[slot], arrays)
        shared = service_pb2.SharedData(slot=slot, size=frame.size)
        return service_pb2.StepRequest(shared=shared).SerializeToString() + frame.slices
