"""Commits the rest of a training loop's state with each step, as the push's cursor.

A cursor is written in `optimizer.step()`, but a resumed script starts at the top of its loop. In
between come `scaler.update()` and `scheduler.step()`, so restoring has to make up for those.
"""

import io
import math
import pickle
import random
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import stepwell

_MAGIC = b"stepwell.torch 1\n"
_ARRAY = "numpy.ndarray"


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Tracker:
    """The objects that one optimizer tracks."""

    def __init__(self, param_groups: list[dict[str, Any]]) -> None:
        self._groups = param_groups
        self._objects: dict[str, Stateful] = {}
        self._paces: dict[str, _Pace] = {}
        self.active = False

    def track(
        self, objects: Mapping[str, Stateful], every_step: bool | None, cursor: bytes | None
    ) -> None:
        """Adds `objects`, and restores them and the random number generators from `cursor`."""
        for name, value in objects.items():
            _check_trackable(name, value)
        saved = _decode(cursor) if cursor else None
        for name, value in objects.items():
            self._objects[name] = value
            scheduler = _scheduler_in(value)
            if scheduler is not None and not isinstance(scheduler, ReduceLROnPlateau):
                self._paces[name] = _Pace(scheduler, every_step)
        self.active = True
        if saved is not None:
            self._restore(objects, saved)

    @property
    def has_scheduler(self) -> bool:
        return any(_scheduler_in(value) for value in self._objects.values())

    def cursor(self, overflowed: bool | None) -> bytes:
        """The state to commit with a push or a skip. `overflowed` is None unless a scaler asked."""
        states = {name: value.state_dict() for name, value in self._objects.items()}
        for name, value in self._objects.items():
            if isinstance(value, torch.amp.GradScaler) and states[name] and overflowed is not None:
                states[name] = _after_update(states[name], overflowed)
        return self._cursor(states, self.note_step())

    def cursor_at_rest(self) -> bytes:
        """The state to commit from outside `step()`, when there is nothing to make up for."""
        return self._cursor({name: value.state_dict() for name, value in self._objects.items()}, {})

    def note_step(self) -> dict[str, tuple[int, int]]:
        """Learns the schedulers' pace. For each optimizer step that makes no cursor."""
        return {name: pace.observe() for name, pace in self._paces.items()}

    def _cursor(self, states: Mapping[str, Any], paces: Mapping[str, tuple[int, int]]) -> bytes:
        return _encode(
            {
                "objects": states,
                "paces": paces,
                "groups": [_scheduled_options(group) for group in self._groups],
                "rng": _rng_state(),
            }
        )

    def _restore(self, objects: Mapping[str, Stateful], saved: dict[str, Any]) -> None:
        found = {name: value for name, value in objects.items() if name in saved["objects"]}
        for name in objects.keys() - found.keys():
            warnings.warn(f"{name!r} was not tracked before, so it starts afresh", stacklevel=4)
        for name, value in found.items():
            if not _scheduler_in(value):
                value.load_state_dict(saved["objects"][name])
        if any(_scheduler_in(value) for value in found.values()):
            self._restore_schedulers(saved)
        _set_rng_state(saved["rng"])

    def _restore_schedulers(self, saved: dict[str, Any]) -> None:
        """Those of earlier calls too: they share the groups, which making another may change."""
        for name, value in self._objects.items():
            if _scheduler_in(value) and name in saved["objects"]:
                value.load_state_dict(saved["objects"][name])
        # Most schedulers work from the groups' current values, which are not in their state.
        for group, options in zip(self._groups, saved["groups"], strict=False):
            group.update(options)
        for name, pace in self._paces.items():  # In the order given, which is taken for the loop's.
            if name in saved["paces"]:
                pace.resume(*saved["paces"][name])


