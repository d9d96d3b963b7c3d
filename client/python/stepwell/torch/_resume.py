"""Resumes a training loop exactly where it stopped.

A worker's state commits inside `step()`, and the script goes on to step its schedulers, update its
averages and clamp its weights. Nothing here knows what it does there. Instead, a loop that stopped
in between *repeats* its last iteration: `global_step` reads one less, the repeated `step()` pushes
nothing and puts everything back as it was committed, and the script's own code does the rest.

A *neighbour* is another wrapped optimizer of the same loop. A *companion* is a scheduler, scaler or
local optimizer that the script has not tracked, and that is found.

Only a loop that asks where it is can be made to repeat an iteration. One that counts for itself
goes on with a new step, or gets an error if that would lose what it does after `step()`.
"""

import contextlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import stepwell
from stepwell.torch import _codec, _last_step, _saved, _stock_trainer
from stepwell.torch._draws import Draws
from stepwell.torch._loop_state import LoopState, Unpushed
from stepwell.torch._neighbours import Roll
from stepwell.torch._parcel import Parcel
from stepwell.torch._passes import Passes
from stepwell.torch._prologue import Prologue
from stepwell.torch._record import CURSOR, Draft, Record
from stepwell.torch._saved import Saved
from stepwell.torch._seat import Seat
from stepwell.torch._tracking import check_trackable, may_hold_a_count

_loops: "Roll[Resume]" = Roll()


@dataclass(frozen=True, slots=True)
class Commit:
    """What becomes true once a push has counted."""

    draft: Draft
    restless: set[str] | None
    previous: bytes | None
    generators: dict[str, Any]
    in_step: bool


