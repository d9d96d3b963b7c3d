"""Whether a delta is worth its work, which depends on how fast the way to the server is."""

from stepwell._addresses import is_this_host, split_addresses

#: From this many changes for each byte, deltas are used wherever they are smaller.
WHEREVER_SMALLER = 1.0
_FEWEST_CHANGES_PER_BYTE = 0.04

_SECONDS_PER_CHANGE = 25e-9  # To encode one and apply it.
_LEAST_TIMED_BYTES = 2 << 20  # Fewer may have come in one burst.


class Link:
    """Chooses `Encoding.changes_per_byte` for one reader or publisher.

    Until a large transfer has been timed, this host is taken to be near and any other to be far.
    """

    def __init__(self, address: str) -> None:
        """`address` is as the user gave it."""
        is_near = all(map(is_this_host, split_addresses(address)))
        self.changes_per_byte = _FEWEST_CHANGES_PER_BYTE if is_near else WHEREVER_SMALLER

    def note(self, size: int, seconds: float) -> None:
        """Learns from the time that `size` bytes of plain slices took, after the first frame."""
        if size >= _LEAST_TIMED_BYTES:
            affordable = seconds / size / _SECONDS_PER_CHANGE
            self.changes_per_byte = min(max(affordable, _FEWEST_CHANGES_PER_BYTE), WHEREVER_SMALLER)
