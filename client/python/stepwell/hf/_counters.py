"""Finds the variables in which a script counts its steps or batches.

Such a loop ends, or acts, at the wrong step unless it goes through every step when it resumes. If
each pass over the data resets them all, as with `enumerate`, the steps of the last pass are enough.
"""

import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from stepwell.hf._place import Place

_LIBRARIES = ("stepwell.", "accelerate.", "torch.", "tqdm.")
_NOT_SEARCHED = (types.ModuleType, types.FunctionType, type, LRScheduler)
_DEPTH = 2  # As in `self.state["step"]`.
_MOST_KEYS = 256  # A larger dict holds data.


class Counters:
    """Compares the integers that the calling functions can see, from step to step."""

    def __init__(self, notes: dict[str, Any]) -> None:
        """Findings are kept in `notes`, which commit with each step and may be an earlier run's."""
        self._notes = notes
        self._before: dict[tuple[str, str], int] = {}
        self._began_a_pass = False  # At the last step.

    @property
    def names(self) -> list[str]:
        return list(self._notes.get("counters", ()))

    def step_to_resume_from(self, last: int) -> int:
        """The step at which a resumed loop must start for its counts to come out right.

        `last` is the number of steps that it took before the one that it is to repeat.
        """
        notes = self._notes
        if not notes["has place"] or not set(self.names) <= set(notes.get("reset", ())):
            return 0
        return int(notes.get("step of pass", 0)) if self.names else last

    def note_step(self, step: int, places: list[Place], tracked: Iterable[Any]) -> None:
        """Call it inside the script's `step()`. `step` is the number of earlier steps.

        The `tracked` objects get their counts back, so they are not searched.
        """
        notes, before, now = self._notes, self._before, _integers(tracked)
        changes = {key: value - before.get(key, value) for key, value in now.items()}
        drawing = [place for place in places if place.is_open]
        began_a_pass = any(place.began_a_pass for place in drawing)
        # A count of epochs comes out right by itself, as the loop goes through empty ones.
        if not began_a_pass or self._began_a_pass:
            risen = {name for (_, name), change in changes.items() if change > 0}
            notes["counters"] = sorted(risen.union(self.names))
        if began_a_pass:
            is_clean = len(drawing) == 1 and drawing[0].began_with_the_pass
            notes["step of pass"] = step if is_clean else 0
        if began_a_pass and before:
            notes["reset"] = sorted(name for (_, name), change in changes.items() if change < 0)
        notes["has place"] = bool(drawing)
        self._before, self._began_a_pass = now, began_a_pass


def _integers(tracked: Iterable[Any]) -> dict[tuple[str, str], int]:
    """The integers in the variables of the script's frames, by function or module, and name."""
    scopes: list[tuple[str, dict[str, Any]]] = []
    modules: dict[str, dict[str, Any]] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith(_LIBRARIES):
            continue
        modules[module] = frame.f_globals
        if frame.f_locals is not frame.f_globals:
            variables: dict[str, Any] = dict(frame.f_locals)
            attributes = getattr(variables.pop("self", None), "__dict__", {})
            variables |= {f"self.{name}": value for name, value in attributes.items()}
            scopes.append((frame.f_code.co_name, variables))
    skipped = set(map(id, tracked))
    return {
        (scope, path): number
        for scope, variables in (*scopes, *modules.items())
        for name, value in list(variables.items())
        if not name.startswith("__")
        for path, number in _search(name, value, _DEPTH - name.count("."), skipped)
    }


def _search(path: str, value: Any, depth: int, skipped: set[int]) -> Iterator[tuple[str, int]]:
    """The integers in `value`, its items and its public attributes. It runs none of their code."""
    kind = type(value)
    if kind is int:
        yield path, value
    elif depth == 0 or id(value) in skipped or issubclass(kind, _NOT_SEARCHED):
        return
    elif issubclass(kind, dict):
        for key, item in list(dict.items(value)) if dict.__len__(value) <= _MOST_KEYS else ():
            if type(key) is str:
                yield from _search(f"{path}[{key!r}]", item, depth - 1, skipped)
    elif kind.__dictoffset__ and not str(kind.__module__).startswith(_LIBRARIES):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except (AttributeError, TypeError):
            return
        for name, item in list(attributes.items()):
            if not str(name).startswith("_"):
                yield from _search(f"{path}.{name}", item, depth - 1, skipped)
