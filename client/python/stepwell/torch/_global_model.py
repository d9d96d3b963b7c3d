"""A DiLoCo site's copy of the global model."""

from collections.abc import Collection, Mapping

import torch
from torch import nn

from stepwell._reader import View
from stepwell.torch._host import WIRE_TYPES, Target, as_real
from stepwell.torch._masters import Masters
from stepwell.torch._mirror import Changes, Mirror
from stepwell.torch._survey import Member


class GlobalModel(Mirror):
    """A mirror whose updates go to tensors on the host, since they may come while the site trains.

    They reach the module only in `absorb`.
    """

    def __init__(self, module: nn.Module, frozen: str) -> None:
        self._values: dict[int, torch.Tensor] = {}  # By position in the model's list.
        self.masters = Masters()
        #: By name, local values that `absorb` gives the module in place of the global ones. A site
        #: has them while it resumes, so that loading the model does not lose its progress.
        self.stand_ins: Mapping[str, torch.Tensor] = {}
        #: By name, what `absorb` subtracts from the global values: the site's error buffer.
        self.offsets: Mapping[str, torch.Tensor] = {}
        super().__init__(module, frozen)

    def absorb(self, model: View, sent: Changes | None = None, kept: Collection[int] = ()) -> None:
        """Gives the module the global values, except for the parameters whose ids are `kept`."""
        self.refresh()
        self.replica.written.clear()
        for member, entry in self.entries.items():
            if id(member.value) in kept or entry.index not in self._values:
                continue
            values = self._values[entry.index]
            if member.name in self.stand_ins:
                values = self.stand_ins[member.name]
            elif member.name in self.offsets:
                values = values - self.offsets[member.name]
            if self.is_trained(member):
                self.masters.write(member.value, values)
            else:
                as_real(member.value.data).copy_(as_real(values))
            self.replica.written.add(entry.index)
        super().absorb(model, sent)

    def local_values(self, only: Collection[int] | None) -> dict[str, torch.Tensor]:
        """The local values of the tensors whose ids are in `only`, or of all, without copying."""
        members = (m for m in self.entries if only is None or id(m.value) in only)
        return {
            m.name: self.masters.read(m.value) if self.is_trained(m) else m.value for m in members
        }

    def _target(self, member: Member) -> Target:
        entry = self.entries[member]
        if entry.index not in self._values:
            values = as_real(member.value.detach())
            self._values[entry.index] = values.to(
                "cpu", WIRE_TYPES[entry.dtype], copy=True
            ).contiguous()
        return Target(self._values[entry.index])
