"""track(): a run that stops after any step resumes to the same bits."""

import functools
import io
import os
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import stepwell
from stepwell.torch import RemoteOptimizer
from stepwell.torch._saved import _FORMAT_1_CURSOR
from tests.pytorch.resuming import STEPS
from tests.pytorch.training import assert_follows, batch, loss_of, mlp, train

BATCHES = 3  # In an epoch.

PER_STEP = {
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.8),
    "multi-step": lambda o: schedulers.MultiStepLR(o, [2, 5], 0.5),
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, STEPS),
    "one-cycle": lambda o: schedulers.OneCycleLR(o, 0.05, total_steps=STEPS),
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: np.cos(step / 10)),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=3), schedulers.ExponentialLR(o, 0.8)], [4]
    ),
    "swa": lambda o: optim.swa_utils.SWALR(o, 0.001, anneal_epochs=5),
    "chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, 3), schedulers.ExponentialLR(o, 0.8)]
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", PER_STEP)
def test_a_per_step_scheduler_resumes_without_an_off_by_one(assert_resumes, kind):
    def script(net, optimizer):
        scheduler = PER_STEP[kind](optimizer)
        optimizer.track(scheduler=scheduler)
        train(net, optimizer, range(optimizer.global_step, STEPS), scheduler=scheduler)
        return scheduler.get_last_lr()

    assert_resumes(script)


