"""Reads updates: the model's list of tensors, and their values frame by frame."""

import contextlib
import difflib
import functools
import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from stepwell._arrays import DTYPES, Array, DType
from stepwell._call import Call, Messages, Wait
from stepwell._connection import Connection
from stepwell._deltas import Delta
from stepwell._errors import Error, InvalidArgument
from stepwell._fan import LEAST_FOR_THREADS, at_once, in_turn
from stepwell._frames import find_slices, parse_slices
from stepwell._published_types import BITS_TYPES
from stepwell.v1 import service_pb2, tensor_pb2

_RELEASED = service_pb2.StepRequest(released=True).SerializeToString()

_SLICE_TYPES = DTYPES | BITS_TYPES

_Key = tuple[int, int]  # A shard, and the number of a frame in its part of an update.
Received = tuple[bytes, int, service_pb2.Update]  # A frame, where its slices begin, and the rest.

T = TypeVar("T")

# Is given a frame, where its slices begin, and its data if that is in shared memory.
_Take = Callable[[_Key, bytes, int, Array | None], None]

#: Puts the data of a frame where it belongs.
Store = Callable[[memoryview], None]


@dataclass(frozen=True, slots=True)
class Source:
    """A call on which an update comes, and the slots of its shared memory if it has any."""

    call: Messages
    slots: Sequence[Array] = ()
    #: The follower sends its part unasked, so that part may not match the claim in the lead's.
    is_ahead: bool = False

    def claim(self, claim: bytes) -> None:
        """Asks a follower's Step stream for its part of an update."""
        self.call.send([service_pb2.StepRequest(claim=claim).SerializeToString()])

    def open_part(self, claim: bytes, wait: Wait) -> Received:
        """Returns the first frame of the part that answers `claim`, discarding any other part."""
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
    """The parsed slices of a frame, which serve again if the next update has the same ones."""

    slices: bytes
    store: Store  # Stores the slices that are not deltas.
    deltas: Sequence["Arrival"]
    tensors: frozenset[int]


class Entry:
    """One tensor of the model's list."""

    __slots__ = ("dtype", "index", "is_param", "is_published", "shape", "size", "spec")

    def __init__(self, index: int, spec: tensor_pb2.Tensor) -> None:
        self.index = index
        self.spec = spec
        self.shape = tuple(spec.shape)
        self.size = math.prod(self.shape)
        #: For a published tensor, the unsigned integers that hold its bits.
        self.dtype = _SLICE_TYPES[spec.dtype]
        self.is_published = spec.role == tensor_pb2.ROLE_PUBLISHED
        self.is_param = spec.role == tensor_pb2.ROLE_PARAMETER

    def part(self, shard: int) -> range:
        """The elements that `shard` holds."""
        return range(*self.spec.cuts[shard : shard + 2] or [self.size])


@dataclass(frozen=True, slots=True)
class Arrival:
    """Elements of one tensor, from `start` on, which lie at `offset` in a frame's data."""

    entry: Entry
    start: int
    count: int
    dtype: DType  # For a published tensor, always the entry's.
    offset: int
    encoded_bytes: int = 0  # Set for a delta.


@dataclass(slots=True)
class Fetched:
    """An update that has all come, and has not been stored. See `Receiver.fetch`."""

    header: service_pb2.Update.Header
    entries: list[Entry]  # The model's list of tensors after the update.
    #: The positions of the tensors whose deltas fail their checksums. If there are any, the update
    #: cannot be applied.
    mismatched: set[int] = field(default_factory=set)
    # The writes that apply the update. Repeating one does no harm.
    stores: list[Callable[[], None]] = field(default_factory=list)


