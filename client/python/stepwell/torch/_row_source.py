"""Where a module's rows come from: lookups now, and lookups made ahead."""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from typing import Any

import torch

import stepwell
from stepwell._reader import View
from stepwell.torch._prefetch import Prefetch
from stepwell.torch._row_fetcher import Fetched, RowFetcher, Wanted
from stepwell.v1 import service_pb2

_MOST_PREFETCHES = 8


class RowSource:
    """Reads the tables of one model, or of one checkpoint. Thread-safe."""

    def __init__(self, view: View) -> None:
        pulled = view._subject
        subject = service_pb2.LookupRequest(
            model=pulled.model or pulled.session.model, checkpoint=pulled.checkpoint
        )
        self._fetcher = RowFetcher(view._connection, subject, pulled.encoding)
        self._lock = threading.Lock()
        self._version = service_pb2.Version()
        # Keyed by the names of the tables that they cover. Each queue is oldest first.
        self._prefetches: dict[tuple[str, ...], deque[Prefetch]] = defaultdict(
            lambda: deque(maxlen=_MOST_PREFETCHES)
        )
        self._trained: dict[str, torch.Tensor] = {}  # As for `Prefetch`.
        self.follow(view)

    def trainer(self) -> str | None:
        """The name of the model, while a worker is open on it through this source."""
        view = self._view()
        return view.name if isinstance(view, stepwell.Model) and not view._closed else None

    def rows(self, table: str, ids: torch.Tensor, width: int) -> torch.Tensor:
        """A row for each of the flat int64 `ids` on the host, at the view's step or later."""
        return torch.from_numpy(self._fetcher.find({table: Wanted(ids, width)}).floats[table])

    def fetch(self, wanted: Mapping[str, Wanted], trained: Collection[str]) -> dict[str, Fetched]:
        """Fetches rows that are all of one step, the view's or a later one.

        `trained` names the tables that will get gradients from this pass.
        """
        with self._lock:
            for name, each in wanted.items():
                if name in trained:
                    self._trained[name] = each.ids
                else:
                    self._trained.pop(name, None)
            waiting, version = self._prefetches[tuple(wanted)], self._version
            prefetch = next((each for each in waiting if each.serves(wanted)), None)
            if prefetch is not None:
                waiting.remove(prefetch)
        return prefetch.result(version) if prefetch else self._fetcher.fetch(wanted)[1]

    def prefetch(self, wanted: Mapping[str, Wanted]) -> None:
        """Starts the lookup that `fetch` will need. The oldest unused ones are dropped."""
        with self._lock:
            prefetch = Prefetch(self._fetcher, wanted, dict(self._trained))
            self._prefetches[tuple(wanted)].append(prefetch)

    def follow(self, view: View) -> None:
        """Call it when a step has landed, which what was prefetched must then catch up with."""
        version = service_pb2.Version(generation=view.generation, step=view.global_step)
        with self._lock:
            self._view = weakref.ref(view)
            if version != self._version:
                self._version = version
                # Only the next prefetch catches up, or all would fetch the busiest rows at every
                # step.
                for waiting in filter(None, self._prefetches.values()):
                    waiting[0].follow(version)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowSource":
        """A copy of a module reads the same tables."""
        return self
