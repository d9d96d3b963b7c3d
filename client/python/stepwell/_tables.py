"""Embedding tables: how one is declared, and the forms in which users hold its rows."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from stepwell._arguments import named_items, number, whole_number
from stepwell._arrays import Array
from stepwell._errors import InvalidArgument
from stepwell._optimizers import Optimizer, optimizer_message
from stepwell.v1 import optimizer_pb2, tensor_pb2

Device = Literal["cpu", "disk"]

_DEVICES = {"cpu": tensor_pb2.DEVICE_CPU, "disk": tensor_pb2.DEVICE_DISK}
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
        optimizer: Default: the model's.
        init: The values of a row that nothing has touched. Zeros, if None.
        device: Where the server keeps the rows and their state. Default: the model's.
        admit_after: A row's gradients are dropped until this many steps have had one for it.
        expire_after: A row that this many steps have left alone is forgotten.
        cache_bytes: On "disk", the most memory for its rows on each shard. By default such tables
            share three eighths of the server's.
    """

    dim: int
    optimizer: Optimizer | None = None
    init: Normal | None = DEFAULT_INIT
    device: Device | None = None
    _: KW_ONLY
    admit_after: int = 1
    expire_after: int | None = None
    cache_bytes: int | None = None


@dataclass(frozen=True, eq=False)
class Rows:
    """A table's gradient: `grads` has the shape `ids.shape + (dim,)`. Duplicates are summed."""

    ids: Any
    grads: Any


@dataclass(frozen=True, eq=False)
class RowRecords:
    """Rows as the server holds them. The shape of each array begins with that of `ids`."""

    ids: Array
    values: Array
    state: dict[str, Array]  #: The optimizer's slots, named as torch.optim names them.
    steps: Array  #: The step that last touched each row, or -1 if the row takes no room.


Tables = Mapping[str, Table]


def device_code(device: str | None) -> "tensor_pb2.Device":
    try:
        return _DEVICES["cpu" if device is None else device]
    except (KeyError, TypeError):
        raise InvalidArgument(f'device must be "cpu" or "disk", not {device!r}') from None


def table_specs(tables: Tables | None, device: Device | None) -> Iterator[tensor_pb2.Tensor]:
    for name, table in _checked(tables):
        try:
            yield _spec(name, table, device)
        except InvalidArgument as error:  # noqa: PERF203
            raise InvalidArgument(f"table {name!r}: {error}") from None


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


def _spec(name: str, table: Table, device: Device | None) -> tensor_pb2.Tensor:
    if (dim := whole_number("dim", table.dim, range(1, 2**63))) > _MOST_DIM:
        raise InvalidArgument(f"dim must be at most {_MOST_DIM}, not {dim}")
    options = tensor_pb2.Table(
        admit_after=whole_number("admit_after", table.admit_after, range(1, 2**32))
    )
    if table.expire_after is not None:
        options.expire_after = whole_number("expire_after", table.expire_after, range(1, 2**63))
    if table.cache_bytes is not None:
        options.cache_bytes = whole_number("cache_bytes", table.cache_bytes, range(1, 2**63))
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
