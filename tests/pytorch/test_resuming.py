"""A loop that stops after any step resumes to the same bits, with no call to `track()`."""

import random

import numpy as np
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as schedulers

import stepwell
from tests.pytorch.resuming import STEPS
from tests.pytorch.training import assert_follows, loss_of, mlp, sgd, train


def loop(net, optimizer, after_step=lambda: None, loss=loss_of):
    while (step := optimizer.global_step) < STEPS:
        train(net, optimizer, [step], loss=loss)
        after_step()


def test_generators_resume_whatever_is_drawn_before_in_and_after_a_step(assert_resumes):
    def draw():
        return torch.rand(()).item() + np.random.normal() + random.gauss(0, 1)

    def script(net, optimizer):
        data = draw()
        loop(net, optimizer, draw, lambda *arguments: loss_of(*arguments) * (data + draw()))
        return draw()

    assert_resumes(script)


def test_a_loop_that_was_closed_goes_on_as_if_it_had_not_been(wrap, server, new_name):
    def run(name, until):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Dropout(), mlp())
        with stepwell.torch.RemoteOptimizer(net, sgd(net), name, address=server.address) as remote:
            scheduler = schedulers.ExponentialLR(remote, 0.5)
            first = remote.global_step
            train(net, remote, range(first, until), scheduler=scheduler)
        return net, first

    run(name := new_name(), 3)
    net, first = run(name, 6)
    assert first == 3
    torch.testing.assert_close(net.state_dict(), run(new_name(), 6)[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("pace", [0.25, 1, 2])
def test_a_scheduler_resumes_at_any_pace(assert_resumes, pace):
    def script(net, optimizer):
        scheduler = schedulers.ExponentialLR(optimizer, 0.8)

        def catch_up():
            while scheduler.last_epoch < int(optimizer.global_step * pace):
                scheduler.step()

        loop(net, optimizer, catch_up)
        return scheduler.get_last_lr()

    assert_resumes(script)


def test_a_scaler_resumes(assert_resumes):
    def script(net, optimizer):
        scaler = torch.amp.GradScaler("cpu", 1000.0, 1.7, 0.3, growth_interval=2)
        while (step := optimizer.global_step) < STEPS:
            optimizer.zero_grad()
            scaler.scale(loss_of(net, step) * (torch.inf if step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.state_dict()

    assert_resumes(script)


def test_an_edit_after_the_step_happens_once(assert_resumes):
    def script(net, optimizer):
        loop(net, optimizer, lambda: net[0].weight.data.mul_(0.9))

    assert_resumes(script)


def test_a_rate_that_the_script_decays_by_hand_resumes(assert_resumes):
    def script(net, optimizer):
        group = optimizer.param_groups[0]
        loop(net, optimizer, lambda: group.update(lr=group["lr"] * 0.7))
        return group["lr"]

    assert_resumes(script)


def test_a_new_rate_in_the_script_is_used(wrap):
    def run(lr, steps):
        net = mlp()
        with wrap(net, optim.SGD(net.parameters(), lr=lr)) as optimizer:
            train(net, optimizer, steps)
        return net

    reference = mlp()
    for lr, steps in [(0.1, range(2)), (0.3, range(2, 4))]:
        net = run(lr, steps)
        train(reference, optim.SGD(reference.parameters(), lr=lr), steps)
    assert_follows(net, reference)


@pytest.mark.parametrize("tracked", [True, False])
def test_a_new_rate_under_a_scheduler_raises_with_the_way_to_start_afresh(wrap, tracked):
    def run(lr):
        net = mlp()
        with wrap(net, optim.SGD(net.parameters(), lr=lr)) as optimizer:
            scheduler = schedulers.ExponentialLR(optimizer, 0.5)
            if tracked:
                optimizer.track(scheduler=scheduler)
            train(net, optimizer, range(2), scheduler=scheduler)

    run(0.1)
    with pytest.raises(stepwell.InvalidArgument, match=r"another learning rate.*under a new name"):
        run(0.3)


def test_a_loop_that_counts_for_itself_raises_rather_than_lose_a_schedulers_step(wrap):
    def run():
        net = mlp()
        optimizer = wrap(net, sgd(net))
        train(net, optimizer, range(3), scheduler=schedulers.ExponentialLR(optimizer, 0.5))

    run()
    with pytest.raises(stepwell.InvalidArgument, match=r"start it from optimizer\.global_step"):
        run()
