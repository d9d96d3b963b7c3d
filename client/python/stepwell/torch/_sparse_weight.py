"""The weight of an `nn.Embedding(sparse=True)`, as a copy of a table on the server."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import stepwell
from stepwell._arrays import Array
from stepwell.torch import _checksums
from stepwell.torch._row_gradient import RowGradient
from stepwell.torch._row_source import RowSource

_PART_ELEMENTS = 1 << 21


class SparseWeight:
    """Keeps the weight equal to its table, by fetching the rows that each step has moved."""

    def __init__(self, name: str, weight: torch.Tensor) -> None:
        self.name = name
        self.weight = weight
        self.table = stepwell.Table(weight.shape[1], init=None)
        self._version = weight._version
        self._checksums = torch.zeros(len(weight), dtype=torch.int64, device=weight.device)
        self._part_rows = max(1, _PART_ELEMENTS // weight.shape[1])
        self._next_checked = 0

    def initial_rows(self) -> tuple[Array, Array]:
        return self._all_ids().numpy(), self.weight.detach().float().numpy(force=True)

    def attach(self, model: stepwell.Model, source: RowSource) -> None:
        """Checks that the model's table has as many rows as the weight, and fetches them.

        A table has no fixed size, but this one was created with a row for every id of the weight.
        """
        last, beyond = model.get_rows(self.name, [len(self.weight) - 1, len(self.weight)]).steps
        if last < 0 or beyond >= 0:
            raise stepwell.InvalidArgument(
                f"{self.name!r} has {len(self.weight)} rows, and the model's has "
                f"{'fewer' if last < 0 else 'more'}; keep num_embeddings, or use a new model name"
            )
        self._source = source
        self.fetch()

    def gradient(self) -> RowGradient | None:
        grad = self.weight.grad
        if grad is None:
            return None
        if grad.is_sparse:  # Its ids may repeat, which a push allows.
            return RowGradient(grad._indices()[0].cpu(), grad._values())
        return RowGradient(self._all_ids(), grad)

    def fetch(self, ids: torch.Tensor | None = None) -> None:
        """Fetches the rows of `ids`, or all rows, into the weight."""
        # Through `data`, so that a graph that has saved the weight stays valid.
        weight = self.weight.data
        self._checksums = self._checksums.to(weight.device)
        for part in self._parts(ids):
            rows = self._source.rows(self.name, part, weight.shape[1]).to(weight)
            places = part.to(weight.device)
            weight[places], self._checksums[places] = rows, _checksums.of_rows(rows)
        if ids is None:
            self._version = self.weight._version

    def check_untouched(self, wholly: bool = False) -> None:
        """Raises if the script has written to the weight.

        PyTorch keeps no record of a write through `data`, and reading a large table would cost more
        than its step. So unless told otherwise, each call reads the next 8 MiB.
        """
        starts = range(0, len(self.weight), self._part_rows)
        if not wholly and self.weight._version == self._version:
            self._next_checked = (self._next_checked + 1) % len(starts)
            starts = starts[self._next_checked : self._next_checked + 1]
        for start in starts:
            part = slice(start, start + self._part_rows)
            now = _checksums.of_rows(self.weight.data[part])
            if not torch.equal(now, self._checksums[part].to(now.device)):
                raise stepwell.InvalidArgument(
                    f"parameter {self.name!r} was changed in the module, but a step sends only its "
                    "gradient's rows; load weights before wrapping the optimizer, make the layer "
                    "with sparse=False, or call pull() to drop the change"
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

    def _all_ids(self) -> torch.Tensor:
        return torch.arange(len(self.weight), device="cpu")

    def _parts(self, ids: torch.Tensor | None = None) -> Iterator[torch.Tensor]:
        return iter(torch.split(self._all_ids() if ids is None else ids, self._part_rows))
