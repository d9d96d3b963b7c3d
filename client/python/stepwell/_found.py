"""Puts the shards' answers to a lookup together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell._arrays import F32, I64, Array, assign, cast
from stepwell._errors import Error, InvalidArgument
from stepwell._row_frames import RowRun, Unpacked
from stepwell.v1 import service_pb2

_Columns = tuple[Array, Array, Array]  # Ids, steps and floats.


@dataclass(frozen=True, slots=True)
class Found:
    """Flat rows by table, all of one step."""

    version: service_pb2.Version
    ids: Mapping[str, Array]
    floats: dict[str, Array]
    steps: dict[str, Array]  # Empty unless records were asked for.


class AllRows:
    """Collects a row for each id or bag. A shard sends them in the order in which it was asked."""

    def __init__(
        self,
        ids: Mapping[str, Array],
        widths: Mapping[str, int],
        records: bool,
        runs: Sequence[RowRun],
    ) -> None:
        counts: dict[Any, int] = dict.fromkeys(ids, 0)
        counts.update((run.table, run.count) for run in runs)
        self._ids = ids
        self._floats = {
            name: np.empty((count, widths[name]), F32) for name, count in counts.items()
        }
        self._steps = {name: np.empty(count, I64) for name, count in counts.items() if records}
        self.size = sum(floats.nbytes for floats in self._floats.values())

    def take(self, shard: int, runs: Sequence[RowRun], rows: Iterable[Unpacked]) -> None:
        """Stores a shard's answer to `runs`, in place of any earlier answer from that shard."""
        awaited, start = list(reversed(runs)), 0
        for _, _, steps, floats in rows:
            stop = start + len(floats)
            if not awaited or stop > awaited[-1].count:
                raise Error("the server sent rows that were not asked for")
            run = awaited[-1]
            target = self._floats[run.table]
            _check_width(run.table, floats, target.shape[1])
            if run.places is None:
                assign(target[start:stop], floats)
            else:  # NumPy scatters more quickly if each row is viewed as one element.
                row = np.dtype((np.void, target.strides[0]))
                target.view(row).put(run.places[start:stop], cast(floats, F32).view(row), "clip")
            if steps is not None:
                places = slice(start, stop) if run.places is None else run.places[start:stop]
                self._steps[run.table][places] = steps
            start = stop
            if stop == run.count:
                awaited.pop()
                start = 0
        if awaited:
            raise Error(f"the server sent too few rows of table {awaited[-1].table!r}")

    def forget(self) -> None:
        """Does nothing, since the next answer overwrites every row."""

    def found(self, version: service_pb2.Version) -> Found:
        return Found(version, self._ids, self._floats, self._steps)


class ChangedRows:
    """Collects the rows that have changed since the caller's version, in any order."""

    def __init__(self, ids: Mapping[str, Array], widths: Mapping[str, int], records: bool) -> None:
        self._widths = {name: widths[name] for name in ids}
        self._records = records
        self._sent: dict[int, list[tuple[str, _Columns]]] = {}  # By shard.
        self.size = sum(ids[name].size * widths[name] for name in ids) * F32.itemsize  # At most.

    def take(self, shard: int, runs: Sequence[RowRun], rows: Iterable[Unpacked]) -> None:
        """Stores a shard's answer, in place of any earlier answer from that shard."""
        sent = self._sent[shard] = []
        for part, ids, steps, floats in rows:
            if part.name not in self._widths:
                raise Error("the server sent rows that were not asked for")
            _check_width(part.name, floats, self._widths[part.name])
            steps = np.empty(0, I64) if steps is None else steps.copy()
            sent.append((part.name, (ids.copy(), steps, floats.astype(F32))))

    def forget(self) -> None:
        self._sent.clear()

    def found(self, version: service_pb2.Version) -> Found:
        none = np.empty(0, I64)
        parts = {name: [(none, none, np.empty((0, w), F32))] for name, w in self._widths.items()}
        for shard in sorted(self._sent):
            for name, columns in self._sent[shard]:
                parts[name].append(columns)
        ids, steps, floats = (
            {name: np.concatenate([part[column] for part in own]) for name, own in parts.items()}
            for column in range(3)
        )
        return Found(version, ids, floats, steps if self._records else {})


Answer = AllRows | ChangedRows


def _check_width(table: int | str, floats: Array, width: int) -> None:
    if floats.shape[1] != width:
        raise InvalidArgument(
            f"table {table!r} has been replaced by one of another width since this handle last "
            "heard from the server; pull again"
        )
