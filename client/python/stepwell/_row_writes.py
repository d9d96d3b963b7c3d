"""Replacing and deleting rows, outside any step."""

from collections.abc import Sequence

from stepwell._arrays import F32, Array
from stepwell._call import Call
from stepwell._connection import Connection
from stepwell._row_frames import IDS, RowRun, RowsPlan
from stepwell.v1 import service_pb2, tensor_pb2

_CALL_BYTES = 8 << 20


def write_rows(
    connection: Connection,
    session: service_pb2.Session,
    table: int,
    form: "tensor_pb2.Rows.Form",
    columns: Sequence[Array],
) -> None:
    """`columns` are the arrays that `form` has. Each call is atomic, with its own timeout."""
    first = service_pb2.WriteRowsRequest(session=session).SerializeToString()
    width, dtype = (0, F32) if form == IDS else (columns[-1].shape[1], columns[-1].dtype)
    most = _CALL_BYTES // RowRun(table, form, 0, 0, width).row_bytes(F32)

    def write(batch: Sequence[Array]) -> None:
        plan = RowsPlan([RowRun(table, form, 0, len(batch[0]), width, dtype)])
        wait = connection.start_wait()

        def converse(call: Call) -> None:
            call.send(plan.frames(batch, first, b""))
            call.end()
            call.read(wait)

        connection.exchange("WriteRows", wait, converse)

    for start in range(0, len(columns[0]), most):
        write([column[start : start + most] for column in columns])
