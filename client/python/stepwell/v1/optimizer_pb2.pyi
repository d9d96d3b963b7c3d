from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Adagrad(_message.Message):
    __slots__ = ["eps", "initial_accumulator_value", "lr_decay", "maximize", "weight_decay"]
    EPS_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    LR_DECAY_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    eps: float
    initial_accumulator_value: float
    lr_decay: float
    maximize: bool
    weight_decay: float
    def __init__(self, lr_decay: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., maximize: bool = ...) -> None: ...

class Adam(_message.Message):
    __slots__ = ["amsgrad", "beta1", "beta2", "eps", "maximize", "weight_decay"]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    amsgrad: bool
    beta1: float
    beta2: float
    eps: float
    maximize: bool
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., amsgrad: bool = ..., maximize: bool = ...) -> None: ...

class AdamW(_message.Message):
    __slots__ = ["amsgrad", "beta1", "beta2", "cautious", "eps", "maximize", "weight_decay"]
    AMSGRAD_FIELD_NUMBER: _ClassVar[int]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    CAUTIOUS_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    amsgrad: bool
    beta1: float
    beta2: float
    cautious: bool
    eps: float
    maximize: bool
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., amsgrad: bool = ..., maximize: bool = ..., cautious: bool = ...) -> None: ...

class Clip(_message.Message):
    __slots__ = ["norm", "tensor_norm", "value"]
    NORM_FIELD_NUMBER: _ClassVar[int]
    TENSOR_NORM_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    norm: float
    tensor_norm: float
    value: float
    def __init__(self, norm: _Optional[float] = ..., tensor_norm: _Optional[float] = ..., value: _Optional[float] = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ["optimizer", "params"]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    optimizer: Optimizer
    params: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, params: _Optional[_Iterable[str]] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ...) -> None: ...

class Hyperparameters(_message.Message):
    __slots__ = ["clip", "groups", "optimizer"]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    clip: Clip
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    optimizer: Optimizer
    def __init__(self, optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., clip: _Optional[_Union[Clip, _Mapping]] = ...) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ["adagrad", "adam", "adamw", "lr", "rmsprop", "sgd"]
    ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ADAMW_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_FIELD_NUMBER: _ClassVar[int]
    SGD_FIELD_NUMBER: _ClassVar[int]
    adagrad: Adagrad
    adam: Adam
    adamw: AdamW
    lr: float
    rmsprop: RmsProp
    sgd: Sgd
    def __init__(self, lr: _Optional[float] = ..., sgd: _Optional[_Union[Sgd, _Mapping]] = ..., adam: _Optional[_Union[Adam, _Mapping]] = ..., adamw: _Optional[_Union[AdamW, _Mapping]] = ..., adagrad: _Optional[_Union[Adagrad, _Mapping]] = ..., rmsprop: _Optional[_Union[RmsProp, _Mapping]] = ...) -> None: ...

class RmsProp(_message.Message):
    __slots__ = ["alpha", "centered", "eps", "maximize", "momentum", "weight_decay"]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    CENTERED_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    alpha: float
    centered: bool
    eps: float
    maximize: bool
    momentum: float
    weight_decay: float
    def __init__(self, alpha: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., momentum: _Optional[float] = ..., centered: bool = ..., maximize: bool = ...) -> None: ...

class Sgd(_message.Message):
    __slots__ = ["dampening", "maximize", "momentum", "nesterov", "weight_decay"]
    DAMPENING_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    dampening: float
    maximize: bool
    momentum: float
    nesterov: bool
    weight_decay: float
    def __init__(self, momentum: _Optional[float] = ..., dampening: _Optional[float] = ..., nesterov: bool = ..., weight_decay: _Optional[float] = ..., maximize: bool = ...) -> None: ...
