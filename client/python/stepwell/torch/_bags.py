"""Bags of ids: checks what a script gives, and lays it out flat."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import stepwell
from stepwell._arrays import Array


@dataclass(frozen=True, eq=False)
class Bags:
    """`ids` and `ends` are int64s on the host, in memory that the script cannot write to."""

    ids: torch.Tensor
    ends: torch.Tensor  # Where each bag ends among the ids.
    weights: torch.Tensor | None = None  # One for each id.

    def lengths(self) -> torch.Tensor:
        return self.ends.diff(prepend=self.ends.new_zeros(1))

    def without(self, padding: int | None) -> "Bags":
        """The same bags, with that id left out."""
        if padding is None or (kept := self.ids != padding).all():
            return self
        before = torch.cat([self.ends.new_zeros(1), kept.cumsum(0)])
        weights = None if self.weights is None else self.weights[kept.to(self.weights.device)]
        return Bags(self.ids[kept], before[self.ends], weights)


def as_bags(table: str, ids: Any, offsets: Any, weights: Any, include_last_offset: bool) -> Bags:
    """Checks and flattens the arguments of `nn.EmbeddingBag.forward`. Errors name `table`."""
    flat = as_flat(table, "ids", ids)
    if ids.dim() == 2 and offsets is None:
        ends = torch.arange(1, len(ids) + 1, device="cpu") * ids.shape[1]
    elif ids.dim() == 1 and getattr(offsets, "ndim", None) == 1:
        ends = _ends(table, as_flat(table, "offsets", offsets), len(flat), include_last_offset)
    else:
        raise refusal(
            table, "give ids in two dimensions, or flat ids with a flat tensor of offsets"
        )
    if weights is None:
        return Bags(flat, ends)
    if not isinstance(weights, torch.Tensor) or weights.shape != ids.shape:
        found = list(weights.shape) if isinstance(weights, torch.Tensor) else type(weights).__name__
        raise refusal(
            table, f"the weights must be a tensor of the ids' shape {list(ids.shape)}, not {found}"
        )
    return Bags(flat, ends, weights.reshape(-1))


def as_flat(table: str, kind: str, given: Any) -> torch.Tensor:
    """A flat copy of a tensor of integers, as int64s on the host. `kind` names it in errors."""
    dtype = given.dtype if isinstance(given, torch.Tensor) else None
    if dtype is None or dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        found = dtype or type(given).__name__
        raise refusal(table, f"{kind} must be a tensor of integers, not {found}")
    flat: torch.Tensor = given.reshape(-1)
    return flat.to("cpu", torch.int64, copy=True)


def joined(parts: Sequence[Bags]) -> Bags:
    """The bags of each part in turn. If only some have weights, the others' are 1."""
    if len(parts) == 1:
        return parts[0]
    starts = np.cumsum([0, *(len(part.ids) for part in parts)]).tolist()
    ends = torch.cat([part.ends + start for part, start in zip(parts, starts, strict=False)])
    weights = next((part.weights for part in parts if part.weights is not None), None)
    if weights is not None:
        weights = torch.cat(
            [weights.new_ones(len(p.ids)) if p.weights is None else p.weights for p in parts]
        )
    return Bags(torch.cat([part.ids for part in parts]), ends, weights)


def sum_rows(rows: torch.Tensor, bags: Bags) -> torch.Tensor:
    """Sums bags whose ids are positions in `rows`. Like the server, it adds to zero in order."""
    if len(bags.ends) == 0:
        return rows.new_zeros(0, rows.shape[1])
    return torch.nn.functional.embedding_bag(
        bags.ids.to(rows.device),
        rows,
        (bags.ends - bags.lengths()).to(rows.device),
        mode="sum",
        per_sample_weights=None if bags.weights is None else bags.weights.to(rows),
    )


def is_smaller_pooled(bags: Bags, width: int) -> bool:
    """Whether the bags, with `width` floats each, take fewer bytes than their distinct rows."""
    id_bytes = 8 if bags.weights is None else 12
    pooled = len(bags.ids) * id_bytes + len(bags.ends) * (4 + 4 * width)
    return _has_more_distinct(bags.ids.numpy(), pooled // (8 + 4 * width))


def refusal(table: str, problem: str) -> stepwell.InvalidArgument:
    return stepwell.InvalidArgument(f"table {table!r}: {problem}")


def _ends(table: str, offsets: torch.Tensor, count: int, includes_last: bool) -> torch.Tensor:
    bounds = offsets.numpy() if includes_last else np.append(offsets.numpy(), count)
    if (backwards := np.flatnonzero(np.diff(offsets.numpy()) < 0)).size:
        at = backwards[0]
        raise refusal(
            table,
            f"the offsets run backwards, from {bounds[at]} to {bounds[at + 1]}; give where each "
            "bag starts, in order",
        )
    if len(bounds) == 0 or bounds[0] != 0:
        raise refusal(table, "the offsets must start at 0")
    if bounds[-1] != count or (bounds > count).any():
        raise refusal(
            table,
            f"the last offset is {int(offsets[-1])}, and there are {count} ids; give the offsets "
            "that belong to these ids",
        )
    return torch.from_numpy(bounds[1:])


def _has_more_distinct(ids: Array, count: int) -> bool:
    """Whether there are over `count` distinct ids. It sorts only as many as it takes to tell."""
    taken = count
    while taken < len(ids):
        taken = 2 * taken + 1
        if np.count_nonzero(np.diff(np.sort(ids[:taken]))) >= count:
            return True
    return False
