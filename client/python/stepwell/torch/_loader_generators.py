"""The random generators that a data loader, its samplers, its dataset and its collator keep."""

import contextlib
import functools
import random
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from stepwell.torch._tracking import is_generator, load_state, state_of

# The attributes that lead to a loader's parts. Others may lead to the whole program, or to samples.
_PART = re.compile(r"(sampler|dataset|data_source|collate_fn|collator|transform|augment\w*)s?$")
_MAKES_BATCHES = (".dataset", ".collate_fn")


class LoaderGenerators:
    """A loader's generators as of now, by the attributes that lead to them."""

    def __init__(self, loader: Any) -> None:
        self._loader = getattr(loader, "base_dataloader", loader)  # Accelerate wraps it.
        self._found = _find(self._loader)

    def capture(self) -> dict[str, Any]:
        return {path: _state_of(each) for path, each in self._found.items()}

    def restore(self, states: Mapping[str, Any]) -> None:
        for path in self._found.keys() & states.keys():
            if isinstance(each := self._found[path], np.random.RandomState):
                each.set_state(states[path])
            else:
                load_state(each, states[path])

    def make_missing(self, states: Mapping[str, Any]) -> None:
        """Loads a batch if `states` has generators that the loader makes only on first use.

        That may draw from any generator, so call it before restoring them.
        """
        if any(path.startswith(_MAKES_BATCHES) for path in states.keys() - self._found.keys()):
            next(iter(self._loader), None)
            self._found = _find(self._loader)

    def reseed_for_workers(self) -> None:
        """Gives the generators of the dataset and the collator new seeds, drawn from themselves.

        Worker processes draw from copies, so new workers would repeat the last pass's numbers.
        """
        for path, each in self._found.items():
            if not path.startswith(_MAKES_BATCHES):
                continue
            if isinstance(each, torch.Generator):
                each.manual_seed(int(torch.randint(2**32, (), generator=each, device=each.device)))
            elif isinstance(each, np.random.Generator):
                each.bit_generator.state = type(each.bit_generator)(each.integers(2**32)).state
            else:
                each.seed(int(each.random() * 2**32))


def _state_of(each: Any) -> Any:
    return each.get_state(False) if isinstance(each, np.random.RandomState) else state_of(each)


def _find(loader: Any) -> dict[str, Any]:
    holders, seen, found = [("", loader)], {id(loader)}, {}
    for path, holder in holders:
        for name, value in _members(holder):
            if id(value) in seen or isinstance(value, random.SystemRandom):  # It has no state.
                continue
            if is_generator(value) or isinstance(value, np.random.RandomState):
                found[f"{path}.{name}"] = value
            elif not _PART.search(name):
                continue
            elif name.endswith("s") and isinstance(value, list | tuple):
                holders += ((f"{path}.{name}.{at}", each) for at, each in enumerate(value))
            else:
                holders.append((f"{path}.{name}", value))
            seen.add(id(value))
    return found


def _members(holder: Any) -> Iterator[tuple[str, Any]]:
    """An object's attributes, or the variables that a function takes from outside itself."""
    if isinstance(holder, functools.partial):
        yield from ((str(at), each) for at, each in enumerate(holder.args))
        yield from holder.keywords.items()
        yield from _members(holder.func)
    elif isinstance(holder, types.MethodType):
        yield from _members(holder.__self__)
    elif isinstance(holder, types.FunctionType):
        code, outer = holder.__code__, holder.__globals__
        yield from ((name, outer[name]) for name in code.co_names if name in outer)
        for name, cell in zip(code.co_freevars, holder.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
    else:
        yield from getattr(holder, "__dict__", {}).items()
