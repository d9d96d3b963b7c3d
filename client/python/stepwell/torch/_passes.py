"""Notices a resumed loop whose plain DataLoader has gone back to its start, or shuffled anew.

A *pass* is one iteration over a loader. Such a loader has no state to restore, so all that can be
done is to refuse the step that would train on the wrong batch.

A script has many ways to find its place, so only a pass that leaves no doubt is judged: it has
PyTorch's own samplers and a dataset that goes by their indices, it had given every step the same
number of batches, and it looks the same in both runs.
"""

import contextlib
import dis
import functools
import json
import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data
from xxhash import xxh3_64_hexdigest

import stepwell

_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_REMEDY = (
    "start in epoch `global_step // len(loader)`, shuffle with a DistributedSampler and its "
    "set_epoch(), and skip the batches before global_step; or track torchdata's StatefulDataLoader"
)

_thread = threading.local()  # Its `watchers` are the `Passes` that the thread has made.


@dataclass(slots=True)
class _Pass:
    iterator: "weakref.ref[Any]"
    kind: str  # A digest of the loader.
    length: int
    order: list[str]  # A digest of the first indices that it draws, once it has drawn them.
    position: int = 0  # How many batches it had given by the last step,
    stride: int = 0  # and by its first step.
    steps: int = 0

    @property
    def has_more(self) -> bool:
        return self.position + self.stride <= self.length


class Passes:
    """The passes that this thread begins, as of one optimizer's last step."""

    def __init__(self) -> None:
        self._passes: list[_Pass] = []
        self._ran_to_end: dict[int, bool] = {}  # By length: whether all earlier passes did.
        self._misplaced: list[tuple[_Pass, str]] = []
        self._refusal: str | None = None

    def start(self) -> None:
        _watch_loaders()
        vars(_thread).setdefault("watchers", weakref.WeakSet()).add(self)

    def stop(self) -> None:
        getattr(_thread, "watchers", set()).discard(self)
        self._passes = []

    def note_step(self) -> None:
        """Raises if the step has its batch from a pass that `check` found in the wrong place."""
        for each in self._passes:
            iterator = each.iterator()
            if iterator is not None and (position := iterator._num_yielded):
                for misplaced, why in self._misplaced:
                    if misplaced is each and position > each.position:
                        self._refusal = why
                each.position, each.stride = position, each.stride or position
                each.steps += 1
        self._forget_ended(None)
        self._raise_refusal()

    def section(self) -> bytes:
        """What to commit for `check`. It is empty if there is nothing to judge."""
        committed = {
            kind: [
                each.position,
                each.stride,
                each.order,
                each.has_more and self._ran_to_end.get(each.length, each.steps > 1),
            ]
            for kind, each in self._by_kind().items()
            if each.position == each.stride * each.steps
        }
        return json.dumps(committed).encode() if committed else b""

    def check(self, section: bytes, repeats: bool, may_start_anew: bool = False) -> None:
        """Compares the passes with an earlier run's `section`.

        Args:
            section: That of the last committed step.
            repeats: Whether this step repeats that one. Its batch is then thrown away, so nothing
                is raised unless the pass goes on to feed another.
            may_start_anew: Whether the loop may know that its last pass had ended.
        """
        committed = json.loads(section or b"{}")
        for kind, each in self._by_kind().items():
            if kind not in committed:
                continue
            position, stride, order, was_to_go_on = committed[kind]
            if each.position == (position if repeats else position + stride):
                if not (order and each.order) or order == each.order:
                    continue
                fault = "has shuffled that epoch in another order"
            elif each.stride == stride and (repeats or (was_to_go_on and not may_start_anew)):
                fault = "has gone back to its first batch"
            else:
                continue
            why = (
                f"the run that is being resumed stopped after batch {position} of {each.length}, "
                f"and this loop's DataLoader {fault}, so it would train another model; {_REMEDY}"
            )
            if repeats:
                self._misplaced.append((each, why))
            else:
                self._refusal = why
        self._raise_refusal()

    def _raise_refusal(self) -> None:
        if self._refusal:
            raise stepwell.InvalidArgument(self._refusal)

    def _by_kind(self) -> dict[str, _Pass]:
        """The passes that have fed a step, but for any that cannot be told apart."""
        begun = [each for each in self._passes if each.steps]
        kinds = [each.kind for each in begun]
        return {each.kind: each for each in begun if kinds.count(each.kind) == 1}

    def _forget_ended(self, reused: object) -> None:
        """`reused` is an iterator that begins a new pass, as one with persistent workers does."""
        passes, self._passes = self._passes, []
        for each in passes:
            if (iterator := each.iterator()) is not None and iterator is not reused:
                self._passes.append(each)
            elif each.steps:
                so_far = self._ran_to_end.get(each.length, True)
                self._ran_to_end[each.length] = so_far and not each.has_more