class Receiver(ABC):
    """Reads updates, and has a subclass store their values. For one thread at a time."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # In the server's order. A new list whenever it changes.
        self.by_name: dict[str, Entry] = {}  # Parameters, buffers and published tensors.
        self.tables: dict[str, Entry] = {}
        self.header = service_pb2.Update.Header()  # Of the last complete update.
        #: The names of tables that were dropped. Others may have those names now.
        self.dropped: set[str] = set()
        self._size = 0  # Of all the values, in bytes.
        self._whole = False
        #: Whether a pull holds an update until all has come, so that a failure tears none.
        self.stages = False
        self._staged: list[Callable[[], None]] = []
        #: The positions of the tensors that `receive` left behind, since a delta failed its
        #: checksum. `pull_into` gets them whole.
        self.mismatched: set[int] = set()
        #: The bytes that followed the last update's first frame, and the seconds that they took.
        #: The bytes are 0 if there were deltas, since decoding those would make the link seem slow.
        self.last_transfer = 0, 0.0
        self._had_deltas = False
        #: The positions of the tensors that a provisional update wrote to before it was cut short.
        #: They may have the values of a step that has been lost, until they are pulled again.
        self.uncommitted: set[int] = set()
        self._is_provisional = False
        # For each frame of the last update.
        self._layouts: dict[_Key, _Layout] = {}
        self._shared_layouts: dict[_Key, _Layout] = {}

    @property
    def held(self) -> service_pb2.Version | None:
        """The version to report to the server, or None if this receiver holds no whole version."""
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
        """Raises if `name`, which the model does not have, was that of a dropped table."""
        if self.has_dropped(name):
            raise InvalidArgument(f"table {name!r} has been dropped; leave it out, or add it again")

    def receive(self, lead: Source, wait: Wait, followers: Followers | None = None) -> set[int]:
        """Stores one update as it comes, so a failure may leave a mix of two steps.

        Returns the positions of the tensors whose deltas failed, which it adds to `mismatched`.
        """
        first = read_first_frame(lead.call, wait)
        header = first[2].header
        self._start(header, self._list_after(header))
        failed: set[int] = set()

        def take(key: _Key, frame: bytes, at: int, shared: Array | None) -> None:
            layout, data = self._layout_of(key, frame, at, shared)
            if self._is_provisional:
                self.uncommitted |= layout.tensors
            layout.store(data)
            for arrival in layout.deltas:
                if not self._wants(arrival.entry):
                    continue
                if result := self._result_of(arrival, data):
                    self._put(arrival, result[1])
                else:
                    failed.add(arrival.entry.index)

        self._read_parts(lead, first, wait, followers, take)
        self.mismatched |= failed
        _despite_ctrl_c(self._complete, header)
        return failed

    def fetch(self, lead: Source, wait: Wait, followers: Followers | None = None) -> Fetched:
        """Reads one update of a Pull call, and changes neither the values nor the list.

        It reads the values to check each delta's result, and keeps only the elements that change.
        """
        first = read_first_frame(lead.call, wait)
        fetched = Fetched(first[2].header, self._list_after(first[2].header))
        self._read_parts(lead, first, wait, followers, functools.partial(self._stage, fetched))
        return fetched

    def apply(self, fetched: Fetched) -> None:
        """Stores the result of the latest `fetch`, which must have nothing `mismatched`.

        It needs no server, and finishes even if Ctrl-C comes.
        """
        assert not fetched.mismatched
        _despite_ctrl_c(self._apply, fetched)

    def _apply(self, fetched: Fetched) -> None:
        self._start(fetched.header, fetched.entries)
        self._staged = fetched.stores
        self._complete(fetched.header)
        self.mismatched.clear()

    def _complete(self, header: service_pb2.Update.Header) -> None:
        while self._staged:
            self._staged[-1]()
            self._staged.pop()
        self.header = header
        self._whole = True
        self.uncommitted.clear()

    @abstractmethod
    def is_uncommitted(self, array: Array) -> bool:
        """Whether `array` may share memory with a tensor that is in `uncommitted`."""

    @abstractmethod
    def _relist(self) -> None:
        """Called when `entries` has changed. Unchanged entries are still the same objects."""

    @abstractmethod
    def _plan(self, arrivals: Sequence[Arrival]) -> Store:
        """Returns a function that stores `arrivals` from a frame's data.

        It is used again for every frame with the same slices, until `_forget_plans` is called.
        """

    def _begin(self, header: service_pb2.Update.Header) -> None:  # noqa: B027
        """Called before an update's values are stored."""

    def _wants(self, entry: Entry) -> bool:
        """Whether this receiver keeps that tensor's values. If not, its deltas are skipped."""
        return True

    def _held_bits(self, arrival: Arrival) -> Array | None:
        """A new flat array of the elements that a delta covers, as `arrival.dtype` encodes them.

        It has the unsigned type of that width. None if they are not held as they were sent, which
        counts as a failed checksum. Several shards' threads may call it at once.
        """
        return None

    def _patch(self, arrival: Arrival, positions: Array, bits: Array) -> None:
        """For `apply`: sets some elements, counted from `arrival.start`, to `bits`.

        This rewrites all that the delta covers, through `_plan`. A subclass may be quicker.
        """
        if (elements := self._held_bits(arrival)) is not None:
            elements[positions] = bits
            self._put(arrival, elements)

    def _put(self, arrival: Arrival, elements: Array) -> None:
        """Stores all that a delta covers, as if it had come in a plain slice."""
        self._plan([replace(arrival, offset=0, encoded_bytes=0)])(elements.view(np.uint8).data)

    def _forget_plans(self) -> None:
        self._layouts.clear()
        self._shared_layouts.clear()

    def _list_after(self, header: service_pb2.Update.Header) -> list[Entry]:
        """The model's list of tensors after an update.

        It is `entries` itself if nothing changes.
        """
        old = self.entries
        if not header.tensors and header.version.tensors >= len(old):
            return old
        entries = old[: header.first_tensor]
        for index, spec in enumerate(header.tensors, header.first_tensor):
            unchanged = index < len(old) and old[index].spec == spec
            entries.append(old[index] if unchanged else Entry(index, spec))
        return entries

    def _start(self, header: service_pb2.Update.Header, entries: list[Entry]) -> None:
        self._staged = []
        if entries is not self.entries:
            self._learn(header, entries)
        self._is_provisional = header.provisional
        self._begin(header)

    def _learn(self, header: service_pb2.Update.Header, entries: list[Entry]) -> None:
        if header.version.generation != self.header.version.generation:
            self._whole = False
        # A copy, so that `apply` comes here again if Ctrl-C interrupts this method.
        self.entries = entries.copy()
        dense = (tensor_pb2.ROLE_PARAMETER, tensor_pb2.ROLE_BUFFER, tensor_pb2.ROLE_PUBLISHED)
        present = [entry for entry in entries if not entry.spec.removed]
        self.by_name = {e.spec.name: e for e in present if e.spec.role in dense}
        self.tables = {e.spec.name: e for e in present if e.spec.role == tensor_pb2.ROLE_TABLE}
        self.dropped = {e.spec.former_name for e in entries if e.spec.former_name}
        self._size = sum(entry.size * entry.dtype.itemsize for entry in present)
        self._forget_plans()
        self._relist()

    def _read_parts(
        self, lead: Source, first: Received, wait: Wait, followers: Followers | None, take: _Take
    ) -> None:
        self._had_deltas = False
        start = time.monotonic()
        if followers is None:
            size = self._read_part(0, lead, first, wait, take)
        else:
            claim = first[2].header.claim
            sources = [lead, *followers.claim(claim)]
            sizes = []

            def read(shard: int, wait: Wait) -> None:
                source = sources[shard]
                opening = first if shard == 0 else source.open_part(claim, wait)
                sizes.append(self._read_part(shard, source, opening, wait, take))

            # `fetch` leaves `_size` as it was, so an update of several frames counts as large too.
            is_large = self._size >= LEAST_FOR_THREADS or not first[2].last
            fan = at_once if is_large else in_turn
            fan(followers.connection, dict(enumerate(s.call for s in sources)), wait, read)
            size = sum(sizes)
        size = 0 if self._had_deltas else size - len(first[0])
        self.last_transfer = size, time.monotonic() - start

    def _read_part(
        self, shard: int, source: Source, first: Received, wait: Wait, take: _Take
    ) -> int:
        """Gives `take` each frame of one shard's part, and returns the bytes of those messages."""
        frame, at, message = first
        size = 0
        for number in itertools.count():
            size += len(frame)
            if source.slots and message.HasField("shared"):
                data = source.slots[message.shared.slot][: message.shared.size]
                take((shard, number), frame, at, data)
                if not message.last:
                    source.call.send([_RELEASED])
            else:
                take((shard, number), frame, at, None)
            if message.last:
                break
            frame, at, message = read_frame(source.call, wait)
        return size

    def _stage(self, fetched: Fetched, key: _Key, frame: bytes, at: int, _: Array | None) -> None:
        def store() -> None:
            layout, data = self._layout_of(key, frame, at)
            layout.store(data)

        known = self._layouts.get(key) if fetched.entries is self.entries else None
        if known and known.slices and not known.deltas and frame.startswith(known.slices, at):
            fetched.stores.append(store)
            return
        slices, start = parse_slices(frame, at)
        arrivals = list(arrivals_in(fetched.entries, slices, len(frame) - start))
        if not all(arrival.encoded_bytes for arrival in arrivals):
            fetched.stores.append(store)
        for arrival in arrivals:
            if arrival.encoded_bytes:
                self._stage_delta(fetched, arrival, memoryview(frame)[start:])

    def _stage_delta(self, fetched: Fetched, arrival: Arrival, data: memoryview) -> None:
        entry = arrival.entry
        is_known = entry.index < len(self.entries) and self.entries[entry.index] is entry
        if is_known and not self._wants(entry):
            return
        if not (result := is_known and self._result_of(arrival, data)):
            fetched.mismatched.add(entry.index)
            return
        positions, elements = result
        if len(positions) * (4 + elements.itemsize) >= elements.nbytes:
            fetched.stores.append(functools.partial(self._put, arrival, elements))
        else:
            changes = positions.astype(np.int32), elements.take(positions)
            fetched.stores.append(functools.partial(self._patch, arrival, *changes))

    def _result_of(self, arrival: Arrival, data: memoryview) -> tuple[Array, Array] | None:
        """The positions that a delta changes, and all its new elements. None if it fails."""
        self._had_deltas = True
        encoded = data[arrival.offset : arrival.offset + arrival.encoded_bytes]
        delta = Delta.parse(encoded, arrival.dtype.itemsize, arrival.count)
        elements = self._held_bits(arrival)
        if elements is None or not delta.apply(elements):
            return None
        return delta.positions, elements

    def _layout_of(
        self, key: _Key, frame: bytes, at: int, shared: Array | None = None
    ) -> tuple[_Layout, memoryview]:
        """Returns a frame's layout and its data, which may be in `shared` memory."""
        if shared is not None:
            layout = self._shared_layouts.get(key)
            if layout is None or layout.slices != frame[at:]:
                slices = parse_slices(frame, at)[0]
                layout = self._shared_layouts[key] = self._lay_out(frame[at:], slices, len(shared))
            return layout, shared.data
        layout = self._layouts.get(key)
        if layout is None or not layout.slices or not frame.startswith(layout.slices, at):
            slices, data = parse_slices(frame, at)
            layout = self._layouts[key] = self._lay_out(frame[at:data], slices, len(frame) - data)
        return layout, memoryview(frame)[at + len(layout.slices) :]

    def _lay_out(self, serialized: bytes, slices: Sequence[tensor_pb2.Slice], size: int) -> _Layout:
        arrivals = list(arrivals_in(self.entries, slices, size))
        store = self._plan([arrival for arrival in arrivals if not arrival.encoded_bytes])
        deltas = [arrival for arrival in arrivals if arrival.encoded_bytes]
        return _Layout(serialized, store, deltas, frozenset(part.index for part in slices))


def _despite_ctrl_c(work: Callable[[T], None], argument: T) -> None:
    """Starts `work` again if it is interrupted, and then lets the interruption through."""
    try:
        work(argument)
    except (KeyboardInterrupt, SystemExit):
        work(argument)
        raise


def arrivals_in(
    entries: Sequence[Entry], slices: Sequence[tensor_pb2.Slice], data_bytes: int
) -> Iterator[Arrival]:
    offset = 0
    for part in slices:
        entry = entries[part.index] if part.index < len(entries) else None
        dtype = (BITS_TYPES if entry and entry.is_published else DTYPES).get(part.dtype)
        if entry is None or dtype is None or (entry.is_published and dtype != entry.dtype):
            raise Error("the server sent values of a tensor or type that it has not described")
        if part.offset + part.count > entry.size:
            raise Error(f"the server sent too many values of {entry.spec.name!r}")
        yield Arrival(entry, part.offset, part.count, dtype, offset, part.encoded_bytes)
        offset += part.encoded_bytes or part.count * dtype.itemsize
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
    """Reads an update's first frame, skipping notices of waiting and of released slots."""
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
