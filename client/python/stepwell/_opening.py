"""The Open call."""

import time
from collections.abc import Sequence
from typing import TypeVar

from stepwell._arguments import KEEP, Keep, optional_text, text
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._modes import Mode, default_mode, mode_message, worker_name
from stepwell._optimizers import Clip, Group, Optimizer, hyperparameters
from stepwell._random_ids import process_id
from stepwell._schedules import Schedule
from stepwell._tables import Tables, table_groups
from stepwell._upload import Upload
from stepwell.v1 import service_pb2 as pb

T = TypeVar("T")


def _given(option: T | Keep) -> T | None:
    return None if isinstance(option, Keep) else option


def open_request(
    name: str,
    *,
    optimizer: Optimizer | None = None,
    mode: Mode | None = None,
    worker: str | int | None = None,
    groups: Sequence[Group] | Keep | None = KEEP,
    tables: Tables | None = None,
    clip: Clip | Keep | None = KEEP,
    schedule: Schedule | Keep | None = KEEP,
    run_id: str | None = None,
    takeover: bool = False,
) -> pb.OpenRequest:
    """An Open request without its tensors. The arguments are those of `Client.open`."""
    options = hyperparameters(optimizer, _given(groups), _given(clip), _given(schedule))
    options.groups.extend(table_groups(tables))
    asked = default_mode(worker) if mode is None else mode
    return pb.OpenRequest(
        model=text("the model's name", name),
        worker=worker_name(worker, mode),
        run_id=optional_text("run_id", run_id),
        mode=None if asked is None else mode_message(asked),
        mode_is_default=mode is None,
        hyperparameters=options if options.ListFields() else None,
        remove_groups=groups is not KEEP,
        remove_clip=clip is None,
        remove_schedule=schedule is None,
        process=process_id(),
        takeover=bool(takeover),
    )


def take_seat(
    connection: Connection, request: pb.OpenRequest, upload: Upload, wait: Wait
) -> pb.OpenResponse.Opened:
    """Lists the tensors of `upload`, and sends their values if this worker creates the model."""
    listed = pb.OpenRequest(
        tensors=upload.specs, attachments=upload.attachments, table_changes=upload.table_changes
    )
    first = request.SerializeToString() + listed.SerializeToString()

    def converse(call: Call) -> pb.OpenResponse.Opened:
        call.send([first + pb.OpenRequest(count=time.monotonic_ns()).SerializeToString()])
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
                if response.waiting.wants_answer:
                    call.send([b""])

    return connection.exchange("Open", wait, converse)
