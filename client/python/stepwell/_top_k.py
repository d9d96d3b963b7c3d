"""Gradients as their largest entries, quantised: DTYPE_SPARSE of tensor.proto."""

import itertools
from dataclasses import dataclass

import numpy as np

from stepwell._arguments import number, whole_number
from stepwell._arrays import F32, U32, Array
from stepwell._deltas import encode_changes
from stepwell._errors import InvalidArgument

#: The elements of one slice, which share their levels.
CHUNK = 1 << 16
#: The elements among which the largest are chosen.
BLOCK = 1 << 12

_MOST_BITS = 7
_REFINEMENTS = 4
_ALL_BUT_SIGN = np.uint32(0x7FFFFFFF)


@dataclass(frozen=True)
class TopK:
    """A `wire` for `stepwell.torch.DiLoCo`, which sends only the largest entries of a push.

    The rest, and the error of rounding, stay in a buffer that is added to the next push.

    Args:
        density: The share of each block of 4,096 elements that is sent: above 0, and at most 1.
        bits: The entries are rounded to `2 ** bits` values: from 1 to 7.
    """

    density: float = 0.02
    bits: int = 2

    def __post_init__(self) -> None:
        if not 0 < (density := number("density", self.density)) <= 1:
            raise InvalidArgument(f"density must be above 0 and at most 1, not {self.density!r}")
        if (bits := whole_number("bits", self.bits, range(1, 2**63))) > _MOST_BITS:
            raise InvalidArgument(f"bits must be from 1 to {_MOST_BITS}, not {bits}")
        object.__setattr__(self, "density", density)
        object.__setattr__(self, "bits", bits)


@dataclass(frozen=True, slots=True)
class SparseGradient:
    """An encoded sparse gradient, which a push takes in place of an array."""

    shape: tuple[int, ...]
    data: Array  # The bytes of every chunk.
    bounds: list[int]  # Chunk `n` has those from `bounds[n]` up to `bounds[n + 1]`.


def take_largest(values: Array, wire: TopK) -> SparseGradient:
    """Encodes the largest entries of `values`, and subtracts them, as rounded, from `values`.

    `values` must be finite, float32 and C-contiguous.
    """
    flat = values.reshape(-1)
    chunks = [_take_from_chunk(flat[at : at + CHUNK], wire) for at in range(0, flat.size, CHUNK)]
    bounds = list(itertools.accumulate(map(len, chunks), initial=0))
    return SparseGradient(values.shape, np.frombuffer(b"".join(chunks), np.uint8), bounds)


def _take_from_chunk(chunk: Array, wire: TopK) -> bytes:
    sizes = chunk.view(U32) & _ALL_BUT_SIGN  # These sort as the magnitudes do, and more quickly.
    whole = chunk.size // BLOCK * BLOCK
    groups = (sizes[:whole].reshape(-1, BLOCK), sizes[whole:].reshape(1, -1))
    chosen = [_largest(blocks, wire.density) for blocks in groups if blocks.size]
    positions = np.concatenate(chosen, axis=None).nonzero()[0]
    entries = chunk[positions]
    levels = _levels(entries, 1 << wire.bits)
    nearest = np.searchsorted(_midpoints(levels), entries)
    chunk[positions] = entries - levels[nearest]
    return bytes([len(levels)]) + levels.tobytes() + encode_changes(positions, nearest, 1)


def _largest(blocks: Array, density: float) -> Array:
    """A mask of the largest in each row, and never of a zero. Among equals, the earliest win."""
    count = max(round(density * blocks.shape[1]), 1)
    least = np.maximum(np.partition(blocks, -count, axis=1)[:, -count], 1)
    chosen: Array = blocks >= least[:, None]
    surplus = np.count_nonzero(chosen, axis=1) - count
    for row in (surplus > 0).nonzero()[0]:
        equals = (blocks[row] == least[row]).nonzero()[0]
        chosen[row, equals[-surplus[row] :]] = False
    return chosen


def _levels(entries: Array, most: int) -> Array:
    """Rising values to round `entries` to, by Lloyd's algorithm.

    It starts from bins of equal counts on each side of zero. The largest entries leave a gap there,
    and the mean of a bin that spanned the gap would be far from all its members.
    """
    ordered = np.sort(entries).astype(np.float64)
    if len(distinct := np.unique(ordered)) <= most:
        return distinct.astype(F32)
    sides = np.unique([0, np.searchsorted(ordered, 0), len(ordered)])
    each = most // (len(sides) - 1)
    starts = (sides[:-1, None] + np.diff(sides)[:, None] * np.arange(each) // each).reshape(-1)
    for _ in range(_REFINEMENTS):
        starts = np.unique(starts[starts < len(ordered)])
        means: Array = np.add.reduceat(ordered, starts) / np.diff(starts, append=len(ordered))
        starts = np.append(0, np.searchsorted(ordered, _midpoints(means), side="right"))
    return means.astype(F32)


def _midpoints(levels: Array) -> Array:
    return (levels[:-1].astype(np.float64) + levels[1:]) / 2
