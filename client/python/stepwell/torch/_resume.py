"""Resumes a training loop exactly where it stopped.

A worker's state commits inside `step()`, and the script goes on to step its schedulers, update its
averages and clamp its weights. Nothing here knows what it does there. Instead, a loop that stopped
in between *repeats* its last iteration: `global_step` reads one less, the repeated `step()` pushes
nothing and puts everything back as it was committed, and the script's own code does the rest.

Only a loop that asks where it is can be made to repeat an iteration. One that counts for itself
goes on with a new step, or gets an error if that would lose what it does after `step()`.
"""

import contextlib
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import stepwell
from stepwell.torch import _codec, _companions, _saved
from stepwell.torch._loop_state import LoopState, Unpushed
from stepwell.torch._neighbours import Roll
from stepwell.torch._parcel import Parcel
from stepwell.torch._record import CURSOR, Draft, Record
from stepwell.torch._saved import Saved
from stepwell.torch._seat import Seat
from stepwell.torch._tracking import check_trackable, load_state, scheduler_in, state_of

_loops: "Roll[Resume]" = Roll()


@dataclass(frozen=True, slots=True)
class Commit:
    """What becomes true once a push has counted."""

    draft: Draft
    restless: set[str] | None
    previous: bytes | None
    in_step: bool


