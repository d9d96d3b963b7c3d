"""A handle's own copy of a model, which updates refresh in place."""

import difflib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell._arrays import DTYPES, Array, DType, assign
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import Error, InvalidArgument
from stepwell._fan import on_each_shard
from stepwell._frames import find_slices, parse_slices
from stepwell.v1 import service_pb2, tensor_pb2

_RELEASED = service_pb2.StepRequest(released=True).SerializeToString()

_Key = tuple[int, int]  # A shard, and the number of a frame in its part of an update.
_Received = tuple[bytes, int, service_pb2.Update]  # A frame, where its slices begin, and the rest.


@dataclass(frozen=True, slots=True)
class Source:
    """A call on which an update comes, and the slots of its shared memory if it has any."""

    call: Call
    slots: Sequence[Array] = ()


@dataclass(frozen=True, slots=True)
class Followers:
    """How to get the other shards' parts of an update, given the claim in the lead's."""

    connection: Connection
    claim: Callable[[bytes], Sequence[Source]]


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor of a replica. Its elements lie in `block`, from `start` on."""

    index: int
    spec: tensor_pb2.Tensor
    array: Array
    view: Array  # Of `array`, read-only.
    block: Array
    start: int

    @property
    def is_param(self) -> bool:
        return self.spec.role == tensor_pb2.ROLE_PARAMETER

    def part(self, shard: int) -> range:
        """The elements that a shard holds."""
        return range(*self.spec.cuts[shard : shard + 2] or [self.array.size])


@dataclass(slots=True)
class _Run:
    """Elements that are consecutive both in a frame and in a block, and so take one copy."""

    block: Array
    start: int
    count: int
    dtype: DType
    offset: int  # In the frame's data.


class Replica:
    """For one thread at a time."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # In the server's order.
        self.by_name: dict[str, Entry] = {}  # Parameters and buffers.
        self.tables: dict[str, Entry] = {}
        self.params: dict[str, Array] = {}  # Read-only views.
        self.buffers: dict[str, Array] = {}
        self.header = service_pb2.Update.Header()  # Of the last complete update.
        self._whole = False
        # For each frame of the last update: the bytes of its slices, and the copies they meant.
        self._layouts: dict[_Key, tuple[bytes, list[_Run]]] = {}
        self._shared_layouts: dict[_Key, tuple[bytes, list[_Run]]] = {}

    @property
    def held(self) -> service_pb2.Version | None:
        """What to tell the server that this replica has."""
        return self.header.version if self._whole else None

    def table(self, name: str) -> Entry:
        entry = self.tables.get(name) if isinstance(name, str) else None
        if entry is None:
            close = difflib.get_close_matches(str(name), self.tables, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {list(self.tables)}"
            raise InvalidArgument(f"the model has no table {name!r}; {hint}")
        return entry

    def receive(self, lead: Source, wait: Wait, followers: Followers | None = None) -> None:
        """Reads one update. After a failure the arrays may mix two steps, until one succeeds."""
        while True:
            first = _read_frame(lead.call, wait)
            message = first[2]
            if message.HasField("waiting"):
                wait.reason = message.waiting.reason
            elif not message.released:
                break
        header = message.header
        if header.tensors or header.version.tensors < len(self.entries):
            self._learn(header)
        if followers is None:
            self._read_part(0, lead, first, wait)
        else:
            sources = [lead, *followers.claim(header.claim)]

            def read(shard: int, wait: Wait) -> None:
                source = sources[shard]
                start = first if shard == 0 else _read_frame(source.call, wait)
                self._read_part(shard, source, start, wait)

            on_each_shard(followers.connection, [source.call for source in sources], wait, read)
        self.header = header
        self._whole = True

    def _read_part(self, shard: int, source: Source, first: _Received, wait: Wait) -> None:
        frame, at, message = first
        for number in itertools.count():
            if source.slots and message.HasField("shared"):
                data = source.slots[message.shared.slot][: message.shared.size]
                self._copy_shared((shard, number), frame, at, data)
                if not message.last:
                    source.call.send([_RELEASED])
            else:
                self._copy((shard, number), frame, at)
            if message.last:
                return
            frame, at, message = _read_frame(source.call, wait)

    def _learn(self, header: service_pb2.Update.Header) -> None:
        """Makes room for the tensors that `header` lists, keeping the arrays that still fit."""
        if header.version.generation != self.header.version.generation:
            self._whole = False
        kept = header.first_tensor
        for old, spec in zip(self.entries[kept:], header.tensors, strict=False):
            if old.spec != spec:
                break
            kept += 1
        self._layouts.clear()
        self._shared_layouts.clear()
        del self.entries[kept:]
        self._allocate(header.tensors[kept - header.first_tensor :])

        dense = (tensor_pb2.ROLE_PARAMETER, tensor_pb2.ROLE_BUFFER)
        self.by_name = {e.spec.name: e for e in self.entries if e.spec.role in dense}
        self.tables = {e.spec.name: e for e in self.entries if e.spec.role == tensor_pb2.ROLE_TABLE}
        for views, is_param in ((self.params, True), (self.buffers, False)):
            views.clear()
            views.update({n: e.view for n, e in self.by_name.items() if e.is_param == is_param})

    def _allocate(self, specs: Sequence[tensor_pb2.Tensor]) -> None:
        """Lays tensors out back to back, as frames do, in one block for each type."""
        totals = dict.fromkeys((spec.dtype for spec in specs), 0)
        starts = []
        for spec in specs:
            starts.append(totals[spec.dtype])
            totals[spec.dtype] += math.prod(spec.shape)
        blocks = {code: np.zeros(total, DTYPES[code]) for code, total in totals.items()}
        for spec, start in zip(specs, starts, strict=True):
            block = blocks[spec.dtype]
            array = block[start : start + math.prod(spec.shape)].reshape(spec.shape)
            self.entries.append(
                Entry(len(self.entries), spec, array, _read_only(array), block, start)
            )

    def _copy(self, key: _Key, frame: bytes, at: int) -> None:
        layout = self._layouts.get(key)
        if layout is None or not layout[0] or not frame.startswith(layout[0], at):
            slices, data = parse_slices(frame, at)
            layout = self._layouts[key] = frame[at:data], self._runs(slices, len(frame) - data)
        _copy_runs(layout[1], frame, at + len(layout[0]))

    def _copy_shared(self, key: _Key, frame: bytes, at: int, data: Array) -> None:
        layout = self._shared_layouts.get(key)
        if layout is None or layout[0] != frame[at:]:
            runs = self._runs(parse_slices(frame, at)[0], len(data))
            layout = self._shared_layouts[key] = frame[at:], runs
        _copy_runs(layout[1], data, 0)

    def _runs(self, slices: Sequence[tensor_pb2.Slice], data_bytes: int) -> list[_Run]:
        runs: list[_Run] = []
        offset = 0
        for part in slices:
            if part.index >= len(self.entries) or part.dtype not in DTYPES:
                raise Error("the server sent values of a tensor or type that it has not described")
            entry, dtype = self.entries[part.index], DTYPES[part.dtype]
            if part.offset + part.count > entry.array.size:
                raise Error(f"the server sent too many values of {entry.spec.name!r}")
            start = entry.start + part.offset
            last = runs[-1] if runs else None
            if (
                last
                and last.block is entry.block
                and (last.start + last.count, last.dtype) == (start, dtype)
            ):
                last.count += part.count
            else:
                runs.append(_Run(entry.block, start, part.count, dtype, offset))
            offset += part.count * dtype.itemsize
        if offset != data_bytes:
            raise Error("the server sent a frame whose slices do not match its data")
        return runs


def _read_frame(call: Call, wait: Wait) -> _Received:
    frame = call.read(wait)
    at = find_slices(frame)
    return frame, at, service_pb2.Update.FromString(frame[:at])


def _copy_runs(runs: Sequence[_Run], source: bytes | Array, start: int) -> None:
    for run in runs:
        values = np.frombuffer(source, run.dtype, run.count, start + run.offset)
        assign(run.block[run.start : run.start + run.count], values)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
