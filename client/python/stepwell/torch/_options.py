"""Translates torch.optim's optimizers into Stepwell's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

import stepwell
from stepwell.torch._group_options import plain

_KINDS: dict[type[torch.optim.Optimizer], type[stepwell.Optimizer]] = {
    torch.optim.SGD: stepwell.SGD,
    torch.optim.Adam: stepwell.Adam,
    torch.optim.AdamW: stepwell.AdamW,
    torch.optim.Adagrad: stepwell.Adagrad,
    torch.optim.RMSprop: stepwell.RMSprop,
    torch.optim.SparseAdam: stepwell.Adam,
}

# The slots that an optimizer uses only with a certain option, and a value that turns it on.
_OPTIONAL_SLOTS: dict[str, tuple[str, float | bool]] = {
    "momentum_buffer": ("momentum", 0.9),
    "max_exp_avg_sq": ("amsgrad", True),
    "grad_avg": ("centered", True),
}


class Translator:
    """For one optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # The exact type, because a subclass may step in a way that the server knows nothing of.
        if type(optimizer) not in _KINDS:
            supported = ", ".join(kind.__name__ for kind in _KINDS)
            raise stepwell.InvalidArgument(
                f"the server cannot step as {type(optimizer).__name__} does; wrap one of "
                f"torch.optim's {supported} itself, and not a subclass or another wrapper"
            )
        self._decoupled = bool(optimizer.defaults.get("decoupled_weight_decay"))
        self.kind = stepwell.AdamW if self._decoupled else _KINDS[type(optimizer)]
        #: Whether it can step tables alone.
        self.sparse_only = isinstance(optimizer, torch.optim.SparseAdam)
        self._names = [field.name for field in dataclasses.fields(self.kind)]
        #: Options that PyTorch goes by whatever a group says.
        self.fixed: dict[str, Any] = {}
        if isinstance(optimizer, torch.optim.Adagrad):
            self.fixed["initial_accumulator_value"] = optimizer.defaults[
                "initial_accumulator_value"
            ]
        if isinstance(optimizer, torch.optim.AdamW) and self._decoupled:
            self.fixed["decoupled_weight_decay"] = True

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The options in a group that decide a step. How PyTorch would compute it is left out."""
        group = {**group, **self.fixed}
        if group.get("differentiable"):
            raise stepwell.InvalidArgument("autograd cannot follow a step that the server takes")
        if bool(group.get("decoupled_weight_decay", self._decoupled)) != self._decoupled:
            raise stepwell.InvalidArgument("decoupled_weight_decay must be the same in every group")
        return {name: plain(group[name]) for name in self._names if name in group}

    def accepting(
        self, defaults: Mapping[str, Any], state: Mapping[str, Mapping[str, Any]]
    ) -> stepwell.Optimizer:
        """The optimizer to open a model with, so that the server accepts `state`.

        The server refuses a slot that no option uses, where PyTorch keeps it for the day that one
        does. The options turned on here steer no step, as every step brings its own.
        """
        options = self.options(defaults)
        for slot, (name, on) in _OPTIONAL_SLOTS.items():
            if name in options and any(slot in slots for slots in state.values()):
                options[name] = options[name] or on
        return self.kind(**options)