def train_in_epochs(net, optimizer, end_epoch):
    """Starts in the epoch of the last committed step, so as to run the end of that epoch."""
    for epoch in range(max(optimizer.global_step - 1, 0) // BATCHES, STEPS // BATCHES):
        train(net, optimizer, range(optimizer.global_step, (epoch + 1) * BATCHES))
        end_epoch(epoch)
    return optimizer.param_groups[0]["lr"]


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("every_step", [False, None])
def test_a_per_epoch_scheduler_resumes(assert_resumes, every_step):
    def script(net, optimizer):
        scheduler = schedulers.StepLR(optimizer, 1, 0.5)
        optimizer.track(scheduler=scheduler, every_step=every_step)
        return train_in_epochs(net, optimizer, lambda epoch: scheduler.step())

    assert_resumes(script)


def test_an_average_of_the_weights_loses_no_update(assert_resumes):
    def script(net, optimizer):
        average = optim.swa_utils.AveragedModel(net)
        optimizer.track(average=average)
        while (step := optimizer.global_step) < STEPS:
            train(net, optimizer, [step])
            average.update_parameters(net)
        return {name: value.tolist() for name, value in average.state_dict().items()}

    assert_resumes(script)


def test_generators_of_the_scripts_own_resume(assert_resumes):
    def script(net, optimizer):
        ours = torch.Generator().manual_seed(1), np.random.default_rng(2), random.Random(3)
        optimizer.track(**dict(zip("abc", ours, strict=True)))

        def noisy(*arguments):
            noise = torch.rand((), generator=ours[0]) + ours[1].random() + ours[2].random()
            return loss_of(*arguments) * noise

        train(net, optimizer, range(optimizer.global_step, STEPS), loss=noisy)

    assert_resumes(script)


def test_large_state_resumes_and_only_its_changed_parts_are_sent(wrap, traffic):
    def begin(seed):
        net, generator = mlp(), torch.Generator().manual_seed(seed)
        large = Holder([torch.rand(1 << 18, generator=generator) for _ in range(3)])
        optimizer = wrap(net, optim.SGD(net.parameters()), **traffic.options)
        optimizer.track(large=large)
        return net, optimizer, large.value

    net, optimizer, parts = begin(seed=0)
    train(net, optimizer, [0])
    traffic.take()
    parts[1][0] = 2
    train(net, optimizer, range(1, 4))
    assert parts[1].nbytes < traffic.take() < 1.1 * parts[1].nbytes
    torch.testing.assert_close(begin(seed=1)[2], parts, rtol=0, atol=0)


def test_reduce_on_plateau_resumes(assert_resumes):
    def script(net, optimizer):
        scheduler = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        optimizer.track(scheduler=scheduler)
        lr = train_in_epochs(net, optimizer, lambda epoch: scheduler.step(1.0 + epoch))
        assert lr == 0.0025

    assert_resumes(script)


def test_a_scaler_resumes_through_growth_an_overflow_and_a_skip(assert_resumes):
    def script(net, optimizer):
        scaler = torch.amp.GradScaler("cpu", 1000.0, 1.7, 0.3, growth_interval=2)
        optimizer.track(scaler=scaler)
        while (step := optimizer.global_step) < STEPS:
            if step == 5:
                optimizer.skip()
                for hook in optimizer._optimizer_step_post_hooks.values():
                    hook()  # It may be killed after a skip too.
                continue
            optimizer.zero_grad()
            scaler.scale(loss_of(net, step) * (torch.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.state_dict()

    assert_resumes(script)


def test_the_generators_of_torch_numpy_and_python_resume(assert_resumes):
    def noisy(net, step, worker):
        return loss_of(net, step) * (np.random.normal() + random.gauss(0, 1))

    def script(net, optimizer):
        optimizer.track()
        train(net, optimizer, range(optimizer.global_step, STEPS), loss=noisy)

    assert_resumes(script)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("asks", ["the scheduler", "the optimizer"])
def test_a_stateful_data_loader_resumes(assert_resumes, num_workers, asks):
    from torchdata.stateful_dataloader import StatefulDataLoader
    from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

    def script(net, optimizer):
        data = list(zip(*batch(0), strict=True))
        sampler = StatefulDistributedSampler(data, num_replicas=1, rank=0)
        loader = StatefulDataLoader(
            data, 2, sampler=sampler, num_workers=num_workers, generator=torch.Generator()
        )
        scheduler = schedulers.StepLR(optimizer, 1, 0.5)
        optimizer.track(loader=loader, scheduler=scheduler, every_step=False)
        first = (
            scheduler.last_epoch if asks == "the scheduler" else optimizer.global_step // BATCHES
        )
        try:
            for epoch in range(first, STEPS // BATCHES):
                sampler.set_epoch(epoch)
                for inputs, targets in loader:
                    optimizer.zero_grad()
                    nn.functional.mse_loss(net(inputs), targets).backward()
                    optimizer.step()
                scheduler.step()
        finally:
            # Left to the garbage collector, its worker takes 5 s to stop, on whichever thread.
            loader._iterator = None

    assert_resumes(script)


class MakesDirectory:
    """Leaves a trace if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def torch_saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


@pytest.mark.parametrize("prefix", [b"", _FORMAT_1_CURSOR], ids=["foreign", "disguised"])
@pytest.mark.parametrize("dump", [functools.partial(pickle.dumps, protocol=2), torch_saved])
def test_a_cursor_that_holds_code_is_refused_without_running(
    wrap, client, name, tmp_path, prefix, dump
):
    net = mlp()
    wrap(net, optim.SGD(net.parameters()))
    client.open(name).skip(cursor=prefix + dump({"objects": MakesDirectory(tmp_path / "ran")}))
    with pytest.raises(stepwell.InvalidArgument, match="cannot be loaded safely"):
        wrap(net, optim.SGD(net.parameters())).track()
    assert not (tmp_path / "ran").exists()


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


@pytest.mark.parametrize(
    ("value", "message"),
    [(torch.utils.data.DataLoader([1]), "StatefulDataLoader"), (Holder(object()), "only tensors")],
)
def test_what_could_not_be_restored_is_refused_at_once(wrap, value, message):
    net = mlp()
    with pytest.raises(stepwell.InvalidArgument, match=message):
        wrap(net, optim.SGD(net.parameters())).track(thing=value)


def test_any_object_with_state_is_restored_and_a_new_one_gets_a_warning(wrap):
    net = mlp()
    optimizer = wrap(net, optim.SGD(net.parameters()))
    optimizer.track(order=Holder(np.array([2, 0, 1])))
    train(net, optimizer, [0])

    order = Holder(None)
    with pytest.warns(UserWarning, match="'extra' was not tracked before"):
        wrap(net, optim.SGD(net.parameters())).track(order=order, extra=Holder(0))
    np.testing.assert_array_equal(order.value, np.array([2, 0, 1]), strict=True)


@pytest.mark.parametrize("calls", [[("warmup", "decay")], [("warmup",), ("decay",)]])
@pytest.mark.parametrize("asks", [True, False], ids=["goes by global_step", "counts for itself"])
def test_two_schedulers_resume_in_the_loops_order(wrap, calls, asks):
    def run(wrap, steps):
        net = mlp()
        optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1))
        made = {
            "warmup": schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
            "decay": schedulers.ExponentialLR(optimizer, 0.5),
        }
        if isinstance(optimizer, RemoteOptimizer):
            for names in calls:
                optimizer.track(every_step=True, **{name: made[name] for name in names})
            steps = range(optimizer.global_step, steps.stop) if asks else steps
        for step in steps:
            train(net, optimizer, [step], scheduler=made["warmup"])
            made["decay"].step()
        return net

    run(wrap, range(3))
    assert_follows(run(wrap, range(3, 6)), run(lambda net, plain: plain, range(6)))


@pytest.mark.parametrize("again", [True, False])
def test_a_scheduler_that_is_made_after_a_call_to_track_resumes(assert_resumes, again):
    def script(net, optimizer):
        decay = schedulers.ExponentialLR(optimizer, 0.5)
        optimizer.track(decay=decay)
        warmup = schedulers.LinearLR(optimizer, start_factor=0.1, total_iters=9)
        optimizer.track(warmup=warmup, **({"decay": decay} if again else {}))
        for step in range(optimizer.global_step, STEPS):
            train(net, optimizer, [step], scheduler=decay)
            warmup.step()
        return optimizer.param_groups[0]["lr"]

    assert_resumes(script)


@pytest.mark.parametrize("closed", [True, False])
def test_a_rate_that_the_script_lowers_after_track_stays_lowered(wrap, closed):
    def run(until, base=None):
        net, rates = mlp(), {}
        optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.5))
        scheduler = schedulers.LambdaLR(optimizer, lambda step: 0.5**step)
        optimizer.track(scheduler=scheduler)
        if base:
            scheduler.base_lrs = [base]
            optimizer.param_groups[0]["lr"] = base * 0.5**scheduler.last_epoch
        while (step := optimizer.global_step) < until:
            rates[step] = optimizer.param_groups[0]["lr"]
            train(net, optimizer, [step], scheduler=scheduler)
        if closed:
            optimizer.close()
        return rates

    run(2)
    rates = run(4, base=0.25)
    assert [rates[2], rates[3], run(5, base=0.25)[4]] == [0.25 / 4, 0.25 / 8, 0.25 / 16]


def test_a_new_worker_is_told_that_its_scheduler_starts_afresh(wrap):
    net, mode = mlp(), stepwell.Async()
    train(net, wrap(net, optim.SGD(net.parameters(), lr=0.1), mode=mode, worker="a"), [0])
    optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1), mode=mode, worker="b")
    with pytest.warns(UserWarning, match="afresh at step 1"):
        optimizer.track(scheduler=schedulers.ExponentialLR(optimizer, 0.5))
