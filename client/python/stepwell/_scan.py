"""Reading all of a table's rows, or those that have changed, a frame at a time."""

import contextlib
from collections import deque
from collections.abc import Iterator

import numpy as np

from stepwell._arrays import F32, I64
from stepwell._call import Wait
from stepwell._connection import Connection
from stepwell._errors import Unavailable
from stepwell._fan import in_turn
from stepwell._frames import parse_slices
from stepwell._receiver import Received, claim_parts, read_first_frame, read_frame
from stepwell._row_frames import IDS, unpack_rows
from stepwell._tables import RowBatch
from stepwell.v1 import service_pb2


def scan_rows(connection: Connection, request: service_pb2.PullRequest) -> Iterator[RowBatch]:
    """Yields at least one batch. Each has the client's timeout, and only the first is retried.

    Closing or dropping the iterator cancels its calls.
    """
    wait = connection.start_wait()
    scan = connection.retry(wait, lambda: _Scan(connection, request, wait))
    with scan.calls:
        try:
            while (batch := scan.read(connection.start_wait())) is not None:
                yield batch
        except Unavailable as error:
            raise error.restated(
                f"the scan of table {request.scan.table!r} was cut short ({error}); scan again"
            ) from None


class _Scan:
    """The calls of one scan, which are read in turn, so that no shard is left waiting for long."""

    def __init__(
        self, connection: Connection, request: service_pb2.PullRequest, wait: Wait
    ) -> None:
        """Waits for every shard's first frame and for a batch, while a failure can be retried."""
        self._connection = connection
        with contextlib.ExitStack() as calls:
            lead = connection.start("Pull")
            calls.callback(lead.cancel)
            lead.send([request.SerializeToString()])
            lead.end()
            first = read_first_frame(lead, wait)
            self._header = first[2].header
            followers = claim_parts(connection, request, self._header.claim, calls)
            self._shards = dict(enumerate([lead, *followers]))
            self._frames: deque[tuple[int, Received]] = deque([(0, first)])
            self._due = deque(range(1, connection.shards))  # Shards whose next frame is unread.
            while self._due:
                self._read_frame(wait)
            self._first: RowBatch | None = self._read_batch(wait) or self._to_batch(b"", 0)
            self.calls = calls.pop_all()

    def read(self, wait: Wait) -> RowBatch | None:
        """Returns the next batch, or None at the end. Only the first batch can be empty."""
        first, self._first = self._first, None
        return first or self._read_batch(wait)

    def _read_batch(self, wait: Wait) -> RowBatch | None:
        while self._frames or self._due:
            if not self._frames:
                self._read_frame(wait)
            shard, (frame, at, message) = self._frames.popleft()
            if not message.last:
                self._due.append(shard)
            batch = self._to_batch(frame, at)
            if len(batch.ids) or len(batch.deleted):
                return batch
        return None

    def _read_frame(self, wait: Wait) -> None:
        def read(shard: int, wait: Wait) -> None:
            self._frames.append((shard, read_frame(self._shards[shard], wait)))

        shard = self._due.popleft()
        if self._connection.shards == 1:
            read(shard, wait)
        else:
            in_turn(self._connection, {shard: self._shards[shard]}, wait, read)

    def _to_batch(self, frame: bytes, at: int) -> RowBatch:
        slices, at = parse_slices(frame, at)
        ids, deleted = [np.empty(0, I64)], [np.empty(0, I64)]
        values = [np.empty((0, self._header.table.shape[1]), F32)]
        for part, some_ids, _, floats in unpack_rows(slices, memoryview(frame)[at:]):
            if part.rows.form == IDS:
                deleted.append(some_ids)
            else:
                ids.append(some_ids)
                values.append(floats.astype(F32, copy=False))
        version = self._header.version
        return RowBatch(
            ids=np.concatenate(ids),
            values=np.concatenate(values),
            deleted=np.concatenate(deleted),
            global_step=version.step,
            generation=version.generation,
        )
