from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Adadelta(_message.Message):
    __slots__ = ["eps", "maximize", "rho", "weight_decay"]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    RHO_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    eps: float
    maximize: bool
    rho: float
    weight_decay: float
    def __init__(self, rho: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ...) -> None: ...

class Adafactor(_message.Message):
    __slots__ = ["beta2_decay", "d", "eps1", "eps2", "maximize", "relative_step", "scale_parameter", "square_eps", "weight_decay"]
    BETA2_DECAY_FIELD_NUMBER: _ClassVar[int]
    D_FIELD_NUMBER: _ClassVar[int]
    EPS1_FIELD_NUMBER: _ClassVar[int]
    EPS2_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    RELATIVE_STEP_FIELD_NUMBER: _ClassVar[int]
    SCALE_PARAMETER_FIELD_NUMBER: _ClassVar[int]
    SQUARE_EPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    beta2_decay: float
    d: float
    eps1: float
    eps2: float
    maximize: bool
    relative_step: bool
    scale_parameter: bool
    square_eps: float
    weight_decay: float
    def __init__(self, beta2_decay: _Optional[float] = ..., eps1: _Optional[float] = ..., eps2: _Optional[float] = ..., d: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ..., square_eps: _Optional[float] = ..., relative_step: bool = ..., scale_parameter: bool = ...) -> None: ...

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

class Adamax(_message.Message):
    __slots__ = ["beta1", "beta2", "eps", "maximize", "weight_decay"]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    beta1: float
    beta2: float
    eps: float
    maximize: bool
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ...) -> None: ...

class Adan(_message.Message):
    __slots__ = ["beta1", "beta2", "beta3", "eps", "maximize", "no_prox", "weight_decay"]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    BETA3_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    NO_PROX_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    beta1: float
    beta2: float
    beta3: float
    eps: float
    maximize: bool
    no_prox: bool
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., beta3: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., no_prox: bool = ..., maximize: bool = ...) -> None: ...

class Asgd(_message.Message):
    __slots__ = ["alpha", "lambd", "maximize", "t0", "weight_decay"]
    ALPHA_FIELD_NUMBER: _ClassVar[int]
    LAMBD_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    T0_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    alpha: float
    lambd: float
    maximize: bool
    t0: float
    weight_decay: float
    def __init__(self, lambd: _Optional[float] = ..., alpha: _Optional[float] = ..., t0: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ...) -> None: ...

class Clip(_message.Message):
    __slots__ = ["norm", "tensor_norm", "value"]
    NORM_FIELD_NUMBER: _ClassVar[int]
    TENSOR_NORM_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    norm: float
    tensor_norm: float
    value: float
    def __init__(self, norm: _Optional[float] = ..., tensor_norm: _Optional[float] = ..., value: _Optional[float] = ...) -> None: ...

class Ftrl(_message.Message):
    __slots__ = ["beta", "from_zero", "initial_accumulator_value", "l1", "l2"]
    BETA_FIELD_NUMBER: _ClassVar[int]
    FROM_ZERO_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    L1_FIELD_NUMBER: _ClassVar[int]
    L2_FIELD_NUMBER: _ClassVar[int]
    beta: float
    from_zero: bool
    initial_accumulator_value: float
    l1: float
    l2: float
    def __init__(self, l1: _Optional[float] = ..., l2: _Optional[float] = ..., beta: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ..., from_zero: bool = ...) -> None: ...

class Group(_message.Message):
    __slots__ = ["optimizer", "params"]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    optimizer: Optimizer
    params: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, params: _Optional[_Iterable[str]] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ...) -> None: ...

class Hyperparameters(_message.Message):
    __slots__ = ["clip", "groups", "optimizer", "schedule"]
    CLIP_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    clip: Clip
    groups: _containers.RepeatedCompositeFieldContainer[Group]
    optimizer: Optimizer
    schedule: Schedule
    def __init__(self, optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., groups: _Optional[_Iterable[_Union[Group, _Mapping]]] = ..., clip: _Optional[_Union[Clip, _Mapping]] = ..., schedule: _Optional[_Union[Schedule, _Mapping]] = ...) -> None: ...

