"""Which of a module's members the server can hold as tensors, and how they are described to it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

import stepwell
from stepwell._receiver import Entry
from stepwell._upload import Upload
from stepwell.torch._host import TYPE_CODES, as_real, to_arrays
from stepwell.torch._survey import Member, place_of
from stepwell.v1.tensor_pb2 import Amendment

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_WIDE = (torch.float64, torch.complex128)


def is_writable(tensor: torch.Tensor) -> bool:
    """False if `tensor` is expanded, so that several of its elements share memory."""
    return all(step or size < 2 for step, size in zip(tensor.stride(), tensor.shape, strict=True))


def is_held_exactly(tensor: torch.Tensor) -> bool:
    """Whether float32 or int64 has all of its values."""
    return tensor.dtype in (*_FLOATS, *_INTEGERS)


def suits_a_buffer(member: Member) -> bool:
    """Whether the server can hold it in memory, where a change to it is cheapest."""
    if not member.is_live or member.is_parameter or member.hidden:
        return False
    return is_held_exactly(member.value) and is_writable(member.value)


def matches(tensor: torch.Tensor, entry: Entry) -> bool:
    """Whether `tensor` has the shape of `entry`, and both hold floats or both hold integers."""
    integers = not (tensor.is_floating_point() or tensor.is_complex())
    return as_real(tensor.detach()).shape == entry.shape and integers == (entry.dtype.kind == "i")


def file_type(tensor: torch.Tensor) -> str:
    """The tensor's type in an exported file, or "" if the server holds it in that type."""
    code = "C64" if tensor.is_complex() else TYPE_CODES[tensor.dtype]
    return "" if code in ("F32", "I64") else code


def amendment(member: Member, entry: Entry) -> Amendment | None:
    """The amendment that gives `entry` the names and type of `member`, or None if it has them."""
    spec, dtype = entry.spec, file_type(member.value)
    if ([spec.name, *spec.aliases], spec.file_dtype) == (member.names, dtype):
        return None
    return Amendment(
        index=entry.index, name=member.name, aliases=member.names[1:], file_dtype=dtype
    )


def check_trainable(member: Member, narrow: bool) -> None:
    """Raises unless the server can step `member`. `narrow` allows float64."""
    dtype = member.value.dtype
    if dtype in _WIDE and not narrow:
        raise stepwell.InvalidArgument(
            f"parameter {member.name!r} is {dtype}, and the server steps in float32; convert the "
            "module with float(), or pass narrow=True to have its values rounded"
        )
    if dtype not in (*_FLOATS, *_WIDE, torch.complex64) or not is_writable(member.value):
        raise stepwell.InvalidArgument(
            f"the server cannot step parameter {member.name!r}, which is {dtype} or is expanded; "
            "make it a tensor of floats with memory of its own, or freeze it"
        )


def merge_views(members: Iterable[Member], trained: Collection[int]) -> list[Member]:
    """Makes a member that is only another view of a trained one into further names of that one.

    `trained` has the ids of tensors. Raises if a step would change a part of another member.
    """
    members = list(members)
    stepped = [m for m in members if m.is_live and id(m.value) in trained and m.value.numel() > 0]
    owners = {place_of(member.value): member for member in reversed(stepped)}
    kept = []
    for member in members:
        owner = owners.get(place_of(member.value)) if member.is_live else None
        if owner is None or id(member.value) in trained:
            kept.append(member)
        elif not member.hidden:
            owner.names += [name for name in member.names if name not in owner.names]
    _check_no_overlap([member for member in kept if member.is_live], trained)
    return kept


def _check_no_overlap(members: Iterable[Member], trained: Collection[int]) -> None:
    solid = [m for m in members if m.value.numel() > 0 and m.value.is_contiguous()]
    solid.sort(key=lambda member: (str(member.value.device), member.value.data_ptr()))
    reaching: Member | None = None  # Of the members so far, the one whose memory ends last.
    for member in solid:
        tensor = member.value
        if reaching is not None and reaching.value.device == tensor.device:
            other = reaching.value
            end = other.data_ptr() + other.nbytes
            overlaps = tensor.data_ptr() < end and place_of(tensor) != place_of(other)
            if overlaps and (id(tensor) in trained or id(other) in trained):
                raise stepwell.InvalidArgument(
                    f"{reaching.name!r} and {member.name!r} share a part of their memory, which "
                    "the server cannot follow; tie whole parameters, and take views in forward()"
                )
            if tensor.data_ptr() + tensor.nbytes <= end:
                continue
        reaching = member


def shared_with(params: Iterable[Member]) -> dict[Member, Member]:
    """Maps each parameter that has the memory of an earlier one to the first that has it."""
    first: dict[Any, Member] = {}
    owners = {m: first.setdefault(place_of(m.value), m) for m in params if m.value.numel() > 0}
    return {member: owner for member, owner in owners.items() if owner is not member}


def upload(
    params: Sequence[Member],
    buffers: Sequence[Member],
    state: Mapping[str, Any] | None,
    mirrored: Mapping[str, Member],
    **others: Any,
) -> Upload:
    """`mirrored` are the members that are whole copies of tables. `others` go to `Upload`."""
    members = [*params, *buffers]
    result = Upload(
        to_arrays({member.name: member.value for member in params}),
        to_arrays({member.name: member.value for member in buffers}),
        state,
        {alias: member.name for member in members for alias in member.names[1:]},
        **others,
    )
    owners = shared_with(params)
    for member, spec in zip(members, result.specs, strict=False):
        spec.file_dtype = file_type(member.value)
        spec.shares = owners[member].name if member in owners else ""
    for spec in result.specs:
        if spec.name in mirrored:
            member = mirrored[spec.name]
            spec.table.dense_rows, spec.file_dtype = len(member.value), file_type(member.value)
            spec.aliases.extend(member.names[1:])
    return result
