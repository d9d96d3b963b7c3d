"""Lists what a module holds, under the names that its `state_dict()` gives."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

import stepwell
from stepwell.torch._codec import is_plain_tensor
from stepwell.torch._embedding import TableModule

_COMPILED = "_orig_mod"  # What torch.compile calls the module inside its wrapper.
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(eq=False, slots=True)
class Member:
    """One value of a module. Tied names are one member.

    It is *live* if it is a parameter or buffer that can be read and written in place. Anything else
    in a `state_dict()`, such as extra state or a sparse tensor, is *derived*: it is read from
    there, and written by `load_state_dict`.
    """

    names: list[str]
    value: Any
    key: str = ""  # For a derived one, its name in the module's own `state_dict()`.
    is_parameter: bool = False
    hidden: bool = False  # `state_dict()` leaves it out, though DistributedDataParallel does not.
    path: str = ""  # The dotted path of attributes that leads to it.
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_live(self) -> bool:
        return bool(self.owners)

    @property
    def is_extra_state(self) -> bool:
        return self.key.endswith("_extra_state")

    @property
    def is_statistic(self) -> bool:
        """Whether it is a running statistic of a normalisation layer, scripted or not."""
        return any(
            attribute in ("running_mean", "running_var") and hasattr(owner, "track_running_stats")
            for owner, attribute in self.owners
        )


class Survey:
    """A module's members at one moment. `is_current` is cheap enough for every step."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module = unwrap(module)
        modules = list(module.named_modules(remove_duplicate=False))
        live = _live_members(modules)
        state = module.state_dict()
        self.members = _name_members(state, live)
        self._keys = list(state)
        self.live = [member for member in self.members if member.is_live]
        self.derived = [member for member in self.members if not member.is_live]

        self._registers = [
            register
            for _, each in modules
            for register in (each._parameters, each._buffers, each._modules)
        ]
        self._registered = self._read_registers()
        self._tensors = [member.value for member in self.live]
        self._aliases = [tensor.detach() for tensor in self._tensors]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))

    def is_current(self) -> bool:
        """Whether the same tensors are still in the same places, with the same memory."""
        registered = self._read_registers()
        return (
            len(registered) == len(self._registered)
            and all(map(operator.is_, registered, self._registered))
            and list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(torch.Tensor.is_set_to, self._tensors, self._aliases))
            and (not self.derived or self._read_derived())
        )

    def expire(self) -> None:
        """Makes `is_current` false."""
        self._registered = []

    def _read_registers(self) -> list[Any]:
        filled = list(filter(len, self._registers))
        keys = itertools.chain.from_iterable(map(_keys, filled))
        return [*keys, *itertools.chain.from_iterable(map(_values, filled))]

    def _read_derived(self) -> bool:
        state = self.module.state_dict()
        if list(state) != self._keys:
            return False
        for member in self.derived:
            member.value = state[member.key]
        return True


_keys, _values = operator.methodcaller("keys"), operator.methodcaller("values")


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any DistributedDataParallel, DataParallel or `torch.compile` wrappers."""
    while isinstance(module, _PARALLEL) or list(module._modules.keys()) == [_COMPILED]:
        module = getattr(module, "module" if isinstance(module, _PARALLEL) else _COMPILED)
    return module


def canonical(name: str) -> str:
    """Removes from a name the parts that `torch.compile` has added."""
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def place_of(tensor: torch.Tensor) -> Hashable:
    """A key that is equal for tensors that are the same view of the same memory."""
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _registered(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module, str, bool]]:
    """In the order of a `state_dict()`: path, owner, attribute, and whether a parameter."""
    for prefix, owner in modules:
        if isinstance(owner, TableModule):  # Its weight holds no values.
            continue
        for register, is_parameter in ((owner._parameters, True), (owner._buffers, False)):
            for attribute, tensor in register.items():
                if tensor is not None:
                    yield (
                        canonical(f"{prefix}.{attribute}".lstrip(".")),
                        owner,
                        attribute,
                        is_parameter,
                    )


def _live_members(modules: list[tuple[str, nn.Module]]) -> list[tuple[str, Member]]:
    """The member at each path, not yet named."""
    by_identity: dict[int, Member] = {}
    found = []
    for path, owner, attribute, is_parameter in _registered(modules):
        tensor: Any = (owner._parameters if is_parameter else owner._buffers)[attribute]
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise stepwell.InvalidArgument(
                f"{path!r} has no values yet, as it is lazy or on the meta device; run a forward "
                "pass, or load the weights, before wrapping the optimizer"
            )
        if is_plain_tensor(tensor) or (is_parameter and tensor.is_complex()):
            member = by_identity.setdefault(id(tensor), Member([], tensor, path=path))
            member.is_parameter |= is_parameter
            member.owners.append((owner, attribute))
            found.append((path, member))
    return found


def _name_members(state: dict[str, Any], live: list[tuple[str, Member]]) -> list[Member]:
    by_path = dict(live)
    by_place: dict[Hashable, list[Member]] = defaultdict(list)
    for _, member in live:
        by_place[place_of(member.value)].append(member)

    members = []
    for key, value in state.items():
        name = canonical(key)
        strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
        alike = by_place.get(place_of(value), []) if strided else []
        member = by_path.get(name) or Member([], value, key)
        if alike and member not in alike:  # A hook has renamed it.
            member = min(alike, key=lambda each: len(each.names))
        if not member.names:
            members.append(member)
        member.names.append(name)
    for path, member in live:
        if not member.names:
            member.names, member.hidden = [path], True
            members.append(member)
    return members