@functools.cache
def _watch_loaders() -> None:
    """Has DataLoader report each pass. Asking the garbage collector would slow every epoch."""
    begin = data.DataLoader.__iter__

    @functools.wraps(begin)
    def begin_and_report(self: Any) -> Any:
        iterator = begin(self)
        if watchers := list(getattr(_thread, "watchers", ())):
            kind, order = _kind_of(self), list[str]()
            if kind:
                iterator._sampler_iter = _noting_first(iterator._sampler_iter, order)
            for each in watchers:
                each._forget_ended(iterator)
                if kind:
                    each._passes.append(_Pass(weakref.ref(iterator), kind, len(self), order))
        return iterator

    data.DataLoader.__iter__ = begin_and_report  # type: ignore[method-assign]


def _noting_first(batches: Iterator[Any], order: list[str]) -> Iterator[Any]:
    for indices in batches:
        order.append(_digest(indices))
        yield indices
        break
    yield from batches


def _kind_of(loader: Any) -> str | None:
    """A digest that is equal for loaders that give the same batches, or None if that is unknown."""
    with contextlib.suppress(Exception):  # A dataset may hold anything.
        batches, dataset = loader.batch_sampler, loader.dataset
        sampler = loader.sampler if batches is None else batches.sampler
        # This one draws as it goes, so restoring its generator may be all that it needs.
        is_lazy = type(sampler) is data.RandomSampler and sampler.replacement and sampler.generator
        if (
            not is_lazy
            and type(loader) is data.DataLoader
            and (batches is None or type(batches) is data.BatchSampler)
            and type(sampler) in _SAMPLERS
        ):
            sizes = len(loader), len(dataset), batches and batches.batch_size
            ahead = loader.num_workers, loader.prefetch_factor
            indices = _traits(getattr(sampler, "indices", None))
            return _digest((type(sampler).__name__, sizes, ahead, indices, _traits(dataset)))
    return None


def _traits(value: Any) -> Any:
    """A little of a dataset, which differs if the script has moved it on to the loop's place."""
    if isinstance(value, int | str):
        return value[:1024] if isinstance(value, str) else value
    if isinstance(value, torch.Tensor | np.ndarray):
        return (value[0] if value.ndim > 1 and len(value) else value).reshape(-1)[:1024].tolist()
    if isinstance(value, list | tuple | range):
        return [_traits(item) for item in value[:2]]
    if isinstance(value, dict | torch.nn.Module) or not hasattr(type(value), "__getitem__"):
        return None
    if hasattr(value, "state_dict") or _ignores_index(type(value).__getitem__):
        raise LookupError("the sampler does not decide its batches")
    return {name: _traits(item) for name, item in getattr(value, "__dict__", {}).items()}


@functools.lru_cache(maxsize=64)
def _ignores_index(get: Any) -> bool:
    """As a dataset does that draws each example at random."""
    if (code := getattr(get, "__code__", None)) is None or code.co_argcount < 2:
        return False
    used = (each.argval for each in dis.get_instructions(code))
    return not any(code.co_varnames[1] in (n if type(n) is tuple else (n,)) for n in used)


def _digest(value: object) -> str:
    return xxh3_64_hexdigest(repr(value).encode())
