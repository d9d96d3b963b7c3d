"""The objects whose state commits with an optimizer's steps."""

import random
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

import stepwell
from stepwell.torch import _codec


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


Trackable = Stateful | torch.Generator | np.random.Generator | random.Random

#: Identifies a scheduler as the script made it: its class, a digest of its state, and its epoch.
Origin = tuple[str, str, Any]


def state_of(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    state = value.state_dict()
    if isinstance(value, LRScheduler):  # Some have a function in their state, which never changes.
        return {key: item for key, item in state.items() if not callable(item)}
    return state


def load_state(value: Any, state: Any) -> None:
    if isinstance(value, torch.Generator):
        value.set_state(state)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = state
    elif isinstance(value, random.Random):
        value.setstate(state)
    else:
        value.load_state_dict(state)


def check_trackable(name: str, value: Any) -> Any:
    """Returns the state of `value`, or raises now if that could not be committed or restored."""
    stateful = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    if not (stateful or is_generator(value)):
        raise stepwell.InvalidArgument(
            f"cannot track {name!r}: a {type(value).__name__} has no state_dict() and "
            "load_state_dict(); for a DataLoader, use torchdata's StatefulDataLoader"
        )
    try:
        _codec.encode(state := state_of(value))
    except TypeError as error:
        raise stepwell.InvalidArgument(
            f"cannot track {name!r}, as {error}; its state may hold only {_codec.SUPPORTED}"
        ) from None
    return state


def is_generator(value: Any) -> bool:
    return isinstance(value, torch.Generator | np.random.Generator | random.Random)


def is_source(value: Any) -> bool:
    """Whether a loop may take its batches, and so its position, from `value`."""
    return isinstance(value, Iterable) and not isinstance(value, nn.Module)


def may_hold_a_count(value: Any) -> bool:
    """Whether a loop may keep its own position in `value`."""
    known = isinstance(value, nn.Module | torch.amp.GradScaler | torch.optim.Optimizer)
    return not (known or is_generator(value) or scheduler_in(value))


def scheduler_in(value: object) -> LRScheduler | None:
    """`value` if it is a scheduler, or the one inside a wrapper such as Accelerate's."""
    inner = value if isinstance(value, LRScheduler) else getattr(value, "scheduler", None)
    return inner if isinstance(inner, LRScheduler) else None


class Tracker:
    """The objects that the script has named, and those that were found, named in brackets."""

    def __init__(self) -> None:
        self.named: dict[str, Any] = {}
        self._found: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._found_count = 0
        #: For each scheduler, how it was when the script first showed it, in whichever run.
        self.origins: dict[str, Origin] = {}
        #: The schedulers that the script has moved on by itself, as from a checkpoint of its own.
        self.positioned: set[str] = set()

    def has_lost_any(self) -> bool:
        """Whether the script has dropped an object since the last `add_found`."""
        return len(self._found) < self._found_count

    def objects(self) -> dict[str, Any]:
        return {**self.named, **self._found} if self._found else self.named

    def add_named(
        self, objects: Mapping[str, Any], earlier: Mapping[str, Origin]
    ) -> dict[str, str]:
        """Returns the name under which an earlier run, with those origins, committed each."""
        new = {name: value for name, value in objects.items() if self.named.get(name) is not value}
        self.named |= objects
        for name in [name for name, value in self._found.items() if self._is_named(value)]:
            del self._found[name]
        return {name: self._claim(name, value, earlier) for name, value in new.items()}

    def add_found(self, objects: Iterable[Any], earlier: Mapping[str, Origin]) -> dict[str, str]:
        """As `add_named`, for those of `objects` that are not tracked yet."""
        known = {id(value) for value in self._found.values()}
        claims = {}
        for value in objects:
            if id(value) in known or self._is_named(value):
                continue
            name = self._free_name(value, earlier)
            check_trackable(name, value)
            self._found[name] = value
            claims[name] = self._claim(name, value, earlier)
        self._found_count = len(self._found)
        return claims

    def _is_named(self, value: Any) -> bool:
        return any(value is each or value is scheduler_in(each) for each in self.named.values())

    def _free_name(self, value: Any, earlier: Mapping[str, Origin]) -> str:
        """An unused name for `value`. A scheduler gets the one that it had in the earlier run."""
        kind = type(value).__name__
        names = (f"({kind} {number})" for number in range(len(self._found) + len(earlier) + 1))
        free = [name for name in names if name not in self._found]
        origin = _origin(value) if isinstance(value, LRScheduler) else None
        return next((name for name in free if origin and earlier.get(name) == origin), free[0])

    def _claim(self, name: str, value: Any, earlier: Mapping[str, Origin]) -> str:
        if (scheduler := scheduler_in(value)) is None:
            return name
        origin = self.origins[name] = _origin(scheduler)
        former = name
        if name not in earlier:  # It was tracked in one run, and only found in the other.
            alike = (
                n
                for n, o in earlier.items()
                if o == origin and n.startswith("(") != name.startswith("(")
            )
            former = next(alike, name)
        if former in earlier and (first := earlier[former]) != origin:
            if first[0] == origin[0] and first[2] != origin[2]:
                self.positioned.add(name)
                self.origins[name] = first
            else:
                del self.origins[name]
                self.named.pop(name, None)
                self._found.pop(name, None)
                raise stepwell.InvalidArgument(
                    f"scheduler {name!r} was made with other arguments or another learning rate "
                    "than in the run that is being resumed; make it as it was, or to start the new "
                    "schedule now, give it to track() under a new name"
                )
        return former


def _origin(scheduler: LRScheduler) -> Origin:
    state = _without_rates(state_of(scheduler))
    counted: Any = scheduler
    while not hasattr(counted, "last_epoch") and hasattr(counted, "_schedulers"):
        counted = counted._schedulers[0]  # ChainedScheduler keeps no count of its own.
    epoch = vars(counted).get("last_epoch")
    return type(scheduler).__name__, _codec.fingerprint(state), epoch


def _without_rates(state: Any) -> Any:
    """Drops the current rates from a scheduler's state, since they are not among its arguments."""
    if isinstance(state, dict):
        return {key: _without_rates(item) for key, item in state.items() if key != "_last_lr"}
    return [_without_rates(item) for item in state] if isinstance(state, list) else state
