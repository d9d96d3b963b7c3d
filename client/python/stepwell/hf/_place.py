"""A data loader's place in its data, and the way back to it.

A *pass* is one iteration over the loader, and a *draw* takes one batch from a pass. A resumed loop
repeats its last step, so it goes back to the first draw of that step.

Accelerate's loaders make each batch one draw ahead. A batch that is masked or augmented at random
is therefore the same again only if the generators are put back for the draw before it.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from accelerate.data_loader import DataLoaderShard, skip_first_batches
from torch.utils.data import DataLoader, IterableDataset

import stepwell
from stepwell.torch import _codec, _generators
from stepwell.torch._loader_generators import LoaderGenerators

LeftOut = Literal["batches", "passes", None]

_DRAWS_KEPT = 2  # Those that made a step's last batch, and the next step's first.
_END = object()


@dataclass(slots=True)
class Mark:
    """Where a loader stood at a step."""

    first: tuple[int, int]  #: The pass and the draw with which the step began.
    end: tuple[int, int] | None  #: The pass of its last draw, and the draw after that, if it drew.
    trained: list[list[int]]  #: The ranges of passes during which steps were taken.
    length: int | None  #: The loader's number of batches, if it has one.
    #: The pass under way, and the packed state that decided its order.
    start: tuple[int, torch.Tensor] | None = None
    #: By draw, the packed state of the generators before each of the latest draws.
    before: dict[int, torch.Tensor] = field(default_factory=dict)
    own: torch.Tensor | None = None  #: The packed state of the loader's own generators, if any.


class Place:
    """Follows the passes over one loader."""

    def __init__(self, loader: Any = None) -> None:
        #: Where an earlier run stood, until the loop has come back there.
        self.target: Mark | None = None
        self._pass, self._drawn, self._is_open = -1, 0, False
        self._first: tuple[int, int] | None = None
        self._trained: list[list[int]] = []
        self._length: int | None = None
        self._start = torch.empty(0)
        self._before: dict[int, dict[str, Any]] = {}
        self._own = LoaderGenerators(loader)

    @property
    def is_open(self) -> bool:
        """Whether a pass is under way."""
        return self._is_open

    @property
    def began_a_pass(self) -> bool:
        """Whether a pass has begun since the last step."""
        return self._first is not None and self._first < (self._pass, 1)

    @property
    def began_with_the_pass(self) -> bool:
        """Whether the first draw since the last step was the first of this pass."""
        return self._first == (self._pass, 0)

    def iterate(
        self, loader: Any, number: int | None = None, leaves_out: LeftOut = "batches"
    ) -> Iterator[Any]:
        """Yields the batches of the next pass, or of pass `number`.

        `leaves_out` says what to skip on the way to `target`: every earlier batch, only whole
        earlier passes, or nothing.
        """
        number = self._pass = self._pass + 1 if number is None else number
        self._length, self._own = _length_of(loader), LoaderGenerators(loader)
        was_persistent = stop_keeping_workers(loader)
        target, begin = self.target, 0
        if target and leaves_out and any(a <= number <= b for a, b in target.trained):
            if number < target.first[0]:
                return
            if number == target.first[0] and leaves_out == "batches":
                begin = target.first[1]
        rewinds: dict[int, torch.Tensor] = {}
        if target and target.start and target.start[0] == number:
            self._check_length(target)
            self._rewind_pass(loader, _unpack(target.start[1]))
            rewinds = target.before
        start = self._capture() | {"epoch": getattr(loader, "iteration", None)}
        self._start, self._before = _pack(start), {}
        if was_persistent and number > 0:
            self._own.reseed_for_workers()
        # The first draw makes two batches and the order, so it must not be one that is rewound.
        skipped = max(min([begin, *(draw - 1 for draw in rewinds)]), 0) if _can_skip(loader) else 0
        batches = _skipping(loader, skipped) if skipped else iter(loader)
        self._is_open = True
        try:
            for draw in itertools.count(skipped):
                if draw in rewinds:
                    self._restore(_unpack(rewinds[draw]))
                before = self._capture()
                if (batch := next(batches, _END)) is _END:
                    return
                if draw == skipped:  # A collator may have made its generator just now.
                    self._own = LoaderGenerators(loader)
                self._drawn, self._before[draw] = draw + 1, before
                self._before.pop(draw - _DRAWS_KEPT, None)
                if draw >= begin:
                    self._first = self._first or (number, draw)
                    yield batch
        finally:
            self._is_open = self._is_open and self._pass != number

    def mark(self) -> Mark:
        """Describes where the loader stands, for a step that is about to be taken."""
        following = (self._pass, self._drawn) if self._is_open else (self._pass + 1, 0)
        end = (self._pass, self._drawn) if self._first else None
        mark = Mark(self._first or following, end, self._trained_with_this_step(), self._length)
        if self._is_open or self._first:
            mark.start = (self._pass, self._start)
            mark.before = {draw: _pack(states) for draw, states in self._before.items()}
        if own := self._own.capture():
            mark.own = _pack(own)
        return mark

    def note_step(self) -> None:
        self._trained, self._first = self._trained_with_this_step(), None

    def arrive(self) -> None:
        """Raises unless the loader has reached `target`, whose step is about to be repeated."""
        target, self.target = self.target, None
        if target is None:
            return
        self._trained = target.trained
        if target.end not in (None, (self._pass, self._drawn)) and target.trained:
            raise stepwell.InvalidArgument(
                f"the job's last step came after batch {target.end[1]} of epoch {target.end[0]}, "
                f"and the resumed loop steps after batch {self._drawn} of epoch {self._pass}; "
                "keep the batch size and the gradient accumulation, and let the loop begin at "
                "its first epoch"
            )
        if target.own is not None:  # The loader may be between passes, and have left some out.
            self._own.restore(_unpack(target.own))

    def _capture(self) -> dict[str, Any]:
        shared = _generators.capture(_generators.accelerators(()))
        return {"global": shared, "own": self._own.capture()}

    def _restore(self, states: dict[str, Any]) -> None:
        _generators.restore(states["global"], _generators.accelerators(()))
        self._own.restore(states["own"])

    def _rewind_pass(self, loader: Any, start: dict[str, Any]) -> None:
        self._own.make_missing(start["own"])
        self._restore(start)
        if start["epoch"] is not None:
            loader.set_epoch(start["epoch"])

    def _trained_with_this_step(self) -> list[list[int]]:
        if not self._is_open:
            return self._trained
        if self._trained and self._trained[-1][1] >= self._pass - 1:
            return [*self._trained[:-1], [self._trained[-1][0], self._pass]]
        return [*self._trained, [self._pass, self._pass]]

    def _check_length(self, target: Mark) -> None:
        if target.length != self._length:
            raise stepwell.InvalidArgument(
                f"an epoch had {target.length} batches, and now has {self._length}, so the job's "
                "place in the data is lost; resume with the same data and batch size, or give "
                "the job a new name"
            )


def with_passes(loader: Any, passes: Callable[[], Iterator[Any]]) -> Any:
    """A loader of the same kind, with the same attributes, whose passes come from `passes`."""
    kind = type(loader)
    twin: Any = object.__new__(type(kind.__name__, (kind,), {"__iter__": lambda _: passes()}))
    twin.__dict__ = vars(loader)
    return twin


def stop_keeping_workers(loader: Any) -> bool:
    """Has each pass start its own worker processes. Returns whether they were to be persistent.

    Persistent ones carry their generators from pass to pass, out of a commit's reach. They also
    take a seed from the global generator in whichever pass is a run's first.
    """
    inner = getattr(loader, "base_dataloader", loader)
    if isinstance(inner, DataLoader) and inner.persistent_workers:
        vars(inner).update(persistent_workers=False, _was_persistent=True)
    return hasattr(inner, "_was_persistent")


def _can_skip(loader: Any) -> bool:
    """Whether batches may be skipped without being loaded.

    They may not if the loader has worker processes, whose generators must advance too.
    """
    return (
        isinstance(loader, DataLoaderShard)
        and not isinstance(loader.dataset, IterableDataset)
        and loader.num_workers == 0
    )


def _skipping(loader: DataLoaderShard, batches: int) -> Iterator[Any]:
    """A pass, without its first batches, that leaves the loader as a whole one would."""
    loader.set_epoch(loader.iteration)
    yield from skip_first_batches(loader, batches)
    loader.iteration += 1


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def _pack(state: Any) -> torch.Tensor:
    """Packs `state` into one tensor, which commits faster than the many numbers in it."""
    return torch.from_numpy(_codec.pack(state))


def _unpack(packed: torch.Tensor) -> Any:
    return _codec.unpack(packed.numpy())
