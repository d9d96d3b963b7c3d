"""`connect`, and the `Client` that opens models and makes the calls that need no seat."""

import os
from collections.abc import Sequence
from typing import Literal

from google.protobuf.message import Message

from stepwell._arguments import KEEP, Keep, optional_text, seconds, text
from stepwell._arrays import reply_code, warn_if_rounded, wire_dtype
from stepwell._call import Call
from stepwell._connection import Connection, one_answer
from stepwell._credentials import Credentials, File
from stepwell._errors import Error, InvalidArgument, NotFound, Timeout, Unavailable
from stepwell._model import Model
from stepwell._modes import Mode
from stepwell._offers import offer_all
from stepwell._opening import open_request, take_seat
from stepwell._optimizers import Clip, Group, Optimizer
from stepwell._publishing import Publication, checked_part
from stepwell._random_ids import process_id, random_id
from stepwell._reader import Reader
from stepwell._results import (
    Backup,
    Checkpoint,
    Restored,
    ServerStatus,
    to_backup,
    to_checkpoint,
    to_server_status,
)
from stepwell._row_writer import Editor
from stepwell._schedules import Schedule
from stepwell._standbys import best_status, lead_status, switch_over
from stepwell._tables import Device, Tables
from stepwell._upload import Aliases, InitialRows, OptimizerState, Tensors, Upload
from stepwell.v1 import service_pb2 as pb

Wire = Literal["f32", "bf16", "f16", "int8"]


def connect(
    address: str | None = None,
    *,
    timeout: float = 600.0,
    connect_timeout: float | None = None,
    transport: Literal["auto", "tcp"] = "auto",
    token: str | None = None,
    token_file: File | None = None,
    ca: File | None = None,
    cert: File | None = None,
    key: File | None = None,
    insecure: bool | None = None,
) -> "Client":
    """Connects to a server. Raises `Unavailable` if there is none.

    Args:
        address: HOST:PORT of any one server of a cluster, or several with commas between, of which
            one must answer. Default: $STEPWELL_ADDRESS, or 127.0.0.1:7450.
        timeout: The longest that any one call may take, in seconds, waiting for other workers and
            for restarts included.
        connect_timeout: How long to wait here for a server to appear. Default: 3 seconds; but the
            whole of `timeout` in a worker that torchrun has restarted, since whatever killed it may
            have killed the server too.
        transport: With "auto", steps and lookups go through shared memory if the server is on this
            host, and otherwise over TCP.
        token: For a server with tokens. Default: $STEPWELL_TOKEN.
        token_file: A file that holds the token, and is read again for each call. Default:
            $STEPWELL_TOKEN_FILE.
        ca: Turns TLS on: the PEM file of the CA that signed the servers' certificates, or "system".
            Default: $STEPWELL_CA.
        cert: A PEM file, for a server that asks for a certificate. Default: $STEPWELL_CERT.
        key: The PEM file of the private key of `cert`. Default: $STEPWELL_KEY.
        insecure: Lets a token go to another machine without TLS. Default: $STEPWELL_INSECURE.
    """
    address = address or os.environ.get("STEPWELL_ADDRESS") or "127.0.0.1:7450"
    timeout = seconds("timeout", timeout)
    if connect_timeout is None:
        restarted = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        connect_timeout = timeout if restarted else min(timeout, 3.0)
    credentials = Credentials(token, token_file, ca, cert, key, insecure)
    connection = Connection(address, timeout, transport, credentials)
    wait = connection.start_wait(seconds("connect_timeout", connect_timeout))
    try:
        connection.learn_layout(wait)
    except Error as error:
        if not isinstance(error, Timeout) and type(error) is not Error:
            raise
        hint = "check the certificates" if credentials.tls else "give ca= if it needs TLS"
        raise Unavailable(
            f"no Stepwell server at {address}; start stepwell-server, or set STEPWELL_ADDRESS, "
            f"or {hint}{connection.proxy_advice()}"
        ) from error
    return Client(connection)


