"""The calls that write rows and change tables, outside any step."""

import math
from typing import Any

from stepwell._arguments import KEEP, Keep
from stepwell._arrays import warn_if_rounded
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._receiver import Listing
from stepwell._row_frames import IDS, RowRun, RowsPlan
from stepwell._row_reader import RowReader
from stepwell._rows import as_ids, record_run, value_run
from stepwell._tables import Device, RowRecords, table_change
from stepwell.v1 import service_pb2, tensor_pb2

# A write is allowed the client's timeout once for each this many bytes.
_BYTES_PER_TIMEOUT = 8 << 20


class RowWriter(RowReader):
    """The base of `Model` and `Editor`. Each call does all or nothing, as durably as a step."""

    def load_rows(self, table: str, ids: Any, values: Any) -> None:
        """Sets rows, admits them, and gives them new optimizer state. It takes no step.

        An id that comes twice is refused.
        """
        warn_if_rounded({table: values} if isinstance(table, str) else None)
        self._with_tables(
            lambda listed, _: self._write_rows(value_run(listed.table(table).spec, ids, values))
        )

    def put_rows(self, table: str, records: RowRecords) -> None:
        """Sets rows with their optimizer state, as `get_rows` returns them."""
        self._write_rows(record_run(self._latest_spec(table, self._begin()), records))

    def delete_rows(self, table: str, ids: Any) -> None:
        """Returns rows to their initial values and state, in which they take no room."""
        self._with_tables(lambda listed, _: listed.table(table))
        self._write_rows(RowRun(table, IDS, as_ids(table, ids).reshape(-1)))

    def alter_table(
        self,
        table: str,
        *,
        admit_after: int | Keep | None = KEEP,
        expire_after: int | Keep | None = KEEP,
        cache_bytes: int | Keep | None = KEEP,
        max_rows: int | Keep | None = KEEP,
        device: Device | Keep = KEEP,
    ) -> None:
        """Changes options of a `Table`. It keeps those that are left out, and None removes one.

        Rows that have been forgotten do not come back.
        """
        change = table_change(
            table,
            device,
            admit_after=admit_after,
            expire_after=expire_after,
            cache_bytes=cache_bytes,
            max_rows=max_rows,
        )
        self._with_tables(lambda listed, _: listed.table(table))
        self._change_table(change)

    def drop_table(self, table: str) -> None:
        """Removes a table and its rows. Dropping it again does nothing, so every worker may."""
        self._with_tables(lambda listed, _: listed.has_dropped(table) or listed.table(table))
        self._change_table(tensor_pb2.TableChange(table=table, drop=True))

    def _change_table(self, change: tensor_pb2.TableChange) -> None:
        wait = self._begin()
        self._write(service_pb2.WriteRowsRequest(changes=[change]), RowsPlan([]), wait)
        self._relist(wait)

    def _write_rows(self, run: RowRun) -> None:
        if run.count:
            timeouts = math.ceil(run.count * (16 + 4 * run.width) / _BYTES_PER_TIMEOUT)
            wait = self._connection.start_wait(self._begin().timeout * timeouts)
            self._write(service_pb2.WriteRowsRequest(), RowsPlan([run]), wait)

    def _write(self, request: service_pb2.WriteRowsRequest, rows: RowsPlan, wait: Wait) -> None:
        if self._subject.HasField("session"):
            request.session.CopyFrom(self._subject.session)
        request.model = self._subject.model

        def converse(call: Call) -> None:
            call.send(rows.frames((), request.SerializeToString(), b""))
            call.end()
            call.read(wait)

        self._connection.exchange("WriteRows", wait, converse)


class Editor(RowWriter):
    """Reads and writes a model's tables with no seat. For one thread at a time. See `Client.edit`.

    It holds no dense values, no round waits for it, and it follows the model through a restore.
    """

    def __init__(self, connection: Connection, model: str) -> None:
        super().__init__(connection, service_pb2.PullRequest(model=model), Listing())
        self._relist(self._begin())

    def __repr__(self) -> str:
        return f"<stepwell.Editor {self._subject.model!r}>"
