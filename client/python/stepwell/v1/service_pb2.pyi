from stepwell.v1 import optimizer_pb2 as _optimizer_pb2
from stepwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Backup(_message.Message):
    __slots__ = ["bytes", "created_unix_micros", "models", "name", "problem", "series", "shards", "uploaded_bytes"]
    class Model(_message.Message):
        __slots__ = ["name", "step"]
        NAME_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        name: str
        step: int
        def __init__(self, name: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CREATED_UNIX_MICROS_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SERIES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    UPLOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    created_unix_micros: int
    models: _containers.RepeatedCompositeFieldContainer[Backup.Model]
    name: str
    problem: str
    series: str
    shards: int
    uploaded_bytes: int
    def __init__(self, name: _Optional[str] = ..., series: _Optional[str] = ..., created_unix_micros: _Optional[int] = ..., shards: _Optional[int] = ..., models: _Optional[_Iterable[_Union[Backup.Model, _Mapping]]] = ..., bytes: _Optional[int] = ..., uploaded_bytes: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class BackupStatus(_message.Message):
    __slots__ = ["age_seconds", "destination", "interval_seconds", "last", "problem"]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DESTINATION_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    age_seconds: float
    destination: str
    interval_seconds: float
    last: Backup
    problem: str
    def __init__(self, destination: _Optional[str] = ..., last: _Optional[_Union[Backup, _Mapping]] = ..., age_seconds: _Optional[float] = ..., problem: _Optional[str] = ..., interval_seconds: _Optional[float] = ...) -> None: ...

class Checkpoint(_message.Message):
    __slots__ = ["automatic", "bytes", "created_unix_micros", "name", "step"]
    AUTOMATIC_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CREATED_UNIX_MICROS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    automatic: bool
    bytes: int
    created_unix_micros: int
    name: str
    step: int
    def __init__(self, name: _Optional[str] = ..., step: _Optional[int] = ..., created_unix_micros: _Optional[int] = ..., bytes: _Optional[int] = ..., automatic: bool = ...) -> None: ...

class CloseRequest(_message.Message):
    __slots__ = ["session"]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    session: Session
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ...) -> None: ...

class CloseResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class CreateBackupRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class CreateCheckpointRequest(_message.Message):
    __slots__ = ["model", "name", "request_id"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    request_id: int
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., request_id: _Optional[int] = ...) -> None: ...

class DeleteCheckpointRequest(_message.Message):
    __slots__ = ["created_unix_micros", "model", "name"]
    CREATED_UNIX_MICROS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    created_unix_micros: int
    model: str
    name: str
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., created_unix_micros: _Optional[int] = ...) -> None: ...

class DeleteCheckpointResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ["force", "generation", "model", "process"]
    FORCE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    force: bool
    generation: int
    model: str
    process: int
    def __init__(self, model: _Optional[str] = ..., generation: _Optional[int] = ..., process: _Optional[int] = ..., force: bool = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Encoding(_message.Message):
    __slots__ = ["attachments", "changes_per_byte", "provisional", "readable", "touched", "wire"]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_PER_BYTE_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    READABLE_FIELD_NUMBER: _ClassVar[int]
    TOUCHED_FIELD_NUMBER: _ClassVar[int]
    WIRE_FIELD_NUMBER: _ClassVar[int]
    attachments: bool
    changes_per_byte: float
    provisional: bool
    readable: bool
    touched: bool
    wire: _tensor_pb2.DType
    def __init__(self, wire: _Optional[_Union[_tensor_pb2.DType, str]] = ..., readable: bool = ..., attachments: bool = ..., touched: bool = ..., provisional: bool = ..., changes_per_byte: _Optional[float] = ...) -> None: ...

class ErrorDetail(_message.Message):
    __slots__ = ["missing_bytes", "reason", "tensor"]
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    MISSING_BYTES_FIELD_NUMBER: _ClassVar[int]
    REASON_DIVERGED: ErrorDetail.Reason
    REASON_FEED_BROKEN: ErrorDetail.Reason
    REASON_FIELD_NUMBER: _ClassVar[int]
    REASON_GRADIENT_EDITS_DIFFER: ErrorDetail.Reason
    REASON_NOT_PRIMARY: ErrorDetail.Reason
    REASON_OPTIONS_DIFFER: ErrorDetail.Reason
    REASON_SHORT_OF_DISK: ErrorDetail.Reason
    REASON_SHORT_OF_MEMORY: ErrorDetail.Reason
    REASON_UNSPECIFIED: ErrorDetail.Reason
    REASON_VALUES_DIFFER: ErrorDetail.Reason
    REASON_WRONG_BASE: ErrorDetail.Reason
    REASON_WRONG_SERVER: ErrorDetail.Reason
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    missing_bytes: int
    reason: ErrorDetail.Reason
    tensor: str
    def __init__(self, reason: _Optional[_Union[ErrorDetail.Reason, str]] = ..., tensor: _Optional[str] = ..., missing_bytes: _Optional[int] = ...) -> None: ...

class GetClusterRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetClusterResponse(_message.Message):
    __slots__ = ["addresses", "copies", "edition", "is_primary", "shard"]
    class Copies(_message.Message):
        __slots__ = ["primary", "standbys", "term"]
        PRIMARY_FIELD_NUMBER: _ClassVar[int]
        STANDBYS_FIELD_NUMBER: _ClassVar[int]
        TERM_FIELD_NUMBER: _ClassVar[int]
        primary: str
        standbys: _containers.RepeatedScalarFieldContainer[str]
        term: int
        def __init__(self, term: _Optional[int] = ..., primary: _Optional[str] = ..., standbys: _Optional[_Iterable[str]] = ...) -> None: ...
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    IS_PRIMARY_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    copies: _containers.RepeatedCompositeFieldContainer[GetClusterResponse.Copies]
    edition: int
    is_primary: bool
    shard: int
    def __init__(self, addresses: _Optional[_Iterable[str]] = ..., edition: _Optional[int] = ..., copies: _Optional[_Iterable[_Union[GetClusterResponse.Copies, _Mapping]]] = ..., shard: _Optional[int] = ..., is_primary: bool = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = ["model"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ["backup", "copies", "disk_free_bytes", "durability", "memory_limit_bytes", "memory_reserved_bytes", "models", "replication", "shards", "simd", "storage_error", "version"]
    BACKUP_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    DISK_FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DURABILITY_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    REPLICATION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SIMD_FIELD_NUMBER: _ClassVar[int]
    STORAGE_ERROR_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    backup: BackupStatus
    copies: int
    disk_free_bytes: int
    durability: str
    memory_limit_bytes: int
    memory_reserved_bytes: int
    models: _containers.RepeatedCompositeFieldContainer[ModelStatus]
    replication: ReplicationStatus
    shards: _containers.RepeatedCompositeFieldContainer[ShardStatus]
    simd: str
    storage_error: str
    version: str
    def __init__(self, version: _Optional[str] = ..., durability: _Optional[str] = ..., simd: _Optional[str] = ..., memory_limit_bytes: _Optional[int] = ..., memory_reserved_bytes: _Optional[int] = ..., disk_free_bytes: _Optional[int] = ..., storage_error: _Optional[str] = ..., models: _Optional[_Iterable[_Union[ModelStatus, _Mapping]]] = ..., shards: _Optional[_Iterable[_Union[ShardStatus, _Mapping]]] = ..., copies: _Optional[int] = ..., replication: _Optional[_Union[ReplicationStatus, _Mapping]] = ..., backup: _Optional[_Union[BackupStatus, _Mapping]] = ...) -> None: ...

class GradientEdits(_message.Message):
    __slots__ = ["factors", "norm"]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    factors: _containers.RepeatedScalarFieldContainer[float]
    norm: float
    def __init__(self, factors: _Optional[_Iterable[float]] = ..., norm: _Optional[float] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ["hold", "session"]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    hold: bool
    session: Session
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., hold: bool = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ["ended"]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    ended: bool
    def __init__(self, ended: bool = ...) -> None: ...

class ImportRequest(_message.Message):
    __slots__ = ["attachments", "data", "job", "model", "request_id", "slices", "tensors"]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    attachments: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Attachment]
    data: bytes
    job: Job
    model: str
    request_id: int
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    def __init__(self, model: _Optional[str] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., request_id: _Optional[int] = ..., attachments: _Optional[_Iterable[_Union[_tensor_pb2.Attachment, _Mapping]]] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class ImportResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Job(_message.Message):
    __slots__ = ["hyperparameters", "metadata", "mode", "run_id", "step", "structure", "workers"]
    class MetadataEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class Worker(_message.Message):
        __slots__ = ["absent", "cursor", "finished", "name"]
        ABSENT_FIELD_NUMBER: _ClassVar[int]
        CURSOR_FIELD_NUMBER: _ClassVar[int]
        FINISHED_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        absent: bool
        cursor: bytes
        finished: bool
        name: str
        def __init__(self, name: _Optional[str] = ..., finished: bool = ..., cursor: _Optional[bytes] = ..., absent: bool = ...) -> None: ...
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STRUCTURE_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    hyperparameters: _optimizer_pb2.Hyperparameters
    metadata: _containers.ScalarMap[str, str]
    mode: Mode
    run_id: str
    step: int
    structure: str
    workers: _containers.RepeatedCompositeFieldContainer[Job.Worker]
    def __init__(self, run_id: _Optional[str] = ..., hyperparameters: _Optional[_Union[_optimizer_pb2.Hyperparameters, _Mapping]] = ..., mode: _Optional[_Union[Mode, _Mapping]] = ..., step: _Optional[int] = ..., workers: _Optional[_Iterable[_Union[Job.Worker, _Mapping]]] = ..., structure: _Optional[str] = ..., metadata: _Optional[_Mapping[str, str]] = ...) -> None: ...

class ListBackupsRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListBackupsResponse(_message.Message):
    __slots__ = ["backups"]
    BACKUPS_FIELD_NUMBER: _ClassVar[int]
    backups: _containers.RepeatedCompositeFieldContainer[Backup]
    def __init__(self, backups: _Optional[_Iterable[_Union[Backup, _Mapping]]] = ...) -> None: ...

class ListCheckpointsRequest(_message.Message):
    __slots__ = ["model"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ListCheckpointsResponse(_message.Message):
    __slots__ = ["checkpoints"]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedCompositeFieldContainer[Checkpoint]
    def __init__(self, checkpoints: _Optional[_Iterable[_Union[Checkpoint, _Mapping]]] = ...) -> None: ...

class LookupRequest(_message.Message):
    __slots__ = ["checkpoint", "data", "direct", "encoding", "held", "last", "model", "preferred_slot_bytes", "records", "released", "session", "shared", "slices", "state", "use_pipes", "want_pipes", "want_shared_memory"]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PREFERRED_SLOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECORDS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    USE_PIPES_FIELD_NUMBER: _ClassVar[int]
    WANT_PIPES_FIELD_NUMBER: _ClassVar[int]
    WANT_SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    checkpoint: str
    data: bytes
    direct: bool
    encoding: Encoding
    held: Version
    last: bool
    model: str
    preferred_slot_bytes: int
    records: bool
    released: bool
    session: Session
    shared: SharedData
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    state: int
    use_pipes: bool
    want_pipes: bool
    want_shared_memory: bool
    def __init__(self, model: _Optional[str] = ..., session: _Optional[_Union[Session, _Mapping]] = ..., checkpoint: _Optional[str] = ..., last: bool = ..., records: bool = ..., encoding: _Optional[_Union[Encoding, _Mapping]] = ..., held: _Optional[_Union[Version, _Mapping]] = ..., direct: bool = ..., state: _Optional[int] = ..., want_shared_memory: bool = ..., released: bool = ..., use_pipes: bool = ..., want_pipes: bool = ..., preferred_slot_bytes: _Optional[int] = ..., shared: _Optional[_Union[SharedData, _Mapping]] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class Mode(_message.Message):
    __slots__ = ["asynchronous", "elastic", "sync"]
    class Async(_message.Message):
        __slots__ = ["lease", "max_ahead", "max_staleness", "pushes_per_step", "staleness_exponent"]
        LEASE_FIELD_NUMBER: _ClassVar[int]
        MAX_AHEAD_FIELD_NUMBER: _ClassVar[int]
        MAX_STALENESS_FIELD_NUMBER: _ClassVar[int]
        PUSHES_PER_STEP_FIELD_NUMBER: _ClassVar[int]
        STALENESS_EXPONENT_FIELD_NUMBER: _ClassVar[int]
        lease: float
        max_ahead: int
        max_staleness: int
        pushes_per_step: int
        staleness_exponent: float
        def __init__(self, max_staleness: _Optional[int] = ..., max_ahead: _Optional[int] = ..., pushes_per_step: _Optional[int] = ..., staleness_exponent: _Optional[float] = ..., lease: _Optional[float] = ...) -> None: ...
    class Elastic(_message.Message):
        __slots__ = ["grace", "lease", "min_workers"]
        GRACE_FIELD_NUMBER: _ClassVar[int]
        LEASE_FIELD_NUMBER: _ClassVar[int]
        MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
        grace: float
        lease: float
        min_workers: int
        def __init__(self, min_workers: _Optional[int] = ..., grace: _Optional[float] = ..., lease: _Optional[float] = ...) -> None: ...
    class Sync(_message.Message):
        __slots__ = ["workers"]
        WORKERS_FIELD_NUMBER: _ClassVar[int]
        workers: int
        def __init__(self, workers: _Optional[int] = ...) -> None: ...
    ASYNCHRONOUS_FIELD_NUMBER: _ClassVar[int]
    ELASTIC_FIELD_NUMBER: _ClassVar[int]
    SYNC_FIELD_NUMBER: _ClassVar[int]
    asynchronous: Mode.Async
    elastic: Mode.Elastic
    sync: Mode.Sync
    def __init__(self, sync: _Optional[_Union[Mode.Sync, _Mapping]] = ..., elastic: _Optional[_Union[Mode.Elastic, _Mapping]] = ..., asynchronous: _Optional[_Union[Mode.Async, _Mapping]] = ...) -> None: ...

class ModelStatus(_message.Message):
    __slots__ = ["diverged", "finished", "generation", "idle_seconds", "journal_bytes", "last_outcome", "memory_bytes", "mode", "name", "optimizer", "parameters", "problem", "published", "run_id", "shard_bytes", "snapshot_step", "step", "tables", "tensors", "unloaded", "waiting_for", "workers"]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    JOURNAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    LAST_OUTCOME_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SHARD_BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_STEP_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    UNLOADED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FOR_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    diverged: bool
    finished: bool
    generation: int
    idle_seconds: float
    journal_bytes: int
    last_outcome: Outcome
    memory_bytes: int
    mode: Mode
    name: str
    optimizer: str
    parameters: int
    problem: str
    published: bool
    run_id: str
    shard_bytes: _containers.RepeatedScalarFieldContainer[int]
    snapshot_step: int
    step: int
    tables: _containers.RepeatedCompositeFieldContainer[TableStatus]
    tensors: int
    unloaded: bool
    waiting_for: str
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    def __init__(self, name: _Optional[str] = ..., run_id: _Optional[str] = ..., generation: _Optional[int] = ..., step: _Optional[int] = ..., mode: _Optional[_Union[Mode, _Mapping]] = ..., optimizer: _Optional[str] = ..., tensors: _Optional[int] = ..., parameters: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., waiting_for: _Optional[str] = ..., finished: bool = ..., diverged: bool = ..., snapshot_step: _Optional[int] = ..., journal_bytes: _Optional[int] = ..., last_outcome: _Optional[_Union[Outcome, _Mapping]] = ..., shard_bytes: _Optional[_Iterable[int]] = ..., problem: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[TableStatus, _Mapping]]] = ..., unloaded: bool = ..., idle_seconds: _Optional[float] = ..., published: bool = ...) -> None: ...

class OpenRequest(_message.Message):
    __slots__ = ["attachments", "count", "data", "hyperparameters", "lenient", "mode", "mode_is_default", "model", "process", "remove_clip", "remove_groups", "remove_schedule", "run_id", "slices", "table_changes", "takeover", "tensors", "worker"]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    LENIENT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    MODE_IS_DEFAULT_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    REMOVE_CLIP_FIELD_NUMBER: _ClassVar[int]
    REMOVE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    REMOVE_SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    TABLE_CHANGES_FIELD_NUMBER: _ClassVar[int]
    TAKEOVER_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    attachments: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Attachment]
    count: int
    data: bytes
    hyperparameters: _optimizer_pb2.Hyperparameters
    lenient: bool
    mode: Mode
    mode_is_default: bool
    model: str
    process: int
    remove_clip: bool
    remove_groups: bool
    remove_schedule: bool
    run_id: str
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    table_changes: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TableChange]
    takeover: bool
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    worker: str
    def __init__(self, model: _Optional[str] = ..., worker: _Optional[str] = ..., run_id: _Optional[str] = ..., mode: _Optional[_Union[Mode, _Mapping]] = ..., hyperparameters: _Optional[_Union[_optimizer_pb2.Hyperparameters, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., attachments: _Optional[_Iterable[_Union[_tensor_pb2.Attachment, _Mapping]]] = ..., lenient: bool = ..., process: _Optional[int] = ..., takeover: bool = ..., remove_groups: bool = ..., remove_clip: bool = ..., remove_schedule: bool = ..., mode_is_default: bool = ..., count: _Optional[int] = ..., table_changes: _Optional[_Iterable[_Union[_tensor_pb2.TableChange, _Mapping]]] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class OpenResponse(_message.Message):
    __slots__ = ["opened", "send_values", "waiting"]
    class Opened(_message.Message):
        __slots__ = ["attachments", "cursor", "hyperparameters", "mode", "outcome", "resumed", "session", "step"]
        ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
        CURSOR_FIELD_NUMBER: _ClassVar[int]
        HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
        MODE_FIELD_NUMBER: _ClassVar[int]
        OUTCOME_FIELD_NUMBER: _ClassVar[int]
        RESUMED_FIELD_NUMBER: _ClassVar[int]
        SESSION_FIELD_NUMBER: _ClassVar[int]
        STEP_FIELD_NUMBER: _ClassVar[int]
        attachments: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Attachment]
        cursor: bytes
        hyperparameters: _optimizer_pb2.Hyperparameters
        mode: Mode
        outcome: Outcome
        resumed: bool
        session: Session
        step: int
        def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., step: _Optional[int] = ..., cursor: _Optional[bytes] = ..., resumed: bool = ..., hyperparameters: _Optional[_Union[_optimizer_pb2.Hyperparameters, _Mapping]] = ..., mode: _Optional[_Union[Mode, _Mapping]] = ..., attachments: _Optional[_Iterable[_Union[_tensor_pb2.Attachment, _Mapping]]] = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ...) -> None: ...
    OPENED_FIELD_NUMBER: _ClassVar[int]
    SEND_VALUES_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    opened: OpenResponse.Opened
    send_values: bool
    waiting: Waiting
    def __init__(self, waiting: _Optional[_Union[Waiting, _Mapping]] = ..., send_values: bool = ..., opened: _Optional[_Union[OpenResponse.Opened, _Mapping]] = ...) -> None: ...

class Outcome(_message.Message):
    __slots__ = ["applied", "contributors", "grad_norm", "lr_scale", "same_contributors", "scalars", "staleness", "step", "vetoed"]
    class ScalarsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    APPLIED_FIELD_NUMBER: _ClassVar[int]
    CONTRIBUTORS_FIELD_NUMBER: _ClassVar[int]
    GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    LR_SCALE_FIELD_NUMBER: _ClassVar[int]
    SAME_CONTRIBUTORS_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    VETOED_FIELD_NUMBER: _ClassVar[int]
    applied: bool
    contributors: _containers.RepeatedScalarFieldContainer[str]
    grad_norm: float
    lr_scale: float
    same_contributors: bool
    scalars: _containers.ScalarMap[str, float]
    staleness: int
    step: int
    vetoed: bool
    def __init__(self, step: _Optional[int] = ..., applied: bool = ..., contributors: _Optional[_Iterable[str]] = ..., staleness: _Optional[int] = ..., grad_norm: _Optional[float] = ..., scalars: _Optional[_Mapping[str, float]] = ..., lr_scale: _Optional[float] = ..., vetoed: bool = ..., same_contributors: bool = ...) -> None: ...

class PublishRequest(_message.Message):
    __slots__ = ["data", "layout", "model", "part", "parts", "request_id", "slices", "tensors", "version"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    PART_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    layout: int
    model: str
    part: int
    parts: int
    request_id: int
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    version: int
    def __init__(self, model: _Optional[str] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., request_id: _Optional[int] = ..., part: _Optional[int] = ..., parts: _Optional[int] = ..., version: _Optional[int] = ..., layout: _Optional[int] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class PublishResponse(_message.Message):
    __slots__ = ["version", "waiting"]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    version: int
    waiting: Waiting
    def __init__(self, waiting: _Optional[_Union[Waiting, _Mapping]] = ..., version: _Optional[int] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ["after", "checkpoint", "claim", "contents", "encoding", "held", "job", "list_only", "model", "optimizer_state", "resend", "rows", "scan", "session", "wait"]
    class Contents(_message.Message):
        __slots__ = ["everything", "names", "own"]
        EVERYTHING_FIELD_NUMBER: _ClassVar[int]
        NAMES_FIELD_NUMBER: _ClassVar[int]
        OWN_FIELD_NUMBER: _ClassVar[int]
        everything: bool
        names: _containers.RepeatedScalarFieldContainer[str]
        own: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, names: _Optional[_Iterable[str]] = ..., own: _Optional[_Iterable[str]] = ..., everything: bool = ...) -> None: ...
    class Scan(_message.Message):
        __slots__ = ["generation", "since", "table"]
        GENERATION_FIELD_NUMBER: _ClassVar[int]
        SINCE_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        generation: int
        since: int
        table: str
        def __init__(self, table: _Optional[str] = ..., since: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...
    AFTER_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_FIELD_NUMBER: _ClassVar[int]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    LIST_ONLY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_STATE_FIELD_NUMBER: _ClassVar[int]
    RESEND_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SCAN_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    after: int
    checkpoint: str
    claim: bytes
    contents: PullRequest.Contents
    encoding: Encoding
    held: Version
    job: bool
    list_only: bool
    model: str
    optimizer_state: bool
    resend: _containers.RepeatedScalarFieldContainer[int]
    rows: bool
    scan: PullRequest.Scan
    session: Session
    wait: bool
    def __init__(self, model: _Optional[str] = ..., session: _Optional[_Union[Session, _Mapping]] = ..., checkpoint: _Optional[str] = ..., held: _Optional[_Union[Version, _Mapping]] = ..., encoding: _Optional[_Union[Encoding, _Mapping]] = ..., wait: bool = ..., after: _Optional[int] = ..., optimizer_state: bool = ..., job: bool = ..., claim: _Optional[bytes] = ..., rows: bool = ..., resend: _Optional[_Iterable[int]] = ..., contents: _Optional[_Union[PullRequest.Contents, _Mapping]] = ..., scan: _Optional[_Union[PullRequest.Scan, _Mapping]] = ..., list_only: bool = ...) -> None: ...

class PurgeRequest(_message.Message):
    __slots__ = ["delete_checkpoints", "model"]
    DELETE_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    delete_checkpoints: bool
    model: str
    def __init__(self, model: _Optional[str] = ..., delete_checkpoints: bool = ...) -> None: ...

class PurgeResponse(_message.Message):
    __slots__ = ["checkpoints"]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    checkpoints: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, checkpoints: _Optional[_Iterable[str]] = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ["amendments", "answer_ahead", "attachments", "between_steps", "complete", "cursor", "encoding", "gradient_edits", "held", "hyperparameters", "known_contributors", "overrides", "scalars", "sequence", "skip", "veto", "weight"]
    class ScalarsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    AMENDMENTS_FIELD_NUMBER: _ClassVar[int]
    ANSWER_AHEAD_FIELD_NUMBER: _ClassVar[int]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    BETWEEN_STEPS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_EDITS_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    KNOWN_CONTRIBUTORS_FIELD_NUMBER: _ClassVar[int]
    OVERRIDES_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SKIP_FIELD_NUMBER: _ClassVar[int]
    VETO_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    amendments: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Amendment]
    answer_ahead: bool
    attachments: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Attachment]
    between_steps: bool
    complete: bool
    cursor: bytes
    encoding: Encoding
    gradient_edits: GradientEdits
    held: Version
    hyperparameters: _optimizer_pb2.Hyperparameters
    known_contributors: int
    overrides: _containers.RepeatedCompositeFieldContainer[_optimizer_pb2.Override]
    scalars: _containers.ScalarMap[str, float]
    sequence: int
    skip: bool
    veto: bool
    weight: float
    def __init__(self, sequence: _Optional[int] = ..., skip: bool = ..., weight: _Optional[float] = ..., hyperparameters: _Optional[_Union[_optimizer_pb2.Hyperparameters, _Mapping]] = ..., cursor: _Optional[bytes] = ..., scalars: _Optional[_Mapping[str, float]] = ..., held: _Optional[_Union[Version, _Mapping]] = ..., encoding: _Optional[_Union[Encoding, _Mapping]] = ..., overrides: _Optional[_Iterable[_Union[_optimizer_pb2.Override, _Mapping]]] = ..., attachments: _Optional[_Iterable[_Union[_tensor_pb2.Attachment, _Mapping]]] = ..., amendments: _Optional[_Iterable[_Union[_tensor_pb2.Amendment, _Mapping]]] = ..., complete: bool = ..., veto: bool = ..., between_steps: bool = ..., gradient_edits: _Optional[_Union[GradientEdits, _Mapping]] = ..., known_contributors: _Optional[int] = ..., answer_ahead: bool = ...) -> None: ...

class ReplicationStatus(_message.Message):
    __slots__ = ["copies", "min_copies", "problem", "term"]
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    class Copy(_message.Message):
        __slots__ = ["address", "comparisons", "lag_seconds", "mismatches", "role"]
        ADDRESS_FIELD_NUMBER: _ClassVar[int]
        COMPARISONS_FIELD_NUMBER: _ClassVar[int]
        LAG_SECONDS_FIELD_NUMBER: _ClassVar[int]
        MISMATCHES_FIELD_NUMBER: _ClassVar[int]
        ROLE_FIELD_NUMBER: _ClassVar[int]
        address: str
        comparisons: int
        lag_seconds: float
        mismatches: int
        role: ReplicationStatus.Role
        def __init__(self, address: _Optional[str] = ..., role: _Optional[_Union[ReplicationStatus.Role, str]] = ..., lag_seconds: _Optional[float] = ..., comparisons: _Optional[int] = ..., mismatches: _Optional[int] = ...) -> None: ...
    COPIES_FIELD_NUMBER: _ClassVar[int]
    MIN_COPIES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ROLE_CATCHING_UP: ReplicationStatus.Role
    ROLE_IN_SYNC: ReplicationStatus.Role
    ROLE_PRIMARY: ReplicationStatus.Role
    ROLE_UNSPECIFIED: ReplicationStatus.Role
    TERM_FIELD_NUMBER: _ClassVar[int]
    copies: _containers.RepeatedCompositeFieldContainer[ReplicationStatus.Copy]
    min_copies: int
    problem: str
    term: int
    def __init__(self, term: _Optional[int] = ..., copies: _Optional[_Iterable[_Union[ReplicationStatus.Copy, _Mapping]]] = ..., min_copies: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ["model", "name", "request_id"]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    model: str
    name: str
    request_id: int
    def __init__(self, model: _Optional[str] = ..., name: _Optional[str] = ..., request_id: _Optional[int] = ...) -> None: ...

class RestoreResponse(_message.Message):
    __slots__ = ["generation", "saved_as", "step"]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    SAVED_AS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    generation: int
    saved_as: str
    step: int
    def __init__(self, generation: _Optional[int] = ..., step: _Optional[int] = ..., saved_as: _Optional[str] = ...) -> None: ...

class Session(_message.Message):
    __slots__ = ["generation", "id", "model", "volume", "worker"]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VOLUME_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    generation: int
    id: int
    model: str
    volume: int
    worker: str
    def __init__(self, model: _Optional[str] = ..., worker: _Optional[str] = ..., volume: _Optional[int] = ..., generation: _Optional[int] = ..., id: _Optional[int] = ...) -> None: ...

class ShardStatus(_message.Message):
    __slots__ = ["address", "disk_free_bytes", "memory_limit_bytes", "memory_reserved_bytes", "problem", "replication"]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    DISK_FREE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_RESERVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    REPLICATION_FIELD_NUMBER: _ClassVar[int]
    address: str
    disk_free_bytes: int
    memory_limit_bytes: int
    memory_reserved_bytes: int
    problem: str
    replication: ReplicationStatus
    def __init__(self, address: _Optional[str] = ..., problem: _Optional[str] = ..., memory_limit_bytes: _Optional[int] = ..., memory_reserved_bytes: _Optional[int] = ..., disk_free_bytes: _Optional[int] = ..., replication: _Optional[_Union[ReplicationStatus, _Mapping]] = ...) -> None: ...

class SharedData(_message.Message):
    __slots__ = ["size", "slot"]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    size: int
    slot: int
    def __init__(self, slot: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class SharedMemory(_message.Message):
    __slots__ = ["descriptor_number", "name", "pid", "requests", "slot_bytes", "slots", "updates"]
    class Pipe(_message.Message):
        __slots__ = ["descriptor_number", "inode"]
        DESCRIPTOR_NUMBER_FIELD_NUMBER: _ClassVar[int]
        INODE_FIELD_NUMBER: _ClassVar[int]
        descriptor_number: int
        inode: int
        def __init__(self, descriptor_number: _Optional[int] = ..., inode: _Optional[int] = ...) -> None: ...
    DESCRIPTOR_NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    SLOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    descriptor_number: int
    name: str
    pid: int
    requests: SharedMemory.Pipe
    slot_bytes: int
    slots: int
    updates: SharedMemory.Pipe
    def __init__(self, pid: _Optional[int] = ..., descriptor_number: _Optional[int] = ..., name: _Optional[str] = ..., slots: _Optional[int] = ..., slot_bytes: _Optional[int] = ..., requests: _Optional[_Union[SharedMemory.Pipe, _Mapping]] = ..., updates: _Optional[_Union[SharedMemory.Pipe, _Mapping]] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ["claim", "data", "preferred_slot_bytes", "push", "released", "session", "shared", "slices", "use_pipes", "want_pipes", "want_shared_memory"]
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    PREFERRED_SLOT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    USE_PIPES_FIELD_NUMBER: _ClassVar[int]
    WANT_PIPES_FIELD_NUMBER: _ClassVar[int]
    WANT_SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    claim: bytes
    data: bytes
    preferred_slot_bytes: int
    push: Push
    released: bool
    session: Session
    shared: SharedData
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    use_pipes: bool
    want_pipes: bool
    want_shared_memory: bool
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., push: _Optional[_Union[Push, _Mapping]] = ..., want_shared_memory: bool = ..., released: bool = ..., use_pipes: bool = ..., want_pipes: bool = ..., preferred_slot_bytes: _Optional[int] = ..., claim: _Optional[bytes] = ..., shared: _Optional[_Union[SharedData, _Mapping]] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class SwitchoverRequest(_message.Message):
    __slots__ = ["term"]
    TERM_FIELD_NUMBER: _ClassVar[int]
    term: int
    def __init__(self, term: _Optional[int] = ...) -> None: ...

class SwitchoverResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class TableStatus(_message.Message):
    __slots__ = ["admit_after", "bytes", "cache_hits", "cache_misses", "device", "dim", "dtype", "earliest_since", "evictions", "expire_after", "lookup_seconds", "lookups", "max_rows", "memory_bytes", "name", "rows", "shard_rows"]
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_HITS_FIELD_NUMBER: _ClassVar[int]
    CACHE_MISSES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    EARLIEST_SINCE_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_FIELD_NUMBER: _ClassVar[int]
    LOOKUPS_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SHARD_ROWS_FIELD_NUMBER: _ClassVar[int]
    admit_after: int
    bytes: int
    cache_hits: int
    cache_misses: int
    device: _tensor_pb2.Device
    dim: int
    dtype: _tensor_pb2.DType
    earliest_since: int
    evictions: int
    expire_after: int
    lookup_seconds: float
    lookups: _containers.RepeatedScalarFieldContainer[int]
    max_rows: int
    memory_bytes: int
    name: str
    rows: int
    shard_rows: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., dim: _Optional[int] = ..., device: _Optional[_Union[_tensor_pb2.Device, str]] = ..., rows: _Optional[int] = ..., bytes: _Optional[int] = ..., memory_bytes: _Optional[int] = ..., cache_hits: _Optional[int] = ..., cache_misses: _Optional[int] = ..., shard_rows: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., max_rows: _Optional[int] = ..., admit_after: _Optional[int] = ..., expire_after: _Optional[int] = ..., earliest_since: _Optional[int] = ..., evictions: _Optional[int] = ..., lookups: _Optional[_Iterable[int]] = ..., lookup_seconds: _Optional[float] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ["data", "header", "last", "released", "shared", "shared_memory", "slices", "staged", "waiting"]
    class Header(_message.Message):
        __slots__ = ["all_attachments", "attachments", "claim", "finished", "first_tensor", "job", "outcome", "provisional", "state", "table", "tensors", "touched", "version"]
        ALL_ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
        ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
        CLAIM_FIELD_NUMBER: _ClassVar[int]
        FINISHED_FIELD_NUMBER: _ClassVar[int]
        FIRST_TENSOR_FIELD_NUMBER: _ClassVar[int]
        JOB_FIELD_NUMBER: _ClassVar[int]
        OUTCOME_FIELD_NUMBER: _ClassVar[int]
        PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
        STATE_FIELD_NUMBER: _ClassVar[int]
        TABLE_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        TOUCHED_FIELD_NUMBER: _ClassVar[int]
        VERSION_FIELD_NUMBER: _ClassVar[int]
        all_attachments: bool
        attachments: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Attachment]
        claim: bytes
        finished: bool
        first_tensor: int
        job: Job
        outcome: Outcome
        provisional: bool
        state: int
        table: _tensor_pb2.Tensor
        tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
        touched: Update.Touched
        version: Version
        def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ..., first_tensor: _Optional[int] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., finished: bool = ..., outcome: _Optional[_Union[Outcome, _Mapping]] = ..., claim: _Optional[bytes] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., attachments: _Optional[_Iterable[_Union[_tensor_pb2.Attachment, _Mapping]]] = ..., all_attachments: bool = ..., touched: _Optional[_Union[Update.Touched, _Mapping]] = ..., provisional: bool = ..., state: _Optional[int] = ..., table: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    class Touched(_message.Message):
        __slots__ = ["tables"]
        class Ids(_message.Message):
            __slots__ = ["ids", "table"]
            IDS_FIELD_NUMBER: _ClassVar[int]
            TABLE_FIELD_NUMBER: _ClassVar[int]
            ids: bytes
            table: int
            def __init__(self, table: _Optional[int] = ..., ids: _Optional[bytes] = ...) -> None: ...
        TABLES_FIELD_NUMBER: _ClassVar[int]
        tables: _containers.RepeatedCompositeFieldContainer[Update.Touched.Ids]
        def __init__(self, tables: _Optional[_Iterable[_Union[Update.Touched.Ids, _Mapping]]] = ...) -> None: ...
    DATA_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SHARED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    STAGED_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    header: Update.Header
    last: bool
    released: bool
    shared: SharedData
    shared_memory: SharedMemory
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    staged: bool
    waiting: Waiting
    def __init__(self, waiting: _Optional[_Union[Waiting, _Mapping]] = ..., header: _Optional[_Union[Update.Header, _Mapping]] = ..., last: bool = ..., shared_memory: _Optional[_Union[SharedMemory, _Mapping]] = ..., released: bool = ..., staged: bool = ..., shared: _Optional[_Union[SharedData, _Mapping]] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadRequest(_message.Message):
    __slots__ = ["attachments", "data", "groups", "sequence", "session", "slices", "tensors"]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    attachments: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Attachment]
    data: bytes
    groups: _containers.RepeatedCompositeFieldContainer[_optimizer_pb2.Group]
    sequence: int
    session: Session
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    tensors: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., tensors: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., attachments: _Optional[_Iterable[_Union[_tensor_pb2.Attachment, _Mapping]]] = ..., sequence: _Optional[int] = ..., groups: _Optional[_Iterable[_Union[_optimizer_pb2.Group, _Mapping]]] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Version(_message.Message):
    __slots__ = ["generation", "revision", "step", "tensors"]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    generation: int
    revision: int
    step: int
    tensors: int
    def __init__(self, generation: _Optional[int] = ..., step: _Optional[int] = ..., tensors: _Optional[int] = ..., revision: _Optional[int] = ...) -> None: ...

class Waiting(_message.Message):
    __slots__ = ["reason", "wants_answer"]
    REASON_FIELD_NUMBER: _ClassVar[int]
    WANTS_ANSWER_FIELD_NUMBER: _ClassVar[int]
    reason: str
    wants_answer: bool
    def __init__(self, reason: _Optional[str] = ..., wants_answer: bool = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ["finished", "lapsed", "name", "pushed", "step", "turned_away"]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    LAPSED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PUSHED_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    TURNED_AWAY_FIELD_NUMBER: _ClassVar[int]
    finished: bool
    lapsed: bool
    name: str
    pushed: bool
    step: int
    turned_away: int
    def __init__(self, name: _Optional[str] = ..., pushed: bool = ..., finished: bool = ..., step: _Optional[int] = ..., lapsed: bool = ..., turned_away: _Optional[int] = ...) -> None: ...

class WriteRowsRequest(_message.Message):
    __slots__ = ["changes", "data", "model", "session", "slices"]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SLICES_FIELD_NUMBER: _ClassVar[int]
    changes: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.TableChange]
    data: bytes
    model: str
    session: Session
    slices: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Slice]
    def __init__(self, session: _Optional[_Union[Session, _Mapping]] = ..., model: _Optional[str] = ..., changes: _Optional[_Iterable[_Union[_tensor_pb2.TableChange, _Mapping]]] = ..., slices: _Optional[_Iterable[_Union[_tensor_pb2.Slice, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...

class WriteRowsResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...
