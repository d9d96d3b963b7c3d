"""Where a module's rows come from: lookups now, and lookups made ahead."""

import contextlib
import threading
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch

import stepwell
from stepwell._lookup import Found, Lookups
from stepwell._threads import Task
from stepwell.v1 import service_pb2

_MOST_PREFETCHES = 8


class RowSource:
    """Reads one table of a model, by the model's name, so that it outlasts the worker's seat."""

    def __init__(self, model: stepwell.Model, table: str) -> None:
        self._model = weakref.ref(model)
        self._connection = model._connection
        self._table = table
        self._dim = model._replica.table(table).spec.shape[1]
        subject = service_pb2.LookupRequest(model=model.name)
        self._foreground = _Lane(Lookups(self._connection, subject, model._encoding))
        self._background = _Lane(Lookups(self._connection, subject, model._encoding))
        self._version = (model.generation, model.global_step)
        self._prefetches: deque[_Prefetch] = deque(maxlen=_MOST_PREFETCHES)

    def trains_elsewhere(self, name: str) -> bool:
        """Whether a worker is still open on this table, in a model other than `name`."""
        model = self._model()
        return model is not None and not model._closed and model.name != name

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """The rows of flat int64 `ids` on the CPU, at the model's step or later."""
        prefetch = next((p for p in self._prefetches if torch.equal(p.ids, ids)), None)
        found = None
        if prefetch is not None:
            self._prefetches.remove(prefetch)
            with contextlib.suppress(stepwell.Error):  # The lookup below tries again, and raises.
                found = prefetch.task.result()
        if found is None or not self._is_current(found):
            found = self._find(self._foreground, ids)
        return torch.from_numpy(found.floats[self._table])

    def prefetch(self, ids: torch.Tensor) -> None:
        """Starts the lookup that `rows(ids)` will need. The oldest unused ones are dropped."""
        task = Task("prefetch", lambda: self._find(self._background, ids))
        task.start()
        self._prefetches.append(_Prefetch(ids, task))

    def follow(self, model: stepwell.Model) -> None:
        """Call it when a step has landed. What was fetched before that is fetched again."""
        self._model = weakref.ref(model)
        version = (model.generation, model.global_step)
        if version != self._version:
            self._version = version
            outdated = list(self._prefetches)
            self._prefetches.clear()
            for prefetch in outdated:
                self.prefetch(prefetch.ids)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowSource":
        """A copy of a module reads the same table."""
        return self

    def _find(self, lane: "_Lane", ids: torch.Tensor) -> Found:
        wait = self._connection.start_wait()
        with lane.lock:
            return lane.lookups.find({self._table: ids.numpy()}, {self._table: self._dim}, wait)

    def _is_current(self, found: Found) -> bool:
        # A Sync model cannot pass the step of a worker that has yet to push.
        generation, step = self._version
        return found.version.generation == generation and found.version.step >= step


class _Lane:
    """A Lookup stream, which takes one lookup at a time."""

    def __init__(self, lookups: Lookups) -> None:
        self.lookups = lookups
        self.lock = threading.Lock()


@dataclass(frozen=True, eq=False)
class _Prefetch:
    ids: torch.Tensor
    task: Task[Found]
