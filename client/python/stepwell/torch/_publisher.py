"""`Publisher`: makes a module's `state_dict()` the next version of a published model."""

import dataclasses
import json
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import xxhash
from torch import nn

import stepwell
from stepwell._publishing import Offered, Publication, checked_part
from stepwell.torch import _attach
from stepwell.torch._balancing import share_out
from stepwell.torch._codec import is_plain_tensor
from stepwell.torch._host import TYPE_CODES, as_bytes
from stepwell.torch._survey import Member, place_of
from stepwell.torch._weights import FLOATS, Weights


class Publisher:
    """Publishes a module exactly, for `Subscriber`s and other readers. For one thread at a time.

    It keeps one copy on the host of what it last sent, so that it can send only what has changed.

    Args:
        module: The module to publish, on any devices. Its names are those of its `state_dict()`,
            without the prefixes of DistributedDataParallel and `torch.compile`.
        name: The model's name on the server. The first version creates the model.
        address: As for `stepwell.connect`.
        dtype: Casts float parameters to this on the way, one at a time. Buffers and float8
            parameters keep their types.
        part: `(rank, world_size)`, if every rank has the same module and calls `publish`. Each then
            sends a share of the tensors.
        **options: Those of `stepwell.connect`, such as `timeout` and `token`.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        *,
        address: str | None = None,
        dtype: torch.dtype | None = None,
        part: tuple[int, int] | None = None,
        **options: Any,
    ) -> None:
        if dtype is not None and dtype not in FLOATS:
            raise stepwell.InvalidArgument(f"dtype must be None or one of {FLOATS}, not {dtype!r}")
        self._module, self._name, self._dtype = Weights(module).survey.module, name, dtype
        self._rank, self._ranks = checked_part(part)
        connection = stepwell.connect(address, **options)._connection
        self._publication = Publication(connection, name, part)

    def publish(self, version: int | None = None) -> int:
        """Publishes the module as it is now, and returns the version once that is durable.

        `version` must be above any that the model has had. Default: the next. With `part`, this
        waits for every rank, and raises `InvalidArgument` if their modules or their `dtype` differ.
        Nothing may change the module meanwhile.
        """
        members = _merge_tied(Weights(self._module).members)
        # The size of what is derived, such as extra state, may differ from rank to rank.
        sizes = [m.value.numel() * self._type_of(m).itemsize if m.is_live else 0 for m in members]
        ranks = share_out(sizes, self._ranks)
        own = [member for member, rank in zip(members, ranks, strict=True) if rank == self._rank]
        layout = self._hash_layout(members) if self._ranks > 1 else 0
        return self._publication.publish(map(self._offer, own), version, layout)

    def __repr__(self) -> str:
        return f"<stepwell.torch.Publisher {self._name!r}>"

    def _hash_layout(self, members: Sequence[Member]) -> int:
        """Hashes all that decides how the tensors are shared out, and what the version holds."""
        forms = [
            (list(m.names), (str(self._type_of(m)), list(m.value.shape)) if m.is_live else None)
            for m in members
        ]
        return xxhash.xxh3_64_intdigest(json.dumps(forms).encode())

    def _type_of(self, member: Member) -> torch.dtype:
        own: torch.dtype = member.value.dtype
        if own not in TYPE_CODES:
            raise stepwell.InvalidArgument(f"{member.name!r} is {own}, which cannot be published")
        return self._dtype if self._dtype and member.is_parameter and own in FLOATS else own

    def _offer(self, member: Member) -> Offered:
        aliases = member.names[1:]
        if not is_plain_tensor(member.value):
            packed = _attach.describe(member.name, member.value)
            assert packed.contents is not None
            return Offered(member.name, (packed.spec.size,), "U8", packed.contents, aliases)
        tensor, dtype = member.value.detach(), self._type_of(member)
        shape, code = tuple(tensor.shape), TYPE_CODES[dtype]
        return Offered(member.name, shape, code, lambda: as_bytes(tensor.to(dtype)), aliases)


def _merge_tied(members: Sequence[Member]) -> list[Member]:
    """Makes one member of those that are the same view of the same memory."""
    merged: dict[Hashable, Member] = {}
    for member in members:
        has_memory = member.is_live and member.value.numel() > 0
        key = (place_of(member.value), member.is_parameter) if has_memory else member
        first = merged.setdefault(key, member)
        if first is not member:
            merged[key] = dataclasses.replace(first, names=first.names + member.names)
    return list(merged.values())
