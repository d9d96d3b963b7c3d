"""The memory that carries a stream's data on one host. service.proto has the rules."""

import ctypes
import functools
import mmap
import os
import sys
import weakref

import numpy as np

from stepwell._arrays import Array
from stepwell.v1 import service_pb2


def attach(offer: service_pb2.SharedMemory) -> list[Array]:
    """Maps the offer's slots as arrays of bytes.

    The list is empty if the server is on another host, in another container, or another user's.

    The memory is unmapped when the last array is freed. A forked child does not have it, and must
    not touch the arrays.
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
            memory = _map(file.fileno(), offer.slots * offer.slot_bytes)
        return list(np.frombuffer(memory, np.uint8).reshape(offer.slots, offer.slot_bytes))
    except (OSError, ValueError):
        return []


def _map(descriptor: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    """Maps a file for this process alone, so that forked children do not keep its pages alive.

    Python's mmap will not do. It holds a descriptor, which a child inherits, and in a child it
    would unmap whatever had since been given those addresses.
    """
    if os.fstat(descriptor).st_size < size:
        raise ValueError("the file is too short")
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError("the file cannot be mapped")
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _unmap, address, size, os.getpid()).atexit = False
    _libc().madvise(address, size, _MADV_DONTFORK)
    return memory


def _unmap(address: int, size: int, owner: int) -> None:
    if os.getpid() == owner:
        _libc().munmap(address, size)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, span = ctypes.CDLL(None), (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.madvise.argtypes = [*span, ctypes.c_int]
    libc.munmap.argtypes = span
    return libc


_MAP_FAILED = ctypes.c_void_p(-1).value

# Linux's numbers, which Pythons that were built against an old libc lack.
_F_GET_SEALS = 1034
_F_SEAL_SHRINK = 2
_MADV_DONTFORK = 10
