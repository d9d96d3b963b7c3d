"""Gradients as int8 in blocks with a scale each: DTYPE_Q8 of tensor.proto."""

import numpy as np

from stepwell._arrays import F32, Array, cast

BLOCK = 256
_SCALE_BYTES = 4
_LARGEST_CODE = np.float32(127)


def quantized_bytes(count: int) -> int:
    return count + _SCALE_BYTES * -(-count // BLOCK)


def elements_in_whole_blocks(room: int) -> int:
    """How many elements fit in `room` bytes."""
    return room // quantized_bytes(BLOCK) * BLOCK


def quantize(values: Array) -> Array:
    """Encodes flat `values`, which begin at the start of a block. Returns the bytes as int8."""
    count = values.size
    values = cast(values, F32)
    if count % BLOCK:
        values = np.concatenate([values, np.zeros(-count % BLOCK, F32)])
    blocks = values.reshape(-1, BLOCK)
    with np.errstate(all="ignore"):
        scales = np.abs(blocks).max(axis=1, keepdims=True) / _LARGEST_CODE
        scales[~np.isfinite(scales)] = np.nan
        codes = blocks / scales
    codes[~(scales[:, 0] > 0)] = 0
    np.clip(np.rint(codes, out=codes), -_LARGEST_CODE, _LARGEST_CODE, out=codes)

    encoded = np.empty((len(blocks), quantized_bytes(BLOCK)), np.int8)
    encoded[:, :_SCALE_BYTES] = scales.view(np.int8)
    encoded[:, _SCALE_BYTES:] = codes
    return encoded.reshape(-1)[: quantized_bytes(count)]
