"""Reads updates: the model's list of tensors, and their values frame by frame."""

import contextlib
import difflib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stepwell._arrays import DTYPES, Array, DType
from stepwell._call import Call, Messages, Wait
from stepwell._connection import Connection
from stepwell._errors import Error, InvalidArgument
from stepwell._fan import LEAST_FOR_THREADS, at_once, in_turn
from stepwell._frames import find_slices, parse_slices
from stepwell.v1 import service_pb2, tensor_pb2

_RELEASED = service_pb2.StepRequest(released=True).SerializeToString()

_Key = tuple[int, int]  # A shard, and the number of a frame in its part of an update.
Received = tuple[bytes, int, service_pb2.Update]  # A frame, where its slices begin, and the rest.

#: Puts the data of a frame where it belongs.
Store = Callable[[memoryview], None]


@dataclass(frozen=True, slots=True)
class Source:
    """A call on which an update comes, and the slots of its shared memory if it has any."""

    call: Messages
    slots: Sequence[Array] = ()
    is_ahead: bool = (
        False  # It sends a part unasked, which may not be the one that the lead claims.
    )

    def claim(self, claim: bytes) -> None:
        """Asks a follower's Step stream for its part of an update."""
        self.call.send([service_pb2.StepRequest(claim=claim).SerializeToString()])

    def open_part(self, claim: bytes, wait: Wait) -> Received:
        """The first frame of the part that answers `claim`."""
        first = read_first_frame(self.call, wait)
        if not self.is_ahead or first[2].header.claim == claim:
            return first
        message = first[2]
        while not message.last:
            if message.HasField("shared"):
                self.call.send([_RELEASED])
            message = read_frame(self.call, wait)[2]
        self.claim(claim)
        return read_first_frame(self.call, wait)


@dataclass(frozen=True, slots=True)
class Followers:
    """How to get the other shards' parts of an update, given the claim in the lead's."""

    connection: Connection
    claim: Callable[[bytes], Sequence[Source]]


@dataclass(frozen=True, slots=True)
class _Layout:
    """What a frame's slices meant the last time."""

    slices: bytes
    store: Store
    tensors: frozenset[int]


class Entry:
    """One tensor of the model's list."""

    __slots__ = ("dtype", "index", "is_param", "shape", "size", "spec")

    def __init__(self, index: int, spec: tensor_pb2.Tensor) -> None:
        self.index = index
        self.spec = spec
        self.shape = tuple(spec.shape)
        self.size = math.prod(self.shape)
        self.dtype = DTYPES[spec.dtype]
        self.is_param = spec.role == tensor_pb2.ROLE_PARAMETER

    def part(self, shard: int) -> range:
        """The elements that a shard holds."""
        return range(*self.spec.cuts[shard : shard + 2] or [self.size])


@dataclass(frozen=True, slots=True)
class Arrival:
    """Elements of one tensor, from `start` on, which lie at `offset` in a frame's data."""

    entry: Entry
    start: int
    count: int
    dtype: DType
    offset: int


