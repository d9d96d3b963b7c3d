"""Replacing and deleting rows, outside any step."""

import math
from collections.abc import Sequence

from stepwell._arrays import F32, Array
from stepwell._call import Call
from stepwell._connection import Connection
from stepwell._row_frames import IDS, RowRun, RowsPlan
from stepwell.v1 import service_pb2, tensor_pb2

# A write is allowed the client's timeout once for each so many bytes.
_BYTES_PER_TIMEOUT = 8 << 20


def write_rows(
    connection: Connection,
    session: service_pb2.Session,
    table: int,
    form: "tensor_pb2.Rows.Form",
    columns: Sequence[Array],
) -> None:
    """`columns` are the arrays that `form` has."""
    count = len(columns[0])
    if count == 0:
        return
    first = service_pb2.WriteRowsRequest(session=session).SerializeToString()
    width, dtype = (0, F32) if form == IDS else (columns[-1].shape[1], columns[-1].dtype)
    run = RowRun(table, form, 0, count, width, dtype)
    timeouts = math.ceil(count * run.row_bytes(F32) / _BYTES_PER_TIMEOUT)
    wait = connection.start_wait(connection.start_wait().timeout * timeouts)

    def converse(call: Call) -> None:
        call.send(RowsPlan([run]).frames(columns, first, b""))
        call.end()
        call.read(wait)

    connection.exchange("WriteRows", wait, converse)
