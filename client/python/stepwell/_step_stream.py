"""The Step calls that a worker keeps from one push to the next, one to each shard."""

from collections.abc import Callable, Iterator, Sequence

from stepwell._arrays import Array
from stepwell._call import Wait
from stepwell._connection import Connection, one_answer
from stepwell._fan import LEAST_FOR_THREADS, at_once, in_turn
from stepwell._frames import FRAME_BYTES, Plan
from stepwell._push import Push
from stepwell._receiver import Followers, Receiver, Source
from stepwell._stream import Stream, shared_field
from stepwell.v1 import service_pb2

# A push with more data than this starts with an empty frame, so that the server can make the rest
# wait for memory.
_UNANNOUNCED_BYTES = 128 << 10


class StepStreams:
    """For one thread at a time. After any failure, the only call that is safe is `cancel`."""

    def __init__(self, connection: Connection, session: service_pb2.Session, wait: Wait) -> None:
        self._connection = connection
        if connection.shards > 1:
            _check_all_answer(connection, wait)
        first = service_pb2.StepRequest(session=session)
        self._streams = [
            _Stream(connection.start("Step", shard), first) for shard in range(connection.shards)
        ]
        for stream in self._streams:
            stream.wants_memory = connection.transport == "auto"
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

    def exchange(self, push: Push, replica: Receiver, wait: Wait, answer_ahead: bool) -> None:
        """Sends `push`, which is the rest of whatever went ahead, and reads the update.

        `answer_ahead` is as in the protocol's Push.
        """
        self.ahead.clear()
        lead, *others = self._streams
        if not others:
            lead.send(push.plans[0], push.arrays, push.request.SerializeToString(), wait)
            replica.receive(Source(lead.call, lead.slots), wait)
            return
        self._stage(push, wait, answer_ahead)
        # This is what puts the push in its round, so it comes after every shard has its part.
        empty = shared_field(0, 0) if lead.slots else b""
        lead.call.send([push.request.SerializeToString() + empty])

        def claim_parts(claim: bytes) -> list[Source]:
            sources = [Source(stream.call, stream.slots, answer_ahead) for stream in others]
            for source in () if answer_ahead else sources:
                source.claim(claim)
            return sources

        followers = Followers(self._connection, claim_parts)
        replica.receive(Source(lead.call, lead.slots), wait, followers)

    def cancel(self) -> None:
        for stream in self._streams:
            stream.close()

    def _stage(self, push: Push, wait: Wait, answer_ahead: bool) -> None:
        whole = push.request.push
        brief = service_pb2.Push(sequence=whole.sequence, skip=whole.skip, encoding=whole.encoding)
        if answer_ahead:
            brief.answer_ahead = True
            brief.held.CopyFrom(whole.held)
        ending = service_pb2.StepRequest(push=brief).SerializeToString()

        def send(shard: int, wait: Wait) -> None:
            self._streams[shard].send(
                push.plans[shard], push.arrays, ending if shard else b"", wait
            )

        def await_staged(shard: int, wait: Wait) -> None:
            call = self._streams[shard].call
            while shard > 0 and not service_pb2.Update.FromString(call.read(wait)).staged:
                pass  # The release of a slot.

        is_large = sum(plan.size for plan in push.plans) >= LEAST_FOR_THREADS
        calls = {shard: stream.call for shard, stream in enumerate(self._streams)}
        (at_once if is_large else in_turn)(self._connection, calls, wait, send, await_staged)


def _check_all_answer(connection: Connection, wait: Wait) -> None:
    """Raises if a shard is down, so that the others are not sent the same push over and over."""
    calls = {shard: connection.start("GetCluster", shard) for shard in range(connection.shards)}

    def ask(shard: int, wait: Wait) -> None:
        request = service_pb2.GetClusterRequest()
        one_answer(calls[shard], request, service_pb2.GetClusterResponse, wait)
        calls[shard].cancel()

    at_once(connection, calls, wait, ask)


class _Stream(Stream):
    """The Step call to one shard."""

    def send_inline(self, plan: Plan, arrays: Sequence[Array], last: bytes) -> None:
        if plan.cut(FRAME_BYTES)[0].size > _UNANNOUNCED_BYTES:
            self.call.send([self._take_first()])
        super().send_inline(plan, arrays, last)
