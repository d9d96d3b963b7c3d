"""Finds the variables in which a script counts its steps or batches.

Such a loop ends, or acts, at the wrong step unless it goes through every step when it resumes. If
each pass over the data resets them all, as with `enumerate`, the steps of the last pass are enough.
"""

import inspect
from typing import Any

from stepwell.hf._place import Place

_LIBRARIES = ("stepwell.", "accelerate.", "torch.", "tqdm.")


class Counters:
    """Compares the integers of the calling functions, and of their objects, from step to step."""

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

    def note_step(self, step: int, places: list[Place]) -> None:
        """Call it inside the script's `step()`. `step` is the number of earlier steps."""
        notes, before, now = self._notes, self._before, _integers()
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


def _integers() -> dict[tuple[str, str], int]:
    """The integer variables of the script's frames, by function and name."""
    found: dict[tuple[str, str], int] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
            continue
        variables: dict[str, Any] = dict(frame.f_locals)
        attributes = getattr(variables.get("self"), "__dict__", {})
        variables |= {f"self.{name}": value for name, value in attributes.items()}
        function = frame.f_code.co_name
        found |= {(function, name): v for name, v in variables.items() if type(v) is int}
    return found
