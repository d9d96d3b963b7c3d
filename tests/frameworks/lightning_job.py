"""A small Lightning job, which the tests run plain and through Stepwell.

As a program under torchrun it runs in both ways, and then once more with kills.
"""

import os
import random
import signal
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset

from stepwell.lightning import StepwellStrategy


class Noisy(Dataset):
    """Draws from each global generator, as augmentations do."""

    def __init__(self, size, noise=0.05):
        self.inputs = torch.randn(size, 6, generator=torch.Generator().manual_seed(size))
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, at):
        inputs, noise = self.inputs[at], torch.randn(6) + random.random() + np.random.rand()
        return inputs + self.noise * noise, inputs[:3].sum(0, keepdim=True)


class Net(lightning.LightningModule):
    def __init__(self, norm=False, monitor="train_loss_epoch"):
        super().__init__()
        self.monitor = monitor
        self.base = nn.Linear(6, 8).requires_grad_(False)
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.head = nn.Sequential(
            nn.Linear(8, 8, bias=False), middle, nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1)
        )
        self.error = torchmetrics.MeanAbsoluteError()

    def forward(self, inputs):
        return self.head(self.base(inputs))

    def training_step(self, batch, index):
        inputs, targets = (torch.cat(x) for x in zip(*batch.values(), strict=True))
        outputs = self(inputs).float()
        loss = nn.functional.mse_loss(outputs, targets)
        self.error(outputs, targets)
        per_epoch = {"on_epoch": True, "batch_size": len(inputs)}
        self.log("train_loss", loss, on_step=True, sync_dist=True, **per_epoch)
        self.log("error", self.error, on_step=False, **per_epoch)
        if index == 0:
            self.log("first_loss", loss, on_step=False, sync_dist=True, **per_epoch)
        return loss

    def validation_step(self, batch, _):
        loss = nn.functional.mse_loss(self(batch[0]).float(), batch[1])
        self.log("val_loss", loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-4)
        steps = min(self.trainer.estimated_stepping_batches, 100)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.3)
        return [optimizer], [
            {"scheduler": lr_scheduler.LinearLR(optimizer, 1, 0.5, steps), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9)},
            {"scheduler": plateau, "monitor": self.monitor},
        ]


class Diary(lightning.Callback):
    """Keeps what a callback sees of the job."""

    def __init__(self):
        self.entries = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.entries.append({"gradient": module.head[-1].bias.grad.item()})

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        place = {"epoch": trainer.current_epoch, "batch": index, "step": trainer.global_step}
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        self.entries.append({**place, "rate": rate, "loss": outputs["loss"].item()})

    def on_train_epoch_end(self, trainer, module):
        self.entries.append({k: v.item() for k, v in trainer.callback_metrics.items()})

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


class Killer(lightning.Callback):
    """Calls `kill` in that hook, once the Trainer has counted that many steps."""

    def __init__(self, hook, step, kill):
        def call(trainer, *_, **__):
            if trainer.global_step >= step and not trainer.sanity_checking:
                kill()

        setattr(self, hook, call)


def shuffled():
    return {"only": DataLoader(Noisy(40), batch_size=4, shuffle=True)}


def fit(strategy, folder, *, data=shuffled, net=Net, more=list, killer=None, ckpt=None, **settings):
    """Returns the Trainer. `more` makes further callbacks."""
    lightning.seed_everything(0, verbose=False)
    usual = {"max_epochs": 3, "accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        default_root_dir=folder,
        callbacks=[
            Diary(),
            callbacks.ModelCheckpoint(Path(folder, "kept"), monitor="val_loss", save_last=True),
            *more(),
            *([killer] if killer else []),
        ],
        **{"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        | usual
        | settings,
    )
    trainer.fit(net(), data(), DataLoader(Noisy(8, noise=0), batch_size=4), ckpt_path=ckpt)
    return trainer


def outcome(trainer):
    diary = next(each for each in trainer.callbacks if isinstance(each, Diary))
    return {
        "weights": trainer.lightning_module.state_dict(),
        "diary": diary.entries,
        "steps": trainer.global_step,
        "epochs": trainer.current_epoch,
        "generators": [torch.rand(1).item(), random.random(), np.random.rand()],
    }


def main(results):
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def run(label, strategy, **settings):
        def stopping():
            return [callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)]

        folder = results / f"{label}-{attempt}"
        trainer = fit(strategy, folder, max_epochs=9, more=stopping, **settings)
        torch.save(outcome(trainer), results / f"{label}-{rank}.pt")

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    if attempt == 0:
        run("whole", StepwellStrategy("whole"))
        run("plain", "ddp", devices=2)
    # An epoch has two steps. The other worker has pushed the first kill's step, or is about to.
    victim, hook, step = [(1, "on_before_optimizer_step", 3), (0, "on_validation_end", 4)][
        min(attempt, 1)
    ]
    killer = Killer(hook, step, kill) if attempt < 2 and rank == victim else None
    run("killed", StepwellStrategy("killed"), killer=killer)
    (results / f"attempts-{attempt + 1}").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
