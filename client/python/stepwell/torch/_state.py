"""Optimizer state, between PyTorch's form and the server's."""

from collections.abc import Mapping
from typing import Any

import torch

import stepwell


def for_server(
    params: Mapping[str, torch.Tensor], state: Mapping[torch.Tensor, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """The state of those `params` that a step has used, by name."""
    converted = {}
    for name, param in params.items():
        slots = {slot: value for slot, value in state.get(param, {}).items() if value is not None}
        if slots and slots.get("step") != 0:
            converted[name] = {
                slot: int(value) if slot == "step" else value.to_dense().float().numpy(force=True)
                for slot, value in slots.items()
            }
    return converted


def for_torch(
    kind: type[stepwell.Optimizer],
    state: Mapping[str, Any] | None,
    param: torch.Tensor,
    group: Mapping[str, Any],
) -> dict[str, torch.Tensor]:
    """One parameter's state as the plain optimizer would hold it."""
    if state is None:
        if kind is not stepwell.Adagrad:
            return {}
        # Adagrad alone makes its state up front, and fails on a parameter that has none.
        initial = torch.full_like(param, group["initial_accumulator_value"], device="cpu")
        return {"step": torch.tensor(0.0), "sum": initial}
    slots = {name: torch.tensor(value) for name, value in state.items() if name != "step"}
    if kind is not stepwell.SGD:
        slots["step"] = torch.tensor(float(state["step"]))
    return slots


def load_groups(
    optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> dict[torch.Tensor, Any]:
    """Loads the options in `state_dict` into the same groups. Returns its state by parameter."""
    groups = optimizer.param_groups
    # PyTorch casts the state to each parameter's dtype, so read it as the hooks leave it.
    hooked: list[dict[str, Any]] = []
    try:
        with optimizer.register_load_state_dict_pre_hook(lambda _, final: hooked.append(final)):
            torch.optim.Optimizer.load_state_dict(optimizer, state_dict)
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            group.update(loaded)
    finally:
        optimizer.param_groups = groups
        optimizer.state.clear()
    ids = (index for group in hooked[0]["param_groups"] for index in group["params"])
    params = (param for group in groups for param in group["params"])
    return {p: hooked[0]["state"].get(i, {}) for p, i in zip(params, ids, strict=True)}


def load_in_place(optimizer: torch.optim.Optimizer) -> None:
    """Makes `load_state_dict` refill the optimizer's groups and state, which others share."""
    groups, state = optimizer.param_groups, optimizer.state

    def refill(loaded: torch.optim.Optimizer) -> None:
        if loaded.param_groups is not groups:
            for group, options in zip(groups, loaded.param_groups, strict=True):
                group.update(options)
            state.clear()
            state.update(loaded.state)
            loaded.param_groups, loaded.state = groups, state

    optimizer.register_load_state_dict_post_hook(refill)