class Lamb(_message.Message):
    __slots__ = ["beta1", "beta2", "eps", "maximize", "use_trust_ratio", "weight_decay"]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    USE_TRUST_RATIO_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    beta1: float
    beta2: float
    eps: float
    maximize: bool
    use_trust_ratio: bool
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., use_trust_ratio: bool = ..., maximize: bool = ...) -> None: ...

class Lion(_message.Message):
    __slots__ = ["beta1", "beta2", "maximize", "weight_decay"]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    beta1: float
    beta2: float
    maximize: bool
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., weight_decay: _Optional[float] = ..., maximize: bool = ...) -> None: ...

class Muon(_message.Message):
    __slots__ = ["dampening", "eps", "match_rms_adamw", "momentum", "nesterov", "ns_a", "ns_b", "ns_c", "ns_steps", "sgd_momentum", "spectral_unclamped", "weight_decay"]
    DAMPENING_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MATCH_RMS_ADAMW_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    NESTEROV_FIELD_NUMBER: _ClassVar[int]
    NS_A_FIELD_NUMBER: _ClassVar[int]
    NS_B_FIELD_NUMBER: _ClassVar[int]
    NS_C_FIELD_NUMBER: _ClassVar[int]
    NS_STEPS_FIELD_NUMBER: _ClassVar[int]
    SGD_MOMENTUM_FIELD_NUMBER: _ClassVar[int]
    SPECTRAL_UNCLAMPED_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    dampening: float
    eps: float
    match_rms_adamw: bool
    momentum: float
    nesterov: bool
    ns_a: float
    ns_b: float
    ns_c: float
    ns_steps: float
    sgd_momentum: bool
    spectral_unclamped: bool
    weight_decay: float
    def __init__(self, weight_decay: _Optional[float] = ..., momentum: _Optional[float] = ..., nesterov: bool = ..., ns_a: _Optional[float] = ..., ns_b: _Optional[float] = ..., ns_c: _Optional[float] = ..., ns_steps: _Optional[float] = ..., eps: _Optional[float] = ..., match_rms_adamw: bool = ..., spectral_unclamped: bool = ..., sgd_momentum: bool = ..., dampening: _Optional[float] = ...) -> None: ...

