"""Decides whether a delta is worth its work, from the speed of the link to the server."""

from collections.abc import Sequence

from stepwell._addresses import is_this_host, split_addresses
from stepwell._receiver import Entry
from stepwell.v1 import tensor_pb2

#: A `changes_per_byte` that allows any delta which is smaller than the values that it covers.
WHEREVER_SMALLER = 1.0

# What deltas cost the server and the client together, in seconds, as measured on loopback.
_PER_CHANGE = 30e-9
_PER_BYTE = 0.5e-9  # Comparing and hashing.
_PER_WIDENED_F16_BYTE = 5e-9  # NumPy is slow to narrow a reader's float32 again.
_PER_TENSOR = 50e-6
# The work for this many tensors is negligible beside that of the call.
_FREE_TENSORS = 16

_FASTEST = 0.8e-9  # Seconds for each byte. gRPC in Python does no better on loopback.
_SLOW = 80e-9  # 100 Mbit/s.
_LEAST_TIMED_BYTES = 2 << 20  # Fewer may have come in one burst.
# The server's work overlaps the client's, so a delta with this few changes is no slower than the
# whole tensor on any link. That holds while other work costs at most _NEGLIGIBLE_PER_BYTE.
_FEWEST_CHANGES_PER_BYTE = 0.025
_NEGLIGIBLE_PER_BYTE = 0.25e-9
# A delta also spares the server's log and its standbys, which the link's speed does not show.
_FEWEST_PUBLISHED_CHANGES_PER_BYTE = 0.04


class Link:
    """Chooses how many changes a delta may have, for one reader or publisher.

    Until a large transfer has been timed, this host is taken to be near and any other to be far.
    """

    def __init__(self, address: str, *, widens: bool = False) -> None:
        """`address` is as the user gave it. `widens` says that values are held as float32."""
        self._widens = widens
        is_near = all(map(is_this_host, split_addresses(address)))
        self._seconds_per_byte = _FASTEST if is_near else _SLOW

    def note(self, size: int, seconds: float) -> None:
        """Learns from the time that `size` bytes of plain slices took, after the first frame."""
        if size >= _LEAST_TIMED_BYTES:
            self._seconds_per_byte = max(seconds / size, _FASTEST)

    @property
    def changes_per_byte(self) -> float:
        """The most changes per byte that pay, for a publisher or a reader with no tensors yet."""
        return max(self._affordable(_PER_BYTE), _FEWEST_PUBLISHED_CHANGES_PER_BYTE)

    def changes_per_byte_for(self, entries: Sequence[Entry], wire: "tensor_pb2.DType") -> float:
        """The most changes per byte that pay for a reader of `entries`, or 0 if no delta can."""
        if not entries:
            return self.changes_per_byte
        is_narrowed = wire != tensor_pb2.DTYPE_F32 and not entries[0].is_published
        size = sum(
            e.size * (2 if is_narrowed and e.is_param else e.dtype.itemsize) for e in entries
        )
        extra = _PER_TENSOR * max(len(entries) - _FREE_TENSORS, 0) / max(size, 1)
        if is_narrowed and self._widens and wire == tensor_pb2.DTYPE_F16:
            extra += _PER_WIDENED_F16_BYTE
        fewest = _FEWEST_CHANGES_PER_BYTE if extra <= _NEGLIGIBLE_PER_BYTE else 0.0
        return max(self._affordable(_PER_BYTE + extra), fewest)

    def _affordable(self, work_per_byte: float) -> float:
        saved = self._seconds_per_byte - work_per_byte
        return min(max(saved / _PER_CHANGE, 0.0), WHEREVER_SMALLER)
