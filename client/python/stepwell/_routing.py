"""Which shard owns a row, by the hash that service.proto gives."""

from collections.abc import Iterable, Iterator

import numpy as np

from stepwell._arrays import U64, Array
from stepwell._row_frames import RowRun

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_LAST_SHIFT, _HALF = np.uint64(31), np.uint64(32)


def owners(ids: Array, shards: int) -> Array:
    """The shard of each of the flat int64 `ids`."""
    mixed: Array = ids.view(U64) + _GAMMA
    for shift, factor in _ROUNDS:
        mixed ^= mixed >> shift
        mixed *= factor
    mixed ^= mixed >> _LAST_SHIFT
    mixed >>= _HALF
    mixed *= np.uint64(shards)
    mixed >>= _HALF
    return mixed


def route(runs: Iterable[RowRun], shards: int) -> list[list[RowRun]]:
    """For each shard, its part of each run that has any of its ids. Rows keep their order."""
    routed: list[list[RowRun]] = [[] for _ in range(shards)]
    for run in runs:
        for shard, part in _split(run, shards):
            routed[shard].append(part)
    return routed


def _split(run: RowRun, shards: int) -> Iterator[tuple[int, RowRun]]:
    owner = owners(run.ids, shards)
    for shard in range(shards):
        places = (owner == shard).nonzero()[0]
        if not len(places):
            continue
        part = RowRun(run.table, run.form, run.ids[places], run.floats, run.dtype, places=places)
        if run.ends is not None:
            ends = places.searchsorted(run.ends)
            bags = (bag_sizes(ends) > 0).nonzero()[0]
            part.ends = ends[bags]
            part.places = bags if run.places is None else run.places[bags]
            part.weights = None if run.weights is None else run.weights[places]
        yield shard, part


def bag_sizes(ends: Array) -> Array:
    sizes = ends.copy()
    sizes[1:] -= ends[:-1]
    return sizes
