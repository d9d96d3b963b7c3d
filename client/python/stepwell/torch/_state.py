"""Optimizer state, between PyTorch's form and the server's."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

import numpy as np
import torch

import stepwell
from stepwell._upload import SCALARS
from stepwell.torch._host import as_real

State = dict[str, dict[str, Any]]  #: As `Model.optimizer_state` returns it.

_NUMBERS = ("step", *SCALARS)
_UNCOUNTED = (stepwell.SGD, stepwell.Muon)  # PyTorch keeps no "step" for these.
_SLOTS: dict[type[stepwell.Optimizer], tuple[str, ...]] = {
    stepwell.SGD: (),
    stepwell.Adagrad: ("sum",),
    stepwell.RMSprop: ("square_avg",),
    stepwell.Adadelta: ("square_avg", "acc_delta"),
    stepwell.Adamax: ("exp_avg", "exp_inf"),
    stepwell.ASGD: ("eta", "mu", "ax"),
    stepwell.Muon: ("momentum_buffer",),
    stepwell.NAdam: ("mu_product", "exp_avg", "exp_avg_sq"),
    stepwell.Rprop: ("prev", "step_size"),
}
_REDUCED = {"row_var": -1, "col_var": -2}  # The dimension that each factor is a mean over.


def for_server(
    params: Mapping[str, torch.Tensor], state: Mapping[torch.Tensor, Mapping[str, Any]]
) -> State:
    """The state of those `params` that a step has used, by name."""
    converted: State = {}
    for name, param in params.items():
        slots = {slot: value for slot, value in state.get(param, {}).items() if value is not None}
        arrays = {
            slot: as_real(value.to_dense()).float().numpy(force=True)
            for slot, value in slots.items()
            if slot not in _NUMBERS
        }
        if "step" in slots and slots["step"] != 0:
            scalars = {key: float(slots[key]) for key in SCALARS if key in slots}
            converted[name] = {**arrays, **scalars, "step": int(slots["step"])}
        elif "step" not in slots and any(array.any() for array in arrays.values()):
            converted[name] = arrays
    return converted


def for_torch(
    kind: type[stepwell.Optimizer], state: Mapping[str, Any], param: torch.Tensor
) -> dict[str, torch.Tensor]:
    """One parameter's state as the plain optimizer would hold it, on the host."""
    slots = {
        name: torch.from_numpy(value.copy())
        for name, value in state.items()
        if name not in _NUMBERS
    }
    if param.is_complex():
        slots = {name: torch.view_as_complex(value) for name, value in slots.items()}
    for name in SCALARS if kind in _UNCOUNTED else _NUMBERS:
        if name in state:
            slots[name] = torch.tensor(float(state[name]), dtype=torch.float32, device="cpu")
    return slots


def _slots_of(
    kind: type[stepwell.Optimizer], options: Mapping[str, Any], param: torch.Tensor
) -> list[str]:
    """The slots and scalars that a parameter's first step makes."""
    if kind is stepwell.Adafactor:
        return ["variance"] if param.dim() < 2 else list(_REDUCED)
    slots = list(_SLOTS.get(kind, ("exp_avg", "exp_avg_sq")))
    slots += ["grad_avg"] * bool(options.get("centered"))
    slots += ["max_exp_avg_sq"] * bool(options.get("amsgrad"))
    # Under dampening, SGD's first step differs from one that starts with a buffer of zeros.
    if options.get("momentum") and not options.get("dampening") and kind is not stepwell.Muon:
        slots.append("momentum_buffer")
    return slots


def names_of(
    kind: type[stepwell.Optimizer], options: Mapping[str, Any], param: torch.Tensor
) -> list[str]:
    """The keys of a parameter's state in the plain optimizer."""
    return [*["step"] * (kind not in _UNCOUNTED), *_slots_of(kind, options, param)]


def blank(
    kind: type[stepwell.Optimizer], options: Mapping[str, Any], param: torch.Tensor
) -> dict[str, Any] | None:
    """The state, in the server's form, of a parameter that has had no step, if it needs any."""
    initial = {"eta": options["lr"], "step_size": options["lr"], "mu": 1, "mu_product": 1}
    initial["sum"] = options.get("initial_accumulator_value", 0)
    state: dict[str, Any] = {}
    for name in _slots_of(kind, options, param):
        shape, value = list(as_real(param.detach()).shape), initial.get(name, 0)
        if name in _REDUCED:
            shape[_REDUCED[name]] = 1
        state[name] = value if name in SCALARS else np.full(shape, value, np.float32)
    return {"step": 0, **state} if state else None


def same(a: State, b: State) -> bool:
    """Whether `a`, from a plain optimizer, is the server's `b`."""
    used = {name: slots for name, slots in b.items() if name in a or not _is_blank(slots)}
    return a.keys() == used.keys() and all(
        slot in used[name] and np.array_equal(value, used[name][slot])
        for name, slots in a.items()
        for slot, value in slots.items()
    )


def _is_blank(slots: Mapping[str, Any]) -> bool:
    return not any(np.any(value) for slot, value in slots.items() if slot != "step")


def load_groups(
    optimizer: torch.optim.Optimizer, state_dict: dict[str, Any]
) -> tuple[list[dict[str, Any]], dict[torch.Tensor, Any]]:
    """The groups and the state, by parameter, that `optimizer` would take from `state_dict`."""
    groups, state = optimizer.param_groups, optimizer.state
    # PyTorch casts the state to each parameter's dtype, so read it as the hooks leave it.
    hooked: list[dict[str, Any]] = []

    def keep(_: object, final: dict[str, Any]) -> dict[str, Any]:
        hooked.append(final)
        return {**final, "state": {}}

    try:
        with optimizer.register_load_state_dict_pre_hook(keep):
            torch.optim.Optimizer.load_state_dict(optimizer, state_dict)
        loaded = optimizer.param_groups
    finally:
        optimizer.param_groups, optimizer.state = groups, state
    ids = (index for group in hooked[0]["param_groups"] for index in group["params"])
    params = (param for group in groups for param in group["params"])
    return loaded, {p: hooked[0]["state"].get(i, {}) for p, i in zip(params, ids, strict=True)}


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


class RemoteState(defaultdict[torch.Tensor, Any]):
    """Stands for `optimizer.state`, which is on the server. It names slots, and has no values.

    It is always truthy, or `torch.distributed.checkpoint` would take a real step to fill it.
    """

    def __init__(self, slots: Callable[[torch.Tensor], list[str]]) -> None:
        super().__init__()
        self._slots = slots

    def __bool__(self) -> bool:
        return True

    def __missing__(self, param: torch.Tensor) -> "_RemoteSlots":
        return _RemoteSlots(self._slots(param))

    def __setitem__(self, param: torch.Tensor, slots: Any) -> NoReturn:
        _refuse()


class _RemoteSlots(MutableMapping[str, Any]):
    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> NoReturn:
        _refuse()

    def __setitem__(self, name: str, value: Any) -> NoReturn:
        _refuse()

    def __delitem__(self, name: str) -> NoReturn:
        _refuse()


def _refuse() -> NoReturn:
    raise stepwell.InvalidArgument(
        "the server holds the optimizer's state; read it with state_dict(), and set it at step 0 "
        "with load_state_dict()"
    )
