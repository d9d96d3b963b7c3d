"""A DiLoCo site's inner optimizer: it steps float32 masters, and its state is put back exactly."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from stepwell.torch import _state
from stepwell.torch._masters import Masters, needs_master

#: Takes a parameter, a tensor of its state as it was given, and that tensor as PyTorch loaded it.
_Convert = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_SHAPING_OPTIONS = ("amsgrad", "centered", "momentum")  # They decide which slots a state has.


class Inner:
    """The optimizer holds the masters only inside `step`, so a script never meets them."""

    def __init__(self, optimizer: torch.optim.Optimizer, masters: Masters) -> None:
        self.optimizer = optimizer
        self._masters = masters
        self._lent: dict[torch.Tensor, torch.Tensor] = {}  # The parameter for each master in use.
        #: The entries of groups that steps have set. Some optimizers keep their counts there.
        self._group_state: set[str] = set()
        _state.load_in_place(optimizer)
        _convert_when_loading(optimizer, _widened)
        for param, state in optimizer.state.items():
            if isinstance(param, torch.Tensor) and needs_master(param):
                optimizer.state[param] = _converted(param, state, state, _widened)

    def step(self, closure: Callable[[], Any] | None) -> Any:
        def evaluate() -> Any:
            assert closure is not None
            self._take_masters_back()
            loss = closure()
            self._lend_masters()
            return loss

        before = [dict(group) for group in self.optimizer.param_groups]
        self._lend_masters()
        try:
            loss = self.optimizer.step() if closure is None else self.optimizer.step(evaluate)
        finally:
            self._take_masters_back()
        for old, group in zip(before, self.optimizer.param_groups, strict=False):
            self._group_state.update(key for key in group if group[key] is not old.get(key))
        return loss

    def form(self, names: Mapping[int, str]) -> list[Any]:
        """A value that is equal for optimizers that can use each other's state.

        `names` has the parameters' names, by their ids.
        """
        optimizer = self.optimizer
        return [
            type(optimizer).__name__,
            [bool(optimizer.defaults.get(option)) for option in _SHAPING_OPTIONS],
            [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups],
        ]

    def capture(self) -> dict[str, Any]:
        """The optimizer's state, not copied. It leaves out the options, which the script sets."""
        state = self.optimizer.state_dict()
        groups = [
            {key: value for key, value in group.items() if key in self._group_state}
            for group in state["param_groups"]
        ]
        return state | {"param_groups": groups}

    def restore(self, captured: Mapping[str, Any]) -> None:
        """Gives the optimizer a copy of what `capture` returned."""
        state = copy.deepcopy(dict(captured))
        pairs = zip(self.optimizer.state_dict()["param_groups"], state["param_groups"], strict=True)
        groups = [options | kept for options, kept in pairs]
        first, last = _convert_when_loading(self.optimizer, _as_given)
        with first, last:
            self.optimizer.load_state_dict(state | {"param_groups": groups})
        self._group_state = {key for group in state["param_groups"] for key in group}

    def _lend_masters(self) -> None:
        params = (p for group in self.optimizer.param_groups for p in group["params"])
        masters = {p: self._masters.read(p) for p in params if needs_master(p) and p.requires_grad}
        for param, master in masters.items():
            vars(master).update(vars(param))  # Some optimizers go by marks on their parameters.
            master.grad = None if param.grad is None else param.grad.float()
        self._lent = {master: param for param, master in masters.items()}
        self._replace(masters)

    def _take_masters_back(self) -> None:
        lent, self._lent = self._lent, {}
        self._replace(lent)
        for master, param in lent.items():
            master.grad = None
            self._masters.publish(param)

    def _replace(self, new: Mapping[torch.Tensor, torch.Tensor]) -> None:
        """Swaps parameters in place, since an optimizer may keep a group's list, as LBFGS does."""
        if not new:
            return
        for group in self.optimizer.param_groups:
            group["params"][:] = [new.get(param, param) for param in group["params"]]
        state = self.optimizer.state
        state.update({new[old]: state.pop(old) for old in list(state) if old in new})


def _widened(param: torch.Tensor, given: torch.Tensor, loaded: torch.Tensor) -> torch.Tensor:
    """Keeps the state of a 16-bit parameter in float32, as PyTorch would for its master."""
    if needs_master(param) and loaded.dtype == param.dtype:
        return given.to(loaded.device, torch.float32)
    return loaded


def _as_given(param: torch.Tensor, given: torch.Tensor, loaded: torch.Tensor) -> torch.Tensor:
    if given.shape == param.shape and given.layout == torch.strided:
        # Fused optimizers need the parameter's order in memory, which the server does not keep.
        return torch.empty_like(param, dtype=given.dtype, device=loaded.device).copy_(given)
    return given.to(loaded.device)


def _convert_when_loading(
    optimizer: torch.optim.Optimizer, convert: _Convert
) -> tuple[RemovableHandle, RemovableHandle]:
    """Overrules `load_state_dict`, which casts all state to the type of its parameter."""
    given: dict[torch.Tensor, Any] = {}

    def note(loading: torch.optim.Optimizer, state_dict: dict[str, Any]) -> None:
        ids = (index for group in state_dict["param_groups"] for index in group["params"])
        params = (param for group in loading.param_groups for param in group["params"])
        states = state_dict["state"]
        given.clear()
        given.update({p: states[i] for p, i in zip(params, ids, strict=False) if i in states})

    def overrule(loaded: torch.optim.Optimizer) -> None:
        for param, state in given.items():
            loaded.state[param] = _converted(param, state, loaded.state[param], convert)
        given.clear()

    return (
        optimizer.register_load_state_dict_pre_hook(note),
        optimizer.register_load_state_dict_post_hook(overrule),
    )


def _converted(param: torch.Tensor, given: Any, loaded: Any, convert: _Convert) -> Any:
    if isinstance(given, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return convert(param, given, loaded)
    if isinstance(given, dict) and isinstance(loaded, dict):
        return {k: _converted(param, given.get(k), item, convert) for k, item in loaded.items()}
    if type(given) in (list, tuple) and type(loaded) is type(given):
        pairs = zip(given, loaded, strict=True)
        return type(given)(_converted(param, *pair, convert) for pair in pairs)
    return given if isinstance(given, str) else loaded  # PyTorch takes text for a container.
