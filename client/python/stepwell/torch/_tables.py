"""Finds the parameters of a module that tables stand behind, and moves their rows."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

import stepwell
from stepwell._arrays import Array
from stepwell.torch import _state
from stepwell.torch._embedding import TableModule
from stepwell.torch._host import to_arrays
from stepwell.torch._row_gradient import RowGradient
from stepwell.torch._row_source import RowSource
from stepwell.torch._seat import Seat
from stepwell.torch._sparse_weight import SparseWeight
from stepwell.torch._survey import Member, Survey, canonical
from stepwell.torch._wrapped import Wrapped

_Group = dict[str, Any]


class Tables:
    """The tables of one `RemoteOptimizer`, which are fixed when the optimizer is wrapped."""

    def __init__(self, seat: Seat, wrapped: Wrapped) -> None:
        self._seat, survey = seat, seat.mirror.survey
        groups = {param: group for group in wrapped.groups for param in group["params"]}
        self.names: dict[torch.Tensor, str] = {}
        #: The members of the module that are whole copies of tables, by name.
        self.mirrored: dict[str, Member] = {}
        self._sparse: dict[str, SparseWeight] = {}
        self._modules: dict[str, TableModule] = {}
        # For a table with an optimizer of its own: that, its group, and the group's first rate.
        self._own: dict[str, tuple[stepwell.Optimizer, _Group, float]] = {}
        self._wrapped, self._groups = wrapped, groups

        for name, module in table_modules(survey).items():
            param = module.weight
            taken = module._source is not None and module._source.trainer() not in (None, seat.name)
            if param not in groups and module._table.optimizer is not None and not taken:
                groups[param] = wrapped.groups[0]
                groups[param]["params"].append(param)
            if param in groups:
                self._add_module(name, module, groups[param], survey)
        lazy = {p for p, translator in wrapped.translators().items() if translator.can_be_lazy}
        for member in survey.live:
            if member.value in lazy and _steps_by_rows(member, groups[member.value]):
                self.names[member.value] = member.name
                self.mirrored[member.name] = member
                self._sparse[member.name] = SparseWeight(member.name, member.value)

    def declared(self) -> dict[str, stepwell.Table]:
        own = self.own_optimizers()
        return {name: weight.table for name, weight in self._sparse.items()} | {
            name: dataclasses.replace(module._table, optimizer=own.get(name))
            for name, module in self._modules.items()
        }

    def own_optimizers(self) -> dict[str, stepwell.Optimizer]:
        """The tables' own optimizers, with each rate scaled as its group's has been."""
        return {
            name: dataclasses.replace(own, lr=own.lr * _rate_factor(name, group, first))
            for name, (own, group, first) in self._own.items()
        }

    def initial_rows(self) -> dict[str, tuple[Array, Array]]:
        return {name: weight.initial_rows() for name, weight in self._sparse.items()}

    def attach(self) -> bool:
        """Connects the tables to the open model, adding any that it lacks.

        Returns whether it did.
        """
        model, replica = self._seat.model, self._seat.mirror.replica
        missing = {n: table for n, table in self.declared().items() if n not in replica.tables}
        if sparse := missing.keys() & self._sparse.keys():
            raise stepwell.InvalidArgument(
                f"the model has no table {min(sparse)!r}, and only a new model takes the values of "
                "an embedding with sparse=True; use a stepwell.torch.Embedding, or a new model name"
            )
        if missing:
            self._check_none_is_renamed(missing)
            self._seat.add_tables({n: self._with_optimizer(n, t) for n, t in missing.items()})
        self._source = RowSource(model)
        for name, module in self._modules.items():
            module._source, module._name = self._source, name
        for weight in self._sparse.values():
            weight.attach(model, self._source)
        replica.touched = {}
        return bool(missing)

    def report_gradients_to(self, on_ready: Callable[[torch.Tensor], None] | None) -> None:
        """Has each `TableModule` call `on_ready`, since autograd runs no hook for its weight."""
        for module in self._modules.values():
            module.weight.on_ready = on_ready

    def gradients(self, scale: float) -> dict[str, stepwell.Rows]:
        """The tables' gradients for a push, divided by a GradScaler's `scale`."""
        if not self.names:
            return {}
        found = {name: module.weight.get_gradient() for name, module in self._modules.items()}
        found |= {name: weight.gradient() for name, weight in self._sparse.items()}
        present = {name: gradient for name, gradient in found.items() if gradient is not None}
        grads = {name: gradient.grad.detach().float() for name, gradient in present.items()}
        arrays = to_arrays(grads if scale == 1 else {n: g * (1 / scale) for n, g in grads.items()})
        return {name: _as_rows(gradient, arrays[name]) for name, gradient in present.items()}

    def unpushed(self, expanded: bool = False) -> dict[str, Any]:
        """The gradients as they stand, for `put_gradients`. With `expanded`, none is pooled."""
        found: dict[str, Any] = {name: weight.weight.grad for name, weight in self._sparse.items()}
        for name, module in self._modules.items():
            gradient = module.weight.get_gradient()
            found[name] = gradient and tuple(gradient.expanded() if expanded else gradient)
        return found

    def put_gradients(self, gradients: Mapping[str, Any]) -> None:
        for name, module in self._modules.items():
            parts = gradients.get(name)
            module.weight.set_gradient(parts and RowGradient(*parts))
        for name, weight in self._sparse.items():
            grad = gradients.get(name)
            weight.weight.grad = None if grad is None else grad.to(weight.weight.device)

    def fetch_state(self) -> _state.State:
        """The optimizer's state for the sparse weights that a step has reached."""
        model = self._seat.model
        counts = _step_counts(model) if self._sparse else {}
        return {
            name: {"step": counts[name], **weight.optimizer_state(model)}
            for name, weight in self._sparse.items()
            if counts[name]
        }

    def state_for_server(self, state: Mapping[torch.Tensor, Any]) -> _state.State:
        """What a plain optimizer holds for the sparse weights."""
        return _state.for_server({name: w.weight for name, w in self._sparse.items()}, state)

    def load_state(self, state: Mapping[torch.Tensor, Any]) -> None:
        model = self._seat.model
        for name, slots in self.state_for_server(state).items():
            self._sparse[name].load_optimizer_state(model, slots)
            model._set_step_count(name, slots.get("step", 0))

    def check_untouched(self, wholly: bool = False) -> None:
        for weight in self._sparse.values():
            weight.check_untouched(wholly)

    def check_still_lazy(self) -> None:
        """Raises if an option has been turned on under which PyTorch would move every row."""
        for name, sparse in self._sparse.items():
            if _moves_every_row(self._groups[sparse.weight]):
                raise stepwell.InvalidArgument(
                    f"{name!r} is stepped by rows, so it cannot be given momentum or weight decay "
                    "now; set those, or make the scheduler that does, before wrapping the optimizer"
                )

    def follow(self, wholly: bool = False) -> None:
        """Call it whenever the model may have moved on, or was opened again."""
        model, replica = self._seat.model, self._seat.mirror.replica
        if self._modules:
            self._source.follow(model)
        for name, weight in self._sparse.items():
            if wholly or replica.touched is None:
                weight.fetch()
            elif ids := replica.touched.get(replica.table(name).index):
                weight.fetch(torch.from_numpy(np.unique(np.frombuffer(b"".join(ids), "<i8"))))
        replica.touched = {}

    def _check_none_is_renamed(self, missing: Mapping[str, stepwell.Table]) -> None:
        """Raises if a table that the module has no use for may hold the rows of a missing one."""
        model, mirror = self._seat.model, self._seat.mirror
        claimed = {*table_modules(mirror.survey), *(member.name for member in mirror.survey.live)}
        if not (spare := mirror.replica.tables.keys() - claimed):
            return
        held = stepwell.Client(model._connection).status(model.name).models[model.name].tables
        for old in sorted(spare & held.keys()):
            for new, table in missing.items():
                if held[old].rows and held[old].dim == table.dim:
                    raise stepwell.InvalidArgument(
                        f"the model has rows in table {old!r}, which the module lacks, and the "
                        f"module's {new!r} would start with none; give that table its old name, "
                        "or if it is a new one, first call drop_table() for the old one or "
                        "Model.add(tables=) for the new"
                    )

    def _with_optimizer(self, name: str, table: stepwell.Table) -> stepwell.Table:
        """Gives a new table its group's optimizer, whose kind may not be the model's."""
        if table.optimizer is not None:
            return table
        weight = self._modules[name].weight
        optimizer = self._wrapped.translators()[weight].optimizer(self._groups[weight])
        return dataclasses.replace(table, optimizer=optimizer)

    def _add_module(self, name: str, module: TableModule, group: _Group, survey: Survey) -> None:
        if module.weight in self.names or any(m.value is module.weight for m in survey.live):
            raise stepwell.InvalidArgument(
                f"{name!r} is a table, which cannot be tied; use the same module twice"
            )
        self.names[module.weight] = name
        self._modules[name] = module
        if module._table.optimizer is not None:
            first = float(group["initial_lr" if "initial_lr" in group else "lr"])
            self._own[name] = (module._table.optimizer, group, first)


