"""A DiLoCo site's copy of the global model."""

from collections.abc import Collection

import torch
from torch import nn

from stepwell._reader import View
from stepwell.torch._host import WIRE_TYPES, Target, as_real
from stepwell.torch._mirror import Changes, Mirror
from stepwell.torch._survey import Member


class GlobalModel(Mirror):
    """A mirror whose updates go to tensors on the host, since they may come while the site trains.

    They reach the module only in `absorb`.
    """

    def __init__(self, module: nn.Module, frozen: str) -> None:
        self._values: dict[int, torch.Tensor] = {}  # By position in the model's list.
        super().__init__(module, frozen)

    def absorb(self, model: View, sent: Changes | None = None, kept: Collection[int] = ()) -> None:
        """`kept` are the ids of parameters that go on from their local values."""
        self.refresh()
        self.replica.written.clear()
        for member, entry in self.entries.items():
            if id(member.value) not in kept and entry.index in self._values:
                as_real(member.value.data).copy_(self._values[entry.index])
                self.replica.written.add(entry.index)
        super().absorb(model, sent)

    def _target(self, member: Member) -> Target:
        entry = self.entries[member]
        if entry.index not in self._values:
            values = as_real(member.value.detach())
            self._values[entry.index] = values.to(
                "cpu", WIRE_TYPES[entry.dtype], copy=True
            ).contiguous()
        return Target(self._values[entry.index])
