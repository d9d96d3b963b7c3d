"""Optimizers, groups and clipping. Argument names, defaults and formulas are torch.optim's."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from stepwell._arguments import number
from stepwell._errors import InvalidArgument
from stepwell._schedules import Schedule, schedule_message
from stepwell.v1 import optimizer_pb2

#: Like a group of torch.optim: `{"params": ["bias"], "weight_decay": 0}`. With an "optimizer" of
#: its own, of any kind, it takes nothing from the model's.
Group = Mapping[str, Any]

_FLAGS = frozenset(
    field.name
    for message in optimizer_pb2.DESCRIPTOR.message_types_by_name.values()
    for field in message.fields
    if field.type == field.TYPE_BOOL
)

# The options that are several numbers, and the protocol's names for those.
_PARTS = {
    "betas": ("beta1", "beta2", "beta3"),
    "eps": ("eps1", "eps2"),
    "etas": ("eta_minus", "eta_plus"),
    "ns_coefficients": ("ns_a", "ns_b", "ns_c"),
    "step_sizes": ("step_size_min", "step_size_max"),
}
_RATE_ADJUSTMENTS = ("match_rms_adamw", "spectral_unclamped")
_FLOAT32_EPS = 2.0**-23


@dataclass(frozen=True)
class Optimizer:
    """The base of the optimizers that the server has. A parameter keeps one kind for life."""

    _kind: ClassVar[str]  # Its field in stepwell.v1.Optimizer.
    lr: float = 1e-3


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent."""

    _kind = "sgd"
    momentum: float = 0
    dampening: float = 0
    weight_decay: float = 0
    nesterov: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam, with weight decay added to the gradient."""

    _kind = "adam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay.

    With `cautious`, an element decays only where it has the sign of its first moment.
    """

    _kind = "adamw"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2
    amsgrad: bool = False
    _: KW_ONLY
    maximize: bool = False
    cautious: bool = False


@dataclass(frozen=True)
class Adagrad(Optimizer):
    """AdaGrad."""

    _kind = "adagrad"
    lr: float = 1e-2
    lr_decay: float = 0
    weight_decay: float = 0
    initial_accumulator_value: float = 0
    eps: float = 1e-10
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """RMSprop."""

    _kind = "rmsprop"
    lr: float = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    momentum: float = 0
    centered: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class RowwiseAdagrad(Optimizer):
    """AdaGrad for tables alone, with one accumulator for each row. It is not in torch.optim."""

    _kind = "rowwise_adagrad"
    lr: float = 1e-2
    _: KW_ONLY
    initial_accumulator_value: float = 0
    eps: float = 1e-10


@dataclass(frozen=True)
class FTRL(Optimizer):
    """FTRL-Proximal, whose `l1` penalty makes values exactly zero. It is not in torch.optim."""

    _kind = "ftrl"
    _: KW_ONLY
    l1: float = 0
    l2: float = 0
    beta: float = 0
    initial_accumulator_value: float = 0.1


@dataclass(frozen=True)
class Lion(Optimizer):
    """Lion, which steps by a sign, so it needs a smaller rate than AdamW.

    It is not in torch.optim.
    """

    _kind = "lion"
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Adadelta(Optimizer):
    """Adadelta."""

    _kind = "adadelta"
    lr: float = 1.0
    rho: float = 0.9
    eps: float = 1e-6
    weight_decay: float = 0
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Adamax(Optimizer):
    """Adam with the infinity norm."""

    _kind = "adamax"
    lr: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class RAdam(Optimizer):
    """Rectified Adam."""

    _kind = "radam"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class NAdam(Optimizer):
    """Adam with Nesterov momentum. Not for tables."""

    _kind = "nadam"
    lr: float = 2e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0
    momentum_decay: float = 4e-3
    decoupled_weight_decay: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class ASGD(Optimizer):
    """Averaged SGD, whose average is the slot "ax". Not for tables."""

    _kind = "asgd"
    lr: float = 1e-2
    lambd: float = 1e-4
    alpha: float = 0.75
    t0: float = 1e6
    weight_decay: float = 0
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Rprop(Optimizer):
    """Resilient backpropagation. `lr` is only the size of the first step. Not for tables."""

    _kind = "rprop"
    lr: float = 1e-2
    etas: tuple[float, float] = (0.5, 1.2)
    step_sizes: tuple[float, float] = (1e-6, 50)
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Adan(Optimizer):
    """Adaptive Nesterov momentum, as in Burn. Not for tables.

    With `no_prox`, the weights decay before the step as in AdamW, and are not divided after it.
    """

    _kind = "adan"
    betas: tuple[float, float, float] = (0.98, 0.92, 0.99)
    eps: float = 1e-8
    weight_decay: float = 0
    no_prox: bool = False
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class LAMB(Optimizer):
    """Adam's step, scaled to the norm of each parameter, as in Burn. Not for tables."""

    _kind = "lamb"
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-6
    weight_decay: float = 0
    use_trust_ratio: bool = True
    _: KW_ONLY
    maximize: bool = False