def table_modules(survey: Survey) -> dict[str, TableModule]:
    """The module's `TableModule`s, by the names of their weights."""
    modules: Iterable[tuple[str, nn.Module]] = survey.module.named_modules()
    return {
        canonical(f"{path}.weight".lstrip(".")): module
        for path, module in modules
        if isinstance(module, TableModule)
    }


def _as_rows(gradient: RowGradient, grads: Array) -> stepwell.Rows:
    if gradient.ends is None:
        return stepwell.Rows(gradient.ids.numpy(), grads)
    offsets = gradient.ends - gradient.bags().lengths()
    weights = None if gradient.weights is None else gradient.weights.float().numpy(force=True)
    return stepwell.Rows(gradient.ids.numpy(), grads, offsets.numpy(), weights)


def _rate_factor(table: str, group: _Group, first: float) -> float:
    """How far schedulers have scaled the group's rate, whether made before wrapping or after."""
    usual = float(group.get("max_lr", first))
    if not usual > 0:
        raise stepwell.InvalidArgument(
            f"the rate of table {table!r} follows its group's, which must not start at 0"
        )
    return float(group["lr"]) / usual


def _step_counts(model: stepwell.Model) -> dict[str, int]:
    return {name: entry.spec.steps for name, entry in model._pull_state().tables.items()}


def _steps_by_rows(member: Member, group: _Group) -> bool:
    """Whether an optimizer that can be lazy would move only the rows that have gradients."""
    param = member.value
    sparse = all(
        isinstance(user, nn.Embedding | nn.EmbeddingBag)
        and user.weight is param
        and user.sparse
        and user.max_norm is None
        for user, _ in member.owners
    )
    trained = param.requires_grad and param.numel() > 0
    return sparse and trained and not _moves_every_row(group)


def _moves_every_row(group: _Group) -> bool:
    return bool(group.get("momentum") or group.get("weight_decay"))
