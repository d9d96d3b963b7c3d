"""Schedules that the server follows: factors on every learning rate, by the global step.

Below, t is the number of steps that the model has taken before this one.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from stepwell._arguments import number, whole_number
from stepwell._errors import InvalidArgument
from stepwell.v1 import optimizer_pb2

_LENGTHS = range(1, 2**64)


@dataclass(frozen=True)
class Schedule:
    """The base of the schedules.

    `warmup` steps come first, at (t + 1) / warmup of the first factor. Then t starts again at 0.
    """

    _kind: ClassVar[str]  # Its field in stepwell.v1.Schedule.
    warmup: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class ConstantLR(Schedule):
    """The same `factor` at every step."""

    _kind = "constant"
    factor: float = 1


@dataclass(frozen=True)
class LinearLR(Schedule):
    """From `start_factor` to `end_factor` at `steps`, where it stays."""

    _kind = "linear"
    steps: int
    start_factor: float = 1
    end_factor: float = 0


@dataclass(frozen=True)
class CosineLR(Schedule):
    """Half a cosine, from 1 to `end_factor` at `steps`, where it stays."""

    _kind = "cosine"
    steps: int
    end_factor: float = 0


@dataclass(frozen=True)
class ExponentialLR(Schedule):
    """`gamma ** t`."""

    _kind = "exponential"
    gamma: float


@dataclass(frozen=True)
class StepLR(Schedule):
    """`gamma ** (t // step_size)`."""

    _kind = "step"
    step_size: int
    gamma: float = 0.1


@dataclass(frozen=True)
class NoamLR(Schedule):
    """`model_size ** -0.5 * min(s ** -0.5, s * warmup_steps ** -1.5)`, where s is t + 1."""

    _kind = "noam"
    model_size: int
    warmup_steps: int


@dataclass(frozen=True)
class SequentialLR(Schedule):
    """The next of `schedules` takes over at each of `milestones`, with t counted from there."""

    _kind = "sequential"
    schedules: Sequence[Schedule]
    milestones: Sequence[int]


def schedule_message(schedule: Schedule) -> optimizer_pb2.Schedule:
    if not isinstance(schedule, Schedule) or type(schedule) is Schedule:
        raise InvalidArgument(
            f"a schedule must be like stepwell.CosineLR(steps=1000), not {schedule!r}"
        )
    message = optimizer_pb2.Schedule(warmup=whole_number("warmup", schedule.warmup, range(2**64)))
    rule = getattr(message, schedule._kind)
    rule.SetInParent()
    if isinstance(schedule, SequentialLR):
        for part in _listed("schedules", schedule.schedules):
            rule.schedules.append(schedule_message(part))
        for milestone in _listed("milestones", schedule.milestones):
            rule.milestones.append(whole_number("a milestone", milestone, _LENGTHS))
        return message
    for option in dataclasses.fields(schedule):
        name, value = option.name, getattr(schedule, option.name)
        if name != "warmup":
            is_length = option.type is int
            setattr(
                rule,
                name,
                whole_number(name, value, _LENGTHS) if is_length else number(name, value),
            )
    return message


def _listed(what: str, values: Any) -> Iterable[Any]:
    if not isinstance(values, Iterable):
        raise InvalidArgument(f"{what} must be a list, not {values!r}")
    return values