class Client:
    """A connection to a server or a cluster, from `connect`. Thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._publications: dict[str, dict[tuple[int, int], Publication]] = {}  # By name and part.

    @property
    def address(self) -> str:
        """The address or addresses that `connect` was given."""
        return self._connection.address

    def open(
        self,
        name: str,
        params: Tensors | None = None,
        *,
        optimizer: Optimizer | None = None,
        mode: Mode | None = None,
        worker: str | int | None = None,
        groups: Sequence[Group] | Keep | None = KEEP,
        buffers: Tensors | None = None,
        tables: Tables | None = None,
        rows: InitialRows | None = None,
        device: Device | None = None,
        clip: Clip | Keep | None = KEEP,
        schedule: Schedule | Keep | None = KEEP,
        wire: Wire = "f32",
        run_id: str | None = None,
        optimizer_state: OptimizerState | None = None,
        aliases: Aliases | None = None,
        takeover: bool = False,
    ) -> Model:
        """Takes a seat in a model's job, and fences this worker's earlier handle.

        If there is no such model, it is created with the values of the first worker: in `Sync` the
        first by name, once all are here, and in the other modes the first to come. Otherwise this
        resumes the model, and the values are ignored. The model keeps the options that are left
        out; None removes its `groups`, `clip` or `schedule`.

        Args:
            name: The model's name on the server.
            params: Initial values by name. They may be left out to resume.
            optimizer: Needed to create the model, unless it has only tables with their own.
            mode: `Sync`, `Elastic` or `Async`. Default: the model's. But a new model or a `Sync`
                one gets $WORLD_SIZE workers if that is set, and one if `worker` is left out too.
            worker: This worker's name. Default, in `Sync` only: $RANK, or "0".
            groups: Parameters with options of their own: `[{"params": ["b"], "weight_decay": 0}]`.
                A group may also have an "optimizer" of its own, of any kind.
            buffers: Tensors that are merged and never optimized.
            tables: Embedding tables by name. They too may be left out to resume. If the model has a
                table already, that table takes each limit that is not at its default, and any
                device that is named.
            rows: Initial values for some rows of `tables`: `{"users": (ids, values)}`.
            device: Where the server keeps the tensors, and tables that do not say: "cpu" or "disk".
            clip: A limit on each round's mean gradient.
            schedule: A factor on every learning rate, by the global step.
            wire: How gradients and parameters travel. The server holds float32 regardless.
            run_id: A guard against resuming another run. Every worker must give the `run_id` that
                the model was created with.
            optimizer_state: State to start from, as `Model.optimizer_state` returns it.
            aliases: Further names for tied tensors in exported files: `{"head.w": "embed.w"}`.
            takeover: Takes the seat even if its worker is alive in another process. Without it,
                that raises `AlreadyExists`.
        """
        wait = self._connection.start_wait()
        dtype = wire_dtype(wire)
        upload = Upload(params, buffers, optimizer_state, aliases, device, tables, rows)
        warn_if_rounded(params, buffers)
        request = open_request(
            name,
            optimizer=optimizer,
            mode=mode,
            worker=worker,
            groups=groups,
            tables=tables,
            clip=clip,
            schedule=schedule,
            run_id=run_id,
            takeover=takeover,
        )
        seat = take_seat(self._connection, request, upload, wait)
        model = Model(self._connection, seat, dtype, device, wait)
        model._announce()
        return model

    def publish(
        self,
        name: str,
        tensors: Tensors,
        *,
        part: tuple[int, int] | None = None,
        version: int | None = None,
    ) -> int:
        """Stores `tensors` exactly as the next version of a model, and returns its number.

        A published model has no optimizer or workers. Readers see all of a version or none of it,
        and versions only rise. So as to send only what changes, the client keeps a copy of the
        tensors, until it deletes the model or is itself dropped.

        It rides out restarts, and counts once. After `Timeout` or Ctrl-C the version may or may not
        have been made; to find out, publish it again under the same `version`.

        Args:
            name: The model's name on the server. The first version creates the model.
            tensors: Arrays or PyTorch tensors by name: bool, integers, floats from float8 to
                float64, or complex64. The version holds exactly these tensors.
            part: (index, count), if `count` callers each publish some of the version's tensors.
                The call waits for them all.
            version: The version's number. Raises `AlreadyExists` unless it is above any that the
                model has had. Default: the next number.
        """
        offered, part = offer_all(tensors), checked_part(part)
        parts = self._publications.setdefault(_model_name(name), {})
        for other in [each for each in list(parts) if each[1] != part[1]]:
            parts.pop(other, None)  # The model is now divided another way.
        publication = parts.setdefault(part, Publication(self._connection, name, part))
        return publication.publish(offered, version)

    def read(
        self, name: str, *, wait: bool = False, checkpoint: str | None = None, wire: Wire = "f32"
    ) -> Reader:
        """Reads a model, or one of its checkpoints. With `wait`, waits for it to be created.

        `wire` is how a trained model's parameters travel. Published tensors always come exactly.
        """
        encoding = pb.Encoding(wire=reply_code(wire_dtype(wire)))
        request = pb.PullRequest(
            model=_model_name(name),
            checkpoint=optional_text("checkpoint", checkpoint),
            wait=bool(wait),
            encoding=encoding,
        )
        return Reader(self._connection, request)

    def edit(self, name: str) -> Editor:
        """Returns a handle that reads, writes and changes a model's tables, and takes no seat."""
        return Editor(self._connection, _model_name(name))

    def status(self, model: str | None = None) -> ServerStatus:
        """Describes the server and one of its models, or all of them.

        Where there are standbys, it waits for the primary. Without `model` it does so for at most
        ten seconds, and then describes any server that answers, which lists no models.
        """
        request = pb.GetStatusRequest(model=optional_text("the model's name", model))
        return to_server_status(best_status(self._connection, request))

    def switchover(self, shard: int | None = None) -> None:
        """Has a standby take the place of a shard's primary, or of each shard's in turn.

        Returns once the new primary serves. Raises `InvalidArgument` if no standby is in sync.
        """
        shards = range(self._connection.shards)
        if shard is not None and (type(shard) is not int or shard not in shards):
            raise InvalidArgument(f"shard must be None or from 0 to {shards[-1]}, not {shard!r}")
        wait = self._connection.start_wait()
        for each in shards if shard is None else [shard]:
            switch_over(self._connection, each, wait)

    def backup(self) -> Backup:
        """Backs up every model to the server's --backup-to, and waits until that is done."""
        return to_backup(self._connection.ask("CreateBackup", pb.CreateBackupRequest(), pb.Backup))

    def backups(self) -> list[Backup]:
        """Lists the backups at the server's --backup-to, oldest first."""
        listed = self._connection.ask(
            "ListBackups", pb.ListBackupsRequest(), pb.ListBackupsResponse
        )
        return [to_backup(backup) for backup in listed.backups]

    def checkpoint(self, model: str, name: str) -> Checkpoint:
        """Keeps the current step under a name, with optimizer state and cursors."""
        request = pb.CreateCheckpointRequest(
            model=_model_name(model),
            name=text("the checkpoint's name", name),
            request_id=random_id(),
        )
        return to_checkpoint(self._connection.ask("CreateCheckpoint", request, pb.Checkpoint))

    def checkpoints(self, model: str) -> list[Checkpoint]:
        """Lists a model's checkpoints, oldest first."""
        return [to_checkpoint(checkpoint) for checkpoint in self._list_checkpoints(model)]

    def restore(self, model: str, name: str) -> Restored:
        """Returns a model to a checkpoint, after checkpointing the state that this replaces.

        Open handles get `RolledBack`.
        """
        request = pb.RestoreRequest(
            model=_model_name(model),
            name=text("the checkpoint's name", name),
            request_id=random_id(),
        )
        response = self._connection.ask("Restore", request, pb.RestoreResponse)
        return Restored(
            generation=response.generation, global_step=response.step, saved_as=response.saved_as
        )

    def delete_checkpoint(self, model: str, name: str) -> None:
        """Removes one checkpoint."""
        request = pb.DeleteCheckpointRequest(
            model=_model_name(model), name=text("the checkpoint's name", name)
        )
        kept = {each.name: each for each in self._list_checkpoints(model)}
        if name not in kept:
            raise NotFound(f'model "{model}": there is no checkpoint "{name}"')
        request.created_unix_micros = kept[name].created_unix_micros
        self._remove("DeleteCheckpoint", request, pb.DeleteCheckpointResponse)

    def purge(self, name: str, *, delete_checkpoints: bool = False) -> list[str]:
        """Removes from a model's snapshot and log the values of every row that has been deleted.

        Returns the names of the checkpoints that are left, which keep the rows that they were made
        with. With `delete_checkpoints` there are none.
        """
        request = pb.PurgeRequest(
            model=_model_name(name), delete_checkpoints=bool(delete_checkpoints)
        )
        return list(self._connection.ask("Purge", request, pb.PurgeResponse).checkpoints)

    def delete(self, model: str, *, force: bool = False) -> None:
        """Removes a model and its checkpoints.

        Without `force`, raises `AlreadyExists` if another process is training it.
        """
        request = pb.DeleteRequest(model=_model_name(model), process=process_id(), force=force)
        self._publications.pop(model, None)
        question = pb.GetStatusRequest(model=request.model)
        for found in lead_status(self._connection, question, self._connection.start_wait()).models:
            request.generation = found.generation
        self._remove("Delete", request, pb.DeleteResponse)

    def __repr__(self) -> str:
        return f"<stepwell.Client {self.address}>"

    def _list_checkpoints(self, model: str) -> Sequence[pb.Checkpoint]:
        request = pb.ListCheckpointsRequest(model=_model_name(model))
        response = self._connection.ask("ListCheckpoints", request, pb.ListCheckpointsResponse)
        return response.checkpoints

    def _remove(self, method: str, request: Message, response: type[Message]) -> None:
        """Makes a call that deletes something, and takes NotFound on a retry for success.

        `request` has the generation or creation time of its target, so that a retry cannot delete
        something newer of the same name.
        """
        wait = self._connection.start_wait()
        attempts = 0

        def converse(call: Call) -> None:
            nonlocal attempts
            attempts += 1
            try:
                one_answer(call, request, response, wait)
            except NotFound:
                if attempts == 1:  # Otherwise an attempt whose answer was lost may have done it.
                    raise

        self._connection.exchange(method, wait, converse)


def _model_name(name: str) -> str:
    return text("the model's name", name)
