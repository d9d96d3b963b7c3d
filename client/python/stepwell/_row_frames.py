"""Frames that carry rows of tables, as `Rows` in tensor.proto describes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from stepwell._arrays import CODES, F32, I64, DType
from stepwell._frames import Frame, Piece, Plan
from stepwell.v1 import service_pb2, tensor_pb2

VALUES = tensor_pb2.Rows.FORM_VALUES
IDS = tensor_pb2.Rows.FORM_IDS
RECORDS = tensor_pb2.Rows.FORM_RECORDS

_SLICE_BYTES = 2 << 20  # With floats as float32.


@dataclass(frozen=True, slots=True)
class RowRun:
    """Rows of one table. Their ids, any steps and any floats are the arrays from `position` on."""

    table: int | str  # Its index, or its name.
    form: "tensor_pb2.Rows.Form"
    position: int
    count: int
    width: int = 0
    dtype: DType = F32  # What the floats are sent as.

    def row_bytes(self, dtype: DType) -> int:
        return I64.itemsize * (2 if self.form == RECORDS else 1) + self.width * dtype.itemsize

    def frame(self, start: int, stop: int) -> Frame:
        """One slice, of those rows."""
        message = service_pb2.StepRequest()
        part = message.slices.add(count=stop - start, dtype=CODES[self.dtype])
        part.rows.form, part.rows.width = self.form, self.width
        if isinstance(self.table, str):
            part.name = self.table
        else:
            part.index = self.table
        columns = [(1, I64)] * (2 if self.form == RECORDS else 1)
        columns += [(self.width, self.dtype)] if self.width else []
        pieces = [
            Piece(position, start * width, stop * width, dtype, as_is=False)
            for position, (width, dtype) in enumerate(columns, self.position)
        ]
        size = (stop - start) * self.row_bytes(self.dtype)
        return Frame(message.SerializeToString(), pieces, size)


class RowsPlan(Plan):
    """The frames of `dense`, if there is one, and then rows, which differ from call to call."""

    def __init__(self, runs: Sequence[RowRun], dense: Plan | None = None) -> None:
        super().__init__([], [], [])
        self._runs = runs
        self._dense = dense

    def _cut(self, frame_bytes: int) -> Iterator[Frame]:
        *full, last = self._dense.cut(frame_bytes) if self._dense else [Frame(b"", [], 0)]
        yield from full
        for run in self._runs:
            row_bytes, most = run.row_bytes(run.dtype), _SLICE_BYTES // run.row_bytes(F32)
            start = 0
            while start < run.count:
                if last.size and last.size + row_bytes > frame_bytes:
                    yield last
                    last = Frame(b"", [], 0)
                stop = min(
                    run.count, start + max(1, min(most, (frame_bytes - last.size) // row_bytes))
                )
                more = run.frame(start, stop)
                last = Frame(
                    last.slices + more.slices, last.pieces + more.pieces, last.size + more.size
                )
                start = stop
        yield last
