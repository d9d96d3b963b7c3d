"""A module's `state_dict()`, as `Publisher` and `Subscriber` see it."""

import functools
import itertools
from collections.abc import Collection, Hashable

import torch
from torch import nn

import stepwell
from stepwell.torch._checksums import Checksums
from stepwell.torch._survey import Member, Survey, canonical, unwrap
from stepwell.torch._tables import table_modules

#: The types that are cast to one another. Float8 is not, since it means nothing without its scales.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

#: For each member's name, a value that changes whenever its type, shape or bits do.
Marks = dict[str, Hashable]


class Weights:
    """A module's `state_dict()` at one moment.

    It keeps the tensors' memory alive, so one that is kept would undo the module's offloading.
    """

    def __init__(self, module: nn.Module) -> None:
        """Raises `InvalidArgument` unless the module has all of its values itself."""
        if not isinstance(module, nn.Module):
            raise stepwell.InvalidArgument("the first argument must be the torch.nn.Module")
        _check_values(unwrap(module))
        self.survey = Survey(module)
        if tables := table_modules(self.survey):
            raise stepwell.InvalidArgument(
                f"the module's {sorted(tables)} are tables on the server, and no part of its "
                "state_dict(); serve such a module with stepwell.torch.attach"
            )
        self.members = [member for member in self.survey.members if not member.hidden]
        self._live = [member for member in self.members if member.is_live]

    def marks(self, members: Collection[Member] | None = None) -> Marks:
        """Takes the marks of the live ones among `members`, or among all members."""
        chosen = [at for at, m in enumerate(self._live) if members is None or m in members]
        live = map(self._live.__getitem__, chosen)
        return {
            member.name: (member.value.dtype, member.value.shape, checksum)
            for member, checksum in zip(live, self._checksums.read(chosen), strict=True)
        }

    @functools.cached_property
    def _checksums(self) -> Checksums:
        return Checksums([member.value for member in self._live])


def _check_values(module: nn.Module) -> None:
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise stepwell.InvalidArgument(
                f"{canonical(name)!r} has no memory yet, as it is lazy or on the meta device; run "
                "a forward pass, or call to_empty(), first"
            )
        if hasattr(tensor, "__tensor_flatten__"):  # It only stands for other tensors.
            raise stepwell.InvalidArgument(
                f"{canonical(name)!r} is a {type(tensor).__name__}, whose values are in other "
                "tensors; give whole plain tensors to client.publish, or get them with client.read"
            )
