"""Random numbers by which the server recognises a retried request, or a process."""

import functools
import os
import secrets


def random_id() -> int:
    """Never 0, which the protocol reads as no id."""
    return secrets.randbits(63) + 1


def process_id() -> int:
    """Stays the same for as long as this process lives. A forked child gets another."""
    return _id_for(os.getpid())


@functools.cache
def _id_for(pid: int) -> int:
    return random_id()
