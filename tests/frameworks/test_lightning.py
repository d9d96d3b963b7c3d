"""StepwellStrategy gives Lightning's own result, and resumes to the same bits."""

import copy
import functools
import itertools
import multiprocessing
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import stepwell

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class Killed(BaseException):
    """Nothing is committed on the way out, so the server sees what a kill leaves."""


def kill():
    raise Killed


@pytest.fixture(scope="module")
def job():
    """Imported late, as the quick tests are collected without Lightning."""
    from tests.frameworks import lightning_job

    return lightning_job


@pytest.fixture
def fit(job, server, tmp_path):
    """Runs the job in a new folder, through the model of that name or else plain."""
    folders = itertools.count()

    def run(name, **settings):
        strategy = job.StepwellStrategy(name, address=server.address) if name else "auto"
        return job.fit(strategy, tmp_path / str(next(folders)), **settings)

    return run


def assert_close(ours, theirs, tolerance=1e-5):
    """A gradient that has overflowed is NaN in both."""
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same(ours, theirs):
    assert_close(ours, theirs, tolerance=0)


class Stream(IterableDataset):
    """Has no length, so Lightning reads it one batch ahead."""

    def __init__(self, items):
        self.items, self.generator = items, torch.Generator().manual_seed(1)

    def __iter__(self):
        order = torch.randperm(len(self.items), generator=self.generator)
        return (self.items[at] for at in order)


