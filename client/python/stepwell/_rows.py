"""Checks users' ids and rows against a table, and lays them out as they travel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stepwell._arguments import named_items
from stepwell._arrays import F32, I64, Array, as_array
from stepwell._errors import InvalidArgument
from stepwell._tables import RowRecords
from stepwell.v1 import tensor_pb2


def as_ids(table: str, ids: Any) -> Array:
    """C-contiguous int64s of the same shape. A uint64 is read as the int64 with its bits."""
    what = f"the ids of table {table!r}"
    try:
        array = np.asarray(ids)
        if array.dtype.kind == "f" and not hasattr(ids, "dtype"):
            array = np.array(ids, object)  # NumPy rounds a mix of int64s and uint64s to floats.
    except Exception as error:  # Each library has its own for a tensor that is not in host memory.
        raise InvalidArgument(f"{what} cannot be read as an array: {error}") from error
    if array.dtype == object:
        for item in array.flat:
            if not isinstance(item, int | np.integer) or not -(2**63) <= int(item) < 2**64:
                raise InvalidArgument(f"{what} must be 64-bit integers, and {item!r} is not one")
        array = np.array([int(item) % 2**64 for item in array.flat], "u8").reshape(array.shape)
    if array.dtype.kind not in "iu" and array.size:
        raise InvalidArgument(f"{what} have dtype {array.dtype}; convert them to integers")
    return array.astype(I64, order="C", copy=False)


def as_rows(table: str, kind: str, values: Any, ids: Array, width: int) -> Array:
    """One row for each of `ids`, in two dimensions. `kind` names the values in errors."""
    array = as_array(f"the {kind} of table {table!r}", values, integers=False)
    wanted = (*ids.shape, width)
    if array.shape != wanted and (array.size or ids.size):
        problem = (
            f"rows of width {array.shape[-1]}, and not {width}"
            if array.shape[:-1] == ids.shape and array.ndim
            else f"shape {array.shape} for ids of shape {ids.shape}"
        )
        raise InvalidArgument(
            f"the {kind} of table {table!r}: {problem}; the shape must be {wanted}"
        )
    return array.reshape(ids.size, width)


def check_one_row_for_each_id(table: str, ids: Array, records: Sequence[Array] = ()) -> None:
    """Refuses an id that comes twice, unless there are `records`, and each has it alike."""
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
    """`floats` has a row of `record_width` for each id."""
    ends = np.cumsum([spec.shape[1], *(slot.width for slot in spec.table.slots)])
    values, *slots = (
        part.reshape(*ids.shape, part.shape[1]).copy() for part in np.split(floats, ends[:-1], 1)
    )
    state = {slot.name: part for slot, part in zip(spec.table.slots, slots, strict=True)}
    return RowRecords(ids.copy(), values, state, steps.reshape(ids.shape))


def join_records(spec: tensor_pb2.Tensor, records: RowRecords) -> list[Array]:
    """The ids, the steps and the floats."""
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
    check_one_row_for_each_id(name, ids, [steps.reshape(-1), floats])
    return [ids.reshape(-1), steps.reshape(-1), floats]
