"""Translates between torch.optim's optimizers and Stepwell's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

import stepwell

_KINDS: dict[type[torch.optim.Optimizer], type[stepwell.Optimizer]] = {
    torch.optim.SGD: stepwell.SGD,
    torch.optim.Adam: stepwell.Adam,
    torch.optim.AdamW: stepwell.AdamW,
    torch.optim.Adagrad: stepwell.Adagrad,
    torch.optim.RMSprop: stepwell.RMSprop,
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
        self._names = [field.name for field in dataclasses.fields(self.kind)]

    def options(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """The options in a group that decide a step. How PyTorch would compute it is left out."""
        if group.get("differentiable"):
            raise stepwell.InvalidArgument("autograd cannot follow a step that the server takes")
        if bool(group.get("decoupled_weight_decay", self._decoupled)) != self._decoupled:
            raise stepwell.InvalidArgument("decoupled_weight_decay must be the same in every group")
        return {name: _plain(group[name]) for name in self._names if name in group}

    def state_for_server(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """One parameter's state, or nothing if no step has used it."""
        if "step" in state and int(state["step"]) == 0:
            return {}
        return {
            name: int(value) if name == "step" else value.detach().to_dense().float().cpu().numpy()
            for name, value in state.items()
            if value is not None
        }

    def state_for_torch(
        self, state: Mapping[str, Any] | None, param: torch.Tensor, group: Mapping[str, Any]
    ) -> dict[str, torch.Tensor]:
        """One parameter's state as the plain optimizer would hold it."""
        if state is None:
            if self.kind is not stepwell.Adagrad:
                return {}
            # Adagrad alone makes its state up front, and fails on a parameter that has none.
            initial = torch.full_like(param, group["initial_accumulator_value"], device="cpu")
            return {"step": torch.tensor(0.0), "sum": initial}
        slots = {name: torch.tensor(value) for name, value in state.items() if name != "step"}
        if self.kind is not stepwell.SGD:
            slots["step"] = torch.tensor(float(state["step"]))
        return slots


def _plain(value: Any) -> Any:
    """Options may be tensors, and the betas a pair of them."""
    if isinstance(value, tuple | list):
        return tuple(float(item) for item in value)
    return value.item() if isinstance(value, torch.Tensor) else value
