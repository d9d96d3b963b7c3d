"""Embedding tables: how one is declared, and the forms in which users hold its rows."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from stepwell._arguments import KEEP, Keep, named_items, number, text, whole_number
from stepwell._arrays import Array
from stepwell._errors import InvalidArgument
from stepwell._optimizers import Optimizer, optimizer_message
from stepwell.v1 import optimizer_pb2, tensor_pb2

Device = Literal["cpu", "disk"]

_DEVICES = {"cpu": tensor_pb2.DEVICE_CPU, "disk": tensor_pb2.DEVICE_DISK}
ROW_DTYPES = {
    "f32": tensor_pb2.DTYPE_F32,
    "f16": tensor_pb2.DTYPE_F16,
    "bf16": tensor_pb2.DTYPE_BF16,
}
_MOST_DIM = 16_384


@dataclass(frozen=True)
class Normal:
    """A normal distribution about 0. A row's values depend on this, its table's name and its id."""

    std: float
    seed: int = 0


DEFAULT_INIT = Normal(0.01)


@dataclass(frozen=True)
class Table:
    """Rows of `dim` floats, one for every 64-bit id. Only those that were touched take room.

    Args:
        dim: The width of a row.
        optimizer: The table's own optimizer. Default: the model's.
        init: The values of a row that nothing has touched. Zeros, if None.
        device: Where the server keeps the rows and their state. Default: the model's.
        admit_after: A row's gradients are dropped until this many steps have had one for it.
        expire_after: A row that this many steps have left alone is forgotten.
        cache_bytes: On "disk", the most memory for its rows on each shard. By default such tables
            share three eighths of the server's memory.
        dtype: How the server holds the rows. "f16" and "bf16" halve them and their state, and each
            step then rounds stochastically, to the same bits in every run.
        max_rows: Beyond this many rows, those that were touched longest ago are forgotten.
    """

    dim: int
    optimizer: Optimizer | None = None
    init: Normal | None = DEFAULT_INIT
    device: Device | None = None
    _: KW_ONLY
    admit_after: int = 1
    expire_after: int | None = None
    cache_bytes: int | None = None
    dtype: Literal["f32", "f16", "bf16"] = "f32"
    max_rows: int | None = None


@dataclass(frozen=True, eq=False)
class Rows:
    """A table's gradient. Duplicate ids are summed.

    Args:
        ids: Integers of any shape. With `offsets`, they must be flat.
        grads: A row for each id, in the shape `ids.shape + (dim,)`. With `offsets`, a row for each
            bag, which is the gradient of each of its ids.
        offsets: Where each bag starts among the ids, as for `torch.nn.EmbeddingBag`.
        weights: With `offsets`, a factor on each id's gradient.
    """

    ids: Any
    grads: Any
    offsets: Any = None
    weights: Any = None


@dataclass(frozen=True, eq=False)
class RowRecords:
    """Rows as the server holds them. The shape of each array begins with that of `ids`."""

    ids: Array
    values: Array
    state: dict[str, Array]  #: The optimizer's slots, named as torch.optim names them.
    steps: Array  #: The step that last touched each row, or -1 if the row takes no room.


@dataclass(frozen=True, eq=False, kw_only=True)
class RowBatch:
    """A part of a scan. All the batches of one scan have the same step and generation."""

    ids: Array
    values: Array  #: A row of float32s for each of `ids`.
    deleted: Array  #: In a scan `since` a step, ids that have been deleted or forgotten.
    global_step: int  #: The step that the scan shows, to give as the next `since`.
    generation: int


Tables = Mapping[str, Table]


def device_code(device: str | None) -> "tensor_pb2.Device":
    try:
        return _DEVICES["cpu" if device is None else device]
    except (KeyError, TypeError):
        raise InvalidArgument(f'device must be "cpu" or "disk", not {device!r}') from None


def table_specs(tables: Tables | None, device: Device | None) -> Iterator[tensor_pb2.Tensor]:
    for name, table in _checked(tables):
        with _naming(name):
            spec = _spec(name, table, device)
        yield spec


def table_changes(tables: Tables | None, device: Device | None) -> list[tensor_pb2.TableChange]:
    """Changes that set each option which is not at its default, and any device that is named."""
    return [
        table_change(name, table.device or device or KEEP, **options)
        for name, table in _checked(tables)
        if (options := _limits_of(table)) or table.device or device
    ]


def table_change(
    table: str, device: Device | Keep, **options: int | Keep | None
) -> tensor_pb2.TableChange:
    """The arguments are those of `Model.alter_table`."""
    change = tensor_pb2.TableChange(table=text("the table's name", table))
    with _naming(table):
        if device is None:
            raise InvalidArgument('device must be "cpu" or "disk", or be left out')
        if not isinstance(device, Keep):
            change.device = device_code(device)
        for option, value in options.items():
            if value is not KEEP:
                setattr(change, option, 0 if value is None else _limit(option, value))
    return change


def table_groups(tables: Tables | None) -> list[optimizer_pb2.Group]:
    """A group for each table that has an optimizer of its own."""
    return [
        optimizer_pb2.Group(params=[name], optimizer=optimizer_message(table.optimizer))
        for name, table in _checked(tables)
        if table.optimizer is not None
    ]


def _checked(tables: Tables | None) -> Iterator[tuple[str, Table]]:
    for name, table in named_items("tables", tables):
        if not isinstance(table, Table):
            raise InvalidArgument(
                f"table {name!r} must be a stepwell.Table, not a {type(table).__name__}"
            )
        yield name, table


@contextlib.contextmanager
def _naming(table: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise InvalidArgument(f"table {table!r}: {error}") from None


def _limit(option: str, value: Any) -> int:
    return whole_number(option, value, range(1, 2**32 if option == "admit_after" else 2**63))


def _limits_of(table: Table) -> dict[str, Any]:
    """The limits that `alter_table` can change, leaving out those that are at their defaults."""
    limits = {
        option: _limit(option, value)
        for option in ("expire_after", "cache_bytes", "max_rows")
        if (value := getattr(table, option)) is not None
    }
    if (admit_after := _limit("admit_after", table.admit_after)) > 1:
        limits["admit_after"] = admit_after
    return limits


def _spec(name: str, table: Table, device: Device | None) -> tensor_pb2.Tensor:
    if (dim := whole_number("dim", table.dim, range(1, 2**63))) > _MOST_DIM:
        raise InvalidArgument(f"dim must be at most {_MOST_DIM}, not {dim}")
    if not isinstance(table.dtype, str) or table.dtype not in ROW_DTYPES:
        raise InvalidArgument(f'dtype must be "f32", "f16" or "bf16", not {table.dtype!r}')
    options = tensor_pb2.Table(dtype=ROW_DTYPES[table.dtype], **_limits_of(table))
    if isinstance(table.init, Normal):
        options.init.std = number("std", table.init.std)
        options.init.seed = whole_number("seed", table.init.seed, range(2**64))
    elif table.init is not None:
        raise InvalidArgument(f"init must be a stepwell.Normal or None, not {table.init!r}")
    return tensor_pb2.Tensor(
        name=name,
        shape=[0, dim],
        dtype=tensor_pb2.DTYPE_F32,
        role=tensor_pb2.ROLE_TABLE,
        table=options,
        device=device_code(device if table.device is None else table.device),
    )