class Receiver(ABC):
    """A subclass says where the values go. For one thread at a time."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # In the server's order. A new list whenever it changes.
        self.by_name: dict[str, Entry] = {}  # Parameters and buffers.
        self.tables: dict[str, Entry] = {}
        self.header = service_pb2.Update.Header()  # Of the last complete update.
        #: The names of tables that were dropped. Others may have those names now.
        self.dropped: set[str] = set()
        self._size = 0  # Of all the values, in bytes.
        self._whole = False
        #: Whether to hold an update's frames until all have come, so that a failure tears none.
        self.stages = False
        self._staged: list[tuple[_Key, bytes, int]] = []
        #: The positions of the tensors that a provisional update wrote to before it was cut short.
        #: They may have the values of a step that has been lost, until they are pulled again.
        self.uncommitted: set[int] = set()
        self._is_provisional = False
        # For each frame of the last update.
        self._layouts: dict[_Key, _Layout] = {}
        self._shared_layouts: dict[_Key, _Layout] = {}

    @property
    def held(self) -> service_pb2.Version | None:
        """What to tell the server that this client has."""
        return self.header.version if self._whole else None

    def table(self, name: str) -> Entry:
        entry = self.tables.get(name) if isinstance(name, str) else None
        if entry is None:
            self.check_not_dropped(name)
            close = difflib.get_close_matches(str(name), self.tables, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {list(self.tables)}"
            raise InvalidArgument(f"the model has no table {name!r}; {hint}")
        return entry

    def has_dropped(self, table: str) -> bool:
        return isinstance(table, str) and table in self.dropped

    def check_not_dropped(self, name: str) -> None:
        """For a name that the model does not have."""
        if self.has_dropped(name):
            raise InvalidArgument(f"table {name!r} has been dropped; leave it out, or add it again")

    def receive(self, lead: Source, wait: Wait, followers: Followers | None = None) -> None:
        """Reads one update. Unless it `stages`, a failure may leave a mix of two steps."""
        self._staged = []
        first = read_first_frame(lead.call, wait)
        header = first[2].header
        if header.tensors or header.version.tensors < len(self.entries):
            self._learn(header)
        self._is_provisional = header.provisional
        self._begin(header)
        if followers is None:
            self._read_part(0, lead, first, wait)
        else:
            sources = [lead, *followers.claim(header.claim)]

            def read(shard: int, wait: Wait) -> None:
                source = sources[shard]
                start = first if shard == 0 else source.open_part(header.claim, wait)
                self._read_part(shard, source, start, wait)

            fan = at_once if self._size >= LEAST_FOR_THREADS else in_turn
            fan(followers.connection, dict(enumerate(s.call for s in sources)), wait, read)
        try:
            self._complete(header)
        except (KeyboardInterrupt, SystemExit):
            self._complete(header)
            raise

    def _complete(self, header: service_pb2.Update.Header) -> None:
        while self._staged:
            self._copy(*self._staged[-1])
            self._staged.pop()
        self.header = header
        self._whole = True
        self.uncommitted.clear()

    @abstractmethod
    def is_uncommitted(self, array: Array) -> bool:
        """Whether `array` may share memory with a tensor that is in `uncommitted`."""

    @abstractmethod
    def _relist(self) -> None:
        """Called when `entries` has changed. Those that are as they were are the same objects."""

    @abstractmethod
    def _plan(self, arrivals: Sequence[Arrival]) -> Store:
        """The result serves every frame with the same slices, until `_forget_plans`."""

    def _begin(self, header: service_pb2.Update.Header) -> None:  # noqa: B027
        """Called before an update's values are stored."""

    def _forget_plans(self) -> None:
        self._layouts.clear()
        self._shared_layouts.clear()

    def _read_part(self, shard: int, source: Source, first: Received, wait: Wait) -> None:
        frame, at, message = first
        for number in itertools.count():
            if source.slots and message.HasField("shared"):
                data = source.slots[message.shared.slot][: message.shared.size]
                self._copy_shared((shard, number), frame, at, data)
                if not message.last:
                    source.call.send([_RELEASED])
            elif self.stages:
                self._staged.append(((shard, number), frame, at))
            else:
                self._copy((shard, number), frame, at)
            if message.last:
                return
            frame, at, message = read_frame(source.call, wait)

    def _learn(self, header: service_pb2.Update.Header) -> None:
        if header.version.generation != self.header.version.generation:
            self._whole = False
        old = self.entries
        self.entries = old[: header.first_tensor]
        for index, spec in enumerate(header.tensors, header.first_tensor):
            unchanged = index < len(old) and old[index].spec == spec
            self.entries.append(old[index] if unchanged else Entry(index, spec))

        dense = (tensor_pb2.ROLE_PARAMETER, tensor_pb2.ROLE_BUFFER)
        present = [entry for entry in self.entries if not entry.spec.removed]
        self.by_name = {e.spec.name: e for e in present if e.spec.role in dense}
        self.tables = {e.spec.name: e for e in present if e.spec.role == tensor_pb2.ROLE_TABLE}
        self.dropped = {e.spec.former_name for e in self.entries if e.spec.former_name}
        self._size = sum(entry.size * entry.dtype.itemsize for entry in present)
        self._forget_plans()
        self._relist()

    def _copy(self, key: _Key, frame: bytes, at: int) -> None:
        layout = self._layouts.get(key)
        if layout is None or not layout.slices or not frame.startswith(layout.slices, at):
            slices, data = parse_slices(frame, at)
            layout = self._layouts[key] = self._lay_out(frame[at:data], slices, len(frame) - data)
        self._store(layout, memoryview(frame)[at + len(layout.slices) :])

    def _copy_shared(self, key: _Key, frame: bytes, at: int, data: Array) -> None:
        layout = self._shared_layouts.get(key)
        if layout is None or layout.slices != frame[at:]:
            slices = parse_slices(frame, at)[0]
            layout = self._shared_layouts[key] = self._lay_out(frame[at:], slices, len(data))
        self._store(layout, data.data)

    def _lay_out(self, serialized: bytes, slices: Sequence[tensor_pb2.Slice], size: int) -> _Layout:
        store = self._plan(list(self._arrivals(slices, size)))
        return _Layout(serialized, store, frozenset(part.index for part in slices))

    def _store(self, layout: _Layout, data: memoryview) -> None:
        if self._is_provisional:
            self.uncommitted |= layout.tensors
        layout.store(data)

    def _arrivals(self, slices: Sequence[tensor_pb2.Slice], data_bytes: int) -> Iterator[Arrival]:
        offset = 0
        for part in slices:
            if part.index >= len(self.entries) or part.dtype not in DTYPES:
                raise Error("the server sent values of a tensor or type that it has not described")
            entry, dtype = self.entries[part.index], DTYPES[part.dtype]
            if part.offset + part.count > entry.size:
                raise Error(f"the server sent too many values of {entry.spec.name!r}")
            yield Arrival(entry, part.offset, part.count, dtype, offset)
            offset += part.count * dtype.itemsize
        if offset != data_bytes:
            raise Error("the server sent a frame whose slices do not match its data")


class Listing(Receiver):
    """Takes the model's list of tensors, and no values."""

    def is_uncommitted(self, array: Array) -> bool:
        return False

    def _relist(self) -> None:
        pass

    def _plan(self, arrivals: Sequence[Arrival]) -> Store:
        return lambda data: None


def claim_parts(
    connection: Connection,
    request: service_pb2.PullRequest,
    claim: bytes,
    calls: contextlib.ExitStack,
) -> list[Call]:
    """Pulls each follower's part of the lead's answer to `request`. `calls` will cancel them."""
    model = request.model or request.session.model
    part = service_pb2.PullRequest(model=model, claim=claim, encoding=request.encoding)
    followers = []
    for shard in range(1, connection.shards):
        call = connection.start("Pull", shard)
        calls.callback(call.cancel)
        call.send([part.SerializeToString()])
        call.end()
        followers.append(call)
    return followers


def read_first_frame(call: Messages, wait: Wait) -> Received:
    """Passes over the messages that may come before an update."""
    while True:
        first = read_frame(call, wait)
        message = first[2]
        if message.HasField("waiting"):
            wait.reason = message.waiting.reason
        elif not message.released:
            return first


def read_frame(call: Messages, wait: Wait) -> Received:
    frame = call.read(wait)
    at = find_slices(frame)
    return frame, at, service_pb2.Update.FromString(frame[:at])
