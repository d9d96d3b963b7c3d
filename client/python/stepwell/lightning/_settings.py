"""Translates a Trainer's settings for the server, and refuses those that cannot work."""

from collections.abc import Iterator

from lightning.pytorch import Callback, LightningModule, Trainer, callbacks
from lightning.pytorch.utilities import GradClipAlgorithmType, rank_zero_warn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

import stepwell
from stepwell._optimizers import Clip

_TUNE_APART = "its trial steps would train the model; tune with a Trainer that has another strategy"
_REFUSED_CALLBACKS: dict[type[Callback], str] = {
    callbacks.BaseFinetuning: "a resumed job would lack the groups that it adds; give the "
    "optimizer every parameter, and call requires_grad_() in on_train_epoch_start",
    callbacks.BatchSizeFinder: _TUNE_APART,
    callbacks.LearningRateFinder: _TUNE_APART,
    callbacks.ModelPruning: "a resumed job would lack its masks; prune before fit()",
    callbacks.StochasticWeightAveraging: "it replaces the scheduler; use WeightAveraging",
}


def clip_of(trainer: Trainer) -> Clip | None:
    limit = trainer.gradient_clip_val
    if not limit or limit < 0:
        return None
    by_value = trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE
    return stepwell.ClipValue(limit) if by_value else stepwell.ClipNorm(limit)


def check(trainer: Trainer) -> None:
    """Raises InvalidArgument if `fit` cannot work, and warns of state that it cannot resume."""
    for setting, reason in _refusals(trainer):
        raise stepwell.InvalidArgument(f"StepwellStrategy cannot work with {setting}, as {reason}")
    for each in _with_load_hooks(trainer):
        if not is_overridden("on_save_checkpoint", each):
            remedy = "get_extra_state()" if isinstance(each, LightningModule) else "state_dict()"
            rank_zero_warn(
                f"a job that resumes from the server does not call {type(each).__name__}."
                "on_load_checkpoint, as it has no on_save_checkpoint; return any state that "
                f"training needs from its {remedy}"
            )


def with_checkpoint_hooks(trainer: Trainer) -> list[LightningModule | Callback]:
    """The module and the callbacks, if they both save and load state through a checkpoint."""
    return [each for each in _with_load_hooks(trainer) if is_overridden("on_save_checkpoint", each)]


def callbacks_of(trainer: Trainer) -> list[Callback]:
    found: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return found


def _with_load_hooks(trainer: Trainer) -> Iterator[LightningModule | Callback]:
    owners: list[LightningModule | Callback] = [trainer.lightning_module, *callbacks_of(trainer)]
    for each in owners:
        is_resumed = isinstance(each, callbacks.WeightAveraging)  # Its average is tracked.
        if is_overridden("on_load_checkpoint", each) and not is_resumed:
            yield each


def _refusals(trainer: Trainer) -> Iterator[tuple[str, str]]:
    """Each setting, with the reason and the remedy."""
    module = trainer.lightning_module
    if not module.automatic_optimization:
        yield (
            "manual optimization",
            "it could not resume between the steps of one batch; use automatic optimization, or "
            "stepwell.torch.RemoteOptimizer in a loop of your own",
        )
    if is_overridden("configure_gradient_clipping", module):
        yield (
            "configure_gradient_clipping",
            "only the server sees the workers' mean gradient; use Trainer(gradient_clip_val=)",
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        yield (
            "training_step(dataloader_iter)",
            "it could not find its place in the data again; take a batch",
        )
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        yield (
            "fast_dev_run",
            "the real run would resume from its steps; leave the strategy out of that run",
        )
    if trainer.world_size > 1 and getattr(trainer.strategy, "_layer_sync", None):
        yield (
            "sync_batchnorm",
            "workers run their passes apart; leave it out, and running statistics are averaged",
        )
    for callback in callbacks_of(trainer):
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                yield type(callback).__name__, reason
