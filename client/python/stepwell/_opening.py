"""The Open call, and the hyperparameters that it carries."""

from collections.abc import Sequence

from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import InvalidArgument, NotFound
from stepwell._optimizers import Clip, Group, Optimizer, hyperparameters
from stepwell._schedules import Schedule
from stepwell._tables import Tables, table_groups
from stepwell._upload import Upload
from stepwell.v1 import optimizer_pb2, tensor_pb2
from stepwell.v1 import service_pb2 as pb


class Opening:
    """One worker's request for a seat. `request` has all but the hyperparameters."""

    def __init__(
        self, connection: Connection, request: pb.OpenRequest, upload: Upload, wait: Wait
    ) -> None:
        self._connection = connection
        self._request = request
        self._upload = upload
        self._wait = wait

    def take_seat(
        self,
        optimizer: Optimizer | None,
        groups: Sequence[Group] | None,
        clip: Clip | None,
        schedule: Schedule | None,
        tables: Tables | None,
    ) -> pb.OpenResponse.Opened:
        own_groups = table_groups(tables)
        standing_in = optimizer is None
        if optimizer is None and not groups:
            optimizer = next((t.optimizer for t in (tables or {}).values() if t.optimizer), None)
        if optimizer is None:
            if groups or clip or schedule:
                raise InvalidArgument(
                    "groups, clip and schedule go with the optimizer; give that too"
                )
            return self._open(None)

        options = hyperparameters(optimizer, groups, clip, schedule)
        options.groups.extend(own_groups)
        if standing_in and self._model_has_optimizer():
            seat = self._open(None)
            merged = _with_tables_of(options, seat.hyperparameters)
            return seat if merged == seat.hyperparameters else self._open(merged)
        if standing_in:
            served = {group.params[0] for group in own_groups}
            for spec in self._request.tensors:
                if spec.role != tensor_pb2.ROLE_BUFFER and spec.name not in served:
                    raise InvalidArgument(f"{spec.name!r} has no optimizer; give the model one")
        return self._open(options)

    def _model_has_optimizer(self) -> bool:
        request = pb.GetStatusRequest(model=self._request.model)
        try:
            status = self._connection.ask("GetStatus", request, pb.GetStatusResponse, self._wait)
        except NotFound:
            return False
        return any(model.optimizer != "none" for model in status.models)  # Imports may have none.

    def _open(self, options: optimizer_pb2.Hyperparameters | None) -> pb.OpenResponse.Opened:
        request = pb.OpenRequest(hyperparameters=options)
        request.MergeFrom(self._request)
        wait = self._wait

        def converse(call: Call) -> pb.OpenResponse.Opened:
            call.send([request.SerializeToString()])
            while True:
                response = pb.OpenResponse.FromString(call.read(wait))
                if response.HasField("opened"):
                    return response.opened
                if response.send_values:
                    wait.reason = "the server to store the initial values"
                    call.send(self._upload.frames())
                    call.end()
                else:
                    wait.reason = response.waiting.reason

        return self._connection.exchange("Open", wait, converse)


def _with_tables_of(
    new: optimizer_pb2.Hyperparameters, kept: optimizer_pb2.Hyperparameters
) -> optimizer_pb2.Hyperparameters:
    """`kept`, with the groups of `new`, and its clipping and schedule if it has them."""
    merged = optimizer_pb2.Hyperparameters()
    merged.CopyFrom(kept)
    del merged.groups[:]
    regrouped = {name for group in new.groups for name in group.params}
    for group in kept.groups:
        if names := [name for name in group.params if name not in regrouped]:
            merged.groups.add(params=names, optimizer=group.optimizer)
    merged.groups.extend(new.groups)
    if new.HasField("clip"):
        merged.clip.CopyFrom(new.clip)
    if new.HasField("schedule"):
        merged.schedule.CopyFrom(new.schedule)
    return merged
