"""The Lookup call that a handle keeps from one lookup to the next."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from stepwell._arrays import DTYPES, F32, I64, Array, assign
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import Error
from stepwell._frames import find_slices, parse_slices
from stepwell._row_frames import IDS, RowRun, RowsPlan
from stepwell.v1 import service_pb2, tensor_pb2


@dataclass(frozen=True, slots=True)
class Found:
    """Flat rows by table, all of one step."""

    version: service_pb2.Version
    floats: dict[str, Array]
    steps: dict[str, Array]  # Empty unless records were asked for.


class Lookups:
    """For one thread at a time. It rides out a restart, as a lookup changes nothing."""

    def __init__(
        self,
        connection: Connection,
        subject: service_pb2.LookupRequest,
        encoding: service_pb2.Encoding,
    ) -> None:
        """`subject` has the fields of a stream's first message."""
        self._connection = connection
        self._first = subject.SerializeToString()
        self._last = {
            False: service_pb2.LookupRequest(last=True, encoding=encoding).SerializeToString(),
            True: service_pb2.LookupRequest(last=True, records=True).SerializeToString(),
        }
        self._call: Call | None = None

    def find(
        self, ids: Mapping[str, Array], widths: Mapping[str, int], wait: Wait, records: bool = False
    ) -> Found:
        """`ids` are contiguous int64s, and `widths` the floats that each table's rows will have."""
        plan = RowsPlan([RowRun(name, IDS, at, ids[name].size) for at, name in enumerate(ids)])

        def attempt() -> Found:
            first = self._first if self._call is None else b""
            # It is kept only once it has answered, wherever Ctrl-C may come.
            call, self._call = self._call or self._connection.start("Lookup"), None
            try:
                call.send(plan.frames(list(ids.values()), first, self._last[records]))
                found = _Answer(ids, widths, records).read(call, wait)
            except BaseException:
                call.cancel()
                raise
            self._call = call
            return found

        return self._connection.retry(wait, attempt)

    def cancel(self) -> None:
        """The next lookup starts a new call."""
        call, self._call = self._call, None
        if call is not None:
            call.cancel()


class _Answer:
    """Collects the slices of one update, which come in the order that was asked."""

    def __init__(self, ids: Mapping[str, Array], widths: Mapping[str, int], records: bool) -> None:
        self._floats = {name: np.empty((ids[name].size, widths[name]), F32) for name in ids}
        self._steps = {name: np.empty(ids[name].size, I64) for name in ids if records}
        self._awaited = [name for name in reversed(list(ids)) if ids[name].size]
        self._filled = 0  # Rows of the last of those.

    def read(self, call: Call, wait: Wait) -> Found:
        version = service_pb2.Version()
        while True:
            frame = call.read(wait)
            at = find_slices(frame)
            message = service_pb2.Update.FromString(frame[:at])
            if message.HasField("waiting"):
                wait.reason = message.waiting.reason
            elif message.HasField("header"):
                version = message.header.version
            slices, at = parse_slices(frame, at)
            for part in slices:
                at = self._copy(part, frame, at) if part.count else at
            if message.last:
                if self._awaited:
                    raise Error(f"the server sent too few rows of table {self._awaited[-1]!r}")
                return Found(version, self._floats, self._steps)

    def _copy(self, part: tensor_pb2.Slice, frame: bytes, at: int) -> int:
        """Returns where the next slice's data begins."""
        if not self._awaited or part.dtype not in DTYPES:
            raise Error("the server sent rows that were not asked for")
        name, count = self._awaited[-1], part.count
        rows = slice(self._filled, self._filled + count)
        target = self._floats[name][rows]
        if target.shape != (count, part.rows.width):
            raise Error(f"table {name!r} is not the one that this handle knows; pull it again")
        at += count * I64.itemsize  # The ids.
        if self._steps:
            self._steps[name][rows] = np.frombuffer(frame, I64, count, at)
            at += count * I64.itemsize
        values = np.frombuffer(frame, DTYPES[part.dtype], target.size, at)
        assign(target.reshape(-1), values)
        self._filled += count
        if self._filled == len(self._floats[name]):
            self._awaited.pop()
            self._filled = 0
        return at + values.nbytes
