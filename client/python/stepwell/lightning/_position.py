"""Puts a Trainer back at the batch of its last step.

State commits inside the optimizer's step, before Lightning has stepped its schedulers, validated or
saved checkpoints. So a resumed job runs that batch again. Its step pushes nothing and puts all
state back as it was committed, and what follows the step then runs for real.

Lightning's own resuming will not do, as it loses the place in the data and the epoch's metrics. It
has no public way to set these, so this file and `_metrics` reach into its loops.
"""

from typing import Any

import torch
from lightning.pytorch import Trainer

import stepwell
from stepwell.lightning import _metrics
from stepwell.lightning._loader import Loader, has_persistent_workers
from stepwell.torch import _codec


class Position:
    """The Trainer's position, as a tracked object.

    On resuming it is loaded twice: once before `go_back`, and again in the repeated step.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = self._fit.epoch_loop
        self._validation = self._epoch.val_loop
        self._saved: dict[str, Any] | None = None  # Until the step has been repeated.
        self._has_gone_back = False
        self._outputs: dict[Any, torch.Tensor] = {}

    @property
    def is_repeating(self) -> bool:
        """Whether the step that an earlier run committed has yet to be repeated."""
        return self._saved is not None

    def state_dict(self) -> dict[str, Any]:
        loop = {
            "counters": {name: each.state_dict() for name, each in self._counters().items()},
            "fields": {name: getattr(owner, name) for name, owner in self._fields().items()},
            "validated": dict(self._validation._seen_batches_per_dataloader),
            "modes": [module.training for module in self._trainer.lightning_module.modules()],
            "outputs": self._outputs,
            "metrics": _metrics.capture(self._trainer),
        }
        ahead = len(getattr(self._fit._data_fetcher, "batches", ()))
        # All of `loop` changes at every step, and costs less as one value than as many.
        return {"loop": _codec.pack(loop), "places": [x.places(ahead) for x in self._loaders()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._has_gone_back:
            self._load(_codec.unpack(state["loop"]))
        self._saved = None if self._has_gone_back else state

    def go_back(self) -> None:
        """Has the loop begin with the committed batch, if any. Call it after `on_train_start`."""
        if self._saved is None:
            return
        loop, places = _codec.unpack(self._saved["loop"]), self._saved["places"]
        self._reload_data(loop["fields"])
        self._load(loop)
        self._trainer.should_stop = self._epoch.batch_progress.is_last_batch = False
        counters = self._counters()
        for name in ("epochs", "batches", "steps"):
            for count in (counters[name].total, counters[name].current):
                count.ready -= 1
                if name != "steps":
                    count.started -= 1
        self._has_gone_back = True

        def begin_in_the_middle() -> None:
            del self._epoch.reset
            for loader, own in zip(self._loaders(), places, strict=True):
                loader.seek(own)
            if self._trainer.current_epoch == 0:  # Lightning begins each later pass by itself.
                iter(self._fit._data_fetcher)  # type: ignore[arg-type]

        self._epoch.reset = begin_in_the_middle  # type: ignore[method-assign]

    def note_output(self, output: Any) -> None:
        """Records the scalars that `training_step` has returned.

        The repeated batch has seen newer weights, so its scalars get the values that they had.
        """
        items = output.items() if isinstance(output, dict) else [("loss", output)]
        scalars = {k: v.data for k, v in items if isinstance(v, torch.Tensor) and v.ndim == 0}
        if not self.is_repeating:
            self._outputs = scalars
            return
        for key in scalars.keys() & self._outputs.keys():
            scalars[key].copy_(self._outputs[key])

    def check_batch(self) -> None:
        """Raises if the repeated batch has ended without a step. Call it as each batch starts."""
        if self._saved is not None:
            committed = _codec.unpack(self._saved["loop"])["counters"]["batches"]["total"]["ready"]
            if self._epoch.batch_progress.total.ready != committed:
                raise stepwell.InvalidArgument(
                    "on resuming, the batch of this job's last step did not end in an optimizer "
                    "step; give accumulate_grad_batches and the loader the settings that they had"
                )

    def _load(self, loop: dict[str, Any]) -> None:
        for name, counter in self._counters().items():
            counter.load_state_dict(loop["counters"][name])
        for name, owner in self._fields().items():
            setattr(owner, name, loop["fields"][name])
        self._validation._seen_batches_per_dataloader.update(loop["validated"])
        modules = self._trainer.lightning_module.modules()
        for module, is_training in zip(modules, loop["modes"], strict=False):
            module.training = is_training
        self._outputs = loop["outputs"]
        _metrics.restore(self._trainer, loop["metrics"])

    def _reload_data(self, fields: dict[str, Any]) -> None:
        """Sets up the loaders, as of the epochs in which the earlier run last loaded them."""
        trainer, epochs = self._trainer, self._fit.epoch_progress.current
        epochs.completed = fields["_last_train_dl_reload_epoch"]
        self._fit.setup_data()
        if fields["_has_run"]:
            epochs.completed = max(fields["_last_val_dl_reload_epoch"], 0)
            trainer.validating = True
            self._validation.setup_data()
            trainer.training = True
            loaders = self._validation._combined_loader
            for loader in loaders.flattened if loaders is not None else ():
                if has_persistent_workers(loader):
                    iter(loader)  # Or the next validation would draw a seed to start them.

    def _counters(self) -> dict[str, Any]:
        optimizer = self._epoch.automatic_optimization.optim_progress.optimizer
        return {
            "epochs": self._fit.epoch_progress,
            "batches": self._epoch.batch_progress,
            "steps": optimizer.step,
            "zero_grad": optimizer.zero_grad,
            "schedulers": self._epoch.scheduler_progress,
            "validation": self._validation.batch_progress,
        }

    def _fields(self) -> dict[str, object]:
        """The owner of each attribute that is committed."""
        return {
            "should_stop": self._trainer,
            "_last_train_dl_reload_epoch": self._fit,
            "_batches_that_stepped": self._epoch,
            "_last_val_dl_reload_epoch": self._validation,
            "_has_run": self._validation,
        }

    def _loaders(self) -> list[Loader]:
        loaders = self._fit._combined_loader
        return [] if loaders is None else loaders.flattened
