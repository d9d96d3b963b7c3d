"""Embedding modules whose rows live on the server, and never all in the worker."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from torch import nn

import stepwell
from stepwell._arguments import whole_number
from stepwell._tables import DEFAULT_INIT, Device
from stepwell.torch._bags import Bags, as_bags, as_flat, refusal, sum_rows
from stepwell.torch._hooks import uncompiled
from stepwell.torch._row_fetcher import Fetched, Wanted
from stepwell.torch._row_gradient import RowGradient, TableWeight
from stepwell.torch._row_source import RowSource


class TableModule(nn.Module):
    """The base of `Embedding` and `EmbeddingBag`.

    `weight` stands for the table in an optimizer's groups, and holds no values. After a backward
    pass its `grad` has one row for each distinct id, so whatever works on dense gradients, such as
    `zero_grad`, `clip_grad_norm_` and GradScaler, works on the table's.
    """

    weight: TableWeight
    # The same object as `weight`, except in a replica that `nn.DataParallel` has made.
    _own_weight: TableWeight

    def __init__(self, table: stepwell.Table, padding_idx: int | None) -> None:
        super().__init__()
        self._table = table
        self.embedding_dim = whole_number("embedding_dim", table.dim, range(1, 2**63))
        if padding_idx is not None:
            padding_idx = whole_number("padding_idx", padding_idx, range(-(2**63), 2**63))
        self.padding_idx = padding_idx
        self._set_weight(TableWeight(torch.zeros(0, self.embedding_dim)))
        #: Where its rows come from, and the name of its table there.
        self._source: RowSource | None = None
        self._name = ""

    @uncompiled
    def prefetch(self, ids: torch.Tensor) -> None:
        """Starts to fetch the rows for a later forward pass on the same ids. Returns at once.

        It never changes a result: rows that a step touches meanwhile are fetched again.
        """
        prefetch_all({self: self._wanted_rows(ids)})

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.embedding_dim}{padding}"

    def _table_name(self) -> str:
        if self._source is None:
            raise stepwell.InvalidArgument(
                f"this {type(self).__name__} has no table yet; give its parameters to an "
                "optimizer, and wrap that in stepwell.torch.RemoteOptimizer (not DiLoCo), or call "
                "stepwell.torch.attach"
            )
        return self._name

    def _wanted_rows(self, ids: torch.Tensor) -> Wanted:
        return Wanted(as_flat(self._table_name(), "ids", ids), self.embedding_dim)

    def _is_training(self) -> bool:
        return self.weight.requires_grad and torch.is_grad_enabled()

    def _collect(self, leaf: torch.Tensor, describe: Callable[[torch.Tensor], RowGradient]) -> None:
        """Adds each gradient that `leaf` gets to the table's."""

        def collect(leaf: torch.Tensor) -> None:
            grad, leaf.grad = leaf.grad, None
            if grad is not None:
                self._own_weight.collect(describe(grad.detach()))

        leaf.requires_grad_().register_post_accumulate_grad_hook(collect)  # type: ignore[no-untyped-call]

    def _set_weight(self, weight: TableWeight) -> None:
        self.weight = vars(self)["_own_weight"] = weight

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """A move from or to the meta device replaces every parameter with a plain one."""
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        if self.weight is not self._own_weight:
            self._set_weight(TableWeight(self.weight.data, self.weight.requires_grad))
        return self

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        """Saves nothing. The rows are on the server, and `stepwell export` saves them."""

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
        optimizer: The table's own optimizer, whose rate still follows its parameter group's in
            proportion. Default: that group's optimizer.
        init: The values of a row that nothing has touched. Zeros, if None.
        device: Where the server keeps the rows: "cpu" or "disk". Default: the model's.
        **options: The other options of `stepwell.Table`. Its `dtype` is the type in which the
            server holds the rows, and not the type of this module's output.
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

    @uncompiled
    def _fetch(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Each id's place among the distinct rows, those rows, and the place of the padding."""
        fetched = fetch_all({self: self._wanted_rows(ids)})[self]
        distinct, rows = fetched.distinct, fetched.floats.to(self.weight.device, self.weight.dtype)
        assert distinct is not None and fetched.places is not None
        padding = None
        real: torch.Tensor | slice = slice(None)
        if self.padding_idx is not None and (is_padding := distinct == self.padding_idx).any():
            padding, real = int(is_padding.nonzero()), ~is_padding
            rows[padding] = 0
        if self._is_training():
            self._collect(rows, lambda grad: RowGradient(distinct[real], grad[real]))
        return fetched.places.view(ids.shape).to(rows.device), rows, padding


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

    @uncompiled
    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        bags = self._bags(input, offsets, per_sample_weights, self.include_last_offset)
        return self._pool(bags, fetch_all({self: self._wanted(bags)})[self])

    @uncompiled
    def prefetch(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> None:
        """As `Embedding.prefetch`, with the arguments of the later forward pass.

        Flat ids may come without their offsets, but the server cannot then sum the bags.
        """
        if offsets is None and getattr(ids, "ndim", None) != 2:
            flat = self._wanted_rows(ids).ids
            wanted = Wanted(self._bags(flat[None], None, None, False).ids, self.embedding_dim)
        else:
            bags = self._bags(ids, offsets, per_sample_weights, self.include_last_offset)
            wanted = self._wanted(bags)
        prefetch_all({self: wanted})

    def _bags(self, ids: Any, offsets: Any, weights: Any, include_last_offset: bool) -> Bags:
        """Checks the arguments of a forward pass, and returns its bags without the padding."""
        name = self._table_name()
        if weights is not None and self.mode != "sum":
            raise refusal(name, f'weights need the mode "sum", and its mode is {self.mode!r}')
        return as_bags(name, ids, offsets, weights, include_last_offset).without(self.padding_idx)

    def _wanted(self, bags: Bags) -> Wanted:
        """Lets the server sum the bags only if its sums have the same bits as this module's."""
        is_exact = bags.weights is None and self.weight.dtype == torch.float32
        return Wanted(bags.ids, self.embedding_dim, bags.ends if is_exact else None)

    def _pool(self, bags: Bags, fetched: Fetched) -> torch.Tensor:
        sums = fetched.floats.to(self.weight.device, self.weight.dtype)
        if fetched.places is not None:
            sums = sum_rows(sums, Bags(fetched.places, bags.ends, bags.weights))
        if self._is_training():
            # The gradient is taken at the sums, so it is the same wherever they were made.
            weights = None if bags.weights is None else bags.weights.detach().to(sums, copy=True)
            zeros = sums.new_zeros(()).expand_as(sums)
            self._collect(zeros, lambda grad: RowGradient(bags.ids, grad, bags.ends, weights))
            sums = sums + zeros
        if self.mode == "mean":
            return sums / bags.lengths().clamp(min=1).to(sums)[:, None]
        return sums


def fetch_all(wanted: Mapping[TableModule, Wanted]) -> dict[TableModule, Fetched]:
    """Makes one lookup for all the tables that are of one model."""
    fetched: dict[TableModule, Fetched] = {}
    for source, modules in _by_source(wanted).items():
        trained = [module._name for module in modules if module._is_training()]
        found = source.fetch({module._name: wanted[module] for module in modules}, trained)
        fetched |= {module: found[module._name] for module in modules}
    return fetched


def prefetch_all(wanted: Mapping[TableModule, Wanted]) -> None:
    """Starts the lookups that `fetch_all` will need."""
    for source, modules in _by_source(wanted).items():
        source.prefetch({module._name: wanted[module] for module in modules})


def _by_source(modules: Iterable[TableModule]) -> dict[RowSource, list[TableModule]]:
    grouped = defaultdict(list)
    for module in modules:
        assert module._source is not None
        grouped[module._source].append(module)
    return grouped
