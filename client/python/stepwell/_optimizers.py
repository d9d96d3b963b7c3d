"""Optimizers, groups and clipping. Argument names, defaults and formulas are torch.optim's."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from stepwell._arguments import number
from stepwell._errors import InvalidArgument
from stepwell._schedules import Schedule, schedule_message
from stepwell.v1 import optimizer_pb2

#: Like a group of torch.optim: `{"params": ["bias"], "weight_decay": 0}`.
Group = Mapping[str, Any]

_FLAGS = frozenset({"amsgrad", "cautious", "centered", "maximize", "nesterov"})


@dataclass(frozen=True)
class Optimizer:
    """The base of the optimizers that the server has. A model keeps one kind for life."""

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
    """Steps by a sign, and so wants a smaller rate than AdamW. It is not in torch.optim."""

    _kind = "lion"
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0
    _: KW_ONLY
    maximize: bool = False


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
        if name == "betas":
            if not isinstance(value, Sequence) or len(value) != 2:
                raise InvalidArgument(f"betas must be two numbers, not {value!r}")
            yield from zip(("beta1", "beta2"), (number(name, beta) for beta in value), strict=True)
        elif name in _FLAGS:
            yield name, bool(value)
        elif name != "params":
            yield str(name), number(name, value)


def set_options(message: optimizer_pb2.Optimizer, options: Mapping[str, Any]) -> None:
    """Fills in options of `message`, whose kind is set."""
    kind = message.WhichOneof("kind") or ""
    rule = getattr(message, kind)
    fields = rule.DESCRIPTOR.fields_by_name
    for name in options:
        if name not in ("lr", "params") and ("beta1" if name == "betas" else name) not in fields:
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
            "Adam, AdamW, Adagrad, RMSprop, Lion, RowwiseAdagrad or FTRL, or wrap PyTorch's in "
            "stepwell.torch.RemoteOptimizer"
        )
    message = optimizer_pb2.Optimizer()
    getattr(message, optimizer._kind).SetInParent()
    set_options(message, dataclasses.asdict(optimizer))
    return message


def hyperparameters(
    optimizer: Optimizer | None,
    groups: Sequence[Group] | None,
    clip: Clip | None,
    schedule: Schedule | None = None,
) -> optimizer_pb2.Hyperparameters:
    """The message that opens a model. It has only what is given."""
    message = optimizer_pb2.Hyperparameters()
    if optimizer is not None:
        message.optimizer.CopyFrom(optimizer_message(optimizer))
    elif groups:
        raise InvalidArgument("groups go with the optimizer; give that too")
    for group, names in _with_names(groups):
        added = message.groups.add(params=names, optimizer=message.optimizer)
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
            yield optimizer_pb2.Override(params=names, options=dict(_as_fields(group)))
