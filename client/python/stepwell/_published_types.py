"""The types that can be published: NumPy's, safetensors' spelling, and the bits that hold them."""

import ml_dtypes
import numpy as np

from stepwell._arrays import DType
from stepwell._deltas import UNSIGNED
from stepwell.v1 import tensor_pb2

#: For each `file_dtype`, the type's name in NumPy or ml_dtypes, and in PyTorch.
TYPE_NAMES = {
    "BOOL": "bool",
    "U8": "uint8",
    "I8": "int8",
    "U16": "uint16",
    "I16": "int16",
    "U32": "uint32",
    "I32": "int32",
    "U64": "uint64",
    "I64": "int64",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}

#: The NumPy type of each `file_dtype`. An old ml_dtypes lacks some.
NUMPY_TYPES: dict[str, DType] = {
    spelling: np.dtype(getattr(ml_dtypes, name, name))
    for spelling, name in TYPE_NAMES.items()
    if hasattr(ml_dtypes, name) or not spelling.startswith("F8")
}

#: The `file_dtype` for the name of a NumPy or PyTorch type, without "torch.".
FILE_DTYPES = {name: spelling for spelling, name in TYPE_NAMES.items()}

#: By width in bytes, how the server holds a published tensor.
BITS_CODES = {
    1: tensor_pb2.DTYPE_BITS8,
    2: tensor_pb2.DTYPE_BITS16,
    4: tensor_pb2.DTYPE_BITS32,
    8: tensor_pb2.DTYPE_BITS64,
}

#: By each of those codes, the unsigned type of its width.
BITS_TYPES = {code: UNSIGNED[width] for width, code in BITS_CODES.items()}


def width_of(file_dtype: str) -> int:
    """The bytes in one element of `file_dtype`, which is a key of `TYPE_NAMES`."""
    return 1 if file_dtype.startswith("F8") else NUMPY_TYPES[file_dtype].itemsize


def own_type(spec: tensor_pb2.Tensor) -> DType:
    """The NumPy type of a published tensor, or unsigned integers if NumPy has no such type."""
    bits = BITS_TYPES[spec.dtype]
    own = NUMPY_TYPES.get(spec.file_dtype, bits)
    return own if own.itemsize == bits.itemsize else bits