class NAdam(_message.Message):
    __slots__ = ["beta1", "beta2", "decoupled_weight_decay", "eps", "maximize", "momentum_decay", "weight_decay"]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    DECOUPLED_WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    MOMENTUM_DECAY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    beta1: float
    beta2: float
    decoupled_weight_decay: bool
    eps: float
    maximize: bool
    momentum_decay: float
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., momentum_decay: _Optional[float] = ..., decoupled_weight_decay: bool = ..., maximize: bool = ...) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ["adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "adan", "asgd", "ftrl", "lamb", "lion", "lr", "muon", "nadam", "radam", "rmsprop", "rowwise_adagrad", "rprop", "sgd"]
    ADADELTA_FIELD_NUMBER: _ClassVar[int]
    ADAFACTOR_FIELD_NUMBER: _ClassVar[int]
    ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    ADAMAX_FIELD_NUMBER: _ClassVar[int]
    ADAMW_FIELD_NUMBER: _ClassVar[int]
    ADAM_FIELD_NUMBER: _ClassVar[int]
    ADAN_FIELD_NUMBER: _ClassVar[int]
    ASGD_FIELD_NUMBER: _ClassVar[int]
    FTRL_FIELD_NUMBER: _ClassVar[int]
    LAMB_FIELD_NUMBER: _ClassVar[int]
    LION_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    MUON_FIELD_NUMBER: _ClassVar[int]
    NADAM_FIELD_NUMBER: _ClassVar[int]
    RADAM_FIELD_NUMBER: _ClassVar[int]
    RMSPROP_FIELD_NUMBER: _ClassVar[int]
    ROWWISE_ADAGRAD_FIELD_NUMBER: _ClassVar[int]
    RPROP_FIELD_NUMBER: _ClassVar[int]
    SGD_FIELD_NUMBER: _ClassVar[int]
    adadelta: Adadelta
    adafactor: Adafactor
    adagrad: Adagrad
    adam: Adam
    adamax: Adamax
    adamw: AdamW
    adan: Adan
    asgd: Asgd
    ftrl: Ftrl
    lamb: Lamb
    lion: Lion
    lr: float
    muon: Muon
    nadam: NAdam
    radam: RAdam
    rmsprop: RmsProp
    rowwise_adagrad: RowwiseAdagrad
    rprop: Rprop
    sgd: Sgd
    def __init__(self, lr: _Optional[float] = ..., sgd: _Optional[_Union[Sgd, _Mapping]] = ..., adam: _Optional[_Union[Adam, _Mapping]] = ..., adamw: _Optional[_Union[AdamW, _Mapping]] = ..., adagrad: _Optional[_Union[Adagrad, _Mapping]] = ..., rmsprop: _Optional[_Union[RmsProp, _Mapping]] = ..., rowwise_adagrad: _Optional[_Union[RowwiseAdagrad, _Mapping]] = ..., ftrl: _Optional[_Union[Ftrl, _Mapping]] = ..., lion: _Optional[_Union[Lion, _Mapping]] = ..., adadelta: _Optional[_Union[Adadelta, _Mapping]] = ..., adamax: _Optional[_Union[Adamax, _Mapping]] = ..., radam: _Optional[_Union[RAdam, _Mapping]] = ..., nadam: _Optional[_Union[NAdam, _Mapping]] = ..., asgd: _Optional[_Union[Asgd, _Mapping]] = ..., rprop: _Optional[_Union[Rprop, _Mapping]] = ..., adan: _Optional[_Union[Adan, _Mapping]] = ..., lamb: _Optional[_Union[Lamb, _Mapping]] = ..., adafactor: _Optional[_Union[Adafactor, _Mapping]] = ..., muon: _Optional[_Union[Muon, _Mapping]] = ...) -> None: ...

class Override(_message.Message):
    __slots__ = ["optimizer", "options", "params"]
    class OptionsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    optimizer: Optimizer
    options: _containers.ScalarMap[str, float]
    params: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, params: _Optional[_Iterable[str]] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., options: _Optional[_Mapping[str, float]] = ...) -> None: ...

class RAdam(_message.Message):
    __slots__ = ["beta1", "beta2", "decoupled_weight_decay", "eps", "maximize", "weight_decay"]
    BETA1_FIELD_NUMBER: _ClassVar[int]
    BETA2_FIELD_NUMBER: _ClassVar[int]
    DECOUPLED_WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    EPS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DECAY_FIELD_NUMBER: _ClassVar[int]
    beta1: float
    beta2: float
    decoupled_weight_decay: bool
    eps: float
    maximize: bool
    weight_decay: float
    def __init__(self, beta1: _Optional[float] = ..., beta2: _Optional[float] = ..., eps: _Optional[float] = ..., weight_decay: _Optional[float] = ..., decoupled_weight_decay: bool = ..., maximize: bool = ...) -> None: ...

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

class RowwiseAdagrad(_message.Message):
    __slots__ = ["eps", "initial_accumulator_value"]
    EPS_FIELD_NUMBER: _ClassVar[int]
    INITIAL_ACCUMULATOR_VALUE_FIELD_NUMBER: _ClassVar[int]
    eps: float
    initial_accumulator_value: float
    def __init__(self, eps: _Optional[float] = ..., initial_accumulator_value: _Optional[float] = ...) -> None: ...

class Rprop(_message.Message):
    __slots__ = ["eta_minus", "eta_plus", "maximize", "step_size_max", "step_size_min"]
    ETA_MINUS_FIELD_NUMBER: _ClassVar[int]
    ETA_PLUS_FIELD_NUMBER: _ClassVar[int]
    MAXIMIZE_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZE_MAX_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZE_MIN_FIELD_NUMBER: _ClassVar[int]
    eta_minus: float
    eta_plus: float
    maximize: bool
    step_size_max: float
    step_size_min: float
    def __init__(self, eta_minus: _Optional[float] = ..., eta_plus: _Optional[float] = ..., step_size_min: _Optional[float] = ..., step_size_max: _Optional[float] = ..., maximize: bool = ...) -> None: ...

