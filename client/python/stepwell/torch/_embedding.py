"""Embedding modules whose rows live on the server, and never all in the worker."""

from typing import Any, Literal

import torch
from torch import nn

import stepwell
from stepwell._arguments import whole_number
from stepwell._tables import DEFAULT_INIT, Device
from stepwell.torch._hooks import uncompiled
from stepwell.torch._row_gradient import RowGradient
from stepwell.torch._row_source import RowSource


class TableModule(nn.Module):
    """The base of `Embedding` and `EmbeddingBag`.

    `weight` stands for the table in an optimizer's groups, and holds no values. After a backward
    pass its `grad` has one row for each distinct id, so whatever works on dense gradients, such as
    `zero_grad`, `clip_grad_norm_` and GradScaler, works on the table's.
    """

    def __init__(self, table: stepwell.Table, padding_idx: int | None) -> None:
        super().__init__()
        self._table = table
        self.embedding_dim = whole_number("embedding_dim", table.dim, range(1, 2**63))
        if padding_idx is not None:
            padding_idx = whole_number("padding_idx", padding_idx, range(-(2**63), 2**63))
        self.padding_idx = padding_idx
        self.weight = nn.Parameter(torch.zeros(0, self.embedding_dim))
        self._source: RowSource | None = None
        self._gradient = RowGradient(self.weight)

    @uncompiled
    def prefetch(self, ids: torch.Tensor) -> None:
        """Starts to fetch the rows for a later forward pass on the same ids. Returns at once.

        It never changes a result: if a step lands first, the rows are fetched again.
        """
        self._attached_source().prefetch(torch.unique(_as_int64(ids)).cpu())

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.embedding_dim}{padding}"

    @uncompiled
    def _fetch(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Each id's place among the distinct rows, those rows, and the place of the padding."""
        distinct, places = torch.unique(_as_int64(ids), return_inverse=True)
        distinct = distinct.cpu()
        rows = self._attached_source().rows(distinct).to(self.weight.device, self.weight.dtype)
        padding = None
        real: torch.Tensor | slice = slice(None)
        if self.padding_idx is not None and (is_padding := distinct == self.padding_idx).any():
            padding, real = int(is_padding.nonzero()), ~is_padding
            rows[padding] = 0

        def collect(leaf: torch.Tensor) -> None:
            grad, leaf.grad = leaf.grad, None
            if grad is not None:
                self._gradient.add(distinct[real], grad.detach()[real])

        if self.weight.requires_grad and torch.is_grad_enabled():
            rows.requires_grad_().register_post_accumulate_grad_hook(collect)  # type: ignore[no-untyped-call]
        return places.to(rows.device), rows, padding

    def _attached_source(self) -> RowSource:
        if self._source is None:
            raise stepwell.InvalidArgument(
                f"this {type(self).__name__} has no table yet; give its parameters to an "
                "optimizer, and wrap that in stepwell.torch.RemoteOptimizer (not DiLoCo)"
            )
        return self._source

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        """The rows are on the server, and `stepwell export` saves them."""

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing_keys: list[str],
        *others: Any,
    ) -> None:
        if prefix + "weight" in state_dict:
            raise stepwell.InvalidArgument(
                f"{prefix + 'weight'!r} is a table on the server; set its rows with load_rows"
            )
        # So that a strict load fails, where it would seem to have brought back the whole module.
        missing_keys.append(
            f"{prefix}weight (a table on the server, which state_dict() leaves out; save it with "
            "`stepwell export`, and load the rest with strict=False)"
        )


class Embedding(TableModule):
    """Like `nn.Embedding`, with a row for every int64 id. A `RemoteOptimizer` steps it.

    Args:
        embedding_dim: The width of a row.
        padding_idx: An id whose row is zeros, and has no gradient. -1 is the id -1.
        optimizer: Default: that of its parameter group. With one of its own, its rate still
            follows the group's in proportion.
        init, device, **options: As for `stepwell.Table`. `device` is the server's.
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        optimizer: stepwell.Optimizer | None = None,
        init: stepwell.Normal | None = DEFAULT_INIT,
        device: Device | None = None,
        **options: Any,
    ) -> None:
        table = stepwell.Table(embedding_dim, optimizer, init, device, **options)
        super().__init__(table, padding_idx)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.functional.embedding(*self._fetch(input))


class EmbeddingBag(TableModule):
    """Like `nn.EmbeddingBag`, with `mode` "sum" or "mean". Other arguments are `Embedding`'s."""

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        optimizer: stepwell.Optimizer | None = None,
        init: stepwell.Normal | None = DEFAULT_INIT,
        device: Device | None = None,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise stepwell.InvalidArgument(f'mode must be "sum" or "mean", not {mode!r}')
        table = stepwell.Table(embedding_dim, optimizer, init, device, **options)
        super().__init__(table, padding_idx)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        places, rows, padding = self._fetch(input)
        return nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def _as_int64(ids: torch.Tensor) -> torch.Tensor:
    is_tensor = isinstance(ids, torch.Tensor)
    if not is_tensor or ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        found = ids.dtype if is_tensor else type(ids).__name__
        raise stepwell.InvalidArgument(f"ids must be a tensor of integers, not {found}")
    return ids.to(torch.int64)
