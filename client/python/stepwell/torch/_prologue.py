"""Follows a script from the wrapping of its optimizer to the first `step()`."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

import numpy as np

import stepwell
from stepwell.torch import _codec, _companions, _saved
from stepwell.torch._draws import Draws
from stepwell.torch._loop_state import LoopState
from stepwell.torch._reading import Line, heads_a_loop, line_of
from stepwell.torch._record import CURSOR
from stepwell.torch._saved import Saved
from stepwell.torch._seat import Seat
from stepwell.torch._tracking import is_generator, load_state, scheduler_in, state_of


class Prologue:
    """Learns whether the loop asks for its position, and restores what its first iteration needs.

    The script's set-up ends at the *top* of the loop: where a loop's header reads the position, or
    else at the first `zero_grad()`. What the script sets before that is its wish for this run.
    """

    def __init__(self, seat: Seat, state: LoopState, draws: Draws, now: Callable[[], int]) -> None:
        """`now` is the logical clock that this optimizer shares with its neighbours."""
        self._seat, self._state, self._draws, self._now = seat, state, draws, now
        self.asked_at: int | None = None  #: When the script first asked for its position.
        self.asked_scheduler = False  #: Whether it has read a scheduler's `last_epoch`.
        #: False if the script has restored this very step by itself, and so knows where it is.
        self.may_repeat = True
        self.went_back = False  #: Whether a tracked loader was put back by one more step.
        self.restored: dict[str, str] = {}  #: A digest of what `track` gave each object.
        self._has_tracked = False
        self._has_noted_script = False
        self._is_past_top = False
        self._has_ended = False
        self._header: Line | None = None
        self._digests_when_tracked: dict[str, str] = {}
        self._stop_watching: list[Callable[[], None]] = []

    def note_position_read(self, reader: FrameType) -> None:
        """Call it whenever the script reads `global_step`, from the frame `reader`."""
        if self.asked_at is None and not self._has_ended:
            self.asked_at = self._now()
        if self._header is not None:
            if line_of(reader) == self._header:
                self._draws.note_top()
        elif not self._is_past_top:
            self._note_script()
            self._skip_first_edits()
            self._arrive(reader)

    def note_led_by_framework(self) -> None:
        """Says that an adapter knows the position, and handles the generators until `step()`."""
        self.asked_at = self.asked_at or self._now()
        self.stop_watching()
        self._note_script()
        self._is_past_top = True

    def note_zero_grad(self, neighbour_was_asked: bool) -> None:
        if not self._is_past_top and self.asked_at is None:
            self._note_script()
            if not (self._has_tracked or neighbour_was_asked):
                saved = self._state.saved
                self._draws.restore_seeded(saved, saved.generators() if saved else {})
        self._is_past_top = True

    def track(self, objects: Mapping[str, Any], states: dict[str, Any]) -> None:
        """Restores `objects`, whose present states are `states`."""
        state = self._state
        if self._has_tracked:
            state.options.ignore_changes()  # A scheduler that was made since has changed them.
        else:
            state.options.note_script()
            state.seeds = self._draws.digests() | state.seeds
        self._has_tracked, self._has_noted_script = True, self._is_past_top
        if state.saved is not None:
            states |= self._restore(objects, state.saved)
        elif self._seat.model.cursor not in (None, b"", CURSOR):
            raise stepwell.InvalidArgument(
                "this worker's cursor was not written by stepwell.torch, so it cannot be loaded "
                "safely; use another worker name or model name"
            )
        else:
            self.warn_of_fresh(objects.values())
        self._digests_when_tracked = self._draws.digests()
        if state.sources():
            others = {n: state_of(v) for n, v in state.tracker.named.items() if n not in states}
            state.previous = state.small_states(states | others)

    def end(self) -> None:
        """The script has come to `step()` or to `close()`."""
        self._is_past_top = self._has_ended = True
        self.stop_watching()
        self._note_script()
        if self.went_back and self.advanced(self._state.sources()):
            self.asked_at, self.may_repeat = self.asked_at or self._now(), True

    def stop_watching(self) -> None:
        """Call it before reading a tracked scheduler for any purpose but the script's."""
        while self._stop_watching:
            self._stop_watching.pop()()

    def advanced(self, names: Iterable[str]) -> list[str]:
        """Those of `names` whose objects the script has changed since `track` restored them."""
        objects = self._state.tracker.objects()
        restored = (name for name in names if name in self.restored)
        return [n for n in restored if _codec.fingerprint(state_of(objects[n])) != self.restored[n]]

    def is_where_tracked(self) -> bool:
        """Whether the loop has drawn no batch since `track`, as far as can be told."""
        return not self._state.sources() and self._draws.digests() == self._digests_when_tracked

    def warn_of_fresh(self, objects: Iterable[Any]) -> None:
        """Warns if a worker that has committed nothing brings a scheduler to a trained model."""
        step = self._seat.model.global_step
        if step > 0 and any(map(scheduler_in, objects)):
            warnings.warn(
                f"this worker has committed no state, so its scheduler starts afresh at step "
                f"{step}; keep workers' names, or run the schedule with schedule=",
                stacklevel=5,
            )

    def _note_script(self) -> None:
        if not self._has_noted_script:
            self._has_noted_script = True
            for name in self._state.note_script():
                self.restored[name] = _codec.fingerprint(state_of(self._state.tracker.named[name]))

    def _note_epoch_read(self, reader: FrameType) -> None:
        if not self._is_past_top and self._header is None and heads_a_loop(reader):
            self._note_script()
            self._arrive(reader)
        self.asked_scheduler = True
        self.asked_at = self.asked_at or self._now()

    def _arrive(self, reader: FrameType) -> None:
        """The script has asked for its position, perhaps at the top of its loop."""
        saved, in_header = self._state.saved, heads_a_loop(reader)
        states = {}
        if saved is not None and not (saved.loop.in_step and self.may_repeat):
            states = {} if self._has_tracked else saved.generators()
        elif saved is not None and in_header and not self.went_back:
            states = saved.generators_at_top()
        if not self._has_tracked:
            self._draws.restore_seeded(saved, states)
        elif states:
            self._draws.restore(states)
            self._digests_when_tracked = self._draws.digests()
        if in_header:
            self._header = line_of(reader)
            self._draws.note_top()

    def _skip_first_edits(self) -> None:
        """On resuming, drops edits before the loop if the first run made such edits too.

        They load initial values for a new model, which must not replace the trained ones.
        """
        seat = self._seat
        if seat.model.global_step == 0:
            self._state.edits_first = bool(seat.edited_parameters())
        elif self._state.edits_first and seat.edited_parameters():
            seat.reload()

    def _restore(self, objects: Mapping[str, Any], saved: Saved) -> dict[str, Any]:
        """Restores `objects` from `saved`, and returns the states that it gave them."""
        state = self._state
        for name in objects:
            if not state.was_saved(name, saved):
                warnings.warn(f"{name!r} was not tracked before, so it starts afresh", stacklevel=5)
        states = {n: state.saved_state(n, saved) for n in objects if state.was_saved(n, saved)}
        generators, spent = saved.generators(), set[str]()
        # A loop that draws its batches from a tracked object repeats one only if that goes back.
        if saved.loop.in_step and (packed := saved.read(_saved.PREVIOUS)):
            previous = _codec.unpack(np.frombuffer(packed, np.uint8))
            before = {n: each for n, each in previous["objects"].items() if n in states}
            sources = before.keys() & state.sources()
            self.went_back |= self.may_repeat and any(
                _codec.fingerprint(before[name]) != _codec.fingerprint(states[name])
                for name in sources
            )
            if self.went_back:
                generators = previous["generators"]
                spent = {name for name in sources if _is_spent(objects[name], before[name])}
                # Then the step was the first of an epoch, which the other objects have begun.
                due = (n for n in before if not spent or n in sources or is_generator(objects[n]))
                states |= {name: before[name] for name in due}
        for name, each in states.items():
            if name not in spent:
                load_state(objects[name], each)
            # Asking a loader for its state would start an epoch before the script has set that up.
            self.restored[name] = _codec.fingerprint(
                each if name in state.sources() else state_of(objects[name])
            )
            if scheduler := scheduler_in(objects[name]):
                state.note_restored(name)
            if scheduler and saved.loop.in_step:
                watch = _companions.watch_position(scheduler, self._note_epoch_read)
                self._stop_watching.append(watch)
        if state.schedulers():
            state.restore_options(saved)
        state.restore_generators(generators)
        return states


def _is_spent(source: Any, state: Any) -> bool:
    """Whether `source` has no batch left in `state`. If so, it is left to start the next epoch."""
    load_state(source, state)
    return not list(itertools.islice(source, 1))
