"""Transformers' Trainer, with the server in place of DistributedDataParallel and of checkpoints.

Trainer reads its position only from a checkpoint's folder, so resuming overrides private methods.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

import transformers
from transformers.trainer_utils import TrainOutput, get_last_checkpoint

import stepwell
from stepwell.hf import _refusals
from stepwell.hf._backend import Backend
from stepwell.hf._callbacks import CallbackAttributes
from stepwell.hf._job import Job, PreparedOptimizer, check_options
from stepwell.hf._place import Place, with_passes
from stepwell.hf._trainer_state import TrainerProgress

# The settings that would lose the job's place in its data, and what to do instead.
_REFUSED = {
    "auto_find_batch_size": "set per_device_train_batch_size",
    "ignore_data_skip": "turn it off",
}


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` whose steps the server takes. `train()` resumes by itself.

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
        self._name, self._options = name, check_options(address, options)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        _refusals.check_arguments(vars(self.args))
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            raise _refusals.refuse_splitting("a sharded model")
        for setting, remedy in _REFUSED.items():
            if getattr(self.args, setting):
                raise stepwell.InvalidArgument(
                    f"with {setting}, a job could not resume at its place in the data; {remedy}"
                )
        super().create_accelerator_and_postprocess()
        self.accelerator = Backend.in_place_of(self.accelerator, self._name, self._options)

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> TrainOutput:
        """Trains, or resumes the job if the server has it. No checkpoint is read."""
        if trial is not None:
            raise stepwell.InvalidArgument(
                "every trial of a search would resume the one before; make a Trainer with a name "
                "of its own for each"
            )
        if resume_from_checkpoint is True:
            # Transformers makes the folder only on workers that save, so a machine may lack it.
            folder = self.args.output_dir or ""
            resume_from_checkpoint = os.path.isdir(folder) and get_last_checkpoint(folder)  # type: ignore[no-untyped-call]
        self._unread_checkpoint = resume_from_checkpoint
        if isinstance(self.optimizer, PreparedOptimizer):  # From an earlier call.
            self.optimizer = self.optimizer.optimizer
        output = super().train(ignore_keys_for_eval=ignore_keys_for_eval)
        self._job.remote.close()
        return output

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # `Place.iterate` skips the batches that are done.

    def _init_training_state(self, max_steps: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Opens the job. Returns the epoch and the batch with which its last step began."""
        super()._init_training_state(max_steps, *args, **kwargs)
        self._place = Place()
        self.accelerator.begin_job([self.model], [self._place])
        super()._prepare_for_training(max_steps, None, None)  # type: ignore[no-untyped-call]
        self._job: Job = self.accelerator.job
        if self._unread_checkpoint and not self._job.is_resuming:
            raise stepwell.InvalidArgument(
                f'a job resumes from the server, which has no steps of "{self._name}"; to start '
                f"from the weights in {self._unread_checkpoint}, load them with from_pretrained() "
                "and leave out resume_from_checkpoint"
            )
        self._progress = TrainerProgress(self)
        self._gathered = CallbackAttributes(self)
        self._job.before_step = self._gathered.look
        self._job.track(
            scheduler=self.lr_scheduler, trainer=self._progress, callbacks=self._gathered
        )
        self.accelerator.wait_for_everyone()  # The first worker may have written the best model.
        return self._place.target.first if self._place.target else (0, 0)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, *_: Any) -> Any:
        """Prepares only the loader, since `_init_training_state` has prepared the rest."""
        self.callback_handler.train_dataloader = train_dataloader
        return self.model_wrapped, train_dataloader

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:  # type: ignore[override]
        passes = functools.partial(self._place.iterate, train_dataloader, epoch)
        kwargs["resume_from_checkpoint"] = self._job.is_resuming or None
        super()._run_epoch(  # type: ignore[no-untyped-call]
            epoch=epoch, train_dataloader=with_passes(train_dataloader, passes), **kwargs
        )

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """The job restores the generators."""

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Skips `eval_on_start` in a resumed job, which has had it already."""
        if self._job.is_resuming:
            return {}
        self._gathered.look()
        return super()._evaluate(*args, **kwargs)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        """The metrics are those of the whole job."""
        started_at = self._progress.started_at
        return super()._finalize_training(trial, num_train_samples, started_at)  # type: ignore[no-untyped-call]
