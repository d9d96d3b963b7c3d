"""All that a training loop holds beside its model: how it is committed, and how it is put back."""

import copy
import sys
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import torch
from torch import nn

import stepwell
from stepwell.torch import _codec, _companions, _generators, _group_options, _saved
from stepwell.torch._group_options import GroupOptions
from stepwell.torch._saved import Loop, Saved
from stepwell.torch._seat import Seat
from stepwell.torch._tracking import Tracker, is_source, load_state, scheduler_in, state_of

_MOST_PREVIOUS_BYTES = 1 << 20  # The largest object whose state is also kept as of the step before.


class Unpushed(Protocol):
    """The gradients of an optimizer that has yet to step on them."""

    def unpushed(self) -> dict[str, Any]: ...
    def put(self, gradients: Mapping[str, Any]) -> None: ...


class LoopState:
    """One wrapped optimizer's tracked objects, its groups' options, and the generators."""

    def __init__(
        self,
        seat: Seat,
        optimizer: torch.optim.Optimizer,
        gradients: Unpushed | None,
        saved: Saved | None,
    ) -> None:
        self.saved = saved  #: What an earlier run committed, until it has been put back.
        self.previous: bytes | None = None  #: The `small_states` of the last commit.
        self._seat = seat
        self._groups = optimizer.param_groups
        self._identity = id(optimizer)
        self._gradients = gradients
        self.tracker = Tracker()
        self.options = GroupOptions(self._groups)
        self.restless: set[str] | None = None  #: These four attributes are explained in `Loop`.
        self.edits_first = saved is not None and saved.loop.edits_first
        self.seeds: dict[str, str] = {}
        self.since: dict[str, int] = {}
        #: Whether the module is in DistributedDataParallel, which has averaged its gradients.
        self.is_in_ddp = False
        self._former_names: dict[str, str] = {}
        # For each scheduler: a digest of each attribute as it was restored, and those that the
        # script has then set, as it does to lower the rate after a divergence.
        self._as_restored: dict[str, dict[str, str]] = {}
        self._overridden: dict[str, dict[str, Any]] = {}
        self._most_references = 0
        self._devices: tuple[object, list[torch.device]] = (None, [])
        if saved is not None:
            self._restore_extra_state(saved)

    def track(self, objects: Mapping[str, Any]) -> None:
        origins = self.saved.loop.origins if self.saved else {}
        self._former_names |= self.tracker.add_named(objects, origins)

    def find_companions(self, optimizer: object, saved: Saved | None, scaled: bool) -> list[str]:
        """Adds the objects that the script has not tracked, and returns the names of new ones.

        A search takes milliseconds, so it is repeated only on a sign of something new.

        Args:
            optimizer: The wrapped optimizer if it is in the middle of a step, or else None.
            saved: Gives the objects the names that they had in an earlier run.
            scaled: Whether to expect a scaler.
        """
        references = 1 if optimizer is None else sys.getrefcount(optimizer)
        tracker = self.tracker
        lacks_scaler = scaled and self.scaler() is None
        if references <= self._most_references and not lacks_scaler and not tracker.has_lost_any():
            return []
        self._most_references = max(self._most_references, references)
        strays = {id(member.value) for member in self._seat.strays()}
        guesses = optimizer is None and scaled
        found = _companions.find(self._groups, None if guesses else self._identity, strays)
        claims = tracker.add_found(found, saved.loop.origins if saved else {})
        self._former_names |= claims
        if not self.is_in_ddp and _companions.is_in_ddp(self._seat.mirror.survey.module):
            self.note_ddp(stacklevel=7)
        return list(claims)

    def note_ddp(self, stacklevel: int) -> None:
        self.is_in_ddp = True
        warnings.warn(
            "the module is still wrapped in DistributedDataParallel, which averages the "
            "gradients a second time and stops when any worker does; RemoteOptimizer replaces it",
            stacklevel=stacklevel,
        )

    def scaler(self) -> torch.amp.GradScaler | None:
        """The GradScaler that is in the middle of this optimizer's step, if there is one."""
        scalers = (
            s for s in self.tracker.objects().values() if isinstance(s, torch.amp.GradScaler)
        )
        return next((s for s in scalers if self._identity in s._per_optimizer_states), None)

    def report_overflow(self, overflowed: bool) -> None:
        """Has the scaler's `update()` go by the round, and not by this worker's own gradients."""
        if scaler := self.scaler():
            _companions.report_overflow(scaler, self._identity, overflowed)

    def sources(self) -> list[str]:
        return [name for name, value in self.tracker.named.items() if is_source(value)]

    def schedulers(self) -> list[str]:
        return [name for name, value in self.tracker.objects().items() if scheduler_in(value)]

    # Committing.

    def generators(self) -> dict[str, Any]:
        return _generators.capture(self._accelerators())

    def loop(self, **others: Any) -> dict[str, Any]:
        """The fields of a `Loop`, given the `others`."""
        objects = self.tracker.objects()
        return {
            "options": _group_options.read(self._groups),
            "asked": self.options.asked,
            "origins": {n: origin for n, origin in self.tracker.origins.items() if n in objects},
            "restless": None if self.restless is None else sorted(self.restless),
            "seeds": dict(self.seeds),
            "parameters": self._seat.mirror.stepped_count,
            "edits_first": self.edits_first,
            "since": dict(self.since),
            **others,
        }

    def sections(self) -> dict[str, Any]:
        """The sections of a record that hold the tracked objects. They are not copies."""
        objects = self.tracker.objects()
        sections = {_saved.OBJECT + name: state_of(value) for name, value in objects.items()}
        if extra_state := self._seat.mirror.own_extra_state():
            sections[_saved.EXTRA_STATE] = extra_state
        # Another optimizer may step on these afterwards, and they cannot be computed again.
        if objects and (strays := self._locally_stepped()):
            sections[_saved.GRADIENTS] = {"strays": {name: p.grad for name, p in strays.items()}}
        return sections

    def sections_as_neighbour(self) -> dict[str, Any]:
        """As `sections`, with what this optimizer has yet to push, for a neighbour's record."""
        sections = self.sections() | {_saved.UNSENT: self._seat.mirror.unsent()}
        if self._gradients is not None:
            sections.setdefault(_saved.GRADIENTS, {})["own"] = self._gradients.unpushed()
        return sections

    def small_states(self, states: Mapping[str, Any]) -> bytes:
        """A copy of the generators, and of those of the objects' `states` that are small."""
        sources = self.sources()
        small = {
            name: state
            for name, state in states.items()
            if name in sources
            or sum(t.nbytes for t in _codec.encode(state)[1]) <= _MOST_PREVIOUS_BYTES
        }
        return _codec.pack({"objects": small, "generators": self.generators()}).tobytes()

    # Restoring.

    def was_saved(self, name: str, saved: Saved) -> bool:
        return _saved.OBJECT + self._former_names.get(name, name) in saved

    def saved_state(self, name: str, saved: Saved) -> Any:
        return saved.read(_saved.OBJECT + self._former_names.get(name, name))

    def restore_objects(self, names: Collection[str], saved: Saved) -> None:
        objects = self.tracker.objects()
        for name in names:
            if name in objects and self.was_saved(name, saved):
                state = self.saved_state(name, saved)
                overridden = copy.deepcopy(self._overridden.get(name))
                load_state(objects[name], state | overridden if overridden else state)

    def note_restored(self, name: str) -> None:
        """Call it when `track` has given a scheduler its state."""
        state = state_of(self.tracker.named[name])
        self._as_restored[name] = {key: _codec.fingerprint(item) for key, item in state.items()}

    def note_script(self) -> list[str]:
        """Notes the options and scheduler state that the script has set, which restoring keeps.

        Returns the names of the schedulers that the script has changed.
        """
        self.options.note_script()
        for name, before in self._as_restored.items():
            state = state_of(self.tracker.named[name])
            changed = {k: v for k, v in state.items() if _codec.fingerprint(v) != before.get(k)}
            if changed and "_last_lr" not in changed and "last_epoch" not in changed:
                self._overridden[name] = copy.deepcopy(changed)
        self._as_restored = {}
        return list(self._overridden)

    def restore_options(self, saved: Saved) -> None:
        self.options.restore(saved.loop.options, saved.loop.asked)

    def restore_generators(self, states: Mapping[str, Any]) -> None:
        _generators.restore(states, self._accelerators())

    def _restore_extra_state(self, saved: Saved) -> None:
        self._seat.mirror.put(saved.read(_saved.EXTRA_STATE, {}))

    def restore_unpushed(self, saved: Saved) -> None:
        self._restore_extra_state(saved)
        self._seat.mirror.put(saved.read(_saved.UNSENT, {}))
        gradients = saved.read(_saved.GRADIENTS, {})
        if self._gradients is not None and "own" in gradients:
            self._gradients.put(gradients["own"])
        strays = self._locally_stepped()
        for name, grad in gradients.get("strays", {}).items():
            if name in strays:
                strays[name].grad = None if grad is None else grad.to(strays[name].device)

    def restore_counts(self, loop: Loop) -> None:
        self.restless = None if loop.restless is None else set(loop.restless)
        self.since = dict(loop.since)

    def check_is_whole(self, loop: Loop) -> None:
        if len(self._groups) < len(loop.options):
            raise stepwell.InvalidArgument(
                "the run that is being resumed had added a parameter group that the optimizer now "
                "lacks; add it whenever global_step is past that step, and not only at that step"
            )
        if self._seat.mirror.stepped_count < loop.parameters:
            raise stepwell.InvalidArgument(
                "the run that is being resumed trained parameters that the module now lacks; add, "
                "prune or reparametrize its layers as that run did, before the loop"
            )

    def _locally_stepped(self) -> dict[str, nn.Parameter]:
        objects = self.tracker.objects().values()
        local = (each for each in objects if isinstance(each, torch.optim.Optimizer))
        stepped = {id(p) for each in local for group in each.param_groups for p in group["params"]}
        return (
            {m.name: m.value for m in self._seat.strays() if id(m.value) in stepped}
            if stepped
            else {}
        )

    def _accelerators(self) -> list[torch.device]:
        survey = self._seat.mirror.survey
        if self._devices[0] is not survey:
            self._devices = survey, _generators.accelerators(m.value for m in survey.live)
        return self._devices[1]
