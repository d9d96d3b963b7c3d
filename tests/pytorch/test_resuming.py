"""A loop that stops after any step resumes to the same bits, with no call to `track()`."""

import random

import numpy as np
import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as schedulers

import stepwell
from tests.pytorch.resuming import STEPS
from tests.pytorch.training import assert_follows, loss_of, mlp, run_workers, sgd, train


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


@pytest.mark.parametrize("header", ["while", "for"])
def test_a_batch_that_is_used_after_the_step_is_drawn_again(assert_resumes, header):
    def script(net, optimizer):
        own, upcoming = torch.Generator().manual_seed(1), torch.randn(6, 4)

        def iterate():
            nonlocal upcoming
            optimizer.zero_grad()
            net(upcoming).square().mean().backward()
            upcoming = torch.randn(6, 4) + torch.randn(4, generator=own)
            optimizer.step()

        optimizer.track(own=own)
        if header == "for":
            for _ in range(optimizer.global_step, STEPS):
                iterate()
        else:
            while optimizer.global_step < STEPS:
                iterate()
                torch.rand(())

    assert_resumes(script)


def test_data_that_is_drawn_between_reading_the_position_and_the_loop_is_the_same(assert_resumes):
    def script(net, optimizer):
        first = optimizer.global_step
        data = torch.randn(STEPS, 6, 4)
        train(net, optimizer, range(first, STEPS), loss=lambda net, step, _: net(data[step]).sum())

    assert_resumes(script)


def test_layers_that_were_frozen_or_unfrozen_at_one_step_stay_so(assert_resumes):
    def script(net, optimizer):
        while (step := optimizer.global_step) < STEPS:
            if step in (2, 5):
                net[0].requires_grad_(step == 5)
            train(net, optimizer, [step])

    assert_resumes(script)


def test_a_group_that_was_added_at_one_step_and_is_now_missing_raises(wrap):
    def run(until):
        net = mlp()
        optimizer = wrap(net, sgd(net[0]))
        while (step := optimizer.global_step) < until:
            if step == 1:
                optimizer.add_param_group({"params": net[2].parameters()})
            train(net, optimizer, [step])

    run(3)
    with pytest.raises(stepwell.InvalidArgument, match="whenever global_step is past that step"):
        run(5)


def test_running_a_finished_job_again_leaves_its_model_alone(wrap, exported):
    def run():
        net = mlp()
        with wrap(net, sgd(net)) as optimizer:
            net.load_state_dict(mlp(seed=1).state_dict())
            loop(net, optimizer)
            net[0].weight.data.mul_(2)
        return dict(net.state_dict())

    expected = run()
    with pytest.warns(UserWarning, match="had ended already"):
        again = run()
    torch.testing.assert_close([again, exported()], [expected] * 2, rtol=0, atol=0)


def test_loading_older_weights_over_a_run_that_was_killed_raises(wrap):
    net = mlp()
    train(net, wrap(net, optim.Adam(net.parameters())), range(2))
    optimizer = wrap(net, optim.Adam(net.parameters()))
    net.load_state_dict(mlp().state_dict())
    with pytest.raises(stepwell.InvalidArgument, match="resuming needs no checkpoint"):
        train(net, optimizer, [0])


def test_a_worker_that_restarts_after_another_has_closed_makes_the_last_edit_once(wrap):
    def run(seat, closes):
        net, seen = mlp(), []
        optimizer = wrap(net, sgd(net), **seat)
        loop(net, optimizer, lambda: seen.append(net[0].weight.data.mul_(0.5).clone()))
        if closes:
            optimizer.close()
        return seen[-1]

    first, _ = run_workers(2, lambda rank, seat: run(seat, closes=rank == 0))
    assert torch.equal(run({"mode": stepwell.Sync(2), "worker": 1}, closes=True), first)


def test_a_script_that_leaves_out_the_clipping_and_the_schedule_keeps_them(wrap):
    net = torch.nn.Linear(1, 1, bias=False)
    kept = {"clip": stepwell.ClipValue(2), "schedule": stepwell.ConstantLR(0.5)}
    for options, moved in [(kept, 1), ({}, 1), ({"clip": None}, 50), ({"schedule": None}, 100)]:
        with wrap(net, optim.SGD(net.parameters(), lr=1), **options) as optimizer:
            before = net.weight.item()
            net.weight.grad = torch.full((1, 1), 100.0)
            optimizer.step()
            assert before - net.weight.item() == pytest.approx(moved)
