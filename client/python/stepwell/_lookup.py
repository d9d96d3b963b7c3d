"""The Lookup calls that a handle keeps from one lookup to the next, up to one to each shard."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stepwell._arrays import Array
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import Error, Timeout
from stepwell._fan import at_once, in_turn
from stepwell._found import AllRows, Answer, ChangedRows, Found
from stepwell._frames import parse_slices
from stepwell._receiver import read_frame
from stepwell._routing import bag_sizes, route
from stepwell._row_frames import BAGS, IDS, MOST_BAG_IDS, RowRun, RowsPlan, Unpacked, unpack_rows
from stepwell._stream import Stream
from stepwell.v1 import service_pb2, tensor_pb2

MOST_IDS = 1 << 22  # In one lookup.
_MOST_REPEATS = 2  # How often shards that answered from an older state are asked again.
# A shard can send this much before it is read, so it is not kept waiting by the others.
_BYTES_AHEAD = 2 << 20
# Shared memory counts against the server's memory limit. So a stream asks for it only after this
# many lookups, or for a lookup of this many bytes.
_LOOKUPS_FOR_MEMORY = 8
_BYTES_FOR_MEMORY = 256 << 10

_RELEASED = service_pb2.LookupRequest(released=True).SerializeToString()
_DIRECT = service_pb2.LookupRequest(direct=True).SerializeToString()


class Lookups:
    """Looks up rows, with retries through a restart. For one thread at a time."""

    def __init__(
        self,
        connection: Connection,
        subject: service_pb2.LookupRequest,
        encoding: service_pb2.Encoding,
    ) -> None:
        """`subject` has the fields of a stream's first message."""
        self._connection = connection
        self._subject = subject
        self._last = {
            False: service_pb2.LookupRequest(last=True, encoding=encoding).SerializeToString(),
            True: service_pb2.LookupRequest(last=True, records=True).SerializeToString(),
        }
        self._pools = connection.shards == 1 and encoding.wire == tensor_pb2.DTYPE_F32
        self._is_direct = connection.shards > 1 and not subject.checkpoint
        self._streams: dict[int, _LookupStream] = {}

    def can_pool(self, ends: Array) -> bool:
        """Whether the server can sum the bags that end at `ends`, to the same bits as a worker."""
        if not self._pools or not len(ends):
            return self._pools
        return bool(ends[-1] <= MOST_BAG_IDS or bag_sizes(ends).max() <= MOST_BAG_IDS)

    def find(
        self,
        ids: Mapping[str, Array],
        widths: Mapping[str, int],
        wait: Wait,
        records: bool = False,
        *,
        ends: Mapping[str, Array] | None = None,
        held: service_pb2.Version | None = None,
    ) -> Found:
        """Looks up rows, and returns them in new arrays.

        Args:
            ids: Contiguous int64s, by table.
            widths: The floats that each table's rows will have.
            wait: The deadline.
            records: Asks for optimizer state and steps too.
            ends: Where each bag ends among the ids, as int64s, for tables that are to have a row
                for each bag, its sum. Only if `can_pool`.
            held: A version at which the caller has these rows. The result may then lack those that
                have not changed since, and has the rest in any order. Not with `ends`.
        """
        runs = []
        for name, wanted in ids.items():
            bags = ends.get(name) if ends else None
            run = RowRun(name, IDS if bags is None else BAGS, wanted.reshape(-1), ends=bags)
            if run.count:
                runs.append(run)
        last = self._last[records]
        if held is None:
            answer: Answer = AllRows(ids, widths, records, runs)
        else:
            answer = ChangedRows(ids, widths, records)
            last += service_pb2.LookupRequest(held=held).SerializeToString()

        def attempt() -> Found:
            # A lookup with too many ids goes to the lead, which refuses it as a lone server would.
            if self._is_direct and sum(len(run.ids) for run in runs) <= MOST_IDS:
                version = self._ask_owners(runs, last + _DIRECT, answer, wait)
                if version is not None:
                    return answer.found(version)
                answer.forget()
            return answer.found(self._ask({0: runs}, last, answer, wait)[0].version)

        return self._connection.retry(wait, attempt)

    def cancel(self) -> None:
        """Ends the calls. The next lookup starts new ones."""
        streams, self._streams = self._streams, {}
        for stream in streams.values():
            stream.close()

    def _ask_owners(
        self, runs: Sequence[RowRun], last: bytes, answer: Answer, wait: Wait
    ) -> service_pb2.Version | None:
        """Asks each shard for its own rows, and returns the version that they all answered from.

        Returns None if they failed or did not agree, and the caller must then ask the lead.
        """
        routed = route(runs, self._connection.shards)
        asked = {shard: own for shard, own in enumerate(routed) if own or shard == 0}
        headers: dict[int, service_pb2.Update.Header] = {}
        state = b""
        for _ in range(1 + _MOST_REPEATS):
            try:
                headers |= self._ask(asked, last + state, answer, wait)
            except Timeout:
                raise
            except Error:  # If the trouble is not a follower's own, the lead will report it.
                self._connection.recover()
                return None
            highest = max(header.state for header in headers.values())
            asked = {shard: routed[shard] for shard in headers if headers[shard].state < highest}
            if not asked:
                return headers[0].version
            state = service_pb2.LookupRequest(state=highest).SerializeToString()
        return None

    def _ask(
        self, runs: Mapping[int, Sequence[RowRun]], last: bytes, answer: Answer, wait: Wait
    ) -> dict[int, service_pb2.Update.Header]:
        """Sends each shard its runs, and reads their rows into `answer`."""
        connection = self._connection
        headers: dict[int, service_pb2.Update.Header] = {}
        size = answer.size // len(runs)

        def send(shard: int, wait: Wait) -> None:
            streams[shard].ask(RowsPlan(runs[shard]), last, size, wait)

        def read(shard: int, wait: Wait) -> None:
            answer.take(shard, runs[shard], streams[shard].read_rows(wait))
            headers[shard] = streams[shard].header

        # The streams are put back only once they have answered, so Ctrl-C cannot leave one half
        # read.
        streams, self._streams = self._streams, {}
        try:
            for shard in runs.keys() - streams.keys():
                call = connection.start("Lookup", shard)
                streams[shard] = _LookupStream(call, self._subject, connection.transport)
            if runs.keys() == {0}:
                send(0, wait)
                read(0, wait)
            else:
                calls = {shard: streams[shard].call for shard in runs}
                (at_once if size > _BYTES_AHEAD else in_turn)(connection, calls, wait, send, read)
        except BaseException:
            for stream in streams.values():
                stream.close()
            raise
        self._streams = streams
        return headers


