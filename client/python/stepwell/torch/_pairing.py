"""Finds the model's tensor for each member of a module."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import stepwell
from stepwell._receiver import Entry
from stepwell.torch import _layout
from stepwell.torch._survey import Member


def pair(
    members: Sequence[Member],
    entries: Iterable[Entry],
    earlier: Mapping[Member, Entry],
    trained: Collection[int],
    followed: Collection[object],
) -> dict[Member, Entry]:
    """Pairs members with tensors. Those left out are attachments, or are yet to be added.

    Args:
        members: The module's live members.
        entries: The model's parameters and buffers.
        earlier: The last result. A parameter keeps its tensor, and with it its optimizer state,
            whatever it is called now.
        trained: The ids of the tensors that the server steps.
        followed: The positions of the entries that this worker has loaded. A buffer that no longer
            fits one of those becomes an attachment. Any other mismatch raises.
    """
    free = {entry.index: entry for entry in entries}
    if any(entry.is_published for entry in free.values()):
        raise stepwell.InvalidArgument(
            "the model is published, and not trained here; follow it with stepwell.torch.Subscriber"
        )
    positions = {id(m.value): entry.index for m, entry in earlier.items() if m.is_parameter}
    found = {m: free.pop(at) for m in members if (at := positions.get(id(m.value), -1)) in free}
    by_name = {alias: entry for entry in free.values() for alias in entry.spec.aliases}
    by_name |= {entry.spec.name: entry for entry in free.values()}
    for member in members:
        # Models of storage format 1 name their tensors by path.
        for name in (*member.names, member.path, member.path.removeprefix("module.")):
            if member not in found and name in by_name and by_name[name].index in free:
                found[member] = free.pop(by_name[name].index)
    paired = {
        member: found[member]
        for member in members
        if member in found
        and _fits(
            member, found[member], id(member.value) in trained, found[member].index in followed
        )
    }
    _check_sharing({m: entry for m, entry in paired.items() if id(m.value) in trained})
    return paired


def _fits(member: Member, entry: Entry, trained: bool, followed: bool) -> bool:
    tensor = member.value
    if _layout.matches(tensor, entry) and (entry.is_param or not trained):
        exact = member.is_parameter or _layout.is_held_exactly(tensor)
        return exact and _layout.is_writable(tensor) if followed else True
    if followed and not trained:
        return False
    remedy = "match it, or use a new model name"
    if followed:
        remedy = (
            "optimizer state cannot follow that, so close() this optimizer, and wrap a new one "
            "under a new model name"
        )
    raise stepwell.InvalidArgument(
        f"{member.name!r}, of {tensor.dtype} and shape {list(tensor.shape)}, does not match the "
        f"model's {'parameter' if entry.is_param else 'buffer'} of shape {list(entry.shape)}; "
        + remedy
    )


def _check_sharing(params: Mapping[Member, Entry]) -> None:
    owners = _layout.shared_with(params)
    names = {entry.spec.name for entry in params.values()}
    for member, entry in params.items():
        owner = params[owners[member]].spec.name if member in owners else ""
        if owner != (entry.spec.shares if entry.spec.shares in names else ""):
            raise stepwell.InvalidArgument(
                f"parameter {member.name!r} shares its memory with {owner or entry.spec.shares!r} "
                "in only one of the module and the model; tie them or part them before the model "
                "is made, or use a new model name"
            )