class _Pace:
    """Learns whether a scheduler is stepped after every batch, or only now and then."""

    def __init__(self, scheduler: LRScheduler, every_step: bool | None) -> None:
        self._scheduler = scheduler
        self._every_step = every_step
        self._position: int | None = None
        self._moves = 0  # Optimizer steps after which it moved,
        self._rests = 0  # and after which it did not.

    def observe(self) -> tuple[int, int]:
        position = self._read_position()
        if self._position is not None:
            self._moves += position != self._position
            self._rests += position == self._position
        self._position = position
        return self._moves, self._rests

    def resume(self, moves: int, rests: int) -> None:
        """Takes the scheduler's step that followed the commit, unless that ends an epoch."""
        # Or PyTorch warns of a scheduler that steps ahead of its optimizer.
        self._scheduler.optimizer._opt_called = True  # type: ignore[attr-defined]
        self._moves, self._rests = moves, rests
        self._position = self._read_position()
        if self._every_step is None and moves == rests:
            warnings.warn(
                "too few steps were taken to tell how often the scheduler is stepped, so it is "
                "taken to be after every batch; say which with track(every_step=...)",
                stacklevel=6,
            )
        if moves >= rests if self._every_step is None else self._every_step:
            self._scheduler.step()

    def _read_position(self) -> int:
        # ChainedScheduler keeps no count of its own.
        counted = self._scheduler
        while not hasattr(counted, "last_epoch"):
            counted = counted._schedulers[0]  # type: ignore[attr-defined]
        return int(counted.last_epoch)


def _scheduler_in(value: object) -> LRScheduler | None:
    """`value` if it is a scheduler, or the one inside a wrapper such as Accelerate's."""
    inner = value if isinstance(value, LRScheduler) else getattr(value, "scheduler", None)
    return inner if isinstance(inner, LRScheduler) else None


def _after_update(scaler: Mapping[str, Any], overflowed: bool) -> dict[str, Any]:
    """A GradScaler's state as its `update()` is about to leave it."""
    scale, streak = scaler["scale"], scaler["_growth_tracker"] + 1
    if overflowed:
        scale, streak = scale * scaler["backoff_factor"], 0
    elif streak == scaler["growth_interval"]:
        grown = torch.tensor(scale * scaler["growth_factor"], dtype=torch.float32).item()
        scale, streak = grown if math.isfinite(grown) else scale, 0
    return {**scaler, "scale": scale, "_growth_tracker": streak}


def _scheduled_options(group: Mapping[str, Any]) -> dict[str, Any]:
    cycled = ("momentum", "betas") if "max_momentum" in group else ()
    return {name: group[name] for name in ("lr", "initial_lr", *cycled) if name in group}


def _rng_state() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,  # type: ignore[no-untyped-call]
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words), gauss),
    }


def _set_rng_state(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    np.random.set_state(state["numpy"])
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))


def _check_trackable(name: str, value: Stateful) -> None:
    """Fails now, and not on the day that the state is needed."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        raise stepwell.InvalidArgument(
            f"cannot track {name!r}: a {type(value).__name__} has no state_dict() and "
            "load_state_dict(); for a DataLoader, use torchdata's StatefulDataLoader"
        )
    try:
        _decode(_encode(value.state_dict()))
    except (stepwell.InvalidArgument, pickle.PicklingError, AttributeError, TypeError) as error:
        raise stepwell.InvalidArgument(
            f"cannot track {name!r}: its state_dict() may hold only tensors, arrays, numbers, "
            "strings and plain containers"
        ) from error


def _encode(state: Any) -> bytes:
    file = io.BytesIO()
    torch.save(_convert(state, to_numpy=False), file)
    return _MAGIC + file.getvalue()


def _decode(cursor: bytes) -> Any:
    """Never runs code: whoever can write to the server must not be able to take over a worker."""
    try:
        if not cursor.startswith(_MAGIC):
            raise ValueError("it was not written by track()")
        file = io.BytesIO(cursor.removeprefix(_MAGIC))
        return _convert(torch.load(file, map_location="cpu", weights_only=True), to_numpy=True)
    except Exception as error:
        raise stepwell.InvalidArgument("this worker's cursor cannot be loaded safely") from error


def _convert(value: Any, to_numpy: bool) -> Any:
    """Swaps NumPy's values, which the safe loader refuses, for tensors and numbers, or back."""
    if isinstance(value, np.ndarray):
        return {_ARRAY: torch.tensor(value.copy())}
    if isinstance(value, np.generic):
        return value.item()
    if type(value) is dict:
        if to_numpy and value.keys() == {_ARRAY}:
            return value[_ARRAY].numpy()
        return {key: _convert(item, to_numpy) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_convert(item, to_numpy) for item in value)
    return value
