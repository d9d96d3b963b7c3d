"""Commits the state that a module or a callback keeps through its checkpoint hooks."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.call import _call_callbacks_state_dict
from lightning.pytorch.utilities import rank_zero_warn

from stepwell.torch import _codec

_Hook = Callable[[dict[str, Any]], None]


class CheckpointHooks:
    """What `on_save_checkpoint` puts in a checkpoint, as a tracked object."""

    def __init__(self, trainer: Trainer, owner: LightningModule | Callback) -> None:
        self._trainer, self._name = trainer, type(owner).__name__
        leading = (trainer, trainer.lightning_module) if isinstance(owner, Callback) else ()
        self._save: _Hook = functools.partial(owner.on_save_checkpoint, *leading)
        self._load: _Hook = functools.partial(owner.on_load_checkpoint, *leading)
        self._left_out: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        if not self._is_training:
            return {}
        checkpoint = self._checkpoint()
        given, weights = dict(checkpoint), dict(checkpoint["state_dict"])
        del given["callbacks"]  # A hook may add to it in place.
        self._save(checkpoint)
        added = {k: v for k, v in checkpoint.items() if k not in given or v is not given[k]}
        after = checkpoint.get("state_dict", {})
        added["state_dict"] = {key: v for key, v in after.items() if v is not weights.get(key)}
        kept = {key: value for key, value in added.items() if self._can_commit(key, value)}
        return {"added": kept, "is_whole": len(kept) == len(added)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state or not (state["is_whole"] or self._is_training):
            return
        checkpoint, added = self._checkpoint(), copy.deepcopy(state["added"])
        if not state["is_whole"]:  # The rest is as this run has it.
            self._save(checkpoint)
        checkpoint.get("state_dict", {}).update(added.pop("state_dict", {}))
        module = self._trainer.lightning_module
        weights = [(each, each.detach().to("cpu", copy=True)) for each in module.parameters()]
        self._load(checkpoint | added)
        # A hook may load weights that it saved, and those are from before the last step.
        for param, kept in weights:
            if not torch.equal(param.cpu(), kept):
                param.detach().copy_(kept)

    @property
    def _is_training(self) -> bool:
        """Until then, what the hook saves may not have been made."""
        return self._trainer.fit_loop.epoch_loop.batch_progress.total.ready > 0

    def _checkpoint(self) -> dict[str, Any]:
        """One of Lightning's, but for the optimizer's state, which is on the server."""
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": module.state_dict(),
            "loops": trainer._checkpoint_connector._get_loops_state_dict(),
            "callbacks": _call_callbacks_state_dict(trainer),
            "optimizer_states": [{"state": {}, "param_groups": []}],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
        }

    def _can_commit(self, key: str, value: Any) -> bool:
        try:
            _codec.encode(value)
        except TypeError as error:
            if key not in self._left_out:
                self._left_out.add(key)
                rank_zero_warn(
                    f"a resumed job will lack the {key!r} of {self._name}."
                    f"on_save_checkpoint, as {error}; if it changes, save it as {_codec.SUPPORTED}"
                )
            return False
        return True
