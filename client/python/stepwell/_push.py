"""One push: the user's values, checked against the model and ready to be cut into frames."""

import difflib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell._arguments import named_items
from stepwell._arrays import F32, I64, Array, DType, as_array
from stepwell._errors import InvalidArgument
from stepwell._frames import Plan
from stepwell._replica import Entry, Replica
from stepwell._upload import Tensors
from stepwell.v1 import service_pb2

_MOST_PLANS = 256


@dataclass(slots=True)
class Push:
    """It refers to the user's arrays, until `own_values`."""

    request: service_pb2.StepRequest  # With `push` set.
    plans: list[Plan]  # One for each shard.
    arrays: list[Array]
    rest: "Push | None" = None  # All that is left to send, on a stream that has had the others.

    def own_values(self) -> None:
        self.arrays = [array.copy() for array in self.arrays]
        self.rest = None


class Packer:
    """Checks a worker's values. The work that depends only on their names is done once."""

    def __init__(self, replica: Replica, wire: DType, shards: int) -> None:
        self._shards = shards
        self._replica = replica
        self._wire = wire
        self._entries: dict[Hashable, list[Entry]] = {}
        self._plans: dict[Hashable, list[Plan]] = {}

    def pack(self, request: service_pb2.StepRequest, grads: Tensors, buffers: Tensors) -> Push:
        try:
            names = (tuple(grads.keys()), tuple(buffers.keys()))
        except AttributeError:
            raise InvalidArgument("gradients and buffers must be dicts, by name") from None
        entries = self._entries.get(names)
        if entries is None:
            entries = [self._find(name, True) for name, _ in named_items("gradients", grads)]
            entries += [self._find(name, False) for name, _ in named_items("buffers", buffers)]
            _remember(self._entries, names, entries)

        arrays = [*grads.values(), *buffers.values()]
        unusual: list[tuple[int, DType]] = []
        for position, (value, entry) in enumerate(zip(arrays, entries, strict=True)):
            like = entry.array
            if not (
                type(value) is np.ndarray
                and value.dtype is like.dtype
                and value.shape == like.shape
                and value.flags.c_contiguous
            ):
                arrays[position] = _convert(value, entry)
                unusual.append((position, arrays[position].dtype))

        key = (names, tuple(unusual))
        plans = self._plans.get(key)
        if plans is None:
            dtypes = [
                self._wire if entry.is_param and self._wire != F32 else array.dtype
                for entry, array in zip(entries, arrays, strict=True)
            ]
            indices = [entry.index for entry in entries]
            plans = [
                Plan(indices, arrays, dtypes, [entry.part(shard) for entry in entries])
                for shard in range(self._shards)
            ]
            _remember(self._plans, key, plans)
        return Push(request, plans, arrays)

    def _find(self, name: str, is_param: bool) -> Entry:
        entry = self._replica.by_name.get(name)
        if entry is None:
            close = difflib.get_close_matches(name, self._replica.by_name, 1)
            hint = f"did you mean {close[0]!r}?" if close else "add it to the model first"
            raise InvalidArgument(f"the model has no tensor {name!r}; {hint}")
        if entry.is_param and not is_param:
            raise InvalidArgument(f"{name!r} is a parameter; send its gradient, not a buffer")
        if is_param and not entry.is_param:
            raise InvalidArgument(f"{name!r} is a buffer; send its value in buffers=")
        return entry


def _convert(value: Any, entry: Entry) -> Array:
    what = f"{'the gradient of' if entry.is_param else 'buffer'} {entry.spec.name!r}"
    array = as_array(what, value, integers=entry.array.dtype == I64)
    if array.shape != entry.array.shape:
        raise InvalidArgument(f"{what} has shape {array.shape}; it must be {entry.array.shape}")
    return array


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(cache) >= _MOST_PLANS:  # A job that sends another subset each time.
        cache.clear()
    cache[key] = value
