"""Translates between torch.optim's optimizers and Stepwell's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

import stepwell
from stepwell._optimizers import optimizer_message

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
    """For one kind of optimizer."""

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

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The options in a group that decide a step. How PyTorch would compute it is left out."""
        if group.get("differentiable"):
            raise stepwell.InvalidArgument("autograd cannot follow a step that the server takes")
        if bool(group.get("decoupled_weight_decay", self._decoupled)) != self._decoupled:
            raise stepwell.InvalidArgument("decoupled_weight_decay must be the same in every group")
        return {name: _plain(group[name]) for name in self._names if name in group}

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

    def clear_options(self, model: stepwell.Model, own: Mapping[str, stepwell.Optimizer]) -> None:
        """Keeps the options that `model` was opened with out of its pushes. Clipping stays.

        The pushes of a round must match to the letter, and a restarted worker may well open the
        model with other groups than its peers did. `own` has the tables' optimizers.
        """
        base = model._seat.hyperparameters
        # Under a schedule, every rate in a push must be the model's.
        plain = self.kind(lr=base.optimizer.lr) if base.HasField("schedule") else self.kind()
        base.optimizer.CopyFrom(optimizer_message(plain))
        del base.groups[:]
        for name, optimizer in own.items():
            base.groups.add(params=[name], optimizer=optimizer_message(optimizer))


def _plain(value: Any) -> Any:
    """Options may be tensors, and the betas a pair of them."""
    if isinstance(value, tuple | list):
        return tuple(float(item) for item in value)
    return value.item() if isinstance(value, torch.Tensor) else value
