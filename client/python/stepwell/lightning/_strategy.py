"""A Lightning strategy whose optimizer steps on the server."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import STEP_OUTPUT
from torch import nn
from torch.optim import Optimizer

import stepwell
from stepwell.lightning import _settings
from stepwell.lightning._hooks import CheckpointHooks
from stepwell.lightning._loader import Loader
from stepwell.lightning._position import Position
from stepwell.lightning._workers import Workers
from stepwell.torch import RemoteOptimizer, _generators

_FROM_THE_TRAINER = {"clip", "mode", "worker"}


class StepwellStrategy(Workers):
    """Trains on a Stepwell server, with one worker or several, and resumes wherever it is killed.

    `fit` opens the model, and closes it at the end. If the server has it already, the job goes on
    from its last step, whatever `ckpt_path` says. `validate`, `test` and `predict` use no server.

    Args:
        name: The model's name on the server.
        address: As for `stepwell.connect`.
        **options: Those of `stepwell.torch.RemoteOptimizer`, such as `timeout`, `frozen` and
            `wire`, but for `clip`, `mode` and `worker`, which come from the Trainer.
    """

    strategy_name = "stepwell"

    def __init__(self, name: str, *, address: str | None = None, **options: Any) -> None:
        if derived := _FROM_THE_TRAINER.intersection(options):
            raise stepwell.InvalidArgument(
                f"{min(derived)}= cannot be given, as it comes from the Trainer and its launcher"
            )
        super().__init__()
        self._options = {"name": name, "address": address, **options}
        # These exist during `fit`. Lightning keeps the plain optimizer, whose groups are shared.
        self._remote: RemoteOptimizer | None = None
        self._position: Position | None = None

    def setup_environment(self) -> None:
        if self._trainer.state.fn == TrainerFn.FITTING:
            _settings.check(self._trainer)
        super().setup_environment()

    def setup_optimizers(self, trainer: Trainer) -> None:
        super().setup_optimizers(trainer)
        remote = self._remote = RemoteOptimizer(
            trainer.lightning_module,
            self.optimizers[0],
            clip=_settings.clip_of(trainer),
            mode=stepwell.Sync(self.world_size),
            worker=self.global_rank,
            **self._options,
        )
        # The workers share collectives, so one that had closed must repeat the last step as the
        # others do.
        remote._resume.always_repeats = True
        self._position = Position(trainer)
        # The rest of the set-up has to draw what it did in the first run, such as a data split.
        with _generators.preserved(_generators.accelerators(trainer.lightning_module.parameters())):
            remote.track(trainer=self._position, **self._stateful_parts(trainer))
            # Reading global_step is what makes a resumed loop repeat its last step.
            step = remote.global_step + self._position.is_repeating

        if self.reduce_boolean_decision(step > 0 and not self._position.is_repeating, all=False):
            raise stepwell.InvalidArgument(
                f'model "{self._options["name"]}" was not trained by a Trainer with these workers; '
                "start as many as it had, or load its export and train under a new name"
            )
        if step > 0:
            rank_zero_info(f'Resuming "{self._options["name"]}" from the server, at step {step}')
            trainer._checkpoint_connector._loaded_checkpoint = {}

    def process_dataloader(self, dataloader: object) -> object:
        is_wrapped = isinstance(dataloader, Loader)  # A CombinedLoader keeps what it is given.
        return Loader(dataloader) if self._trainer.training and not is_wrapped else dataloader

    def on_train_start(self) -> None:
        assert self._position is not None
        self._position.go_back()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._position is not None
        self._position.check_batch()

    def training_step(self, *args: Any, **kwargs: Any) -> STEP_OUTPUT:
        assert self._position is not None
        output = super().training_step(*args, **kwargs)
        self._position.note_output(output)
        return output

    def optimizer_step(
        self,
        optimizer: Optimizer,
        closure: Callable[[], Any],
        model: LightningModule | nn.Module | None = None,
        **kwargs: Any,
    ) -> Any:
        trainer, remote = self._trainer, self._remote
        assert remote is not None
        limit, scaler = trainer.gradient_clip_val, self._scaler

        def run() -> Any:
            loss = closure()
            if scaler is not None and loss is not None:
                scaler.unscale_(remote)  # Lightning would leave it to the step, after its hooks.
            trainer.gradient_clip_val = None  # The server clips the mean instead.
            return loss

        try:
            return super().optimizer_step(remote, run, model, **kwargs)
        finally:
            trainer.gradient_clip_val = limit

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not self.is_global_zero:  # Only that worker writes checkpoints.
            return {}
        return super().optimizer_state(self._remote or optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        assert self._remote is not None
        self._remote.load_state_dict(checkpoint["optimizer_states"][0])

    def on_exception(self, exception: BaseException) -> None:
        remote, self._remote = self._remote, None
        if remote is not None:  # The worker keeps its seat, so that no round goes on without it.
            remote.__exit__(type(exception), exception, None)
            # Lightning ends only the loop that was running, which may be validation. The training
            # loader's processes would keep our connections open until the garbage collector found
            # them, and that stalls whichever thread it runs on for five seconds each.
            self._trainer.fit_loop.teardown()

    def teardown(self) -> None:
        remote, self._remote, self._position = self._remote, None, None
        if remote is not None:
            with remote:
                # For `trainer.save_checkpoint` after `fit`.
                state = remote.state_dict() if self.is_global_zero else None
            if state is not None:
                self.optimizers[0].load_state_dict(state)
        super().teardown()

    @property
    def _trainer(self) -> Trainer:
        assert self.lightning_module is not None
        return self.lightning_module.trainer

    @property
    def _scaler(self) -> torch.amp.GradScaler | None:
        return getattr(self.precision_plugin, "scaler", None)

    def _stateful_parts(self, trainer: Trainer) -> dict[str, Any]:
        """What else has to resume, by names that are the same in every run."""
        parts: list[Any] = [config.scheduler for config in self.lr_scheduler_configs]
        if self._scaler is not None:
            parts.append(self._scaler)
        if is_overridden("state_dict", datamodule := trainer.datamodule):  # type: ignore[attr-defined]
            parts.append(datamodule)
        for callback in _settings.callbacks_of(trainer):
            if is_overridden("state_dict", callback, Callback):
                parts.append(callback)
            if isinstance(callback, WeightAveraging):
                parts.append(callback._average_model)
        parts += (CheckpointHooks(trainer, x) for x in _settings.with_checkpoint_hooks(trainer))
        counts, named = collections.Counter[str](), {}
        for part in parts:
            counts[kind := type(part).__name__] += 1
            named[f"{kind} {counts[kind]}"] = part
        return named
