"""Finds what a script's own callbacks have gathered, such as a best loss or averaged weights."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

from stepwell.torch import _codec
from stepwell.torch._tracking import is_generator, load_state, state_of

_SMALL_BYTES = 1 << 16


class CallbackAttributes:
    """Commits the attributes that change during training, of callbacks without `ExportableState`.

    Those that stay as they are belong to the run, as a setting or a starting time does. So do
    flags, which say what a process has done or been told, as in "stop, the machine is going away".
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._changed: set[tuple[str, str]] = set()
        self._digests: dict[tuple[str, str], str] = {}
        self._large: set[tuple[str, str]] = set()
        self._looks = 0

    def look(self) -> None:
        """Notes which attributes have changed since the last call."""
        self._looks += 1
        for key, value in self._attributes():
            # A large value is compared ever more rarely, as it may well be constant data.
            if key in self._changed or (key in self._large and self._looks.bit_count() > 1):
                continue
            try:
                text, tensors = _codec.encode(state := _state_of(value))
            except (TypeError, RecursionError):
                continue
            if len(text) + sum(each.numel() * each.itemsize for each in tensors) > _SMALL_BYTES:
                self._large.add(key)
            digest = _codec.fingerprint(state)
            before = self._digests.setdefault(key, digest if self._looks == 1 else "")
            if digest != before and not self._has_weights(tensors):
                self._changed.add(key)

    def state_dict(self) -> dict[tuple[str, str], tuple[bool, Any]]:
        changed = (item for item in self._attributes() if item[0] in self._changed)
        states = {key: (_is_object(value), _state_of(value)) for key, value in changed}
        return {key: state for key, state in states.items() if _can_commit(state)}

    def load_state_dict(self, states: dict[tuple[str, str], tuple[bool, Any]]) -> None:
        self._changed.update(states)
        callbacks = self._callbacks()
        for (owner, name), (is_object, state) in copy.deepcopy(states).items():
            present: Any = getattr(callbacks.get(owner), name, None)
            if is_object:
                if _is_object(present):  # Or the callback has yet to make it.
                    load_state(present, state)
            # A container is refilled, as it may be shared, or have a default or a greatest length.
            elif isinstance(present, dict) and isinstance(state, dict):
                present.clear()
                present.update(state)
            elif isinstance(present, list | deque) and isinstance(state, list):
                present.clear()
                present.extend(state)
            elif owner in callbacks:
                setattr(callbacks[owner], name, state)

    def _callbacks(self) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for each in self._trainer.callback_handler.callbacks:
            kind = type(each)
            is_stock = kind.__module__.startswith("transformers.")
            if not (is_stock or isinstance(each, ExportableState)):
                alike = sum(type(other) is kind for other in named.values())
                named[f"{kind.__name__} {alike}"] = each
        return named

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for owner, callback in self._callbacks().items():
            for name, value in vars(callback).items():
                if not isinstance(value, bool):
                    yield (owner, name), value

    def _has_weights(self, tensors: list[torch.Tensor]) -> bool:
        """Whether any is the model's own. Those commit before the step, so they would be stale."""
        model = self._trainer.model
        own = {each.data_ptr() for each in (*model.parameters(), *model.buffers())}
        return any(each.data_ptr() in own for each in tensors)


def _is_object(value: Any) -> bool:
    return is_generator(value) or isinstance(value, torch.nn.Module)


def _state_of(value: Any) -> Any:
    if isinstance(value, deque):
        return list(value)
    return state_of(value) if _is_object(value) else value


def _can_commit(state: Any) -> bool:
    try:
        _codec.encode(state)
    except TypeError:
        return False
    return True
