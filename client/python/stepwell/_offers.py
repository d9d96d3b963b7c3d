"""Turns what users hold into tensors that can be published, each in its own type."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell._arguments import named_items
from stepwell._arrays import Array
from stepwell._errors import InvalidArgument
from stepwell._published_types import FILE_DTYPES, NUMPY_TYPES
from stepwell._publishing import Offered


def offer_all(tensors: Mapping[str, Any]) -> list[Offered]:
    """Checks and describes `tensors`. Each is copied or converted only when its bits are read."""
    if tensors is None:
        raise InvalidArgument("tensors must be a dict by name, not None")
    torch = sys.modules.get("torch")
    return [
        (_offer_torch if torch and isinstance(value, torch.Tensor) else _offer_array)(name, value)
        for name, value in named_items("tensors", tensors)
    ]


def _offer_array(name: str, value: Any) -> Offered:
    if value is None:
        raise InvalidArgument(f"tensor {name!r} is None; give it a value, or leave it out")
    if isinstance(value, np.ma.MaskedArray):
        raise InvalidArgument(f"tensor {name!r} has a mask, which would be lost; fill it first")
    try:
        array = np.asarray(value)
    except Exception as error:  # Each library raises its own type for a tensor on a device.
        raise InvalidArgument(f"tensor {name!r} cannot be read as an array: {error}") from error
    file_dtype = _file_dtype(name, array.dtype.name)

    def bits() -> Array:
        return array.astype(NUMPY_TYPES[file_dtype], order="C", copy=False).reshape(-1)

    return Offered(name, array.shape, file_dtype, bits)


def _offer_torch(name: str, tensor: Any) -> Offered:
    import torch

    from stepwell.torch._host import as_bytes

    is_plain = type(tensor.detach()) is torch.Tensor and tensor.layout == torch.strided
    if not is_plain or tensor.is_nested or tensor.is_meta:
        raise InvalidArgument(
            f"tensor {name!r} does not hold its values as a plain dense tensor does; convert it to "
            "one, or use stepwell.torch.Publisher"
        )
    file_dtype = _file_dtype(name, str(tensor.dtype).removeprefix("torch."))
    return Offered(name, tuple(tensor.shape), file_dtype, lambda: as_bytes(tensor))


def _file_dtype(name: str, type_name: str) -> str:
    if type_name not in FILE_DTYPES:
        raise InvalidArgument(
            f"tensor {name!r} has dtype {type_name}, which cannot be published; convert it to, or "
            f"view it as, one of {', '.join(FILE_DTYPES)}"
        )
    return FILE_DTYPES[type_name]