@dataclass(frozen=True)
class Adafactor(Optimizer):
    """Adafactor, which keeps a variance for each row and column of a matrix. Not for tables.

    The first of `eps` is by default float32's epsilon. If it is 0, the options that torch.optim
    lacks give the paper's rule, which Burn and Transformers follow.

    Args:
        square_eps: Added to each squared gradient.
        relative_step: Limits the rate to 1 / sqrt(step).
        scale_parameter: Multiplies the rate by the parameter's root mean square, or by the second
            of `eps` if that is more.
    """

    _kind = "adafactor"
    lr: float = 1e-2
    beta2_decay: float = -0.8
    eps: tuple[float | None, float] = (None, 1e-3)
    d: float = 1.0
    weight_decay: float = 0
    _: KW_ONLY
    maximize: bool = False
    square_eps: float = 0
    relative_step: bool = True
    scale_parameter: bool = True


@dataclass(frozen=True)
class Muon(Optimizer):
    """Orthogonalized momentum, for matrices only. It iterates in float32, and not in bfloat16.

    With `sgd_momentum`, the momentum buffer is kept as SGD keeps it, which is Burn's rule.
    `dampening` has an effect only then.
    """

    _kind = "muon"
    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw", "spectral_unclamped"] | None = None
    _: KW_ONLY
    sgd_momentum: bool = False
    dampening: float = 0


@dataclass(frozen=True)
class ClipNorm:
    """Limits the L2 norm of a round's mean gradient, over all tensors or for each alone."""

    max_norm: float
    per_tensor: bool = False


@dataclass(frozen=True)
class ClipValue:
    """Limits the magnitude of each element of a round's mean gradient."""

    limit: float


Clip = ClipNorm | ClipValue


