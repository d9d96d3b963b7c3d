"""Turns what users hold into arrays that can be sent."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from stepwell._errors import InvalidArgument
from stepwell.v1 import tensor_pb2

Array = NDArray[Any]
DType = np.dtype[Any]

F32: DType = np.dtype("<f4")
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype("<f2")
I64: DType = np.dtype("<i8")
U32: DType = np.dtype("<u4")
U64: DType = np.dtype("<u8")
#: Stands for blocks of int8 with their scales, which only a push has. See _quantize.py.
Q8: DType = np.dtype("i1")
#: Stands for the bytes of sparse chunks, which only a push has. See _top_k.py.
SPARSE: DType = np.dtype("u1")

#: The types that travel, and their numbers in the protocol.
CODES = {
    F32: tensor_pb2.DTYPE_F32,
    BF16: tensor_pb2.DTYPE_BF16,
    F16: tensor_pb2.DTYPE_F16,
    I64: tensor_pb2.DTYPE_I64,
}
DTYPES = {code: dtype for dtype, code in CODES.items()}

_LEAST_FOR_TORCH = 1 << 15  # In elements. PyTorch takes some microseconds to start a copy.


def wire_dtype(wire: str) -> DType:
    if type(wire).__name__ == "TopK":
        raise InvalidArgument(
            "wire=TopK is for stepwell.torch.DiLoCo alone, which keeps what it leaves unsent; here "
            'use "int8" for fewer bytes'
        )
    try:
        return {"f32": F32, "bf16": BF16, "f16": F16, "int8": Q8}[wire]
    except (KeyError, TypeError):
        raise InvalidArgument(
            f'wire must be "f32", "bf16", "f16", "int8" or, for DiLoCo, a stepwell.TopK(...), not '
            f"{wire!r}"
        ) from None


def reply_code(wire: DType) -> "tensor_pb2.DType":
    """The type in which parameters come back when gradients are sent as `wire`."""
    return CODES[BF16 if wire in (Q8, SPARSE) else wire]


def _is_float(dtype: DType) -> bool:
    # NumPy does not count ml_dtypes' types as floats.
    return dtype.kind == "f" or "float" in dtype.name


def as_array(what: str, value: Any, integers: bool | None) -> Array:
    """`value` as a C-contiguous array of a type that travels, copied only if it must be.

    `integers` says whether the tensor holds integers; with None, `value` decides. `what` names the
    tensor in errors.
    """
    if value is None:
        raise InvalidArgument(f"{what} is None; give it a value, or leave it out")
    try:
        array = np.asarray(value)
    except Exception as error:  # Each library raises its own type for a tensor on a device.
        raise InvalidArgument(f"{what} cannot be read as an array: {error}") from error

    if array.dtype.kind in "biu" and integers is not False:
        if array.dtype.kind == "u" and array.size and int(array.max()) >= 2**63:
            raise InvalidArgument(f"{what} has a value that does not fit in int64")
        dtype = I64
    elif _is_float(array.dtype) and not integers:
        dtype = array.dtype if array.dtype in CODES else F32
    elif array.dtype.kind in "iu" and not hasattr(value, "dtype"):
        dtype = F32  # Plain Python numbers: [1, 2, 3].
    else:
        if type(value).__name__ == "Table":
            raise InvalidArgument(f"{what} is a Table; give it in tables=")
        wanted = "integers" if integers else "floats"
        raise InvalidArgument(f"{what} has dtype {array.dtype}; convert it to {wanted}")
    return cast(array, dtype)


def warn_if_rounded(*groups: Mapping[str, Any] | None) -> None:
    """Warns once, at the user's call, if float32 would round a NumPy float64 in `groups`."""
    for name, value in (item for group in groups if group for item in group.items()):
        wide = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.itemsize > 4
        if wide and not np.array_equal(cast(value, F32), value, equal_nan=True):
            warnings.warn(
                f"{name!r} is rounded to float32, which the server holds; convert such values "
                "yourself, with astype(np.float32)",
                stacklevel=3,
            )
            return


def cast(array: Array, dtype: DType) -> Array:
    """Converts to a C-contiguous `dtype`, rounding to nearest even.

    An overflow becomes an infinity, which the server refuses with the tensor's name.
    """
    if array.dtype == dtype:
        return array.astype(dtype, order="C", copy=False)
    result = np.empty(array.shape, dtype)
    assign(result, array)
    return result


def assign(target: Array, values: Array) -> None:
    """`target[...] = values`, rounded as by `cast`. `target` is C-contiguous."""
    if target.dtype == values.dtype or target.dtype == U32:
        target[...] = values
    elif values.dtype == BF16 and target.dtype == F32:  # Three times as quick as ml_dtypes' way.
        np.left_shift(values.view(np.uint16), 16, out=target.view(np.uint32), dtype=np.uint32)
    elif not _narrow_with_torch(target, values):
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(target, values, casting="unsafe")


def _narrow_with_torch(target: Array, values: Array) -> bool:
    """Converts float32 to 16 bits if the script has imported PyTorch, and returns whether it did.

    PyTorch does this 6 to 20 times as quickly as NumPy.
    """
    torch = sys.modules.get("torch")
    suits = values.dtype == F32 and values.size >= _LEAST_FOR_TORCH and values.flags.carray
    if torch is None or not suits or target.dtype not in (BF16, F16):
        return False
    dtype = torch.bfloat16 if target.dtype == BF16 else torch.float16
    torch.from_numpy(target.view(np.int16)).view(dtype).copy_(torch.from_numpy(values))
    return True
