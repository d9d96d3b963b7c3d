"""Frames that carry rows of tables, as `Rows` in tensor.proto describes them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell._arrays import CODES, DTYPES, F32, I64, U32, U64, Array, DType, assign, cast
from stepwell._errors import Error
from stepwell._frames import Frame, Plan, varint
from stepwell.v1 import tensor_pb2

VALUES = tensor_pb2.Rows.FORM_VALUES
IDS = tensor_pb2.Rows.FORM_IDS
RECORDS = tensor_pb2.Rows.FORM_RECORDS
BAGS = tensor_pb2.Rows.FORM_BAGS

#: A bag of so many ids fits in the smallest frame, with its weights and its gradient.
MOST_BAG_IDS = 1 << 16
# The most bytes of a slice as sent. Once widened to float32 and int64, it is still within the
# protocol's 4 MiB.
_SLICE_BYTES = 2 << 20

# The tags of a frame's `slices`, and of a slice's `count`, `rows` and `rows.ids`.
_SLICE, _COUNT, _ROWS, _ROWS_IDS = b"\x72", b"\x18", b"\x42", b"\x18"

#: A slice, with views of its ids, its steps if it has any, and its floats.
Unpacked = tuple[tensor_pb2.Slice, Array, Array | None, Array]
# An array, what it is sent as, and the positions of the rows to send if not all.
_Column = tuple[Array, DType, Array | None]
_NO_FRAME = Frame(b"", [], 0)


@dataclass(slots=True)
class RowRun:
    """Rows or bags of one table. The arrays are contiguous, and all but `floats` are flat."""

    table: int | str  # Its index, or its name.
    form: "tensor_pb2.Rows.Form"
    ids: Array
    floats: Array | None = None  # With a row for each row or bag, unless there are `places`.
    dtype: DType = F32  # What the floats are sent as.
    steps: Array | None = None
    ends: Array | None = None  # Where each bag ends among the ids.
    weights: Array | None = None
    places: Array | None = None  # Where each row or bag was in the run that this is a part of.

    @property
    def count(self) -> int:
        return len(self.ids if self.ends is None else self.ends)

    @property
    def width(self) -> int:
        return 0 if self.floats is None else self.floats.shape[1]

    @property
    def size(self) -> int:
        """In bytes, roughly."""
        return self.ids.nbytes + self.count * self.width * self.dtype.itemsize


class _RowFrame(Frame):
    """The data of `dense`, and then that of rows."""

    def __init__(self, dense: Frame = _NO_FRAME) -> None:
        super().__init__(dense.slices, [], dense.size)
        self._dense = dense
        self._columns: list[_Column] = []

    def add_rows(self, run: RowRun, start: int, room: int) -> int:
        """Adds a slice from `start` on, of up to `room` bytes. Returns where it stops."""
        row_bytes = (8 if run.steps is None else 16) + run.width * run.dtype.itemsize
        stop = min(run.count, start + room // row_bytes)
        if stop > start or not run.count:
            self._columns.append((run.ids[start:stop], I64, None))
            if run.steps is not None:
                self._columns.append((run.steps[start:stop], I64, None))
            described = _describe(run.table, run.form, run.width, run.dtype)
            self._end_slice(run, start, stop, described, (stop - start) * row_bytes)
        return stop

    def add_bags(self, run: RowRun, start: int, room: int, narrow: bool) -> int:
        """As `add_rows`. With `narrow`, the ids go as uint32s."""
        assert run.ends is not None
        weighted = run.weights is not None
        bag_bytes, id_bytes = 4 + run.width * run.dtype.itemsize, 8 - 4 * narrow + 4 * weighted
        first = int(run.ends[start - 1]) if start else 0
        ends = run.ends[start : start + room // bag_bytes]
        ends = ends - first if first else ends
        if len(ends) and len(ends) * bag_bytes + int(ends[-1]) * id_bytes > room:
            sizes = np.arange(1, len(ends) + 1) * bag_bytes + ends * id_bytes
            ends = ends[: sizes.searchsorted(room, "right")]
        if not len(ends):
            return start
        ids = int(ends[-1])
        self._columns.append((ends, U32, None))
        self._columns.append((run.ids[first : first + ids], U32 if narrow else I64, None))
        if run.weights is not None:
            self._columns.append((run.weights[first : first + ids], F32, None))
        described = _describe(run.table, BAGS, run.width, run.dtype, narrow, weighted)
        described += _field(_ROWS, _ROWS_IDS + varint(ids))  # It is merged with the rest of `rows`.
        stop = start + len(ends)
        self._end_slice(run, start, stop, described, len(ends) * bag_bytes + ids * id_bytes)
        return stop

    def _end_slice(self, run: RowRun, start: int, stop: int, described: bytes, size: int) -> None:
        if run.floats is not None and run.places is not None:
            self._columns.append((run.floats, run.dtype, run.places[start:stop]))
        elif run.floats is not None:
            self._columns.append((run.floats[start:stop], run.dtype, None))
        self.slices += _field(_SLICE, described + _COUNT + varint(stop - start))
        self.size += size

    def fill(self, data: Array, arrays: Sequence[Array]) -> None:
        self._dense.fill(data, arrays)
        at = self._dense.size
        for values, dtype, places in self._columns:
            shape = values.shape if places is None else (len(places), values.shape[1])
            target: Array = np.ndarray(shape, dtype, data, at)
            if places is None:
                assign(target, values)
            elif values.dtype == dtype:
                values.take(places, 0, target, "clip")  # In the default mode it makes a copy.
            else:
                assign(target, values.take(places, 0))
            at += target.nbytes

    def parts(self, arrays: Sequence[Array]) -> list[Any]:
        return self._dense.parts(arrays) + [
            cast(values if places is None else values.take(places, 0), dtype).view("u1")
            for values, dtype, places in self._columns
        ]


@functools.lru_cache(maxsize=4096)
def _describe(
    table: int | str,
    form: "tensor_pb2.Rows.Form",
    width: int,
    dtype: DType,
    narrow: bool = False,
    weighted: bool = False,
) -> bytes:
    """The serialized fields of a slice that stay the same from call to call."""
    rows = tensor_pb2.Rows(form=form, width=width, narrow_ids=narrow, weighted=weighted)
    part = tensor_pb2.Slice(dtype=CODES[dtype], rows=rows)
    if isinstance(table, str):
        part.name = table
    else:
        part.index = table
    return part.SerializeToString()


def _field(tag: bytes, contents: bytes) -> bytes:
    return tag + varint(len(contents)) + contents


class RowsPlan(Plan):
    """The frames of `dense`, if there is one, and then rows, which differ from call to call.

    A run of no rows is sent as an empty slice. No bag may have more than `MOST_BAG_IDS`.
    """

    def __init__(self, runs: Sequence[RowRun], dense: Plan | None = None) -> None:
        super().__init__([], [], [])
        self._runs = runs
        self._dense = dense
        self.size = sum(run.size for run in runs) + (dense.size if dense else 0)

    def _cut(self, frame_bytes: int) -> Iterator[Frame]:
        *full, last = self._dense.cut(frame_bytes) if self._dense else [_NO_FRAME]
        yield from full
        frame = _RowFrame(last)
        for run in self._runs:
            narrow = run.ends is not None and int(run.ids.view(U64).max(initial=0)) < 2**32
            start = 0
            while True:
                room = min(frame_bytes - frame.size, _SLICE_BYTES)
                if run.ends is None:
                    stop = frame.add_rows(run, start, room)
                else:
                    stop = frame.add_bags(run, start, room, narrow)
                if stop == run.count:
                    break
                if stop == start and not frame.size:
                    raise Error(f"a row or bag of table {run.table!r} does not fit in a frame")
                yield frame
                frame, start = _RowFrame(), stop
        yield frame


def unpack_rows(slices: Sequence[tensor_pb2.Slice], data: Any) -> Iterator[Unpacked]:
    """Yields each slice of a frame that has rows, with views into the frame's `data`."""
    at = 0
    for part in slices:
        if not (count := part.count):
            continue
        rows, dtype = part.rows, DTYPES.get(part.dtype)
        floats_at = at + count * (16 if rows.form == RECORDS else 8)
        if dtype is None or (end := floats_at + count * rows.width * dtype.itemsize) > len(data):
            raise Error("the server sent a frame whose slices do not match its data")
        yield (
            part,
            np.ndarray(count, I64, data, at),
            np.ndarray(count, I64, data, at + 8 * count) if rows.form == RECORDS else None,
            np.ndarray((count, rows.width), dtype, data, floats_at),
        )
        at = end