def settings_for(case, job):
    from lightning.pytorch import callbacks, plugins
    from torchdata.stateful_dataloader import StatefulDataLoader

    def loader(size=40, kind=DataLoader, noise=0.05, **options):
        return kind(job.Noisy(size, noise), batch_size=4, shuffle=True, **options)

    def scaled():
        # The scale starts too high, so that some steps overflow.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=3)
        return plugins.MixedPrecision("16-mixed", "cpu", scaler)

    class Reloading(job.Net):
        def train_dataloader(self):
            return {"only": loader(40 - 2 * self.current_epoch)}

    class Thawing(job.Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.base.requires_grad_(True)
                self.head[3].eval()

    return {
        "usual": dict,
        "by value": lambda: {
            "gradient_clip_algorithm": "value",
            "gradient_clip_val": 0.05,
            "net": functools.partial(job.Net, norm=True, monitor="val_loss"),
            "val_check_interval": 5,
            "enable_progress_bar": True,
            "logger": True,
            "more": lambda: [callbacks.LearningRateMonitor()],
        },
        "by steps": lambda: {"max_epochs": -1, "max_steps": 10, "gradient_clip_val": None},
        "early stop": lambda: {
            "max_epochs": 9,
            "more": lambda: [callbacks.EarlyStopping("val_loss", min_delta=10, patience=2)],
        },
        "averaged": lambda: {"more": lambda: [callbacks.WeightAveraging()]},
        "bf16": lambda: {"precision": "bf16-mixed"},
        "fp16": lambda: {"plugins": [scaled()]},
        "thawed": lambda: {"net": Thawing},
        "cycled": lambda: {
            "data": lambda: {"long": loader(), "short": loader(12, generator=torch.Generator())}
        },
        "stream": lambda: {
            "data": lambda: {"only": DataLoader(Stream(job.Noisy(40)), batch_size=4)},
            "max_steps": 12,
        },
        "stateful": lambda: {"data": lambda: {"only": loader(kind=StatefulDataLoader)}},
        "reloaded": lambda: {
            "net": Reloading,
            "data": lambda: None,
            "reload_dataloaders_every_n_epochs": 2,
            "max_epochs": 5,
        },
        "processes": lambda: {"data": lambda: {"only": loader(num_workers=1)}},
        "persistent": lambda: {
            "data": lambda: {"only": loader(noise=0, num_workers=1, persistent_workers=True)}
        },
    }[case]


CASES = [
    *("usual", "by value", "by steps", "early stop", "averaged", "bf16", "fp16", "thawed"),
    *("cycled", "stream", "stateful", "reloaded", "processes", "persistent"),
]

# An epoch has ten batches, which make four steps.
KILLS = [
    ("on_train_batch_start", 0),
    ("on_train_batch_end", 1),
    ("on_before_optimizer_step", 2),
    ("on_validation_end", 4),
    ("on_train_epoch_start", 4),
    ("on_train_batch_start", 6),
    ("on_train_batch_end", 9),
    ("on_train_end", 0),
]


@pytest.mark.parametrize("case", CASES)
def test_one_worker_follows_lightning_and_resumes_to_the_same_bits(case, job, fit, new_name):
    settings, name = settings_for(case, job), new_name()
    plain = job.outcome(fit(None, **settings()))
    whole = job.outcome(fit(new_name(), **settings()))
    assert_close(whole, plain)
    assert all(each.isfinite().all() for each in whole["weights"].values())

    for hook, step in KILLS:
        with pytest.raises(Killed):
            fit(name, killer=job.Killer(hook, step, kill), **settings())
    assert_same(job.outcome(fit(name, **settings())), whole)
    # A job that has ended takes no more steps.
    assert_same(job.outcome(fit(name, **settings())), whole)


@pytest.mark.parametrize("case", ["processes", "persistent"])
def test_an_exception_in_validation_stops_the_training_loaders_workers(case, job, fit, name):
    """Left to the garbage collector, they would stall some later call for five seconds."""
    earlier = set(multiprocessing.active_children())
    with pytest.raises(Killed):
        fit(name, killer=job.Killer("on_validation_end", 4, kill), **settings_for(case, job)())
    assert set(multiprocessing.active_children()) <= earlier


def test_two_workers_follow_ddp_and_survive_kills_under_torchrun(job, tmp_path):
    with stepwell.serve() as server:
        launch = ["torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
        meet = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        result = subprocess.run(
            [sys.executable, "-m", *launch, *meet, job.__file__, tmp_path],
            env=os.environ | {"STEPWELL_ADDRESS": server.address, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=600,
        )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "attempts-3").exists()

    for rank in range(2):
        plain, whole, killed = (
            torch.load(tmp_path / f"{label}-{rank}.pt") for label in ("plain", "whole", "killed")
        )
        assert_same(killed, whole)
        assert whole["epochs"] == 3
        for each in (plain, whole):  # Under DDP, hooks see the workers' mean gradient.
            each["diary"] = [entry for entry in each["diary"] if "gradient" not in entry]
        assert_close(whole, plain)


def test_a_finished_job_goes_on_when_given_more_epochs(job, fit, new_name):
    class Unscheduled(job.Net):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    name, settings = new_name(), settings_for("averaged", job)() | {"net": Unscheduled}
    fit(name, max_epochs=1, **settings)
    assert_same(job.outcome(fit(name, **settings)), job.outcome(fit(new_name(), **settings)))


def test_the_server_ends_with_the_final_weights(job, fit, name, client):
    trainer = fit(name, **settings_for("averaged", job)())
    assert client.status(name).models[name].finished
    served = job.Net()
    stepwell.torch.attach(served, name=name, address=client.address).detach()
    assert_same(served.state_dict(), trainer.lightning_module.state_dict())


def test_checkpoints_are_lightnings_own(job, fit, name, tmp_path):
    saved = []
    for trainer in (fit(name), fit(None)):
        trainer.save_checkpoint(tmp_path / "final.ckpt")
        for path in (trainer.checkpoint_callback.best_model_path, tmp_path / "final.ckpt"):
            file = torch.load(path)
            saved.append([file["state_dict"], file["optimizer_states"][0]["state"]])
        saved.append(trainer.validate(dataloaders=trainer.val_dataloaders, ckpt_path="best"))
    assert_close(saved[:3], saved[3:])


def test_a_checkpoint_starts_a_new_model_and_then_gives_way_to_the_server(job, fit, new_name):
    path = fit(None, max_epochs=1).checkpoint_callback.last_model_path
    whole, name = job.outcome(fit(new_name(), ckpt=path)), new_name()
    assert_close(whole, job.outcome(fit(None, ckpt=path)))

    with pytest.raises(Killed):
        fit(name, ckpt=path, killer=job.Killer("on_train_batch_end", 6, kill))
    assert_same(job.outcome(fit(name, ckpt=path)), whole)


def test_resuming_with_other_accumulation_is_refused(job, fit, name):
    class Unscheduled(job.Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    with pytest.raises(Killed):
        fit(name, net=Unscheduled, killer=job.Killer("on_train_batch_end", 1, kill))
    with pytest.raises(stepwell.InvalidArgument, match="accumulate_grad_batches"):
        fit(name, net=Unscheduled, accumulate_grad_batches=2)


def test_a_model_that_another_program_trained_is_refused(job, fit, name, server):
    net = job.Net()
    plain = torch.optim.AdamW(net.parameters())
    with stepwell.torch.RemoteOptimizer(net, plain, name, address=server.address) as optimizer:
        net(torch.ones(1, 6)).backward()
        optimizer.step()
    with pytest.raises(stepwell.InvalidArgument, match="not trained by a Trainer"):
        fit(name)


def test_settings_that_cannot_work_are_refused_before_the_model_is_made(job, fit, name, client):
    from lightning.pytorch import callbacks

    def net(**members):
        return {"net": type("Other", (job.Net,), members)}

    refused = {
        "manual optimization": {
            **net(automatic_optimization=False),
            "gradient_clip_val": None,
            "accumulate_grad_batches": 1,
        },
        "configure_gradient_clipping": net(configure_gradient_clipping=lambda *_, **__: None),
        "dataloader_iter": net(training_step=lambda self, dataloader_iter: None),
        "LBFGS": net(configure_optimizers=lambda self: torch.optim.LBFGS(self.parameters())),
        "fast_dev_run": {"fast_dev_run": True},
        "narrow=True": {"precision": "64-true"},
        "BackboneFinetuning": {"more": lambda: [callbacks.BackboneFinetuning()]},
        "LearningRateFinder": {"more": lambda: [callbacks.LearningRateFinder()]},
        "use WeightAveraging": {"more": lambda: [callbacks.StochasticWeightAveraging(0.1)]},
    }
    for words, settings in refused.items():
        with pytest.raises(stepwell.InvalidArgument, match=words):
            fit(name, **settings)
    assert name not in client.status().models
    with pytest.raises(stepwell.InvalidArgument, match="comes from the Trainer"):
        job.StepwellStrategy(name, mode=stepwell.Async())


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_collator_and_persistent_workers_draw_the_same_numbers(job, fit, new_name, options):
    class Collator:
        generator = None

        def __call__(self, examples):
            self.generator = self.generator or torch.Generator().manual_seed(1)
            inputs, targets = torch.utils.data.default_collate(examples)
            return inputs + torch.rand(1, generator=self.generator), targets

    def data():
        return {"only": DataLoader(job.Noisy(16), 4, collate_fn=Collator(), **options)}

    name = new_name()
    with pytest.raises(Killed):
        fit(name, data=data, killer=job.Killer("on_train_batch_end", 3, kill))
    assert_same(job.outcome(fit(name, data=data)), job.outcome(fit(new_name(), data=data)))


def test_no_epoch_repeats_the_random_numbers_of_persistent_workers(job):
    from stepwell.lightning._loader import Loader

    own = torch.Generator()
    draw = lambda _: [torch.rand(()).item(), torch.rand((), generator=own).item()]  # noqa: E731
    loader = Loader(DataLoader([0], collate_fn=draw, num_workers=1, persistent_workers=True))
    assert len({number for _ in range(3) for batch in loader for number in batch}) == 6
    loader._iterator._shutdown_workers()


def test_state_that_checkpoint_hooks_keep_is_resumed(job, fit, new_name):
    import lightning

    class Annealed(job.Net):
        def on_fit_start(self):
            self.heat = getattr(self, "heat", 1.0)

        def training_step(self, batch, index):
            self.heat *= 0.9
            return super().training_step(batch, index) * self.heat

        def on_save_checkpoint(self, checkpoint):
            checkpoint["heat"] = self.heat

        def on_load_checkpoint(self, checkpoint):
            self.heat = checkpoint["heat"]

    class Averaging(lightning.Callback):
        """Saves its average in place of the weights, and has an entry that cannot be committed."""

        def setup(self, trainer, module, stage):
            self.average = copy.deepcopy(module.state_dict())

        def on_train_batch_end(self, trainer, module, *_):
            self.average = {k: v.lerp(self.average[k], 0.8) for k, v in module.state_dict().items()}

        def on_train_end(self, trainer, module):
            module.load_state_dict(self.average)

        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint.update(live=checkpoint["state_dict"], state_dict=self.average, span=range(2))

        def on_load_checkpoint(self, trainer, module, checkpoint):
            assert checkpoint["span"] == range(2)
            self.average = checkpoint["state_dict"]
            module.load_state_dict(checkpoint["live"])

    name, settings = new_name(), {"net": Annealed, "more": lambda: [Averaging()], "max_epochs": 2}
    with pytest.raises(Killed), pytest.warns(UserWarning, match="lack the 'span' of Averaging"):
        fit(name, killer=job.Killer("on_train_batch_end", 6, kill), **settings)
    assert_same(job.outcome(fit(name, **settings)), job.outcome(fit(new_name(), **settings)))


def test_state_that_only_a_checkpoint_hook_restores_gets_a_warning(job, fit, name):
    net = type("Hooked", (job.Net,), {"on_load_checkpoint": lambda self, checkpoint: None})
    with pytest.warns(UserWarning, match="Hooked.on_load_checkpoint.*get_extra_state"):
        fit(name, net=net, max_epochs=1)