def _as_fields(options: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """The options of a group or an optimizer, as the protocol names them. A flag is 0 or 1."""
    for name, value in options.items():
        if name in _PARTS and (name != "eps" or isinstance(value, tuple | list)):
            yield from _parts_of(name, value)
        elif name == "adjust_lr_fn":
            if value not in (known := (None, "original", *_RATE_ADJUSTMENTS)):
                raise InvalidArgument(f"adjust_lr_fn must be one of {known}, not {value!r}")
            yield from ((flag, value == flag) for flag in _RATE_ADJUSTMENTS)
        elif name in _FLAGS:
            yield name, bool(value)
        elif name not in ("params", "optimizer"):
            yield str(name), number(name, value)


def _parts_of(name: str, values: Any) -> Iterator[tuple[str, float]]:
    parts = _PARTS[name]
    if name == "betas" and not (isinstance(values, Sequence) and len(values) == 3):
        parts = parts[:2]  # Only Adan has three.
    _check_count(name, values, len(parts))
    for part, value in zip(parts, values, strict=True):
        yield part, _FLOAT32_EPS if part == "eps1" and value is None else number(name, value)


def _check_count(name: str, values: Any, count: int) -> None:
    if not isinstance(values, Sequence) or len(values) != count:
        wanted = "two" if count == 2 else "three"
        raise InvalidArgument(f"{name} must be {wanted} numbers, not {values!r}")


def set_options(message: optimizer_pb2.Optimizer, options: Mapping[str, Any]) -> None:
    """Fills in options of `message`, whose kind is set."""
    kind = message.WhichOneof("kind") or ""
    rule = getattr(message, kind)
    fields = rule.DESCRIPTOR.fields_by_name
    for name, value in options.items():
        if count := sum(part in fields for part in _PARTS.get(name, ())):
            _check_count(name, value, count)
        elif name == "eps" and name in fields:
            number(name, value)  # A pair is only for Adafactor.
        elif name not in (*fields, "lr", "params", "optimizer") and not (
            name == "adjust_lr_fn" and kind == Muon._kind
        ):
            raise InvalidArgument(f"{kind} has no option {name!r}; it has lr, {', '.join(fields)}")
    for name, value in _as_fields(options):
        setattr(message if name == "lr" else rule, name, value)


def _with_names(groups: Sequence[Group] | None) -> Iterator[tuple[Group, list[str]]]:
    remedy = 'groups is a list of dicts that name parameters: [{"params": ["b"], "lr": 0.1}]'
    if not isinstance(groups, Iterable | None):
        raise InvalidArgument(remedy)
    for group in groups or ():
        params = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(params, Iterable):
            raise InvalidArgument(remedy)
        names = [params] if isinstance(params, str) else list(params)
        if not all(isinstance(name, str) for name in names):
            raise InvalidArgument(remedy)
        yield group, names


def optimizer_message(optimizer: Optimizer) -> optimizer_pb2.Optimizer:
    if isinstance(optimizer, type):
        raise InvalidArgument(f"the optimizer is a class; call it: {optimizer.__name__}(lr=...)")
    if not hasattr(optimizer, "_kind"):
        raise InvalidArgument(
            f"{type(optimizer).__name__} is not an optimizer of Stepwell's; use stepwell.SGD, "
            "Adam, AdamW or another stepwell.Optimizer, or wrap PyTorch's in "
            "stepwell.torch.RemoteOptimizer"
        )
    message = optimizer_pb2.Optimizer()
    getattr(message, optimizer._kind).SetInParent()
    set_options(message, dataclasses.asdict(optimizer))
    return message


def _own(group: Group) -> optimizer_pb2.Optimizer | None:
    return None if group.get("optimizer") is None else optimizer_message(group["optimizer"])


def hyperparameters(
    optimizer: Optimizer | None,
    groups: Sequence[Group] | None,
    clip: Clip | None,
    schedule: Schedule | None = None,
) -> optimizer_pb2.Hyperparameters:
    """The options for opening a model. The message has only those that are given."""
    message = optimizer_pb2.Hyperparameters()
    if optimizer is not None:
        message.optimizer.CopyFrom(optimizer_message(optimizer))
    elif groups:
        raise InvalidArgument("groups go with the optimizer; give that too")
    for group, names in _with_names(groups):
        added = message.groups.add(params=names, optimizer=_own(group) or message.optimizer)
        set_options(added.optimizer, group)

    if isinstance(clip, ClipNorm):
        kind = "tensor_norm" if clip.per_tensor else "norm"
        setattr(message.clip, kind, number("max_norm", clip.max_norm))
    elif isinstance(clip, ClipValue):
        message.clip.value = number("limit", clip.limit)
    elif clip is not None:
        raise InvalidArgument(f"clip must be a stepwell.ClipNorm or ClipValue, not {clip!r}")
    if schedule is not None:
        message.schedule.CopyFrom(schedule_message(schedule))
    return message


def leave_groups(message: optimizer_pb2.Hyperparameters, names: set[str]) -> None:
    """Takes `names` out of their groups, and removes the groups that this empties."""
    for at, group in reversed(list(enumerate(message.groups))):
        if not names.isdisjoint(group.params):
            group.params[:] = [name for name in group.params if name not in names]
            if not group.params:
                del message.groups[at]


def overrides(lr: float | None, groups: Sequence[Group] | None) -> Iterator[optimizer_pb2.Override]:
    """A step's `lr` for every parameter, and then each group's options for those that it names."""
    if lr is not None:
        yield optimizer_pb2.Override(options={"lr": number("lr", lr)})
    for group, names in _with_names(groups):
        if names:  # An override that names none would be for all.
            options = dict(_as_fields(group))
            yield optimizer_pb2.Override(params=names, optimizer=_own(group), options=options)
