"""Our own small versions of two ways in which other systems send changed weights.

Each takes the bits of one bf16 tensor, before and after, and returns the size of its message, once
it has checked that the message gives back the new bits.
"""

import numpy as np
import zstandard
from numpy.typing import NDArray

Bits = NDArray[np.uint16]


def positions_and_values(old: Bits, new: Bits) -> int:
    """An int32 position and the new value, for each weight that has changed."""
    positions = np.flatnonzero(old != new).astype(np.int32)
    values = new[positions]
    result = old.copy()
    result[positions] = values
    _check(result, new)
    return positions.nbytes + values.nbytes


def xor_with_zstd(old: Bits, new: Bits) -> int:
    """The XOR of the old bytes and the new, compressed at level 1."""
    message = zstandard.compress((old ^ new).tobytes(), 1)
    _check(old ^ np.frombuffer(zstandard.decompress(message), np.uint16), new)
    return len(message)


def _check(result: Bits, new: Bits) -> None:
    if not np.array_equal(result, new):
        raise RuntimeError("the weights are wrong")
