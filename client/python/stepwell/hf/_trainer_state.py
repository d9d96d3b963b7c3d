"""What a Trainer knows of its run, in the form that commits with each step."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import ExportableState

import stepwell

_ENTRIES_PER_PAGE = 256
_COUNTS = ("epoch", "global_step", "num_input_tokens_seen", "total_flos")
_BEST = ("best_metric", "best_global_step")
_RUNNING = ("current_flos", "_total_loss_scalar", "_globalstep_last_logged")


class TrainerProgress:
    """The counts, the running loss, the log, the callbacks' state and the best checkpoint."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.started_at = time.time()  #: Now, less the time for which earlier runs have trained.
        self._pages: list[torch.Tensor] = []  # The log. Only a page that changes is sent again.
        self._entries = 0
        self._best: tuple[str | None, dict[str, torch.Tensor]] = (None, {})

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        best = trainer.state.best_model_checkpoint
        return {
            "state": {name: getattr(trainer.state, name) for name in (*_COUNTS, *_BEST)},
            "running": {name: getattr(trainer, name, 0) for name in _RUNNING},
            "loss": float(getattr(trainer, "_tr_loss", 0)),
            "seconds": time.time() - self.started_at,
            "log": self._paged(trainer.state.log_history),
            "callbacks": {name: each.state() for name, each in self._callbacks().items()},
            "best": best,
            "best files": self._files_of(best) if trainer.args.should_save else {},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(state["state"])
        vars(trainer).update(state["running"], _initial_global_step=0)
        trainer._tr_loss = torch.tensor(state["loss"], device=trainer.args.device)
        self.started_at = time.time() - state["seconds"]
        pages = (json.loads(page.numpy().tobytes()) for page in state["log"])
        trainer.state.log_history = [entry for page in pages for entry in page]
        self._pages, self._entries = [], 0
        for name, callback in self._callbacks().items():
            for attribute, value in state["callbacks"].get(name, {}).get("attributes", {}).items():
                setattr(callback, attribute, value)
        if state["best"]:
            folder = Path(trainer.args.output_dir, Path(state["best"]).name)
            _write_missing(folder, state["best files"])
            needed = trainer.args.load_best_model_at_end or folder.is_dir()
            trainer.state.best_model_checkpoint = str(folder) if needed else None

    def _callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        stateful = (each for each in callbacks if isinstance(each, ExportableState))
        return {f"{type(each).__name__} {at}": each for at, each in enumerate(stateful)}

    def _paged(self, log: list[dict[str, Any]]) -> list[torch.Tensor]:
        if len(log) != self._entries:
            del self._pages[min(len(log), self._entries) // _ENTRIES_PER_PAGE :]
            for at in range(len(self._pages) * _ENTRIES_PER_PAGE, len(log), _ENTRIES_PER_PAGE):
                text = json.dumps(log[at : at + _ENTRIES_PER_PAGE], default=_plain)
                self._pages.append(torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8))
            self._entries = len(log)
        return self._pages

    def _files_of(self, checkpoint: str | None) -> dict[str, torch.Tensor]:
        """The best checkpoint's files that the end of training will load, memory-mapped."""
        if checkpoint and checkpoint != self._best[0] and self._trainer.args.load_best_model_at_end:
            files = (path for path in sorted(Path(checkpoint).rglob("*")) if _has_weights(path))
            self._best = checkpoint, {str(p.relative_to(checkpoint)): _mapped(p) for p in files}
        return self._best[1]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _has_weights(path: Path) -> bool:
    """Whether it is a file of weights, or one that describes them."""
    return path.suffix == ".safetensors" or path.name.endswith(("config.json", "index.json"))


def _mapped(path: Path) -> torch.Tensor:
    return torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8)


def _write_missing(folder: Path, files: dict[str, torch.Tensor]) -> None:
    for name, contents in files.items():
        path = folder / name
        if not (_has_weights(path) and path.resolve().is_relative_to(folder.resolve())):
            raise stepwell.InvalidArgument(f"the job's best checkpoint has a stray file, {name!r}")
        if not (path.exists() and torch.equal(_mapped(path), contents)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents.numpy().data)