class Schedule(_message.Message):
    __slots__ = ["constant", "cosine", "exponential", "linear", "noam", "sequential", "step", "warmup"]
    class Constant(_message.Message):
        __slots__ = ["factor"]
        FACTOR_FIELD_NUMBER: _ClassVar[int]
        factor: float
        def __init__(self, factor: _Optional[float] = ...) -> None: ...
    class Cosine(_message.Message):
        __slots__ = ["end_factor", "steps"]
        END_FACTOR_FIELD_NUMBER: _ClassVar[int]
        STEPS_FIELD_NUMBER: _ClassVar[int]
        end_factor: float
        steps: int
        def __init__(self, steps: _Optional[int] = ..., end_factor: _Optional[float] = ...) -> None: ...
    class Exponential(_message.Message):
        __slots__ = ["gamma"]
        GAMMA_FIELD_NUMBER: _ClassVar[int]
        gamma: float
        def __init__(self, gamma: _Optional[float] = ...) -> None: ...
    class Linear(_message.Message):
        __slots__ = ["end_factor", "start_factor", "steps"]
        END_FACTOR_FIELD_NUMBER: _ClassVar[int]
        START_FACTOR_FIELD_NUMBER: _ClassVar[int]
        STEPS_FIELD_NUMBER: _ClassVar[int]
        end_factor: float
        start_factor: float
        steps: int
        def __init__(self, steps: _Optional[int] = ..., start_factor: _Optional[float] = ..., end_factor: _Optional[float] = ...) -> None: ...
    class Noam(_message.Message):
        __slots__ = ["model_size", "warmup_steps"]
        MODEL_SIZE_FIELD_NUMBER: _ClassVar[int]
        WARMUP_STEPS_FIELD_NUMBER: _ClassVar[int]
        model_size: int
        warmup_steps: int
        def __init__(self, model_size: _Optional[int] = ..., warmup_steps: _Optional[int] = ...) -> None: ...
    class Sequential(_message.Message):
        __slots__ = ["milestones", "schedules"]
        MILESTONES_FIELD_NUMBER: _ClassVar[int]
        SCHEDULES_FIELD_NUMBER: _ClassVar[int]
        milestones: _containers.RepeatedScalarFieldContainer[int]
        schedules: _containers.RepeatedCompositeFieldContainer[Schedule]
        def __init__(self, schedules: _Optional[_Iterable[_Union[Schedule, _Mapping]]] = ..., milestones: _Optional[_Iterable[int]] = ...) -> None: ...
    class Step(_message.Message):
        __slots__ = ["gamma", "step_size"]
        GAMMA_FIELD_NUMBER: _ClassVar[int]
        STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
        gamma: float
        step_size: int
        def __init__(self, step_size: _Optional[int] = ..., gamma: _Optional[float] = ...) -> None: ...
    CONSTANT_FIELD_NUMBER: _ClassVar[int]
    COSINE_FIELD_NUMBER: _ClassVar[int]
    EXPONENTIAL_FIELD_NUMBER: _ClassVar[int]
    LINEAR_FIELD_NUMBER: _ClassVar[int]
    NOAM_FIELD_NUMBER: _ClassVar[int]
    SEQUENTIAL_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    constant: Schedule.Constant
    cosine: Schedule.Cosine
    exponential: Schedule.Exponential
    linear: Schedule.Linear
    noam: Schedule.Noam
    sequential: Schedule.Sequential
    step: Schedule.Step
    warmup: int
    def __init__(self, constant: _Optional[_Union[Schedule.Constant, _Mapping]] = ..., linear: _Optional[_Union[Schedule.Linear, _Mapping]] = ..., cosine: _Optional[_Union[Schedule.Cosine, _Mapping]] = ..., exponential: _Optional[_Union[Schedule.Exponential, _Mapping]] = ..., step: _Optional[_Union[Schedule.Step, _Mapping]] = ..., noam: _Optional[_Union[Schedule.Noam, _Mapping]] = ..., sequential: _Optional[_Union[Schedule.Sequential, _Mapping]] = ..., warmup: _Optional[int] = ...) -> None: ...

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
