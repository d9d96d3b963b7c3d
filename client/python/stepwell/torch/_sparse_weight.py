"""The weight of an `nn.Embedding(sparse=True)`, as a cache of a table on the server."""

import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

import stepwell
from stepwell._arrays import Array
from stepwell.torch._row_source import RowSource

_PART_ELEMENTS = 1 << 21


class SparseWeight:
    """A row is fetched before a forward pass reads it, and all are before the weight is saved."""

    def __init__(self, name: str, weight: torch.Tensor, users: Sequence[nn.Module]) -> None:
        self.name = name
        self.weight = weight
        self.table = stepwell.Table(weight.shape[1], init=None)
        self._users = users
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._version = weight._version
        self._pushed: torch.Tensor | None = None
        self._complete = False  # Whether every row has been fetched since the last step.

    def initial_rows(self) -> tuple[Array, Array]:
        return torch.arange(len(self.weight)).numpy(), self.weight.float().numpy(force=True)

    def check_size(self, model: stepwell.Model) -> None:
        """A table has no number of rows, but this one was created with all of its own."""
        last, beyond = model.get_rows(self.name, [len(self.weight) - 1, len(self.weight)]).steps
        if last < 0 or beyond >= 0:
            raise stepwell.InvalidArgument(
                f"{self.name!r} has {len(self.weight)} rows, and the model's has "
                f"{'fewer' if last < 0 else 'more'}; keep num_embeddings, or use a new model name"
            )

    def attach(self, source: RowSource) -> None:
        self._source = source
        me = weakref.ref(self)  # The module may outlive the optimizer, or be copied.

        def before_forward(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            if (own := me()) and module.weight is own.weight and not own._complete:
                ids = (args[0] if args else kwargs["input"]).unique().cpu().long()
                own._fetch(ids[(ids >= 0) & (ids < len(own.weight))])  # PyTorch refuses the rest.

        def before_saving(module: nn.Module, *_: Any) -> None:
            if (own := me()) and module.weight is own.weight:
                own.complete()

        for user in self._users:
            self._hooks.append(user.register_forward_pre_hook(before_forward, with_kwargs=True))
            self._hooks.append(user.register_state_dict_pre_hook(before_saving))  # type: ignore[no-untyped-call]
        self.reload()

    def detach(self) -> None:
        """Leaves an ordinary module."""
        while self._hooks:
            self._hooks.pop().remove()

    def gradient(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        self.check_untouched()
        grad = self.weight.grad
        if grad is None:
            return None
        ids = grad._indices()[0].cpu() if grad.is_sparse else torch.arange(len(grad))
        self._pushed = ids
        return ids, grad._values() if grad.is_sparse else grad

    def after_step(self) -> None:
        self._complete = False
        pushed, self._pushed = self._pushed, None
        if pushed is not None:
            self._fetch(torch.unique(pushed))

    def complete(self) -> None:
        """Fetches the rows that other workers' steps may have moved."""
        if self._hooks and not self._complete:
            self.check_untouched()
            self.reload()

    def reload(self) -> None:
        self._fetch(torch.arange(len(self.weight)))
        self._complete = True
        self._version = self.weight._version

    def check_untouched(self) -> None:
        if self.weight._version == self._version:
            return
        for ids in self._parts():
            if not torch.equal(self.weight.data[ids], self._source.rows(ids).to(self.weight)):
                raise stepwell.InvalidArgument(
                    f"parameter {self.name!r} was changed in the module, but the server holds the "
                    "weights and would overwrite it; load weights before wrapping the optimizer, "
                    "or call pull() to drop the change"
                )
        self._version = self.weight._version

    def optimizer_state(self, model: stepwell.Model) -> dict[str, Array]:
        """Each slot, with the shape of the weight."""
        parts = [model.get_rows(self.name, ids).state for ids in self._parts()]
        return {
            slot: torch.cat([torch.from_numpy(part[slot]) for part in parts]).numpy()
            for slot in parts[0]
        }

    def load_optimizer_state(self, model: stepwell.Model, state: Mapping[str, Any]) -> None:
        for ids in self._parts():
            slots = {slot: value[ids.numpy()] for slot, value in state.items() if slot != "step"}
            records = model.get_rows(self.name, ids)
            model.put_rows(self.name, dataclasses.replace(records, state=slots))

    def _parts(self, ids: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        ids = torch.arange(len(self.weight)) if ids is None else ids
        return iter(torch.split(ids, max(1, _PART_ELEMENTS // self.weight.shape[1])))

    def _fetch(self, ids: torch.Tensor) -> None:
        # Through `data`, so that a graph that has saved the weight stays valid.
        for part in self._parts(ids):
            self.weight.data[part] = self._source.rows(part).to(self.weight)
