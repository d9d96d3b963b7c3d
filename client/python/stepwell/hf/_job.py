"""A worker's part in a job, for a loop that steps Accelerate's optimizers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

import stepwell
from stepwell.hf._clipping import ClippingOptimizer, PendingNorm, settle
from stepwell.hf._place import Mark, Place
from stepwell.torch import _generators

# The options of `Client.open` that the framework's settings decide.
_DECIDED = {"mode", "worker", "clip", "schedule"}
_TRACKED_AS = "(stepwell.hf)"


def check_options(address: str | None, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns all the options for `RemoteOptimizer`."""
    if decided := _DECIDED.intersection(options or ()):
        raise stepwell.InvalidArgument(
            f"options cannot have {min(decided)!r}, as the framework's own settings decide it"
        )
    return {"address": address, **(options or {})}


class Job:
    """Steps all the optimizers at once, and commits the loop's places in its data with each step.

    A job that has taken steps always resumes by repeating the last of them, even if it had ended.
    So workers stay in line with each other if only some of them had come to `close`.
    """

    def __init__(
        self,
        accelerator: Any,
        module: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        places: list[Place],
        name: str,
        options: Mapping[str, Any],
    ) -> None:
        """Opens the model. Call `aim` for each place that is added to `places` later."""
        self._workers, self._places = accelerator.num_processes, places
        self.remote = ClippingOptimizer(
            module,
            optimizers,
            name,
            mode=stepwell.Sync(self._workers),
            worker=accelerator.process_index,
            clip=None,
            **options,
        )
        self.remote._resume.always_repeats = True
        self._scaled = AcceleratedOptimizer(self.remote, False, accelerator.scaler)
        self.optimizers = [PreparedOptimizer(each, self, accelerator.scaler) for each in optimizers]
        self._yet_to_step: list[PreparedOptimizer] = []
        self.before_step: Callable[[], None] = lambda: None
        #: The norms that clip_grad_norm_() has returned in this step.
        self.norms: list[torch.Tensor] = []
        self.notes: dict[str, Any] = {}  #: Whatever else the loop commits.
        self._committed: dict[str, Any] = {}
        self._targets: list[Mark] = []

        self._taken = self.remote._seat.model.global_step  # The steps that earlier runs took.
        self.steps = max(self._taken - 1, 0)  #: How many steps the loop has been through.
        self.track(**{_TRACKED_AS: self})
        self._check_can_resume(name)
        self.notes = self._committed.get("notes", {})
        self._targets = [Mark(**each) for each in self._committed.get("places", ())]
        for at in range(len(places)):
            self.aim(at)
        # No step may be taken until all have seen the same one.
        accelerator.wait_for_everyone()

    @property
    def is_resuming(self) -> bool:
        """Whether the loop has yet to repeat the last step of an earlier run."""
        return self.steps < self._taken

    @property
    def has_just_resumed(self) -> bool:
        """Whether the loop's last step was the repeated one, so what follows may have run."""
        return self.steps == self._taken > 0

    @property
    def is_replaying(self) -> bool:
        """Whether the loop is going through steps before the one to repeat. They do nothing."""
        return self.steps < self._taken - 1

    def track(self, **objects: Any) -> None:
        """As `RemoteOptimizer.track`, but leaves the global generators for `Place` to restore."""
        with _generators.preserved(_generators.accelerators(())):
            self.remote.track(**objects)
            self.remote._resume.prologue.note_led_by_framework()

    def aim(self, at: int) -> None:
        """Tells the place at index `at` where its loader stood in the earlier run."""
        if self.is_resuming and at < len(self._targets):
            self._places[at].target = self._targets[at]

    def can_clip(self, params: Iterable[torch.Tensor]) -> bool:
        """Whether `params` have all of this step's gradients, and no limit has been set yet."""
        own = (param for group in self.remote.param_groups for param in group["params"])
        return self.remote.clip is None and _with_gradients(own) == _with_gradients(params)

    def check_between_steps(self) -> None:
        if self._yet_to_step:
            raise stepwell.InvalidArgument(
                "the prepared optimizers take each step together, so call step() on all of them "
                "in a row; for optimizers that take turns, as in a GAN, wrap each in a "
                "stepwell.torch.RemoteOptimizer"
            )

    def step(self, caller: "PreparedOptimizer", closure: Callable[[], Any] | None) -> None:
        """The first of the optimizers to call this takes the step for all."""
        if caller in self._yet_to_step:
            self._yet_to_step.remove(caller)
            return
        self.check_between_steps()
        self.before_step()
        if self.is_replaying:
            for optimizer in self.optimizers:  # Or their schedulers would warn.
                optimizer.optimizer._opt_called = True
        else:
            self._take_step(closure)
        for place in self._places:
            place.note_step()
        self.steps += 1
        self._yet_to_step = [each for each in self.optimizers if each is not caller]

    def state_dict(self) -> dict[str, Any]:
        marks = (place.mark() for place in self._places)
        return {
            "workers": self._workers,
            "places": [{f.name: getattr(mark, f.name) for f in fields(mark)} for mark in marks],
            "norms": [None if isinstance(n, PendingNorm) else float(n) for n in self.norms],
            "notes": self.notes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._committed = state

    def _take_step(self, closure: Callable[[], Any] | None) -> None:
        if self.is_resuming:
            for place in self._places:
                place.arrive()
        self._scaled.step(closure)
        # A step that is repeated has computed its own norms from the newer weights.
        committed = dict(enumerate(self._committed["norms"])) if self.is_resuming else {}
        for at, norm in enumerate(self.norms):
            if isinstance(norm, PendingNorm) and self.remote.last_reply:
                settle(norm, self.remote.last_reply.grad_norm)
            elif at in committed:
                settle(norm, committed[at])
        self.remote.clip, self.norms = None, []

    def _check_can_resume(self, name: str) -> None:
        if self._taken and self._committed.get("workers") != self._workers:
            raise stepwell.InvalidArgument(
                f'model "{name}" is at step {self._taken}, but was not trained by a stepwell.hf '
                f"job with {self._workers} workers, so the place in the data is unknown; resume it "
                "as it was started, or give this job a new name"
            )


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """What `prepare` returns for an optimizer."""

    _is_accelerate_prepared = True

    def __init__(self, optimizer: torch.optim.Optimizer, job: Job, scaler: Any) -> None:
        super().__init__(optimizer, device_placement=False, scaler=scaler)
        self._job = job

    @property
    def state(self) -> Any:
        return self._job.remote.state

    @property
    def step_was_skipped(self) -> bool:
        """Whether any worker's loss scale overflowed, so that all hold their schedulers back."""
        reply = self._job.remote.last_reply
        return reply is not None and reply.vetoed

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self._job.step(self, closure)

    def state_dict(self) -> dict[str, Any]:
        return self._job.remote.state_dicts()[self._job.optimizers.index(self)]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._job.remote.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        owner = {"optimizer": self.optimizer} if len(self._job.optimizers) > 1 else {}
        self._job.remote.add_param_group(param_group | owner)


def _with_gradients(params: Iterable[torch.Tensor]) -> set[int]:
    return {id(param) for param in params if param.grad is not None}
