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


def _set_options(message: optimizer_pb2.Optimizer, options: Mapping[str, Any]) -> None:
    """Overrides options of `message`, whose kind is set. The key "params" is passed over."""
    kind = message.WhichOneof("kind") or ""
    rule = getattr(message, kind)
    fields = rule.DESCRIPTOR.fields_by_name
    for name, value in options.items():
        if name == "lr":
            message.lr = number(name, value)
        elif name == "betas" and "beta1" in fields:
            if not isinstance(value, Sequence) or len(value) != 2:
                raise InvalidArgument(f"betas must be two numbers, not {value!r}")
            rule.beta1, rule.beta2 = (number(name, beta) for beta in value)
        elif name in fields:
            is_flag = fields[name].type == fields[name].TYPE_BOOL
            setattr(rule, name, bool(value) if is_flag else number(name, value))
        elif name != "params":
            raise InvalidArgument(f"{kind} has no option {name!r}; it has lr, {', '.join(fields)}")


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
    _set_options(message, dataclasses.asdict(optimizer))
    return message


def hyperparameters(
    optimizer: Optimizer,
    groups: Sequence[Group] | None,
    clip: Clip | None,
    schedule: Schedule | None = None,
) -> optimizer_pb2.Hyperparameters:
    """The message for a model's own hyperparameters."""
    message = optimizer_pb2.Hyperparameters(optimizer=optimizer_message(optimizer))
    for group, names in _with_names(groups):
        added = message.groups.add(params=names, optimizer=message.optimizer)
        _set_options(added.optimizer, group)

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


def for_one_step(
    base: optimizer_pb2.Hyperparameters, lr: float | None, groups: Sequence[Group] | None
) -> optimizer_pb2.Hyperparameters:
    """`base` with `lr` for every parameter, and then each group's options for those it names."""
    if lr is None and not groups:
        return base
    if lr is not None and base.HasField("schedule"):
        raise InvalidArgument("the model has a schedule, which sets the rates; leave out lr=")
    message = optimizer_pb2.Hyperparameters()
    message.CopyFrom(base)
    if lr is not None:
        for optimizer in (message.optimizer, *(group.optimizer for group in message.groups)):
            optimizer.lr = number("lr", lr)

    kind = message.optimizer.WhichOneof("kind")
    for group, names in _with_names(groups):
        # Each parameter keeps the options that `group` leaves out, which may differ between them.
        remaining = dict.fromkeys(names)
        moved_from_other_kind = False
        for earlier in list(message.groups):
            moved = [name for name in earlier.params if name in remaining]
            if moved:
                moved_from_other_kind |= earlier.optimizer.WhichOneof("kind") != kind
                earlier.params[:] = [name for name in earlier.params if name not in remaining]
                added = message.groups.add(params=moved, optimizer=earlier.optimizer)
                _set_options(added.optimizer, group)
                for name in moved:
                    remaining.pop(name, None)
        # A table's optimizer may have options that the model's lacks.
        if remaining or not moved_from_other_kind:
            added = message.groups.add(params=remaining, optimizer=message.optimizer)
            _set_options(added.optimizer, group)
    for at, kept in reversed(list(enumerate(message.groups))):
        if not kept.params and kept.optimizer.WhichOneof("kind") != kind:
            del message.groups[at]
    return message
