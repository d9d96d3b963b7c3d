"""Holds a version between its arrival and its use, without holding it all in memory."""

import os
import tempfile
import threading
import weakref
from dataclasses import dataclass

import numpy as np

from stepwell._arrays import Array, DType
from stepwell._errors import Error

_MOST_IN_MEMORY = 32 << 20


@dataclass(frozen=True, slots=True)
class _InFile:
    offset: int
    count: int
    dtype: DType


Ticket = Array | _InFile


class Spool:
    """Flat arrays: the first 32 MiB in memory, and the rest in a temporary file. Thread-safe.

    The file has no name, and goes with the spool.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._room = _MOST_IN_MEMORY
        self._descriptor: int | None = None
        self._end = 0

    def put(self, array: Array) -> Ticket:
        """Copies a contiguous array. Raises `Error` if the file cannot take it."""
        try:
            with self._lock:
                if array.nbytes <= self._room:
                    self._room -= array.nbytes
                    return array.copy()
                if self._descriptor is None:
                    with tempfile.TemporaryFile() as file:
                        self._descriptor = os.dup(file.fileno())
                    weakref.finalize(self, os.close, self._descriptor)
                ticket = _InFile(self._end, len(array), array.dtype)
                self._end += array.nbytes
            data, done = array.view(np.uint8), 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:].data, ticket.offset + done)
        except OSError as error:
            raise Error(
                f"cannot hold the new version in a temporary file ({error.strerror}); set $TMPDIR "
                "to a folder with room for the whole model"
            ) from error
        return ticket

    def get(self, ticket: Ticket) -> Array:
        if not isinstance(ticket, _InFile):
            return ticket
        assert self._descriptor is not None
        array = np.empty(ticket.count, ticket.dtype)
        if os.preadv(self._descriptor, [array.data], ticket.offset) != array.nbytes:
            raise Error("the temporary file with the new version has been cut short")
        return array