class Resume:
    """For one wrapped optimizer. Those of one thread are neighbours, and resume together."""

    def __init__(
        self,
        seat: Seat,
        optimizer: torch.optim.Optimizer,
        gradients: Unpushed | None = None,
        steps_per_push: int = 1,
    ) -> None:
        self._seat = seat
        self.state = LoopState(seat, optimizer, gradients)
        self._steps_per_push = steps_per_push
        self._record = Record(seat.model)
        self._saved = _saved.load(seat.model, self._record)  # Until it has been put back.
        self._position = seat.model._seat.outcome.step  # The step of the worker's last push.
        self._first_position = self._position
        self._place = _loops.join(seat.key, self)
        self._wrapped_at, self._stepped_at = self._place.now(), 0

        #: Whether the script has yet to call `step()` for real.
        self.is_starting = True
        self.every_step: bool | None = None  #: As given to `track`.
        self._has_tracked = False
        self._is_past_top = False
        self._has_noted_script = False
        self._reseeded: set[str] = set()
        self._seeds_when_tracked: dict[str, str] = {}
        self._may_repeat = True
        self._asked_at: int | None = None  # When the script first asked for its position.
        self._asked_scheduler = False
        self._stop_watching: list[Callable[[], None]] = []
        self._restored: dict[str, str] = {}  # A digest of what `track` gave each object.
        self._went_back = False
        self._previous: bytes | None = None  # The small states at the last commit.
        self._repeats_left: int | None = None  # Once that is known.
        self._repeats_done = 0
        # Whether a worker that has closed has committed what the repeated iteration did again.
        self._is_overtaken = False
        if self._saved is not None:
            self.state.restore_extra_state(self._saved)

    # Before the first step.

    @property
    def behind(self) -> int:
        """How many committed steps the loop has yet to repeat."""
        if self._saved is None:
            return 0
        self._plan()
        if not self._stopped_in_step or not (self._may_repeat or self._went_back):
            return 0
        return 1 if self._repeats_left is None or self._steps_per_push > 1 else self._repeats_left

    def note_position_read(self) -> None:
        """The script has read `global_step`, which it does at the top of its loop."""
        if self._asked_at is None and not self._repeats_done:
            self._asked_at = self._place.now()
        if not self._is_past_top:
            self._note_loop_top()

    def note_zero_grad(self) -> None:
        """This is the top of a loop that does not read `global_step`."""
        if not self._is_past_top and self._asked_at is None:
            self._note_loop_top()
        self._is_past_top = True

    def note_own_checkpoint(self) -> None:
        """The script has restored this very step by itself, and so knows where it is."""
        self._may_repeat = False

    def track(self, objects: Mapping[str, Any]) -> None:
        states = {name: check_trackable(name, value) for name, value in objects.items()}
        self._borrow_later_record()
        state, saved = self.state, self._saved
        state.track(objects, saved)
        if not self.is_starting:
            return
        if self._has_tracked:
            state.options.ignore_changes()  # A scheduler that was made since has changed them.
        else:
            state.options.note_script()
            state.seeds = self._seeds() | state.seeds
        self._has_tracked, self._has_noted_script = True, self._is_past_top
        if saved is not None:
            states |= self._restore_tracked(objects, saved)
        elif self._seat.model.cursor not in (None, b"", CURSOR):
            raise stepwell.InvalidArgument("this worker's cursor cannot be loaded safely")
        else:
            self._warn_of_fresh(objects)
        self._seeds_when_tracked = self._seeds()
        if state.sources():
            others = {n: state_of(v) for n, v in state.tracker.named.items() if n not in states}
            self._previous = state.small_states(states | others)

    def _note_script(self) -> None:
        if not self._has_noted_script:
            self._has_noted_script = True
            for name in self.state.note_script():
                self._restored[name] = _codec.fingerprint(state_of(self.state.tracker.named[name]))

    def _note_loop_top(self) -> None:
        self._note_script()
        if self._has_tracked:
            return
        # Restoring a generator any earlier would change what the script draws as it sets up, such
        # as its data. A seeded script has come to the top of its loop when it has drawn the same.
        earlier = self._saved.loop.seeds if self._saved else {}
        for name, seed in self._seeds().items():
            if self._saved is not None and seed == earlier.get(name):
                self.state.restore_generators({name: self._saved.read(_saved.GENERATOR + name)})
                self._reseeded.add(name)
            elif name in self._reseeded:
                continue
            self.state.seeds[name] = seed

    def _seeds(self) -> dict[str, str]:
        return {name: _codec.fingerprint(each) for name, each in self.state.generators().items()}

    def is_where_tracked(self) -> bool:
        """Whether the loop has drawn no batch since `track`, as far as can be told."""
        return not self.state.sources() and self._seeds() == self._seeds_when_tracked

    def _restore_tracked(self, objects: Mapping[str, Any], saved: Saved) -> dict[str, Any]:
        """Returns the states that it gave them."""
        state = self.state
        for name in objects:
            if not state.was_saved(name, saved):
                warnings.warn(f"{name!r} was not tracked before, so it starts afresh", stacklevel=4)
        states = {n: state.saved_state(n, saved) for n in objects if state.was_saved(n, saved)}
        generators = saved.generators()
        # A loop that draws its batches from a tracked object repeats one only if that goes back.
        if self._stopped_in_step and (packed := saved.read(_saved.PREVIOUS)):
            previous = _codec.unpack(np.frombuffer(packed, np.uint8))
            before = {n: each for n, each in previous["objects"].items() if n in states}
            sources = before.keys() & state.sources()
            self._went_back |= self._may_repeat and any(
                _codec.fingerprint(before[name]) != _codec.fingerprint(states[name])
                for name in sources
            )
            if self._went_back:
                states, generators = states | before, previous["generators"]
        for name, each in states.items():
            load_state(objects[name], each)
            # Asking a loader for its state would start an epoch before the script has set that up.
            self._restored[name] = _codec.fingerprint(
                each if name in state.sources() else state_of(objects[name])
            )
            if (scheduler := scheduler_in(objects[name])) is None:
                continue
            state.note_restored(name)
            if self._stopped_in_step:
                self._stop_watching.append(
                    _companions.watch_position(scheduler, self._note_epoch_read)
                )
        if state.schedulers():
            state.restore_options(saved)
        state.restore_generators(generators)
        return states

    def _note_epoch_read(self) -> None:
        self._asked_scheduler = True
        self._asked_at = self._asked_at or self._place.now()

    def _warn_of_fresh(self, objects: Mapping[str, Any]) -> None:
        step = self._seat.model.global_step
        if step > 0 and any(scheduler_in(value) for value in objects.values()):
            warnings.warn(
                f"this worker has committed no state, so its scheduler starts afresh at step "
                f"{step}; keep workers' names, or run the schedule with schedule=",
                stacklevel=4,
            )

    # At a step.

    def repeats(self, optimizer: object, scaled: bool) -> bool:
        """Whether this step has been committed already, and so must not be pushed."""
        if not self.is_starting:
            self.state.find_companions(optimizer, None, scaled)
            return False
        self._is_past_top = True
        while self._stop_watching:
            self._stop_watching.pop()()
        for each in (self, *self._neighbours()):
            each._borrow_later_record()
        found = self.state.find_companions(optimizer, self._saved, scaled)
        self._note_script()
        if (saved := self._saved) is None:
            if self._position == 0 and self._may_repeat:
                self._warn_of_fresh({name: self.state.tracker.objects()[name] for name in found})
            self.is_starting = False
            return False
        if self._went_back and self._advanced(self.state.sources()):
            self._asked_at, self._may_repeat = self._asked_at or self._place.now(), True
        self._plan()
        if self._repeats_left is None and self._awaits_driver():
            self._hold(saved)
        elif not self._repeats_left:
            self._go_on(saved)
            return False
        elif self._repeats_left > 1:
            self._repeats_left -= 1
            self._hold(saved)
        else:
            self._repeat(saved)
        self._repeats_done += 1
        return True

    @property
    def _stopped_in_step(self) -> bool:
        return self._saved is not None and self._saved.loop.in_step

    def _neighbours(self) -> list["Resume"]:
        """The other optimizers of this loop. One that had its last step before this one was made
        belongs to an earlier loop."""
        return [
            other
            for other in self._place.others()
            if other._seat.is_beside(self._seat)
            and (not other._stepped_at or other._stepped_at > self._wrapped_at)
        ]

    def _askers(self) -> list["Resume"]:
        """Those that the script has asked for its position, the first first."""
        known = self._saved.loop.positions if self._saved else {}
        related = [self, *(other for other in self._neighbours() if other._seat.name in known)]
        asked = [each for each in related if each._asked_at is not None and each._may_repeat]
        return sorted(asked, key=lambda each: each._asked_at or 0)

    def _plan(self) -> None:
        """Works out how many steps to repeat, if that can be known yet.

        The *driver* is the optimizer whose position the loop goes by. It repeats its last step,
        and each of the others repeats the steps that it took after that one.
        """
        self._borrow_later_record()
        if self._saved is None or not self._saved.loop.in_step or self._repeats_left is not None:
            return
        loop = self._saved.loop
        for driver in self._askers():
            if driver is self:
                exact = self._asked_scheduler and not self._went_back
                self._repeats_left = 1 if exact else self._steps_per_push
                return
            if self._comes_before(driver):
                return
            name = driver._seat.name
            if not driver._stopped_in_step and loop.positions[name] == driver._first_position:
                self._repeats_left = loop.since.get(name, 0)
                return

    def _comes_before(self, driver: "Resume") -> bool:
        """Whether the iteration that `driver` has yet to repeat has another step of this one."""
        if driver._saved is None or not driver._stopped_in_step:
            return False
        steps = driver._saved.loop_of_neighbour(self._seat.name).since.get(driver._seat.name, 0)
        return self._repeats_done < steps

    def _awaits_driver(self) -> bool:
        return any(self._comes_before(driver) for driver in self._askers() if driver is not self)

    def _hold(self, saved: Saved) -> None:
        """Keeps schedulers from running past their ends in iterations that are thrown away."""
        self.state.restore_objects(self.state.schedulers(), saved)

    def _repeat(self, saved: Saved) -> None:
        self.state.check_is_whole(saved.loop)
        advanced = self._advanced(self.state.sources()) if self._went_back else []
        self._put_back(saved, but_for=advanced)
        for other in self._neighbours():
            if saved.loop.positions.get(other._seat.name) == other._position:
                if (theirs := saved.of_neighbour(other._seat.name)) is not None:
                    other._find_and_put_back(theirs)
                other.state.since[self._seat.name] = 0
        self.state.restore_generators(saved.generators())
        self.state.report_overflow(saved.loop.overflowed or self._seat.model._seat.outcome.vetoed)
        self._stepped_at = self._place.now()

    def _find_and_put_back(self, saved: Saved) -> None:
        while self._stop_watching:
            self._stop_watching.pop()()
        self.state.find_companions(None, saved, scaled=False)
        self._put_back(saved, but_for=[])

    def _put_back(self, saved: Saved, but_for: list[str]) -> None:
        """`but_for` are loaders in mid-epoch, which have come to the right place by themselves."""
        state = self.state
        self._seat.reload()
        self._is_overtaken = saved.loop.revision not in (None, self._seat.revision)
        state.restore_objects([n for n in state.tracker.objects() if n not in but_for], saved)
        state.restore_options(saved)
        state.restore_unpushed(saved)
        state.restore_counts(saved.loop)
        if state.sources():
            self._previous = state.small_states(
                {
                    n: state.saved_state(n, saved)
                    for n in state.tracker.named
                    if state.was_saved(n, saved)
                }
            )
        self._saved, self.is_starting = None, False

    def _advanced(self, names: list[str]) -> list[str]:
        """Those of the objects that the script has changed since `track` restored them."""
        objects = self.state.tracker.objects()
        restored = (name for name in names if name in self._restored)
        return [
            n for n in restored if _codec.fingerprint(state_of(objects[n])) != self._restored[n]
        ]

    def _go_on(self, saved: Saved) -> None:
        """Resumes with a new step."""
        state, tracker = self.state, self.state.tracker
        objects = {n: v for n, v in tracker.objects().items() if state.was_saved(n, saved)}
        found = [n for n in objects if n not in tracker.named and n not in tracker.positioned]
        idle = self._restored.keys() - self._advanced(list(self._restored))
        missed = self._missed_updates(saved, [*idle, *found]) if saved.loop.in_step else []
        state.restore_objects([*found, *(idle if self._went_back else ())], saved)
        if set(found) & set(state.schedulers()):
            state.restore_options(saved)
        for name in missed:
            objects[name].step()
        state.restless = None if saved.loop.restless is None else set(saved.loop.restless)
        self._saved, self.is_starting = None, False

    def _missed_updates(self, saved: Saved, unchanged: list[str]) -> list[str]:
        """The schedulers that `every_step` says to step. Raises if anything else is left undone."""
        objects, restless = self.state.tracker.objects(), saved.loop.restless
        schedulers = set(self.state.schedulers())
        if self.every_step is not None:
            due = (
                [n for n in objects if n in unchanged and n in schedulers]
                if self.every_step
                else []
            )
            unchanged = [name for name in unchanged if name not in schedulers]
        else:
            due = []
        lost = [
            repr(name)
            for name in unchanged
            if (name in schedulers if restless is None else name in restless)
            and (name in schedulers or name in self.state.tracker.named)
            and not isinstance(objects[name], torch.optim.Optimizer)
        ]
        if saved.loop.edited and self._may_repeat:
            lost.append("the weights")
        if lost:
            raise stepwell.InvalidArgument(
                f"the run that is being resumed stopped before the code after step() had changed "
                f"{' and '.join(lost)}, and this loop does not go back to run that code; start it "
                "from optimizer.global_step, as in `while optimizer.global_step < steps`"
            )
        return due

    def _borrow_later_record(self) -> None:
        """A neighbour that has closed knows how this optimizer stood at the end of the loop."""
        for other in self._neighbours() if self._stopped_in_step else ():
            theirs = other._saved
            if theirs is None or theirs.loop.in_step:
                continue
            if theirs.loop.positions.get(self._seat.name) == self._position and (
                mine := theirs.of_neighbour(self._seat.name)
            ):
                self._saved = mine
                self.state.restore_unpushed(mine)
                self.state.restore_objects(list(self._restored), mine)
                return

    # Committing.

    def add_record(self, parcel: Parcel, in_step: bool, overflowed: bool = False) -> Commit:
        """Has `parcel` carry the loop's state. Give `committed` the result if it counts."""
        if self._is_overtaken and in_step and parcel.edited and self._seat.awaits_peers:
            raise stepwell.InvalidArgument(
                "a worker that has closed had already committed the edits that follow the last "
                "step, so this one has made them twice; call pull() before the next forward pass"
            )
        state, neighbours = self.state, self._neighbours()
        sections = state.sections()
        states = {
            n.removeprefix(_saved.OBJECT): s
            for n, s in sections.items()
            if n.startswith(_saved.OBJECT)
        }
        previous = state.small_states(states) if sections and state.sources() else None
        plain = {_saved.GENERATOR + name: each for name, each in state.generators().items()}
        if self._previous and in_step:
            plain[_saved.PREVIOUS] = self._previous
        for other in neighbours:
            sections |= other._as_neighbour(in_step)
        draft = self._record.draft(sections)

        restless = state.restless
        if in_step and self._position > 0:
            changed = {name for name in states if _saved.OBJECT + name in draft.changed}
            restless = changed if restless is None else restless & changed
        names = [other._seat.name for other in neighbours]
        plain[_saved.LOOP] = state.loop(
            in_step=in_step,
            overflowed=overflowed,
            revision=self._seat.revision + bool(parcel.request.push.amendments),
            edited=parcel.edited and self._position > 0,
            restless=None if restless is None else sorted(restless),
            positions={other._seat.name: other._position for other in neighbours},
            since={name: state.since.get(name, 0) + 1 for name in names} if in_step else {},
        )
        parcel.request.push.cursor = CURSOR
        parcel.attachments += self._record.complete(draft, plain)
        return Commit(draft, restless, previous, in_step)

    def committed(self, commit: Commit, step: int) -> None:
        self._record.commit(commit.draft)
        self._previous = commit.previous
        if not commit.in_step:
            return
        self.state.restless, self._is_overtaken = commit.restless, False
        self._position, self._stepped_at = step, self._place.now()
        for other in self._neighbours():
            self.state.since[other._seat.name] = self.state.since.get(other._seat.name, 0) + 1
            other.state.since[self._seat.name] = 0

    def commit_between_steps(self, local: Collection[int] = ()) -> None:
        """Commits the module and the loop as they stand, with nothing left to repeat.

        `local` is as for `Seat.pack`.
        """
        for each in (self, *self._neighbours()):
            each._borrow_later_record()
        if self._is_overtaken and self._seat.awaits_peers:
            self._seat.reload()
        if self.is_starting and self._saved is not None:
            self._restore_companions(self._saved)
        self._seat.mirror.refresh()
        parcel = self._seat.pack(local=local, whole=True)
        parcel.request.push.skip = parcel.request.push.between_steps = True
        # A run that has taken no step knows no more than its record does.
        commit = None if self.is_starting else self.add_record(parcel, in_step=False)
        if commit or parcel.changes:
            reply = self._seat.push_and_absorb(parcel)
        if commit:
            self.committed(commit, reply.global_step)

    def _restore_companions(self, saved: Saved) -> None:
        """For a run that has nothing left to do, and so no step that would have found them."""
        with contextlib.suppress(stepwell.InvalidArgument):  # A new schedule has steered nothing.
            if found := self.state.find_companions(None, saved, scaled=False):
                self.state.restore_objects(found, saved)
            self.state.restore_options(saved)

    def leave(self) -> None:
        """The optimizer has closed."""
        while self._stop_watching:
            self._stop_watching.pop()()
        self._saved, self.is_starting = None, False
        self._place.leave()

    def has_neighbours(self) -> bool:
        return bool(self._neighbours())

    def _as_neighbour(self, in_step: bool) -> dict[str, Any]:
        """This optimizer's part of another's record. A kill may come between their steps."""
        if self._saved is not None:
            return {}
        with contextlib.suppress(stepwell.InvalidArgument):  # Its own step will raise that.
            sections = self.state.sections_as_neighbour()
            sections[_saved.LOOP] = self.state.loop(in_step=in_step)
            prefix = f"{_saved.NEIGHBOUR}{self._seat.name}/"
            return {prefix + name: section for name, section in sections.items()}
        return {}
