"""Finds where a model's values belong in a subscriber's module, or says why they do not fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

import stepwell
from stepwell._receiver import Entry
from stepwell.torch._codec import is_plain_tensor
from stepwell.torch._host import TYPES, WIRE_TYPES, as_real
from stepwell.torch._layout import is_writable
from stepwell.torch._survey import Member
from stepwell.torch._weights import FLOATS
from stepwell.v1 import tensor_pb2

_MOST_SHOWN = 5

Key = int | str  # A position in the model's list of tensors, or the name of an attachment.


@dataclass(eq=False, slots=True)
class Value:
    """One tensor or attachment of a model, and the members that get it."""

    names: Sequence[str]
    shape: tuple[int, ...]
    dtype: torch.dtype  # The type in which it travels.
    #: It is a trained model's tensor, which the server has made float32 or int64.
    is_widened: bool = False
    #: A type that is known to hold all of its values, as that of a trainer's buffer does.
    fits: torch.dtype | None = None
    members: list[Member] = field(default_factory=list)

    def tensor_of(self, member: Member) -> torch.Tensor:
        tensor: torch.Tensor = member.value.detach()
        return as_real(tensor) if self.is_widened else tensor

    def is_rounded_in(self, member: Member) -> bool:
        """Whether `member` is live, and its type cannot hold every float that may come."""
        if not member.is_live:
            return False
        own = self.tensor_of(member).dtype
        is_other = own in FLOATS and own not in (self.dtype, self.fits)
        return is_other and own.itemsize <= self.dtype.itemsize


def match(
    model: str,
    members: Sequence[Member],
    entries: Iterable[Entry],
    attachments: Iterable[tensor_pb2.Attachment],
    wire: torch.dtype,
) -> dict[Key, Value]:
    """Pairs the model's values with `members`. Raises `InvalidArgument` unless all fit.

    `wire` is the type in which a trained model's parameters travel.
    """
    values: dict[Key, Value] = {
        entry.index: _of_entry(entry, wire) for entry in entries if not entry.spec.removed
    }
    values |= {s.name: _of_attachment(s) for s in attachments if not (s.removed or s.hidden)}
    by_name = {name: value for value in values.values() for name in value.names}
    missing = []
    for member in members:
        if not (found := {by_name[name] for name in member.names if name in by_name}):
            missing.append(repr(member.name))
        for value in found:
            value.members.append(member)

    spare = [repr(value.names[0]) for value in values.values() if not value.members]
    misfits = [
        misfit for value in values.values() for m in value.members if (misfit := _misfit(value, m))
    ]
    problems = [f"the model lacks the module's {_some(missing, ', ')}"] if missing else []
    problems += [f"the module lacks the model's {_some(spare, ', ')}"] if spare else []
    problems += [_some(misfits, "; ")] if misfits else []
    if problems:
        raise stepwell.InvalidArgument(f'model "{model}" does not match: {"; ".join(problems)}')
    return values


def _of_entry(entry: Entry, wire: torch.dtype) -> Value:
    spec = entry.spec
    if spec.role == tensor_pb2.ROLE_TABLE:
        raise stepwell.InvalidArgument(
            f"the model's {spec.name!r} is a table; serve such a model with stepwell.torch.attach"
        )
    names = [spec.name, *spec.aliases]
    if spec.role == tensor_pb2.ROLE_PUBLISHED:
        return Value(names, entry.shape, _type(spec.name, spec.file_dtype))
    if entry.is_param:
        return Value(names, entry.shape, wire, is_widened=True)
    held = WIRE_TYPES[entry.dtype]
    return Value(names, entry.shape, held, is_widened=True, fits=TYPES.get(spec.file_dtype))


def _of_attachment(spec: tensor_pb2.Attachment) -> Value:
    return Value([spec.name, *spec.aliases], tuple(spec.shape), _type(spec.name, spec.dtype))


def _type(name: str, spelling: str) -> torch.dtype:
    if spelling not in TYPES:
        raise stepwell.InvalidArgument(
            f"the model's {name!r} has the type {spelling}, which this PyTorch lacks"
        )
    dtype: torch.dtype = TYPES[spelling]
    return dtype


def _misfit(value: Value, member: Member) -> str:
    """Says why `member` cannot take `value`, or returns "" if it can."""
    if not member.is_live and (member.is_extra_state or not is_plain_tensor(member.value)):
        return ""  # Its size may change, and it is checked as it is decoded.
    tensor = value.tensor_of(member)
    if tensor.shape != value.shape:
        return _contrast(member, "has shape", list(tensor.shape), list(value.shape))
    if value.is_widened:
        suits = tensor.is_floating_point() == value.dtype.is_floating_point
    else:
        suits = tensor.dtype == value.dtype or {tensor.dtype, value.dtype} <= {*FLOATS}
    if not suits:
        return _contrast(member, "is", tensor.dtype, value.dtype)
    if member.is_live and not is_writable(tensor):
        return f"{member.name!r} is expanded in the module, and has no memory for each element"
    return ""


def _contrast(member: Member, verb: str, own: object, stored: object) -> str:
    return f"{member.name!r} {verb} {own} in the module, and {stored} in the model"


def _some(items: Sequence[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_SHOWN} more"] if len(items) > _MOST_SHOWN else []
    return separator.join([*items[:_MOST_SHOWN], *more])
