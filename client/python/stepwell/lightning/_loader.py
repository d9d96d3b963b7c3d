"""A training loader that can go back to the batch of the last step."""

import collections
import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len

from stepwell._arrays import Array
from stepwell.torch import _codec, _generators
from stepwell.torch._loader_generators import LoaderGenerators

#: Says how to get one batch again. It holds only what can be committed.
Place = dict[str, Any]

_END = object()


class Loader:
    """Wraps any iterable, and forwards its attributes.

    One that has `state_dict()` and `load_state_dict()` goes back through those. Any other starts
    its pass again with the same random numbers, and drops the batches that came before.
    """

    __slots__ = ("_destination", "_inner", "_own", "_places")

    def __init__(self, inner: Any) -> None:
        self._inner, self._own = inner, LoaderGenerators(inner)
        # Lightning reads one batch ahead in a loader that has no length.
        self._places = collections.deque[Place](maxlen=2)
        self._destination: list[Place] = []

    def places(self, ahead: int) -> list[Place]:
        """The places of the batch in training, and of the `ahead` batches read since."""
        return list(self._places)[-1 - ahead :]

    def seek(self, places: list[Place]) -> None:
        """Has the next pass begin with the batches at `places`."""
        self._destination = places

    def __iter__(self) -> Iterator[Any]:
        places, self._destination = self._destination, []
        place = places[0] if places else {}
        self._own = LoaderGenerators(self._inner)
        if hasattr(self._inner, "state_dict") and hasattr(self._inner, "load_state_dict"):
            if place:
                self._inner.load_state_dict(place["state"])
            states = ({"state": copy.deepcopy(self._inner.state_dict())} for _ in itertools.count())
            return self._read(iter(self._inner), states, places)
        if place:
            self._own.make_missing(_codec.unpack(place["at_iter"])[1])
        start: Place = {"at_iter": self._mark(place.get("at_iter"))}
        if has_persistent_workers(self._inner):
            start["seed"] = place.get("seed", getattr(self._inner._iterator, "_base_seed", None))
            batches = self._restart_workers(start["seed"])
        else:
            batches = iter(self._inner)
        return self._read(batches, self._counts(batches, start, place), places)

    def __len__(self) -> int:
        return len(self._inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in Loader.__slots__:
            object.__setattr__(self, name, value)
        else:
            setattr(self._inner, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Keeps `isinstance(trainer.train_dataloader, DataLoader)` true."""
        return type(self._inner)

    def _read(
        self, batches: Iterator[Any], places: Iterator[Place], earlier: list[Place]
    ) -> Iterator[Any]:
        """Yields `batches`, and notes the place of each.

        `earlier` has the places of the first batches in the run that is being resumed.
        """
        is_read_ahead = sized_len(self._inner) is None
        for place in places:
            before = earlier.pop(0) if earlier else {}
            # A batch that is read ahead draws its random numbers before the previous step commits
            # the generators, so it needs a mark of its own.
            if is_read_ahead:
                place["at_batch"] = self._mark(before.get("at_batch"))
            if (batch := next(batches, _END)) is _END:
                return
            self._places.append(place)
            yield batch

    def _counts(self, batches: Iterator[Any], start: Place, first: Place) -> Iterator[Place]:
        """Drops the `batches` before `first`, and yields the place of each that follows."""
        # A DataLoader seeds its workers in iter(), but may shuffle only in the first next().
        start["at_next"] = self._mark(first.get("at_next"))
        collections.deque(itertools.islice(batches, first.get("count", 0)), maxlen=0)
        for count in itertools.count(first.get("count", 0)):
            yield {**start, "count": count}

    def _restart_workers(self, last_seed: int | None) -> Iterator[Any]:
        """Begins a pass with new processes, as a commit cannot reach the generators of old ones.

        As in Lightning, only the first pass takes their seed from the loader's generator or the
        global one. Each later seed follows from the last.
        """
        loader, generator = self._inner, self._inner.generator
        if loader._iterator is not None:
            loader._iterator._shutdown_workers()
            loader._iterator = None
        if last_seed is not None:
            self._own.reseed_for_workers()
            loader.generator = torch.Generator().manual_seed(last_seed)
        try:
            batches: Iterator[Any] = iter(loader)
        finally:
            loader.generator = generator
        return batches

    def _mark(self, earlier: Array | None) -> Array:
        """Returns the state of the generators, having first given them any `earlier` one."""
        if earlier is None:
            return _codec.pack([_generators.capture([]), self._own.capture()])
        shared, own = _codec.unpack(earlier)
        _generators.restore(shared, [])
        self._own.restore(own)
        return earlier


def has_persistent_workers(loader: object) -> bool:
    return isinstance(loader, torch.utils.data.DataLoader) and loader.persistent_workers