class _LookupStream(Stream):
    """The Lookup call to one shard."""

    def __init__(self, call: Call, subject: service_pb2.LookupRequest, transport: str) -> None:
        super().__init__(call, subject)
        self.header = service_pb2.Update.Header()  # Of the last answer.
        self._may_ask_for_memory = transport == "auto"
        self._lookups = 0

    def ask(self, plan: RowsPlan, last: bytes, answer_bytes: int, wait: Wait) -> None:
        self._lookups += 1
        if self._may_ask_for_memory and (
            self._lookups >= _LOOKUPS_FOR_MEMORY or plan.size + answer_bytes >= _BYTES_FOR_MEMORY
        ):
            self._may_ask_for_memory, self.wants_memory = False, True
        self.send(plan, (), last, wait)

    def read_rows(self, wait: Wait) -> Iterator[Unpacked]:
        """Yields the answer's slices. The arrays of each are valid only until the next is read."""
        while True:
            data: Any
            if self.slots:  # The message is small, so protobuf may as well parse all of it.
                message = service_pb2.Update.FromString(self.call.read(wait))
                slices: Sequence[tensor_pb2.Slice] = message.slices
                data = message.data
            else:
                frame, at, message = read_frame(self.call, wait)
                slices, at = parse_slices(frame, at)
                data = memoryview(frame)[at:]
            if message.HasField("waiting"):
                wait.reason = message.waiting.reason
            elif message.HasField("header"):
                self.header = message.header
            if is_shared := message.HasField("shared"):
                data = self.slots[message.shared.slot][: message.shared.size]
            yield from unpack_rows(slices, data)
            if message.last:
                return
            if is_shared:
                self.call.send([_RELEASED])
