"""The memory that carries a stream's data on one host. service.proto has the rules."""

import mmap
import os
import sys

import numpy as np

from stepwell._arrays import Array
from stepwell.v1 import service_pb2


def attach(offer: service_pb2.SharedMemory) -> list[Array]:
    """Maps the offer's slots as arrays of bytes.

    The list is empty if the server is on another host, in another container, or another user's.

    The memory is unmapped when the last array is freed.
    """
    if sys.platform != "linux" or not offer.name.startswith("stepwell-") or offer.slot_bytes < 8:
        return []
    import fcntl

    path = f"/proc/{offer.pid}/fd/{offer.descriptor_number}"
    try:
        # On another host these numbers name some unrelated file, which must not even be opened.
        if os.readlink(path) != f"/memfd:{offer.name} (deleted)":
            return []
        with open(path, "r+b", buffering=0) as file:
            if not fcntl.fcntl(file, _F_GET_SEALS) & _F_SEAL_SHRINK:
                return []
            memory = mmap.mmap(file.fileno(), offer.slots * offer.slot_bytes)
        return list(np.frombuffer(memory, np.uint8).reshape(offer.slots, offer.slot_bytes))
    except (OSError, ValueError):
        return []


# Linux's numbers, which Pythons that were built against an old libc lack.
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2
