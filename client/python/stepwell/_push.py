"""One push: the user's values, checked against the model and ready to be cut into frames."""

import dataclasses
import difflib
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepwell._arguments import named_items
from stepwell._arrays import F32, I64, SPARSE, Array, DType, as_array
from stepwell._errors import InvalidArgument
from stepwell._frames import Plan, SparsePart, SparsePlan
from stepwell._receiver import Entry, Receiver
from stepwell._routing import route
from stepwell._row_frames import VALUES, RowRun, RowsPlan
from stepwell._rows import gradient_run
from stepwell._tables import Rows
from stepwell._top_k import SparseGradient
from stepwell._upload import Tensors
from stepwell.v1 import service_pb2

_MOST_PLANS = 256
_ROW_ARRAYS = ("ids", "floats", "ends", "weights", "places")


@dataclass(slots=True)
class Push:
    """A push that is ready to send. It refers to the user's arrays until `own_values` is called."""

    request: service_pb2.StepRequest  # With `push` set.
    dense: list[Plan]  # One for each shard.
    arrays: list[Array]
    # The names of `arrays`: gradients, buffers, values, and any sparse gradients.
    names: Sequence[Sequence[str]]
    rows: Sequence[RowRun] = ()
    # What is left to send on a stream that has had some gradients sent ahead.
    rest: "Push | None" = None
    was_sent: bool = False
    _plans: list[Plan] | None = None

    @property
    def plans(self) -> list[Plan]:
        """For each shard, its parts of the dense tensors and its own rows."""
        if not self.rows:
            return self.dense
        if self._plans is None:
            routed = (
                [list(self.rows)] if len(self.dense) == 1 else _route(self.rows, len(self.dense))
            )
            self._plans = list(map(RowsPlan, routed, self.dense))
        return self._plans

    def repeats(self, other: "Push") -> bool:
        """Whether this is the same push as `other`, apart from its scalars."""
        ours, theirs = self._by_name(), other._by_name()
        return (
            ours.keys() == theirs.keys()
            and all(_same_values(array, theirs[key]) for key, array in ours.items())
            and _gist(self.request.push) == _gist(other.request.push)
        )

    def own_values(self, replica: Receiver) -> None:
        """Copies the user's arrays, so that the push can be resent after they have changed.

        A view of the replica's uncommitted values is not copied, so that it shows the right values
        once a pull has repaired them.
        """

        def own(array: Array) -> Any:
            return array if replica.is_uncommitted(array) else array.copy()

        self.arrays = list(map(own, self.arrays))
        self.rows = [
            dataclasses.replace(run, **{part: own(array) for part, array in _arrays_of(run)})
            for run in self.rows
        ]
        self.rest = self._plans = None

    def _by_name(self) -> dict[Hashable, Array]:
        keys = ((kind, name) for kind, names in enumerate(self.names) for name in names)
        rows = {(part, run.table): array for run in self.rows for part, array in _arrays_of(run)}
        return dict(itertools.chain(zip(keys, self.arrays, strict=True), rows.items()))


def _arrays_of(run: RowRun) -> list[tuple[str, Any]]:
    return [(part, array) for part in _ROW_ARRAYS if (array := getattr(run, part)) is not None]


def _route(runs: Sequence[RowRun], shards: int) -> list[list[RowRun]]:
    """Divides `runs` among the shards.

    The lead gets a slice of every table, if only an empty one.
    """
    routed = route(runs, shards)
    at_lead = {run.table for run in routed[0]}
    routed[0] += [
        RowRun(run.table, VALUES, run.ids[:0], np.empty((0, run.width), F32))
        for run in runs
        if run.table not in at_lead
    ]
    return routed