class Resume:
    """For one wrapped optimizer. Those of one thread are neighbours, and resume together."""

    def __init__(
        self,
        seat: Seat,
        optimizer: torch.optim.Optimizer,
        gradients: Unpushed | None = None,
        steps_per_push: int = 1,
        record: Record | None = None,
    ) -> None:
        self._seat = seat
        self._record = record or Record(seat.model)
        self.state = LoopState(seat, optimizer, gradients, _saved.load(seat.model, self._record))
        self._steps_per_push = steps_per_push
        self._position = seat.model._seat.outcome.step  # The step of the worker's last push.
        self._first_position = self._position
        self._place = _loops.join(seat.key, self)
        self._wrapped_at, self._first_step_at, self._stepped_at = self._place.now(), 0, 0
        self._draws = Draws(self.state)
        self.prologue = Prologue(seat, self.state, self._draws, self._place.now)
        #: Whether the script has yet to call `step()` for real.
        self.is_starting = True
        self.every_step: bool | None = None  #: As given to `track`.
        self._always_repeats = False
        self.passes = Passes()
        if isinstance(seat.model.mode, stepwell.Sync):
            self.passes.start()
        self._repeats_left: int | None = None  # None until `_plan` has worked it out.
        self._repeats_done = 0

    @property
    def always_repeats(self) -> bool:
        """Whether even a loop that has closed repeats its last step, when it is started again.

        An adapter sets it, and then also finds the place in the data.
        """
        return self._always_repeats

    @always_repeats.setter
    def always_repeats(self, value: bool) -> None:
        self._always_repeats = value
        if value:
            self.passes.stop()

    # Before the first step.

    def steps_to_repeat(self) -> int:
        """How many of the committed steps the loop has yet to repeat."""
        if self.state.saved is None:
            return 0
        self._plan()
        if not self._stopped_in_step or not (self.prologue.may_repeat or self.prologue.went_back):
            return 0
        return 1 if self._repeats_left is None or self._steps_per_push > 1 else self._repeats_left

    def check_trainer(self) -> None:
        """Raises if the caller is Transformers' own Trainer, at another step than this worker."""
        if self.state.saved is not None and not self.always_repeats:
            model = self._seat.model
            exactly = isinstance(model.mode, stepwell.Sync) and self._steps_per_push == 1
            _stock_trainer.check_position(model.global_step, exactly)

    def note_zero_grad(self) -> None:
        asked = any(other.prologue.asked_at for other in self._neighbours())
        self.prologue.note_zero_grad(neighbour_was_asked=asked)

    def track(self, objects: Mapping[str, Any]) -> None:
        states = {name: check_trackable(name, value) for name, value in objects.items()}
        self._borrow_later_record()
        self.state.track(objects)
        if self.is_starting:
            self.prologue.track(objects, states)

    # At a step.

    def repeats(self, optimizer: object, scaled: bool) -> bool:
        """Whether this step has been committed already, and so must not be pushed."""
        self.passes.note_step()
        if not self.is_starting:
            self.state.find_companions(optimizer, None, scaled)
            return False
        if not self._first_step_at:
            self.check_trainer()
        self._first_step_at = self._first_step_at or self._place.now()
        self.prologue.end()
        for each in (self, *self._neighbours()):
            each._borrow_later_record()
        found = self.state.find_companions(optimizer, self.state.saved, scaled)
        if (saved := self.state.saved) is None:
            if self._position == 0 and self.prologue.may_repeat:
                self.prologue.warn_of_fresh(self.state.tracker.objects()[name] for name in found)
            self.is_starting = False
            return False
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
        return self.state.saved is not None and self.state.saved.loop.in_step

    def _neighbours(self) -> list["Resume"]:
        """The other optimizers of this loop.

        One that took its last step before this one was made belongs to an earlier loop.
        """
        return [
            other
            for other in self._place.others()
            if other._seat.is_beside(self._seat)
            and (not other._stepped_at or other._stepped_at > self._wrapped_at)
        ]

    def _askers(self) -> list["Resume"]:
        """The optimizers that the script has asked for its position, in the order it asked."""
        known = self.state.saved.loop.positions if self.state.saved else {}
        related = [self, *(other for other in self._neighbours() if other._seat.name in known)]
        asked = [
            each
            for each in related
            if each.prologue.asked_at is not None and each.prologue.may_repeat
        ]
        return sorted(asked, key=lambda each: each.prologue.asked_at or 0)

    def _plan(self) -> None:
        """Works out how many steps to repeat, if that can be known yet.

        The *driver* is the optimizer whose position the loop goes by. It repeats its last step,
        and each of the others repeats the steps that it took after that one.
        """
        self._borrow_later_record()
        if (
            self.state.saved is None
            or not self.state.saved.loop.in_step
            or self._repeats_left is not None
        ):
            return
        loop = self.state.saved.loop
        for driver in self._askers():
            if driver is self:
                exact = self.prologue.asked_scheduler and not self.prologue.went_back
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
        if driver.state.saved is None or not driver._stopped_in_step:
            return False
        steps = driver.state.saved.loop_of_neighbour(self._seat.name).since.get(
            driver._seat.name, 0
        )
        return self._repeats_done < steps

    def _awaits_driver(self) -> bool:
        return any(self._comes_before(driver) for driver in self._askers() if driver is not self)

    def _hold(self, saved: Saved) -> None:
        """Keeps schedulers from running past their ends in iterations that are thrown away."""
        self.state.restore_objects(self.state.schedulers(), saved)

    def _repeat(self, saved: Saved) -> None:
        self.state.check_is_whole(saved.loop)
        self.passes.check(saved.read(_saved.PASSES, b""), repeats=True)
        advanced = self.prologue.advanced(self.state.sources()) if self.prologue.went_back else []
        self._put_back(saved, but_for=advanced)
        for other in self._neighbours():
            if saved.loop.positions.get(other._seat.name) == other._position:
                if (theirs := saved.of_neighbour(other._seat.name)) is not None:
                    other._find_and_put_back(theirs)
                other.state.since[self._seat.name] = 0
        self.state.restore_generators(saved.generators())
        self._note_draws(self._draws.capture())
        self.state.report_overflow(saved.loop.overflowed or self._seat.model._seat.outcome.vetoed)
        self._stepped_at = self._place.now()

    def _note_draws(self, generators: dict[str, Any]) -> None:
        """Marks where the next iteration's draws begin, also for neighbours that step earlier."""
        for each in (self, *self._neighbours()):
            if each._first_step_at <= self._first_step_at:
                each._draws.note_commit(generators)

    def _find_and_put_back(self, saved: Saved) -> None:
        self.prologue.stop_watching()
        self.state.find_companions(None, saved, scaled=False)
        self._put_back(saved, but_for=[])

    def _put_back(self, saved: Saved, but_for: list[str]) -> None:
        """Restores the module and the loop to what `saved` has.

        `but_for` names loaders in mid-epoch, which have come to the right place by themselves.
        """
        state = self.state
        self._seat.reload()
        _last_step.restore(self._seat.mirror, self._seat.model)
        state.restore_objects([n for n in state.tracker.objects() if n not in but_for], saved)
        state.restore_options(saved)
        state.restore_unpushed(saved)
        state.restore_counts(saved.loop)
        if state.sources():
            self.state.previous = state.small_states(
                {
                    n: state.saved_state(n, saved)
                    for n in state.tracker.named
                    if state.was_saved(n, saved)
                }
            )
        self.state.saved, self.is_starting = None, False

    def _go_on(self, saved: Saved) -> None:
        """Resumes with a new step."""
        state, tracker = self.state, self.state.tracker
        objects = {n: v for n, v in tracker.objects().items() if state.was_saved(n, saved)}
        found = [n for n in objects if n not in tracker.named and n not in tracker.positioned]
        idle = self.prologue.restored.keys() - self.prologue.advanced(list(self.prologue.restored))
        missed = self._missed_updates(saved, [*idle, *found]) if saved.loop.in_step else []
        if saved.loop.in_step and self.prologue.may_repeat and self._seat.edited_parameters():
            raise stepwell.InvalidArgument(
                "the script has loaded other weights into a run that stopped without close(), and "
                "whose optimizer state the server holds; resuming needs no checkpoint, and to go "
                "back, restore one with client.restore() or `stepwell restore`"
            )
        knows_place = bool(self._askers()) or any(
            may_hold_a_count(value)
            for each in (self, *self._neighbours())
            for value in each.state.tracker.named.values()
        )
        self.passes.check(saved.read(_saved.PASSES, b""), repeats=False, may_start_anew=knows_place)
        state.restore_objects([*found, *(idle if self.prologue.went_back else ())], saved)
        if set(found) & set(state.schedulers()):
            state.restore_options(saved)
        for name in missed:
            objects[name].step()
        state.restless = None if saved.loop.restless is None else set(saved.loop.restless)
        self.state.saved, self.is_starting = None, False

    def _missed_updates(self, saved: Saved, unchanged: list[str]) -> list[str]:
        """Returns the schedulers that `every_step` says to step once on resuming.

        Raises if going on would lose anything else that the loop does after `step()`.
        """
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
        if saved.loop.edited and self.prologue.may_repeat:
            lost.append("the weights")
        if lost:
            raise stepwell.InvalidArgument(
                f"the run that is being resumed stopped before the code after step() had changed "
                f"{' and '.join(lost)}, and this loop does not go back to run that code; start it "
                "from optimizer.global_step, as in `while optimizer.global_step < steps`"
            )
        return due

    def _borrow_later_record(self) -> None:
        """Takes this optimizer's state from a neighbour that has closed, as that is later."""
        for other in self._neighbours() if self._stopped_in_step else ():
            theirs = other.state.saved
            if theirs is None or theirs.loop.in_step:
                continue
            if theirs.loop.positions.get(self._seat.name) == self._position and (
                mine := theirs.of_neighbour(self._seat.name)
            ):
                self.state.saved = mine
                self.state.restore_unpushed(mine)
                self.state.restore_objects(list(self.prologue.restored), mine)
                return

    # Committing.

    def _own_sections(self, in_step: bool) -> dict[str, Any]:
        """Further sections of the record, which a subclass commits and reads back."""
        return {}

    def add_record(self, parcel: Parcel, in_step: bool, **fields: Any) -> Commit:
        """Has `parcel` carry the loop's state, with those `fields` of a `Loop`.

        Give `committed` the result if the push counts.
        """
        state, neighbours = self.state, self._neighbours()
        sections = state.sections() | self._own_sections(in_step)
        states = {
            n.removeprefix(_saved.OBJECT): s
            for n, s in sections.items()
            if n.startswith(_saved.OBJECT)
        }
        previous = state.small_states(states) if sections and state.sources() else None
        generators = self._draws.capture()
        plain = self._draws.sections(generators, in_step)
        if self.state.previous and in_step:
            plain[_saved.PREVIOUS] = self.state.previous
        if in_step and (passes := self.passes.section()):
            plain[_saved.PASSES] = passes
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
            edited=parcel.edited and self._position > 0,
            restless=None if restless is None else sorted(restless),
            positions={other._seat.name: other._position for other in neighbours},
            since={name: state.since.get(name, 0) + 1 for name in names} if in_step else {},
            **fields,
        )
        parcel.request.push.cursor = CURSOR
        parcel.attachments += self._record.complete(draft, plain)
        if in_step:
            parcel.attachments += _last_step.drop(self._seat.mirror)
        return Commit(draft, restless, previous, generators, in_step)

    def committed(self, commit: Commit, step: int) -> None:
        self._record.commit(commit.draft)
        self.state.previous = commit.previous
        self._note_draws(commit.generators)
        if not commit.in_step:
            return
        self.state.restless = commit.restless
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
        seat = self._seat
        edited = seat.edited_parameters()
        edits = _codec.fingerprint(sorted(edited)) if edited else ""
        if self.is_starting and self.state.saved is not None:
            self._end_without_a_step(self.state.saved, edits)
        may_be_repeated = seat.awaits_peers or self.always_repeats
        replaced = _last_step.keep(seat.mirror, seat.model) if may_be_repeated else []
        seat.mirror.refresh()
        parcel = seat.pack(local=local, whole=True)
        if seat.awaits_peers:
            _last_step.await_others(seat.model, parcel.request.push, parcel.attachments)
        parcel.attachments += replaced
        parcel.request.push.skip = parcel.request.push.between_steps = True
        # A run that has taken no step knows no more than its record does.
        keeps_record = self.is_starting or self.always_repeats
        commit = None if keeps_record else self.add_record(parcel, False, closing_edits=edits)
        if commit or parcel.changes:
            reply = seat.push_and_absorb(parcel)
        if commit:
            self.committed(commit, reply.global_step)

    def _end_without_a_step(self, saved: Saved, edits: str) -> None:
        """Prepares to close a resumed run that has taken no step."""
        if self.prologue.asked_at and edits and edits == saved.loop.closing_edits:
            warnings.warn(
                "this job had ended already, and had edited the same parameters as it closed, so "
                "this run's edits are dropped; to make them again, do so in a run that does not "
                "read global_step",
                stacklevel=4,
            )
            self._seat.reload()
        self._seat.load_unfollowed()  # As when the script has made its pruning permanent again.
        with contextlib.suppress(stepwell.InvalidArgument):  # A new schedule has steered nothing.
            if found := self.state.find_companions(None, saved, scaled=True):
                self.state.restore_objects(found, saved)
            self.state.restore_options(saved)

    def leave(self) -> None:
        """The optimizer has closed."""
        self.prologue.end()
        self.passes.stop()
        self.state.saved, self.is_starting = None, False
        self._place.leave()

    def has_neighbours(self) -> bool:
        return bool(self._neighbours())

    def _as_neighbour(self, in_step: bool) -> dict[str, Any]:
        """This optimizer's part of a neighbour's record, for a kill between their steps."""
        if self.state.saved is not None:
            return {}
        with contextlib.suppress(stepwell.InvalidArgument):  # Its own step will raise that.
            sections = self.state.sections_as_neighbour()
            sections[_saved.LOOP] = self.state.loop(in_step=in_step)
            prefix = f"{_saved.NEIGHBOUR}{self._seat.name}/"
            return {prefix + name: section for name, section in sections.items()}
        return {}
