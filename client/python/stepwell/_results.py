"""What the server says: replies, status, checkpoints and backups."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone

from stepwell._modes import Mode, to_mode
from stepwell._tables import ROW_DTYPES
from stepwell.v1 import service_pb2, tensor_pb2


@dataclass(slots=True, kw_only=True)
class Reply:
    """What became of a push."""

    global_step: int  #: The step that its round made or, if it was turned away, the model's.
    applied: bool  #: Whether its values count in that step. False if skipped or turned away.
    contributors: list[str]  #: The workers whose values count, in worker order.
    staleness: int  #: How many steps old the parameters behind it were. Always 0 in `Sync`.
    grad_norm: float  #: The L2 norm of the round's mean gradient, before clipping.
    scalars: dict[str, float]  #: For each name, the weighted mean over the round.
    lr_scale: float | None = None  #: The schedule's factor on the rates, if the model has one.
    vetoed: bool = False  #: A worker's loss scale overflowed, so no gradient of the round counts.


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    """Where one worker stands."""

    name: str
    pushed: bool  #: It has a push in the open round.
    finished: bool
    global_step: int  #: The step of its last committed push.
    lapsed: bool = False  #: Its lease has run out, so nothing waits for it. Never in `Sync`.
    turned_away: int = 0  #: How many of its latest pushes in a row were late or too stale.


@dataclass(frozen=True, kw_only=True)
class TableStatus:
    """Where one table stands, over all shards."""

    name: str
    dim: int
    device: str
    rows: int  #: The rows that are stored, which for a while include some that have expired.
    bytes: int  #: Their size, with their optimizer state.
    memory_bytes: int
    cache_hits: int  #: On "disk", the rows found in the cache since the model was loaded.
    cache_misses: int  #: On "disk", the rows not found in the cache since then.
    shard_rows: list[int]  #: In a cluster, `rows` for each shard.
    dtype: str = "f32"
    max_rows: int | None = None
    admit_after: int = 1
    expire_after: int | None = None
    earliest_since: int = 0  #: The earliest step that a scan may give as `since`.
    evictions: int = 0  #: The rows that `max_rows` has evicted since the model was loaded.


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    """Where one model stands."""

    name: str
    run_id: str
    generation: int
    global_step: int
    mode: Mode
    optimizer: str
    tensors: int
    parameters: int
    memory_bytes: int
    workers: list[WorkerStatus]
    waiting_for: str  #: For people. Empty unless the model waits for a worker or a shard.
    finished: bool
    diverged: bool  #: A step left a value that is not finite.
    snapshot_step: int
    journal_bytes: int
    last_step: Reply | None
    shard_bytes: list[int]  #: In a cluster, each shard's bytes of parameters, buffers and tables.
    problem: str  #: Why the model cannot go on: it is quarantined, or a shard has lost its part.
    tables: dict[str, TableStatus] = field(default_factory=dict)
    unloaded: bool = False  #: It was idle and has left memory. Its next call brings it back.
    idle: float = field(default=0, compare=False)  #: Seconds since its last step, open or load.
    #: Its values are published, so it has no mode or optimizer. `global_step` is its version.
    published: bool = False


@dataclass(frozen=True, kw_only=True)
class CopyStatus:
    """One of the servers that have a shard."""

    address: str
    role: str  #: "primary", "in_sync" or "catching_up". Only a standby in sync can be promoted.
    lag: float = field(compare=False)  #: Seconds since the state in its memory was the primary's.
    comparisons: int  #: How often it has compared the hash of its state with the primary's.
    mismatches: int  #: How many of those comparisons found a difference.


@dataclass(frozen=True, kw_only=True)
class ReplicationStatus:
    """The copies of one shard, as one of them sees it."""

    term: int  #: Rises each time that a copy becomes the primary.
    copies: list[CopyStatus]  #: The server that answered, and then the others.
    min_copies: int
    problem: str  #: What it waits for, or why a standby cannot join. Empty if all is well.


@dataclass(frozen=True, kw_only=True)
class Backup:
    """Every model of a server or a cluster, each at one step, in a directory or a bucket."""

    name: str
    series: str  #: Names the server, or the cluster, that made it.
    created: datetime
    shards: int
    models: dict[str, int]  #: The step of each.
    bytes: int
    uploaded_bytes: int  #: How much of it no earlier backup had.
    #: Why it cannot be restored, or which models it lacks or has only from an earlier backup.
    problem: str


@dataclass(frozen=True, kw_only=True)
class BackupStatus:
    """How a server's backups are going."""

    destination: str
    last: Backup | None  #: This server's newest backup.
    #: Seconds since `last` began or, if there is none, since the server started.
    age: float = field(compare=False)
    interval: float  #: Seconds between two backups.
    problem: str  #: Why the latest attempt failed. Empty if it did not.


@dataclass(frozen=True, kw_only=True)
class ShardStatus:
    """One server of a cluster. Its figures are 0 if it did not answer."""

    address: str
    problem: str  #: Why models cannot use it. Empty if it is well.
    memory_limit_bytes: int
    memory_reserved_bytes: int
    disk_free_bytes: int
    replication: ReplicationStatus | None = None  #: None without an arbiter.


