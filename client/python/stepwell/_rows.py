"""Checks users' ids and rows against a table, and lays them out as they travel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwell._arguments import named_items
from stepwell._arrays import BF16, F32, I64, Q8, Array, DType, as_array, cast
from stepwell._errors import InvalidArgument
from stepwell._row_frames import BAGS, MOST_BAG_IDS, RECORDS, VALUES, RowRun
from stepwell._tables import RowRecords, Rows
from stepwell.v1 import tensor_pb2


def _is_ready(value: Any, dtype: DType) -> bool:
    return type(value) is np.ndarray and value.dtype is dtype and value.flags.c_contiguous


def as_ids(table: str, ids: Any) -> Array:
    """C-contiguous int64s of the same shape. A uint64 is read as the int64 with its bits."""
    if _is_ready(ids, I64):
        return ids  # type: ignore[no-any-return]
    what = f"the ids of table {table!r}"
    try:
        array = np.asarray(ids)
        if array.dtype.kind == "f" and not hasattr(ids, "dtype"):
            array = np.array(ids, object)  # NumPy rounds a mix of int64s and uint64s to floats.
    except Exception as error:  # Each library raises its own type for a tensor on a device.
        raise InvalidArgument(f"{what} cannot be read as an array: {error}") from error
    if array.dtype == object:
        for item in array.flat:
            if not isinstance(item, int | np.integer) or not -(2**63) <= int(item) < 2**64:
                raise InvalidArgument(f"{what} must be 64-bit integers, and {item!r} is not one")
        array = np.array([int(item) % 2**64 for item in array.flat], "u8").reshape(array.shape)
    if array.dtype.kind not in "iu" and array.size:
        raise InvalidArgument(f"{what} have dtype {array.dtype}; convert them to integers")
    return array.astype(I64, order="C", copy=False)


def _as_floats(table: str, kind: str, values: Any) -> Array:
    if _is_ready(values, F32):
        return values  # type: ignore[no-any-return]
    return as_array(f"the {kind} of table {table!r}", values, integers=False)


def as_rows(table: str, kind: str, values: Any, ids: Array, width: int, of: str = "ids") -> Array:
    """Checks that `values` has a row for each of `ids`, and returns it in two dimensions.

    Errors call the values `kind`, and the ids `of`.
    """
    array = _as_floats(table, kind, values)
    wanted = (*ids.shape, width)
    if array.shape != wanted and (array.size or ids.size):
        problem = (
            f"rows of width {array.shape[-1]}, and not {width}"
            if array.shape[:-1] == ids.shape and array.ndim
            else f"shape {array.shape} for {of} of shape {ids.shape}"
        )
        raise InvalidArgument(
            f"the {kind} of table {table!r}: {problem}; the shape must be {wanted}"
        )
    return array.reshape(ids.size, width)


def gradient_run(index: int, name: str, dim: int, rows: Any, wire: DType) -> RowRun:
    """What a push sends for the table at `index`."""
    if not isinstance(rows, Rows):
        raise InvalidArgument(f"{name!r} is a table; send stepwell.Rows(ids, grads)")
    ids = as_ids(name, rows.ids)
    if rows.offsets is not None:
        run = _bag_run(index, name, dim, rows, ids)
    elif rows.weights is not None:
        raise InvalidArgument(f"table {name!r} has weights, which are for bags; give offsets too")
    else:
        grads = as_rows(name, "gradients", rows.grads, ids, dim)
        run = RowRun(index, VALUES, ids.reshape(-1), grads, grads.dtype)
    if wire is not F32:
        run.dtype = BF16 if wire is Q8 else wire
    return run


def _bag_run(index: int, name: str, dim: int, rows: Rows, ids: Array) -> RowRun:
    """Leaves out bags that are empty, and splits those that are too large for a frame."""
    if ids.ndim != 1:
        raise InvalidArgument(f"the ids of table {name!r} have shape {ids.shape}; flatten them")
    ends, sizes = _bag_bounds(name, rows.offsets, len(ids))
    grads = as_rows(name, "gradients", rows.grads, ends, dim, of="offsets")
    run = RowRun(index, BAGS, ids, grads, grads.dtype, ends=ends)
    if rows.weights is not None:
        run.weights = cast(_as_floats(name, "weights", rows.weights), F32)
        if run.weights.shape != ids.shape:
            raise InvalidArgument(
                f"the weights of table {name!r} have shape {run.weights.shape}; give one for each "
                f"of the {len(ids)} ids"
            )
    if not sizes.all() or (len(ids) > MOST_BAG_IDS and sizes.max() > MOST_BAG_IDS):
        parts = -(-sizes // MOST_BAG_IDS)
        run.places = np.repeat(np.arange(len(ends)), parts)
        later_parts = np.cumsum(parts)[run.places] - np.arange(len(run.places)) - 1
        run.ends = ends[run.places] - later_parts * MOST_BAG_IDS
    return run


def _bag_bounds(table: str, offsets: Any, ids: int) -> tuple[Array, Array]:
    """Where each bag ends, and its size."""
    what = f"the offsets of table {table!r}"
    starts = offsets if _is_ready(offsets, I64) else as_array(what, offsets, integers=None)
    if starts.ndim != 1 or (starts.dtype != I64 and starts.size):
        raise InvalidArgument(f"{what} must be integers in one dimension, one for each bag")
    if (starts[0] != 0) if len(starts) else ids:
        raise InvalidArgument(f"{what} must start at 0, so that every id is in a bag")
    ends = np.empty(len(starts), I64)
    ends[:-1], ends[-1:] = starts[1:], ids
    if (ends < starts).any():
        bag = int((ends < starts).argmax())
        problem = (
            f"run past the end of its {ids} ids, to {starts[bag]}"
            if starts[bag] > ids
            else f"run backwards, from {starts[bag]} to {ends[bag]}"
        )
        raise InvalidArgument(f"{what} {problem}; give the position at which each bag starts")
    return ends, ends - starts


def value_run(spec: tensor_pb2.Tensor, ids: Any, values: Any) -> RowRun:
    """The run that sets the values of rows."""
    ids = as_ids(spec.name, ids)
    floats = as_rows(spec.name, "values", values, ids, spec.shape[1])
    _check_one_row_for_each_id(spec.name, ids)
    return RowRun(spec.name, VALUES, ids.reshape(-1), floats, floats.dtype)


def _check_one_row_for_each_id(table: str, ids: Array, records: Sequence[Array] = ()) -> None:
    """Refuses an id that comes twice, unless it has the same record in `records` both times."""
    flat = ids.reshape(-1)
    repeats = np.flatnonzero(np.diff(np.sort(flat)) == 0)
    if not repeats.size:
        return
    order = np.argsort(flat)
    first, second = order[repeats], order[repeats + 1]
    conflicts = np.full(len(repeats), not records)
    for column in records:
        conflicts |= (column[first] != column[second]).any(tuple(range(1, column.ndim)))
    if conflicts.any():
        raise InvalidArgument(
            f"table {table!r} was given the id {flat[first[conflicts][0]]} twice; give one row "
            "for each id"
        )


def record_width(spec: tensor_pb2.Tensor) -> int:
    return spec.shape[1] + sum(slot.width for slot in spec.table.slots)


def split_records(spec: tensor_pb2.Tensor, ids: Array, steps: Array, floats: Array) -> RowRecords:
    """Splits `floats`, which has a row of `record_width` for each id, into values and slots."""
    ends = np.cumsum([spec.shape[1], *(slot.width for slot in spec.table.slots)])
    values, *slots = (
        part.reshape(*ids.shape, part.shape[1]).copy() for part in np.split(floats, ends[:-1], 1)
    )
    state = {slot.name: part for slot, part in zip(spec.table.slots, slots, strict=True)}
    return RowRecords(ids.copy(), values, state, steps.reshape(ids.shape))


def record_run(spec: tensor_pb2.Tensor, records: RowRecords) -> RowRun:
    """The run that sets rows with their optimizer state."""
    name = spec.name
    if not isinstance(records, RowRecords):
        raise InvalidArgument(
            f"the records for table {name!r} must be a stepwell.RowRecords, as get_rows returns"
        )
    ids = as_ids(name, records.ids)
    steps = as_array(f"the steps of table {name!r}", records.steps, integers=True)
    if steps.shape != ids.shape:
        raise InvalidArgument(
            f"the steps of table {name!r} have shape {steps.shape}, and its ids {ids.shape}"
        )
    state = dict(named_items(f"the state of table {name!r}", records.state))
    widths = {slot.name: slot.width for slot in spec.table.slots}
    if state.keys() != widths.keys():
        raise InvalidArgument(f"table {name!r} has the state {list(widths)}, not {list(state)}")
    parts = [as_rows(name, "values", records.values, ids, spec.shape[1])]
    parts += [as_rows(name, f"state {s!r}", state[s], ids, width) for s, width in widths.items()]
    floats = np.concatenate([part.astype(F32, copy=False) for part in parts], axis=1)
    _check_one_row_for_each_id(name, ids, [steps.reshape(-1), floats])
    return RowRun(name, RECORDS, ids.reshape(-1), floats, steps=steps.reshape(-1))
