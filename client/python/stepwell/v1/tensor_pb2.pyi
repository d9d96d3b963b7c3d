from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
DEVICE_CPU: Device
DEVICE_DISK: Device
DTYPE_BF16: DType
DTYPE_BITS16: DType
DTYPE_BITS32: DType
DTYPE_BITS64: DType
DTYPE_BITS8: DType
DTYPE_BYTES: DType
DTYPE_F16: DType
DTYPE_F32: DType
DTYPE_F64: DType
DTYPE_I64: DType
DTYPE_Q8: DType
DTYPE_SPARSE: DType
ROLE_BUFFER: Role
ROLE_PARAMETER: Role
ROLE_PUBLISHED: Role
ROLE_STATE: Role
ROLE_TABLE: Role

class Amendment(_message.Message):
    __slots__ = ["aliases", "file_dtype", "index", "name", "remove"]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    FILE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REMOVE_FIELD_NUMBER: _ClassVar[int]
    aliases: _containers.RepeatedScalarFieldContainer[str]
    file_dtype: str
    index: int
    name: str
    remove: bool
    def __init__(self, index: _Optional[int] = ..., remove: bool = ..., name: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., file_dtype: _Optional[str] = ...) -> None: ...

class Attachment(_message.Message):
    __slots__ = ["aliases", "blob", "data", "digest", "digest_only", "dtype", "encoded", "hidden", "name", "offset", "parameter", "removed", "shape", "size", "step", "worker"]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    BLOB_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DIGEST_ONLY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ENCODED_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    aliases: _containers.RepeatedScalarFieldContainer[str]
    blob: str
    data: bytes
    digest: bytes
    digest_only: bool
    dtype: str
    encoded: bool
    hidden: bool
    name: str
    offset: int
    parameter: bool
    removed: bool
    shape: _containers.RepeatedScalarFieldContainer[int]
    size: int
    step: int
    worker: str
    def __init__(self, name: _Optional[str] = ..., worker: _Optional[str] = ..., removed: bool = ..., size: _Optional[int] = ..., digest: _Optional[bytes] = ..., data: _Optional[bytes] = ..., digest_only: bool = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., aliases: _Optional[_Iterable[str]] = ..., parameter: bool = ..., hidden: bool = ..., encoded: bool = ..., step: _Optional[int] = ..., blob: _Optional[str] = ..., offset: _Optional[int] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ["form", "ids", "narrow_ids", "weighted", "width"]
    class Form(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    FORM_BAGS: Rows.Form
    FORM_FIELD_NUMBER: _ClassVar[int]
    FORM_IDS: Rows.Form
    FORM_RECORDS: Rows.Form
    FORM_SIGHTINGS: Rows.Form
    FORM_VALUES: Rows.Form
    IDS_FIELD_NUMBER: _ClassVar[int]
    NARROW_IDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTED_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    form: Rows.Form
    ids: int
    narrow_ids: bool
    weighted: bool
    width: int
    def __init__(self, form: _Optional[_Union[Rows.Form, str]] = ..., width: _Optional[int] = ..., ids: _Optional[int] = ..., narrow_ids: bool = ..., weighted: bool = ...) -> None: ...

class Scalar(_message.Message):
    __slots__ = ["name", "value"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    name: str
    value: float
    def __init__(self, name: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ["count", "dtype", "encoded_bytes", "floats", "index", "ints", "name", "offset", "rows", "sets"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ENCODED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SETS_FIELD_NUMBER: _ClassVar[int]
    count: int
    dtype: DType
    encoded_bytes: int
    floats: _containers.RepeatedScalarFieldContainer[float]
    index: int
    ints: _containers.RepeatedScalarFieldContainer[int]
    name: str
    offset: int
    rows: Rows
    sets: bool
    def __init__(self, index: _Optional[int] = ..., offset: _Optional[int] = ..., count: _Optional[int] = ..., dtype: _Optional[_Union[DType, str]] = ..., rows: _Optional[_Union[Rows, _Mapping]] = ..., sets: bool = ..., encoded_bytes: _Optional[int] = ..., name: _Optional[str] = ..., floats: _Optional[_Iterable[float]] = ..., ints: _Optional[_Iterable[int]] = ...) -> None: ...

class Table(_message.Message):
    __slots__ = ["admit_after", "cache_bytes", "cutoff", "dense_rows", "dtype", "expire_after", "init", "max_rows", "optimizer", "slots"]
    class Cutoff(_message.Message):
        __slots__ = ["bins", "end", "first", "oldest"]
        BINS_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        FIRST_FIELD_NUMBER: _ClassVar[int]
        OLDEST_FIELD_NUMBER: _ClassVar[int]
        bins: int
        end: int
        first: int
        oldest: int
        def __init__(self, oldest: _Optional[int] = ..., first: _Optional[int] = ..., end: _Optional[int] = ..., bins: _Optional[int] = ...) -> None: ...
    class Normal(_message.Message):
        __slots__ = ["seed", "std"]
        SEED_FIELD_NUMBER: _ClassVar[int]
        STD_FIELD_NUMBER: _ClassVar[int]
        seed: int
        std: float
        def __init__(self, std: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...
    class Slot(_message.Message):
        __slots__ = ["initial_value", "name", "width"]
        INITIAL_VALUE_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        WIDTH_FIELD_NUMBER: _ClassVar[int]
        initial_value: float
        name: str
        width: int
        def __init__(self, name: _Optional[str] = ..., width: _Optional[int] = ..., initial_value: _Optional[float] = ...) -> None: ...
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CUTOFF_FIELD_NUMBER: _ClassVar[int]
    DENSE_ROWS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    admit_after: int
    cache_bytes: int
    cutoff: Table.Cutoff
    dense_rows: int
    dtype: DType
    expire_after: int
    init: Table.Normal
    max_rows: int
    optimizer: str
    slots: _containers.RepeatedCompositeFieldContainer[Table.Slot]
    def __init__(self, init: _Optional[_Union[Table.Normal, _Mapping]] = ..., admit_after: _Optional[int] = ..., expire_after: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., optimizer: _Optional[str] = ..., slots: _Optional[_Iterable[_Union[Table.Slot, _Mapping]]] = ..., dense_rows: _Optional[int] = ..., dtype: _Optional[_Union[DType, str]] = ..., max_rows: _Optional[int] = ..., cutoff: _Optional[_Union[Table.Cutoff, _Mapping]] = ...) -> None: ...

class TableChange(_message.Message):
    __slots__ = ["admit_after", "cache_bytes", "device", "drop", "expire_after", "max_rows", "table"]
    ADMIT_AFTER_FIELD_NUMBER: _ClassVar[int]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DROP_FIELD_NUMBER: _ClassVar[int]
    EXPIRE_AFTER_FIELD_NUMBER: _ClassVar[int]
    MAX_ROWS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    admit_after: int
    cache_bytes: int
    device: Device
    drop: bool
    expire_after: int
    max_rows: int
    table: str
    def __init__(self, table: _Optional[str] = ..., drop: bool = ..., admit_after: _Optional[int] = ..., expire_after: _Optional[int] = ..., cache_bytes: _Optional[int] = ..., max_rows: _Optional[int] = ..., device: _Optional[_Union[Device, str]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["aliases", "cuts", "device", "dtype", "file_dtype", "former_name", "id", "name", "optimizer", "removed", "role", "scalars", "shape", "shard", "shares", "slot", "steps", "table"]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    CUTS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FILE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    FORMER_NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SCALARS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    aliases: _containers.RepeatedScalarFieldContainer[str]
    cuts: _containers.RepeatedScalarFieldContainer[int]
    device: Device
    dtype: DType
    file_dtype: str
    former_name: str
    id: str
    name: str
    optimizer: str
    removed: bool
    role: Role
    scalars: _containers.RepeatedCompositeFieldContainer[Scalar]
    shape: _containers.RepeatedScalarFieldContainer[int]
    shard: int
    shares: str
    slot: str
    steps: int
    table: Table
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DType, str]] = ..., role: _Optional[_Union[Role, str]] = ..., slot: _Optional[str] = ..., steps: _Optional[int] = ..., cuts: _Optional[_Iterable[int]] = ..., shard: _Optional[int] = ..., aliases: _Optional[_Iterable[str]] = ..., id: _Optional[str] = ..., file_dtype: _Optional[str] = ..., table: _Optional[_Union[Table, _Mapping]] = ..., device: _Optional[_Union[Device, str]] = ..., shares: _Optional[str] = ..., removed: bool = ..., former_name: _Optional[str] = ..., optimizer: _Optional[str] = ..., scalars: _Optional[_Iterable[_Union[Scalar, _Mapping]]] = ...) -> None: ...

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Device(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