class Packer:
    """Checks a worker's values. The work that depends only on their names is done once."""

    def __init__(self, replica: Receiver, wire: DType, shards: int) -> None:
        self._shards = shards
        self._replica = replica
        self._takes_sparse = wire is SPARSE
        self._wire = F32 if self._takes_sparse else wire  # Of the gradients that are dense.
        # The list of tensors for which the two caches below are valid.
        self._listed = replica.entries
        self._entries: dict[Hashable, list[Entry]] = {}
        self._plans: dict[Hashable, list[Plan]] = {}

    def pack(
        self, request: service_pb2.StepRequest, grads: Tensors, buffers: Tensors, values: Tensors
    ) -> Push:
        if self._listed is not self._replica.entries:
            self._listed = self._replica.entries
            self._entries.clear()
            self._plans.clear()
        if self._takes_sparse:
            return self._pack_sparse(request, grads, buffers, values)
        tables = self._replica.tables
        if not tables or not isinstance(grads, Mapping):
            return self._pack_dense(request, grads, buffers, values)
        dense = {name: grad for name, grad in grads.items() if name not in tables}
        push = self._pack_dense(request, dense, buffers, values)
        runs = [
            gradient_run(table.index, name, table.shape[1], rows, self._wire)
            for name, rows in grads.items()
            if (table := tables.get(name)) is not None
        ]
        push.rows = [run for run in runs if len(run.ids)]
        return push

    def _pack_sparse(
        self, request: service_pb2.StepRequest, grads: Tensors, buffers: Tensors, values: Tensors
    ) -> Push:
        """As `pack`, where any of `grads` may be a `SparseGradient`."""
        sparse = {name: grad for name, grad in grads.items() if isinstance(grad, SparseGradient)}
        dense = {name: grad for name, grad in grads.items() if name not in sparse}
        push = self._pack_dense(request, dense, buffers, values)
        parts: list[list[SparsePart]] = [[] for _ in push.dense]
        for position, (name, grad) in enumerate(sparse.items(), len(push.arrays)):
            entry = self._find(name, True)
            _check_shape(f"the gradient of {name!r}", grad.shape, entry)
            for shard, own in enumerate(parts):
                own.append(SparsePart(position, entry.index, entry.part(shard), grad.bounds))
        arrays = [*push.arrays, *(grad.data for grad in sparse.values())]
        plans: list[Plan] = list(map(SparsePlan, parts, push.dense))
        return Push(request, plans, arrays, (*push.names, tuple(sparse)))

    def _pack_dense(
        self, request: service_pb2.StepRequest, grads: Tensors, buffers: Tensors, values: Tensors
    ) -> Push:
        try:
            names = (tuple(grads.keys()), tuple(buffers.keys()), tuple(values.keys()))
        except AttributeError:
            raise InvalidArgument("gradients, buffers and values must be dicts, by name") from None
        entries = self._entries.get(names)
        if entries is None:
            entries = [self._find(name, True) for name, _ in named_items("gradients", grads)]
            entries += [self._find(name, False) for name, _ in named_items("buffers", buffers)]
            entries += [self._find(name, None) for name, _ in named_items("values", values)]
            _remember(self._entries, names, entries)

        arrays = [*grads.values(), *buffers.values(), *values.values()]
        unusual: list[tuple[int, DType]] = []
        for position, (value, entry) in enumerate(zip(arrays, entries, strict=True)):
            if not (
                type(value) is np.ndarray
                and value.dtype is entry.dtype
                and value.shape == entry.shape
                and value.flags.c_contiguous
            ):
                arrays[position] = _convert(value, entry, is_gradient=position < len(grads))
                unusual.append((position, arrays[position].dtype))

        key = (names, tuple(unusual))
        plans = self._plans.get(key)
        if plans is None:
            dtypes = [array.dtype for array in arrays]
            if self._wire != F32:
                dtypes[: len(grads)] = [self._wire] * len(grads)
            indices = [entry.index for entry in entries]
            plans = [
                Plan(indices, arrays, dtypes, [e.part(shard) for e in entries], len(values))
                for shard in range(self._shards)
            ]
            _remember(self._plans, key, plans)
        return Push(request, plans, arrays, names)

    def _find(self, name: str, is_param: bool | None) -> Entry:
        """Returns the entry of a parameter or a buffer, as `is_param` says. None accepts either."""
        entry = self._replica.by_name.get(name)
        if name in self._replica.tables:
            raise InvalidArgument(f"{name!r} is a table; send its gradients, or write its rows")
        if entry is None:
            self._replica.check_not_dropped(name)
            close = difflib.get_close_matches(name, self._replica.by_name | self._replica.tables, 1)
            hint = f"did you mean {close[0]!r}?" if close else "add it to the model first"
            raise InvalidArgument(f"the model has no tensor {name!r}; {hint}")
        if entry.is_param and is_param is False:
            raise InvalidArgument(f"{name!r} is a parameter; send its gradient, not a buffer")
        if is_param and not entry.is_param:
            raise InvalidArgument(f"{name!r} is a buffer; send its value in buffers=")
        return entry


def _same_values(a: Array, b: Array) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()


def _gist(push: service_pb2.Push) -> service_pb2.Push:
    gist = service_pb2.Push()
    gist.CopyFrom(push)
    for field in ("sequence", "held", "known_contributors", "scalars"):
        gist.ClearField(field)
    return gist


def _convert(value: Any, entry: Entry, is_gradient: bool) -> Array:
    kind = "the gradient of" if is_gradient else "parameter" if entry.is_param else "buffer"
    what = f"{kind} {entry.spec.name!r}"
    if isinstance(value, Rows):
        raise InvalidArgument(f"{entry.spec.name!r} is not a table; send an array, not Rows")
    array = as_array(what, value, integers=entry.dtype == I64)
    _check_shape(what, array.shape, entry)
    return array


def _check_shape(what: str, shape: tuple[int, ...], entry: Entry) -> None:
    if shape != entry.shape:
        raise InvalidArgument(f"{what} has shape {shape}; it must be {entry.shape}")


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    # Bounds the cache for a job that sends another subset in each step.
    if len(cache) >= _MOST_PLANS:
        cache.clear()
    cache[key] = value
