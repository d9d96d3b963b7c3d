"""The Open call."""

from collections.abc import Sequence

from stepwell._arguments import optional_text, text
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._modes import Mode, mode_message, worker_name
from stepwell._optimizers import Clip, Group, Optimizer, hyperparameters
from stepwell._schedules import Schedule
from stepwell._tables import Tables, table_groups
from stepwell._upload import Upload
from stepwell.v1 import service_pb2 as pb


def open_request(
    name: str,
    *,
    optimizer: Optimizer | None = None,
    mode: Mode | None = None,
    worker: str | int | None = None,
    groups: Sequence[Group] | None = None,
    tables: Tables | None = None,
    clip: Clip | None = None,
    schedule: Schedule | None = None,
    run_id: str | None = None,
) -> pb.OpenRequest:
    """All of a request but its tensors. The arguments are those of `Client.open`."""
    options = hyperparameters(optimizer, groups, clip, schedule)
    options.groups.extend(table_groups(tables))
    return pb.OpenRequest(
        model=text("the model's name", name),
        worker=worker_name(worker, mode),
        run_id=optional_text("run_id", run_id),
        mode=mode_message(mode),
        hyperparameters=options if options.ListFields() else None,
    )


def take_seat(
    connection: Connection, request: pb.OpenRequest, upload: Upload, wait: Wait
) -> pb.OpenResponse.Opened:
    """Lists the tensors of `upload`, and sends their values if this worker creates the model."""
    listed = pb.OpenRequest(tensors=upload.specs, attachments=upload.attachments)
    first = request.SerializeToString() + listed.SerializeToString()

    def converse(call: Call) -> pb.OpenResponse.Opened:
        call.send([first])
        while True:
            response = pb.OpenResponse.FromString(call.read(wait))
            if response.HasField("opened"):
                return response.opened
            if response.send_values:
                wait.reason = "the server to store the initial values"
                call.send(upload.frames())
                call.end()
            else:
                wait.reason = response.waiting.reason

    return connection.exchange("Open", wait, converse)
