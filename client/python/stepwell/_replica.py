"""A handle's own copy of a model, which updates refresh in place."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepwell._arrays import Array, DType, assign
from stepwell._receiver import Arrival, Entry, Receiver, Store


@dataclass(frozen=True, slots=True)
class _Home:
    """A tensor's elements lie in `block`, from `start` on."""

    block: Array
    start: int
    array: Array
    view: Array  # Of `array`, read-only.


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
        self._homes = {
            entry.index: home
            for entry in self.entries
            if (home := self._homes.get(entry.index))
            and (home.array.shape, home.array.dtype) == (entry.shape, entry.dtype)
        }
        self._allocate([entry for entry in self.entries if entry.index not in self._homes])
        for views, is_param in ((self.params, True), (self.buffers, False)):
            views.clear()
            for name, entry in self.by_name.items():
                if entry.is_param == is_param:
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
            self._homes[entry.index] = _Home(block, start, array, _read_only(array))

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
            ):
                last.count += arrival.count
            else:
                runs.append(_Run(home.block, start, arrival.count, arrival.dtype, arrival.offset))

        def store(data: memoryview) -> None:
            for run in runs:
                values = np.frombuffer(data, run.dtype, run.count, run.offset)
                assign(run.block[run.start : run.start + run.count], values)

        return store


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view
