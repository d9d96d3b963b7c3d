from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
DTYPE_BF16: DType
DTYPE_F16: DType
DTYPE_F32: DType
DTYPE_F64: DType
DTYPE_I64: DType
DTYPE_Q8: DType
ROLE_BUFFER: Role
ROLE_PARAMETER: Role
ROLE_STATE: Role

class Slice(_message.Message):
    __slots__ = ["count", "dtype", "floats", "index", "ints", "name", "offset"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    count: int
    dtype: DType
    floats: _containers.RepeatedScalarFieldContainer[float]
    index: int
    ints: _containers.RepeatedScalarFieldContainer[int]
    name: str
    offset: int
    def __init__(self, index: _Optional[int] = ..., offset: _Optional[int] = ..., count: _Optional[int] = ..., dtype: _Optional[_Union[DType, str]] = ..., name: _Optional[str] = ..., floats: _Optional[_Iterable[float]] = ..., ints: _Optional[_Iterable[int]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["aliases", "cuts", "dtype", "file_dtype", "id", "name", "role", "shape", "shard", "slot", "steps"]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    CUTS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FILE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    aliases: _containers.RepeatedScalarFieldContainer[str]
    cuts: _containers.RepeatedScalarFieldContainer[int]
    dtype: DType
    file_dtype: str
    id: str
    name: str
    role: Role
    shape: _containers.RepeatedScalarFieldContainer[int]
    shard: int
    slot: str
    steps: int
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DType, str]] = ..., role: _Optional[_Union[Role, str]] = ..., slot: _Optional[str] = ..., steps: _Optional[int] = ..., cuts: _Optional[_Iterable[int]] = ..., shard: _Optional[int] = ..., aliases: _Optional[_Iterable[str]] = ..., id: _Optional[str] = ..., file_dtype: _Optional[str] = ...) -> None: ...

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