@dataclass(frozen=True, kw_only=True)
class ServerStatus:
    """A server that is alone, or the lead of a cluster. Without its lead, there are no models."""

    version: str
    durability: str
    simd: str
    memory_limit_bytes: int
    memory_reserved_bytes: int
    disk_free_bytes: int
    storage_error: str  #: Why storage refuses writes. Empty if it is well.
    models: dict[str, ModelStatus]
    shards: list[ShardStatus]  #: In order. Empty for a server that is alone.
    #: The copies in sync, counting the primary. In a cluster, the fewest that any shard has.
    copies: int = 1
    replication: ReplicationStatus | None = None  #: In a cluster, the lead's. None with no arbiter.
    backup: BackupStatus | None = None  #: None without --backup-to.


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A kept step of a model."""

    name: str
    global_step: int
    created: datetime
    bytes: int
    automatic: bool  #: Made by the server's timer, which also removes it in time.


@dataclass(frozen=True, kw_only=True)
class Restored:
    """Where a model stands after a restore."""

    generation: int
    global_step: int
    saved_as: str  #: The checkpoint that holds the state that was replaced.


def to_reply(outcome: service_pb2.Outcome, known: Sequence[str] = ()) -> Reply:
    """`known` are the contributors to use if the outcome says that they have not changed."""
    scalars = outcome.scalars
    return Reply(
        global_step=outcome.step,
        applied=outcome.applied,
        contributors=list(known) if outcome.same_contributors else outcome.contributors[:],
        staleness=outcome.staleness,
        grad_norm=outcome.grad_norm,
        scalars=dict(scalars) if scalars else {},
        lr_scale=outcome.lr_scale if outcome.HasField("lr_scale") else None,
        vetoed=outcome.vetoed,
    )


def _to_datetime(unix_micros: int) -> datetime:
    return datetime.fromtimestamp(unix_micros / 1e6, timezone.utc)


def to_checkpoint(message: service_pb2.Checkpoint) -> Checkpoint:
    return Checkpoint(
        name=message.name,
        global_step=message.step,
        created=_to_datetime(message.created_unix_micros),
        bytes=message.bytes,
        automatic=message.automatic,
    )


def to_backup(message: service_pb2.Backup) -> Backup:
    return Backup(
        name=message.name,
        series=message.series,
        created=_to_datetime(message.created_unix_micros),
        shards=message.shards,
        models={model.name: model.step for model in message.models},
        bytes=message.bytes,
        uploaded_bytes=message.uploaded_bytes,
        problem=message.problem,
    )


def _to_backup_status(status: service_pb2.BackupStatus) -> BackupStatus:
    return BackupStatus(
        destination=status.destination,
        last=to_backup(status.last) if status.HasField("last") else None,
        age=status.age_seconds,
        interval=status.interval_seconds,
        problem=status.problem,
    )


def _to_replication(
    status: service_pb2.GetStatusResponse | service_pb2.ShardStatus,
) -> ReplicationStatus | None:
    if not status.HasField("replication"):
        return None
    message = status.replication
    roles = {code: name.removeprefix("ROLE_").lower() for name, code in message.Role.items()}
    copies = [
        CopyStatus(
            address=copy.address,
            role=roles.get(copy.role, "unspecified"),
            lag=copy.lag_seconds,
            comparisons=copy.comparisons,
            mismatches=copy.mismatches,
        )
        for copy in message.copies
    ]
    return ReplicationStatus(
        term=message.term, copies=copies, min_copies=message.min_copies, problem=message.problem
    )


def _to_table_status(table: service_pb2.TableStatus) -> TableStatus:
    return TableStatus(
        name=table.name,
        dim=table.dim,
        device="disk" if table.device == tensor_pb2.DEVICE_DISK else "cpu",
        rows=table.rows,
        bytes=table.bytes,
        memory_bytes=table.memory_bytes,
        cache_hits=table.cache_hits,
        cache_misses=table.cache_misses,
        shard_rows=table.shard_rows[:],
        dtype=next((name for name, code in ROW_DTYPES.items() if code == table.dtype), "unknown"),
        max_rows=table.max_rows or None,
        admit_after=table.admit_after or 1,
        expire_after=table.expire_after or None,
        earliest_since=table.earliest_since,
        evictions=table.evictions,
    )


def _to_model_status(model: service_pb2.ModelStatus) -> ModelStatus:
    return ModelStatus(
        name=model.name,
        run_id=model.run_id,
        generation=model.generation,
        global_step=model.step,
        mode=to_mode(model.mode),
        optimizer=model.optimizer,
        tensors=model.tensors,
        parameters=model.parameters,
        memory_bytes=model.memory_bytes,
        workers=[
            WorkerStatus(
                name=w.name,
                pushed=w.pushed,
                finished=w.finished,
                global_step=w.step,
                lapsed=w.lapsed,
                turned_away=w.turned_away,
            )
            for w in model.workers
        ],
        waiting_for=model.waiting_for,
        finished=model.finished,
        diverged=model.diverged,
        snapshot_step=model.snapshot_step,
        journal_bytes=model.journal_bytes,
        last_step=to_reply(model.last_outcome) if model.HasField("last_outcome") else None,
        shard_bytes=model.shard_bytes[:],
        problem=model.problem,
        tables={table.name: _to_table_status(table) for table in model.tables},
        unloaded=model.unloaded,
        idle=model.idle_seconds,
        published=model.published,
    )


def to_server_status(server: service_pb2.GetStatusResponse) -> ServerStatus:
    return ServerStatus(
        version=server.version,
        durability=server.durability,
        simd=server.simd,
        memory_limit_bytes=server.memory_limit_bytes,
        memory_reserved_bytes=server.memory_reserved_bytes,
        disk_free_bytes=server.disk_free_bytes,
        storage_error=server.storage_error,
        models={model.name: _to_model_status(model) for model in server.models},
        shards=[
            ShardStatus(
                address=s.address,
                problem=s.problem,
                memory_limit_bytes=s.memory_limit_bytes,
                memory_reserved_bytes=s.memory_reserved_bytes,
                disk_free_bytes=s.disk_free_bytes,
                replication=_to_replication(s),
            )
            for s in server.shards
        ],
        copies=server.copies,
        replication=_to_replication(server),
        backup=_to_backup_status(server.backup) if server.HasField("backup") else None,
    )
