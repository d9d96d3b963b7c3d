"""Fetches what a forward pass needs of several tables, in one lookup."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from stepwell._connection import Connection
from stepwell._found import Found
from stepwell._lookup import MOST_IDS, Lookups
from stepwell.v1 import service_pb2


@dataclass(frozen=True, eq=False)
class Wanted:
    """Rows of one table. With `ends`, as in `Bags`, the sums of those bags would do as well."""

    ids: torch.Tensor
    width: int
    ends: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Fetched:
    """Float32 on the host: a row for each distinct id or, without those, a sum for each bag."""

    floats: torch.Tensor
    distinct: torch.Tensor | None = None  # In rising order.
    places: torch.Tensor | None = None  # The position in `distinct` of each wanted id.


class RowFetcher:
    """Reads a model by its name, so that it outlasts a worker's seat. Thread-safe."""

    def __init__(
        self,
        connection: Connection,
        subject: service_pb2.LookupRequest,
        encoding: service_pb2.Encoding,
    ) -> None:
        self._connection = connection
        self._new_stream = functools.partial(Lookups, connection, subject, encoding)
        self._first = self._new_stream()
        self._idle = [self._first]

    def can_pool(self, wanted: Wanted) -> bool:
        return wanted.ends is not None and self._first.can_pool(wanted.ends.numpy())

    def fetch(self, wanted: Mapping[str, Wanted]) -> tuple[service_pb2.Version, dict[str, Fetched]]:
        """Has the server sum the bags where it can."""
        sizes = (max(len(w.ids), 0 if w.ends is None else len(w.ends)) for w in wanted.values())
        fits = sum(sizes) <= MOST_IDS
        distinct = {
            name: torch.unique(each.ids, return_inverse=True)
            for name, each in wanted.items()
            if not (fits and self.can_pool(each))
        }
        found = self.find(
            {n: Wanted(distinct[n][0], w.width) if n in distinct else w for n, w in wanted.items()}
        )
        return found.version, {
            name: Fetched(torch.from_numpy(found.floats[name]), *distinct.get(name, ()))
            for name in wanted
        }

    def find(self, wanted: Mapping[str, Wanted], held: service_pb2.Version | None = None) -> Found:
        """One lookup of exactly these ids and bags. `held` is as for `Lookups.find`."""
        try:
            stream = self._idle.pop()
        except IndexError:
            stream = self._new_stream()
        try:
            return stream.find(
                {name: each.ids.numpy() for name, each in wanted.items()},
                {name: each.width for name, each in wanted.items()},
                self._connection.start_wait(),
                ends={n: w.ends.numpy() for n, w in wanted.items() if w.ends is not None} or None,
                held=held,
            )
        finally:
            self._idle.append(stream)
