"""What a module has logged so far in an epoch, which schedulers and callbacks may go by."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultMetric,
    _Sync,
)
from torchmetrics import Metric

_CONNECTOR = (
    "_callback_metrics",
    "_logged_metrics",
    "_progress_bar_metrics",
    "_current_fx",
    "_first_loop_iter",
)


def capture(trainer: Trainer) -> dict[str, Any]:
    """The state of the epoch's metrics. It shares their memory."""
    modules = trainer.lightning_module.named_modules()
    results = trainer.fit_loop.epoch_loop._results
    return {
        "latest": {name: getattr(trainer._logger_connector, name) for name in _CONNECTOR},
        "objects": {name: _state_of(each) for name, each in modules if isinstance(each, Metric)},
        "logged": {key: _describe(result) for key, result in results.items()},
    }


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    """Loads what `capture` returned, and takes ownership of it."""
    vars(trainer._logger_connector).update(state["latest"])
    for name, metric in trainer.lightning_module.named_modules():
        if name in state["objects"]:
            vars(metric).update(state["objects"][name], _computed=None)
    results = trainer.fit_loop.epoch_loop._results
    results.clear()
    results.update({key: _rebuild(trainer, **each) for key, each in state["logged"].items()})


def _state_of(metric: Metric) -> dict[str, Any]:
    names = (*metric._defaults, "_update_count", "_forward_cache")
    return {name: getattr(metric, name) for name in names}


def _describe(result: _ResultMetric) -> dict[str, Any]:
    """The arguments of the `self.log` that made it, and what it has gathered."""
    meta = result.meta
    options = {name: value for name, value in vars(meta).items() if name != "_sync"}
    return {
        "options": options | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "state": _state_of(result) | {"has_reset": result.has_reset},
    }


def _rebuild(
    trainer: Trainer,
    options: dict[str, Any],
    sync: dict[str, Any],
    is_tensor: bool,
    state: dict[str, Any],
) -> _ResultMetric:
    meta = _Metadata(**options)
    meta.sync = _Sync(fn=trainer.strategy.reduce, **sync)
    result = _ResultMetric(meta, is_tensor)
    if not is_tensor:
        state["value"] = trainer.lightning_module.get_submodule(options["metric_attribute"])
    vars(result).update(state)
    return result
