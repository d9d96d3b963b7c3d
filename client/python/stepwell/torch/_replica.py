"""Receives updates straight into a module's tensors, so that a worker holds the model once."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stepwell._arrays import F32, Array
from stepwell._receiver import Arrival, Entry, Receiver, Store
from stepwell._replica import bits_as_sent
from stepwell.torch._host import Target
from stepwell.v1 import service_pb2, tensor_pb2

# From this size on a copy goes through NumPy, which lets the threads of other shards run meanwhile.
_LARGE_BYTES = 64 << 10


class TensorReplica(Receiver):
    """Writes each tensor's values to its `Target`, and drops those of tensors that have none."""

    def __init__(self, on_relist: Callable[[], None] | None = None) -> None:
        """`on_relist` is a method that calls `aim` when the model's list of tensors has changed."""
        super().__init__()
        self._on_relist = on_relist and weakref.WeakMethod(on_relist)
        self._targets: Mapping[int, Target] = {}
        self._gathering: set[Target] = set()
        #: The positions of the tensors that have been written to. The owner empties it.
        self.written: set[int] = set()
        #: The model's attachments, and whether they have changed. The owner resets that.
        self.attachments: dict[str, tensor_pb2.Attachment] = {}
        self.attachments_changed = False
        #: By table, the ids of the rows that steps have changed; None if any may have. The owner
        #: empties it.
        self.touched: dict[int, list[bytes]] | None = None
        #: With `stages`, it is called when an update that changes something has all come, before
        #: any of that is stored.
        self.before_storing: Callable[[], None] | None = None

    def aim(self, targets: Mapping[int, Target]) -> None:
        """Sets the targets, by position in the model's list."""
        self._targets = targets
        self._gathering = set()
        self._forget_plans()

    def fork(self, targets: Mapping[int, Target]) -> "TensorReplica":
        """A replica that claims to hold what this one does, and has other targets."""
        other = TensorReplica()
        other.entries, other.header, other._whole = self.entries, self.header, self._whole
        other.aim(targets)
        return other

    def is_uncommitted(self, array: Array) -> bool:
        written = self.uncommitted & self._targets.keys()
        memories = (self._targets[index].memory(array.dtype) for index in written)
        return any(each is not None and np.may_share_memory(array, each) for each in memories)

    def _relist(self) -> None:
        if self._on_relist and (on_relist := self._on_relist()):
            on_relist()

    def _begin(self, header: service_pb2.Update.Header) -> None:
        for target in self._gathering:
            target.restart()
        if self.touched is not None and header.version.step != self.header.version.step:
            for rows in header.touched.tables:
                self.touched.setdefault(rows.table, []).append(rows.ids)
            self.touched = self.touched if header.HasField("touched") else None
        if header.all_attachments:
            self.attachments = {}
        if header.all_attachments or header.attachments:
            self.attachments |= {spec.name: _own_copy(spec) for spec in header.attachments}
            self.attachments_changed = True

    def _complete(self, header: service_pb2.Update.Header) -> None:
        if self.before_storing and header.version != self.header.version:
            self.before_storing()
        super()._complete(header)

    def _wants(self, entry: Entry) -> bool:
        return entry.index in self._targets

    def _held_bits(self, arrival: Arrival) -> Array | None:
        """Only a contiguous target on the host takes deltas."""
        for dtype in (arrival.dtype, F32):
            if (memory := self._targets[arrival.entry.index].memory(dtype)) is not None:
                held = memory.view(dtype)[arrival.start : arrival.start + arrival.count]
                return bits_as_sent(held, arrival.dtype)
        return None

    def _plan(self, arrivals: Sequence[Arrival]) -> Store:
        copies: list[tuple[Any, slice]] = []
        conversions: list[tuple[Target, Arrival]] = []
        for arrival in arrivals:
            if (target := self._targets.get(arrival.entry.index)) is None:
                continue
            if (memory := target.memory(arrival.dtype)) is None:
                conversions.append((target, arrival))
                self._gathering.add(target)
                continue
            start, size = (n * arrival.dtype.itemsize for n in (arrival.start, arrival.count))
            part = memory[start : start + size]
            source = slice(arrival.offset, arrival.offset + size)
            copies.append((part if size >= _LARGE_BYTES else part.data, source))
        positions = {arrival.entry.index for arrival in arrivals} & self._targets.keys()
        written = self.written

        def store(data: memoryview) -> None:
            written.update(positions)
            for part, source in copies:
                part[:] = data[source]
            for target, each in conversions:
                target.write(each.start, np.frombuffer(data, each.dtype, each.count, each.offset))

        return store


def _own_copy(spec: tensor_pb2.Attachment) -> tensor_pb2.Attachment:
    """Copies `spec`, which as a part of a message would keep all of that message in memory."""
    return tensor_pb2.Attachment.FromString(spec.SerializeToString())
