"""The plain optimizers that a `RemoteOptimizer` stands for."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

import stepwell
from stepwell.torch import _state
from stepwell.torch._options import Translator, translator_for

Group = dict[str, Any]

_HOOKS = [
    f"_optimizer_{event}_{when}_hooks"
    for event in ("step", "state_dict", "load_state_dict")
    for when in ("pre", "post")
]


class Wrapped:
    """One optimizer or several, as one list of groups.

    It does not keep them alive, so a script that drops one frees the state that it came with.
    """

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        if not optimizers:
            raise stepwell.InvalidArgument("the list of optimizers is empty; give at least one")
        self._translators = [translator_for(optimizer) for optimizer in optimizers]
        self._optimizers = [weakref.ref(optimizer) for optimizer in optimizers]
        self.is_several = len(optimizers) > 1
        #: The translator of the first optimizer, whose kind is the model's.
        self.first = self._translators[0]
        #: The optimizers' own dicts, so that a scheduler made for any of them steers the server.
        self.groups: list[Group] = optimizers[0].param_groups
        self.defaults = self.first.defaults
        self._owners: dict[int, int] = {}  # With several, the optimizer of each group, by its id.
        if self.is_several:
            self.groups = []
            for owner, optimizer in enumerate(optimizers):
                for group in optimizer.param_groups:
                    self._append(group, owner)
            # A scheduler that cycles the momentum goes by these, and must not miss a group's.
            shared = set.intersection(*(set(optimizer.defaults) for optimizer in optimizers))
            self.defaults = {name: self.defaults[name] for name in self.defaults if name in shared}

    def __iter__(self) -> Iterator[tuple[Group, Translator]]:
        return ((group, self._translators[self._owner(group)]) for group in self.groups)

    def alive(self) -> list[torch.optim.Optimizer]:
        return [optimizer for each in self._optimizers if (optimizer := each()) is not None]

    def translators(self) -> dict[torch.Tensor, Translator]:
        """The translator for each parameter."""
        return {param: translator for group, translator in self for param in group["params"]}

    def share_hooks(self, wrapper: torch.optim.Optimizer) -> None:
        """Has `wrapper` call the hooks that the optimizers have now."""
        for optimizer in self.alive():
            for name in _HOOKS:
                hooks = getattr(optimizer, name)
                if self.is_several and hooks and "state_dict" in name:
                    raise stepwell.InvalidArgument(
                        f"{type(optimizer).__name__} has a hook on its state_dict, which would see "
                        "the other optimizers' state; register it on the RemoteOptimizer instead"
                    )
                for key, hook in hooks.items():
                    getattr(wrapper, name)[key] = _for(optimizer, hook) if self.is_several else hook

    def add_group(self, group: Group) -> None:
        """Adds `group` to whichever of several optimizers is its "optimizer"."""
        wanted = group.get("optimizer")
        owners = [at for at, each in enumerate(self._optimizers) if each() is wanted]
        if wanted is None or not owners:
            raise stepwell.InvalidArgument(
                "say which of the wrapped optimizers is to step the group: "
                'add_param_group({"params": ..., "optimizer": adamw})'
            )
        wanted.add_param_group({name: group[name] for name in group if name != "optimizer"})
        try:
            self._append(wanted.param_groups[-1], owners[0])
        except stepwell.InvalidArgument:
            wanted.param_groups.pop()
            raise

    def drop_last_group(self) -> None:
        """Takes back one that has just been added."""
        group = self.groups.pop()
        if self.is_several and (owner := self._optimizers[self._owners.pop(id(group))]()):
            owner.param_groups.pop()

    def check_groups_are_shared(self) -> None:
        """Raises if one of several optimizers has other groups than those that steer the server."""
        for owner, each in enumerate(self._optimizers if self.is_several else ()):
            known = [id(group) for group in self.groups if self._owner(group) == owner]
            if (optimizer := each()) and list(map(id, optimizer.param_groups)) != known:
                raise stepwell.InvalidArgument(
                    f"the groups of {type(optimizer).__name__} were changed after it was wrapped; "
                    "call load_state_dict() on the RemoteOptimizer, and add_param_group() too, "
                    'with an "optimizer" in the group'
                )

    def plain_state(self) -> dict[torch.Tensor, Any]:
        """What the optimizers hold themselves."""
        return {p: slots for optimizer in self.alive() for p, slots in optimizer.state.items()}

    def state_for_server(
        self, params: Mapping[str, torch.Tensor], state: Mapping[torch.Tensor, Any]
    ) -> _state.State:
        """What plain optimizers hold, in `state`, for those `params`."""
        renamed = {p: t.from_plain(state[p]) for p, t in self.translators().items() if p in state}
        return _state.for_server(params, renamed)

    def split(self, state_dict: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Makes the state_dict of all the groups into one for each optimizer."""
        parts: list[dict[str, Any]] = [{"state": {}, "param_groups": []} for _ in self._optimizers]
        for group, saved in zip(self.groups, state_dict["param_groups"], strict=True):
            _copy_group(saved, state_dict["state"], parts[self._owner(group)])
        return [{**state_dict, **part} for part in parts]

    def join(self, state_dicts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Undoes `split`."""
        owners = [self._owner(group) for group in self.groups]
        counts = [owners.count(owner) for owner in range(len(self._optimizers))]
        if [len(each["param_groups"]) for each in state_dicts] != counts:
            raise stepwell.InvalidArgument(
                f"the optimizers have {counts} groups; give a state_dict for each, in their order"
            )
        joined: dict[str, Any] = {"state": {}, "param_groups": []}
        left = [iter(each["param_groups"]) for each in state_dicts]
        for owner in owners:
            _copy_group(next(left[owner]), state_dicts[owner]["state"], joined)
        positions = [each.get("stepwell") for each in state_dicts]
        agree = all(position == positions[0] for position in positions)
        return joined | {"stepwell": positions[0] if agree else None}

    def _owner(self, group: Group) -> int:
        if self.is_several and id(group) not in self._owners:
            raise stepwell.InvalidArgument(
                "param_groups has a group of none of the wrapped optimizers; use add_param_group()"
            )
        return self._owners.get(id(group), 0)

    def _append(self, group: Group, owner: int) -> None:
        taken = {param for each in self.groups for param in each["params"]}
        if twice := [param for param in group["params"] if param in taken]:
            raise stepwell.InvalidArgument(
                f"a parameter of shape {tuple(twice[0].shape)} is in two of the optimizers, and a "
                "step updates it once; give it to one of them"
            )
        self.groups.append(group)
        self._owners[id(group)] = owner


def _for(optimizer: torch.optim.Optimizer, hook: Any) -> Any:
    """Wraps `hook` so that it is given `optimizer`, on which it was registered."""
    return lambda _, *arguments: hook(optimizer, *arguments)


def _copy_group(group: Mapping[str, Any], state: Mapping[Any, Any], into: dict[str, Any]) -> None:
    """Appends a saved group and its state to a state_dict, which numbers its parameters in turn."""
    first = sum(len(each["params"]) for each in into["param_groups"])
    numbered = list(enumerate(group["params"], first))
    into["param_groups"].append({**group, "params": [new for new, _ in numbered]})
    into["state"] |= {new: state[old] for new, old in numbered if old in state}
