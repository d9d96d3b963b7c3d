"""A handle's own copy of a model, which updates refresh in place."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell._arrays import BF16, F32, U32, Array, DType, assign
from stepwell._deltas import UNSIGNED
from stepwell._published_types import own_type
from stepwell._receiver import Arrival, Entry, Receiver, Store


@dataclass(frozen=True, slots=True)
class _Home:
    """A tensor's elements lie in `block`, from `start` on."""

    block: Array
    start: int
    array: Array
    view: Array  # Of `array`, read-only. A published tensor has its own type here.
    identity: Hashable  # Of the tensor.

    def part(self, arrival: Arrival) -> Array:
        start = self.start + arrival.start
        return self.block[start : start + arrival.count]


@dataclass(slots=True)
class _Run:
    """Elements that are consecutive both in a frame and in a block, and so take one copy."""

    block: Array
    start: int
    count: int
    dtype: DType
    offset: int  # In the frame's data.


class Replica(Receiver):
    """Keeps the values in arrays of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.params: dict[str, Array] = {}  # Read-only views.
        self.buffers: dict[str, Array] = {}
        self._homes: dict[int, _Home] = {}  # One for each entry, by its index.

    def array(self, entry: Entry) -> Array:
        return self._homes[entry.index].array

    def is_uncommitted(self, array: Array) -> bool:
        return any(np.may_share_memory(array, self._homes[at].array) for at in self.uncommitted)

    def _relist(self) -> None:
        """Keeps the arrays that still fit."""
        homes = {home.identity: home for home in self._homes.values()}
        self._homes = {e.index: home for e in self.entries if (home := homes.get(_identity(e)))}
        self._allocate([entry for entry in self.entries if entry.index not in self._homes])
        for views, is_param in ((self.params, True), (self.buffers, False)):
            views.clear()
            for name, entry in self.by_name.items():
                if (entry.is_param or entry.is_published) == is_param:
                    views[name] = self._homes[entry.index].view

    def _allocate(self, entries: Sequence[Entry]) -> None:
        """Lays tensors out back to back, as frames do, in one block for each type."""
        totals = dict.fromkeys((entry.dtype for entry in entries), 0)
        starts = []
        for entry in entries:
            starts.append(totals[entry.dtype])
            totals[entry.dtype] += entry.size
        blocks = {dtype: np.zeros(total, dtype) for dtype, total in totals.items()}
        for entry, start in zip(entries, starts, strict=True):
            block = blocks[entry.dtype]
            array = block[start : start + entry.size].reshape(entry.shape)
            view = array.view(own_type(entry.spec) if entry.is_published else entry.dtype)
            view.flags.writeable = False
            self._homes[entry.index] = _Home(block, start, array, view, _identity(entry))

    def _held_bits(self, arrival: Arrival) -> Array | None:
        return bits_as_sent(self._homes[arrival.entry.index].part(arrival), arrival.dtype)

    def _patch(self, arrival: Arrival, positions: Array, bits: Array) -> None:
        held = self._homes[arrival.entry.index].part(arrival)
        if held.dtype == arrival.dtype:
            held.view(bits.dtype).put(positions, bits)
        elif held.dtype == F32 and arrival.dtype == BF16:
            held.view(U32).put(positions, np.left_shift(bits, 16, dtype=U32))
        else:
            super()._patch(arrival, positions, bits)

    def _plan(self, arrivals: Sequence[Arrival]) -> Store:
        runs: list[_Run] = []
        for arrival in arrivals:
            home = self._homes[arrival.entry.index]
            start = home.start + arrival.start
            last = runs[-1] if runs else None
            if (
                last
                and last.block is home.block
                and (last.start + last.count, last.dtype) == (start, arrival.dtype)
                and last.offset + last.count * last.dtype.itemsize == arrival.offset
            ):
                last.count += arrival.count
            else:
                runs.append(_Run(home.block, start, arrival.count, arrival.dtype, arrival.offset))

        def store(data: memoryview) -> None:
            for run in runs:
                values = np.frombuffer(data, run.dtype, run.count, run.offset)
                assign(run.block[run.start : run.start + run.count], values)

        return store


def bits_as_sent(held: Array, wire: DType) -> Array | None:
    """Encodes the flat elements `held` as `wire` again, for `Receiver._held_bits`."""
    bits = np.empty(len(held), UNSIGNED[wire.itemsize])
    if held.dtype == F32 and wire == BF16:
        # The values were edited, and dropping their low bits would hide that.
        if np.bitwise_or.reduce(held.view(U32)) & 0xFFFF:
            return None
        np.right_shift(held.view(U32), 16, out=bits, casting="unsafe")
    else:
        assign(bits.view(wire), held)
    return bits


def _identity(entry: Entry) -> Hashable:
    """A trained tensor keeps its position when it is renamed, and a published one its name."""
    place = (entry.spec.name, entry.spec.file_dtype) if entry.is_published else entry.index
    return place, entry.shape, entry.dtype
