"""Accelerate's Accelerator, for a script with a loop of its own."""

import copy
import functools
import inspect
import itertools
import os
import shutil
import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import accelerate

import stepwell
from stepwell.hf import _refusals
from stepwell.hf._backend import Backend
from stepwell.hf._counters import Counters
from stepwell.hf._job import Job, check_options
from stepwell.hf._place import LeftOut, Place, with_passes
from stepwell.torch._tracking import load_state, state_of

_ENDED_EARLY = (
    "the resumed loop has ended before it came to the job's last step; let it begin at its first "
    "epoch, and not stop early while accelerator.is_catching_up"
)


class Accelerator(Backend):
    """An `accelerate.Accelerator` whose steps the server takes, and whose loop resumes by itself.

    A resumed script runs its loop from the first epoch. The prepared loaders leave out the batches
    that are done, and the last step is repeated without effect. A loop that counts its own steps
    is given those batches instead, with `backward` and `step` doing nothing, unless it starts its
    count from `global_step`.

    Args:
        name: The model's name on the server. If the server has it, the job resumes.
        address: As for `stepwell.connect`.
        options: Further options for `stepwell.torch.RemoteOptimizer`, such as `timeout`, `wire` and
            `run_id`.
    """

    def __init__(
        self,
        *args: Any,
        name: str,
        address: str | None = None,
        options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        options = check_options(address, options)
        stock = inspect.signature(accelerate.Accelerator)
        _refusals.check_arguments(stock.bind(*args, **kwargs).arguments)
        super().__init__(*args, **kwargs)
        self._set_up(name, options)
        self._tracked: dict[str, Any] = {}
        self._scheduler_numbers, self._object_numbers = itertools.count(1), itertools.count(1)
        self._leaves_out: LeftOut = "batches"
        self._has_read_step = False
        self._has_begun = False

    @property
    def global_step(self) -> int:
        """How many steps the loop has been through, those of earlier runs included.

        Start a count of steps from it, before the loop, and a resumed job skips what is done.
        """
        if self.job is None:
            raise stepwell.InvalidArgument("global_step is known once the optimizer is prepared")
        self._has_read_step = True
        return self.job.steps

    @property
    def is_catching_up(self) -> bool:
        """Whether a resumed loop has yet to reach the step at which it stopped.

        Until then the module has the job's latest weights, and not those of the loop's position.
        """
        return self.job is not None and self.job.is_resuming

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return data_loader
        loader = super().prepare_data_loader(data_loader, *args, **kwargs)
        # Accelerate marks only the loaders that it knows, and we return a wrapper. With no mark,
        # preparing that again would divide its data among the workers a second time.
        loader._is_accelerate_prepared = True
        self._places.append(place := Place(loader))
        if self.job:
            self.job.aim(len(self._places) - 1)
        return with_passes(loader, functools.partial(self._iterate, place, loader))

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if prepared is not scheduler:
            self._track(f"scheduler {next(self._scheduler_numbers)}", prepared.scheduler)
        return prepared

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Commits the objects' state with each step, and restores it when a job resumes."""
        super().register_for_checkpointing(*objects)
        for each in objects:
            self._track(f"registered {next(self._object_numbers)}", each)

    def backward(self, loss: Any, **kwargs: Any) -> None:
        self._begin_loop()
        super().backward(loss, **kwargs)

    def log(self, *args: Any, **kwargs: Any) -> None:
        if not self.is_catching_up:
            super().log(*args, **kwargs)

    def save(self, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        """Like the other ways of saving, it writes no file while the loop is catching up.

        The earlier run finished that file before its last step, and had the weights for it.
        """
        if not (self.is_catching_up and isinstance(f, str | os.PathLike)):
            super().save(obj, f, *args, **kwargs)

    def save_model(self, model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        if self.is_catching_up:
            os.makedirs(save_directory, exist_ok=True)  # The script may add files of its own.
        else:
            super().save_model(model, save_directory, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        project = self.project_configuration
        if project.automatic_checkpoint_naming:
            output_dir = Path(self.project_dir, "checkpoints", f"checkpoint_{project.iteration}")
            if self.job and self.job.has_just_resumed:
                # Accelerate would refuse the folder that the earlier run began after this step.
                if self.is_local_main_process:
                    shutil.rmtree(output_dir, ignore_errors=True)
                self.wait_for_everyone()
        elif self.is_catching_up:
            os.makedirs(output_dir, exist_ok=True)
        if not self.is_catching_up:
            return super().save_state(output_dir, *args, **kwargs)
        project.iteration += 1
        return Path(output_dir)

    def load_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise stepwell.InvalidArgument(
            "a job resumes from the server, and needs no load_state(); to start a new job from "
            "saved weights or optimizer state, load them before prepare()"
        )

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.num_processes > 1:
            raise stepwell.InvalidArgument(
                "join_uneven_inputs() needs DistributedDataParallel; leave even_batches on"
            )
        return super().join_uneven_inputs(*args, **kwargs)

    def end_training(self) -> None:
        """Also commits the script's last changes to the weights, and says that it has finished."""
        if self.is_catching_up:
            self._alarm.detach()
            raise stepwell.InvalidArgument(_ENDED_EARLY)
        if self.job:
            self.job.remote.close()
        super().end_training()

    def _note_opened(self, job: Job) -> None:
        self._counters = Counters(job.notes)
        job.before_step = functools.partial(self._note_step, job)
        if job.is_resuming:  # For a script that never calls end_training().
            self._alarm = weakref.finalize(job, warnings.warn, _ENDED_EARLY)
        for name, value in list(self._tracked.items()):
            self._track(name, value)

    def _track(self, name: str, value: Any) -> None:
        self._tracked[name] = value
        if self.job is None:
            return
        # `track` restores the object, but the loop starts over and must find it as it was at first.
        # The repeated step restores it again.
        fresh = copy.deepcopy(state_of(value)) if self.job.is_resuming else None
        self.job.track(**{name: value})
        if fresh is not None:
            load_state(value, fresh)

    def _iterate(self, place: Place, loader: Any) -> Iterator[Any]:
        self._begin_loop()
        return place.iterate(loader, leaves_out=self._leaves_out)

    def _begin_loop(self) -> None:
        """Decides whether a resumed loop must go through steps that are done."""
        if self._has_begun or (job := self.job) is None:
            return
        self._has_begun = True
        if self._has_read_step or job.steps == 0:
            return
        if (first := self._counters.step_to_resume_from(job.steps)) == job.steps:
            return
        names = ", ".join(self._counters.names)
        warnings.warn(
            f"the loop {f'counts in {names}' if names else 'uses no prepared loader'}, so it "
            f"repeats the forward passes of {job.steps - first} steps in order to resume; to skip "
            "them, start its count of steps from accelerator.global_step",
            stacklevel=4,
        )
        job.steps, self._leaves_out = first, "passes" if first else None

    def _note_step(self, job: Job) -> None:
        self._begin_loop()
        self._counters.note_step(job.steps, self._places, self._tracked.values())
        if not job.is_resuming:
            job.notes["saves"] = self.project_configuration.iteration
        elif not job.is_replaying:
            self.project_configuration.iteration = job.notes["saves"]
            self._alarm.detach()
