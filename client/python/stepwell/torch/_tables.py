"""Finds the parameters of a module that tables stand behind, and moves their rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

import stepwell
from stepwell._arrays import Array
from stepwell.torch import _state
from stepwell.torch._embedding import TableModule
from stepwell.torch._mirror import Mirror
from stepwell.torch._row_source import RowSource
from stepwell.torch._sparse_weight import SparseWeight

_Group = dict[str, Any]


class Tables:
    """Those of one optimizer. They are settled when it is wrapped."""

    def __init__(self, mirror: Mirror, optimizer: torch.optim.Optimizer, model: str) -> None:
        groups = {param: group for group in optimizer.param_groups for param in group["params"]}
        self.names: dict[torch.Tensor, str] = {}
        self.sparse: dict[str, SparseWeight] = {}
        self._modules: dict[str, TableModule] = {}
        # For a table with an optimizer of its own: that, its group, and the group's first rate.
        self._own: dict[str, tuple[stepwell.Optimizer, _Group, float]] = {}
        self._sources: list[RowSource] = []
        self._step = 0  # The model's, when the module last took its values.

        for param, (name, users) in mirror.users().items():
            if isinstance(module := users[0], TableModule):
                taken = module._source is not None and module._source.trains_elsewhere(model)
                if param not in groups and module._table.optimizer is not None and not taken:
                    groups[param] = optimizer.param_groups[0]
                    groups[param]["params"].append(param)
                if param in groups:
                    self._add_module(name, users, groups[param])
            elif param in groups and _steps_by_rows(param, users, optimizer, groups[param]):
                if any(getattr(user, "max_norm", None) is not None for user in users):
                    raise stepwell.InvalidArgument(
                        f"{name!r} has max_norm, which rewrites rows on the worker alone; "
                        "leave it out, and normalize what the module returns"
                    )
                self.names[param] = name
                self.sparse[name] = SparseWeight(name, param, users)

    def declared(self) -> dict[str, stepwell.Table]:
        own = self.own_optimizers()
        return {name: weight.table for name, weight in self.sparse.items()} | {
            name: dataclasses.replace(module._table, optimizer=own.get(name))
            for name, module in self._modules.items()
        }

    def own_optimizers(self) -> dict[str, stepwell.Optimizer]:
        """With their rates scaled as schedulers have scaled their groups'."""
        return {
            name: dataclasses.replace(own, lr=own.lr * _rate_factor(name, group, first))
            for name, (own, group, first) in self._own.items()
        }

    def initial_rows(self) -> dict[str, tuple[Array, Array]]:
        return {name: weight.initial_rows() for name, weight in self.sparse.items()}

    def attach(self, model: stepwell.Model) -> None:
        self._step = model.global_step
        for name, module in self._modules.items():
            module._source = RowSource(model, name)
            self._sources.append(module._source)
        for name, weight in self.sparse.items():
            weight.check_size(model)
            weight.attach(RowSource(model, name))

    def gradients(self, scale: torch.Tensor | None) -> dict[str, stepwell.Rows]:
        """Divided by a GradScaler's `scale`."""
        found = {name: module._gradient() for name, module in self._modules.items()}
        found |= {name: weight.gradient() for name, weight in self.sparse.items()}
        rows = {}
        for name, gradient in found.items():
            if gradient is not None:
                grads = gradient[1].detach().float()
                if scale is not None:
                    grads = grads * scale.double().reciprocal().item()
                rows[name] = stepwell.Rows(gradient[0].numpy(), grads.numpy(force=True))
        return rows

    def fetch_state(self, model: stepwell.Model) -> dict[str, dict[str, Any]]:
        """The optimizer's state for the sparse weights that a step has reached."""
        counts = _step_counts(model) if self.sparse else {}
        return {
            name: {"step": counts[name], **weight.optimizer_state(model)}
            for name, weight in self.sparse.items()
            if counts[name]
        }

    def load_state(self, model: stepwell.Model, state: Mapping[torch.Tensor, Any]) -> None:
        """Uploads what a plain optimizer holds for the sparse weights."""
        weights = {name: weight.weight for name, weight in self.sparse.items()}
        for name, slots in _state.for_server(weights, state).items():
            self.sparse[name].load_optimizer_state(model, slots)
            model._set_step_count(name, slots.get("step", 0))

    def follow(self, model: stepwell.Model) -> None:
        """Call it whenever the model may have moved on, or was opened again."""
        for source in self._sources:
            source.follow(model)
        if model.global_step == self._step:
            return
        self._step = model.global_step
        for weight in self.sparse.values():
            weight.after_step()

    def _add_module(self, name: str, users: list[nn.Module], group: _Group) -> None:
        module = users[0]
        if len(users) > 1 or not isinstance(module, TableModule):
            raise stepwell.InvalidArgument(
                f"{name!r} is a table, which cannot be tied; use the same module twice"
            )
        self.names[module.weight] = name
        self._modules[name] = module
        if module._table.optimizer is not None:
            first = float(group["initial_lr" if "initial_lr" in group else "lr"])
            self._own[name] = (module._table.optimizer, group, first)


def _rate_factor(table: str, group: _Group, first: float) -> float:
    """How far schedulers have scaled the group's rate, whether made before wrapping or after."""
    usual = float(group.get("max_lr", first))
    if not usual > 0:
        raise stepwell.InvalidArgument(
            f"the rate of table {table!r} follows its group's, which must not start at 0"
        )
    return float(group["lr"]) / usual


def check_dense(mirror: Mirror, params: Mapping[str, torch.Tensor], sparse_only: bool) -> None:
    """Raises unless `params` can go to the server as ordinary parameters."""
    users = mirror.users()
    for name, param in params.items():
        if any(isinstance(user, TableModule) for user in users[param][1]):
            raise stepwell.InvalidArgument(
                f"{name!r} is a table, which must be in the optimizer when that is wrapped"
            )
        if sparse_only:
            raise stepwell.InvalidArgument(
                f"SparseAdam cannot step {name!r}: it takes tables, and the untied weights of "
                "embeddings with sparse=True and no max_norm; give the rest to another optimizer"
            )


def _step_counts(model: stepwell.Model) -> dict[str, int]:
    return {name: entry.spec.steps for name, entry in model._pull_state().tables.items()}


def _steps_by_rows(
    param: torch.Tensor,
    users: list[nn.Module],
    optimizer: torch.optim.Optimizer,
    group: Mapping[str, Any],
) -> bool:
    """Whether PyTorch would move only the rows that have gradients, as a table does."""
    sparse = all(
        isinstance(user, nn.Embedding | nn.EmbeddingBag)
        and user.weight is param
        and user.sparse
        and user.max_norm is None
        for user in users
    )
    lazy = isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad | torch.optim.SparseAdam)
    moves_all = group.get("momentum") or group.get("weight_decay")
    return sparse and lazy and not moves_all and param.requires_grad and param.numel() > 0
