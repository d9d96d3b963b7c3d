"""What training loops do with an optimizer: schedulers, closures, hooks, groups and scalers."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import stepwell
from tests.pytorch.training import (
    assert_follows,
    assert_script_agrees,
    batch,
    loss_of,
    mlp,
    seeded,
    train,
)


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("built", ["before wrapping", "after wrapping"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.RMSprop])
def test_one_cycle_moves_each_groups_rate_and_momentum(wrap, kind, built):
    def script(wrap):
        net = mlp()
        local = kind([{"params": net[0].parameters()}, {"params": net[2].parameters()}])
        optimizer = wrap(net, local) if built == "after wrapping" else local
        scheduler = lr_scheduler.OneCycleLR(optimizer, [0.01, 0.003], total_steps=12)
        if built == "before wrapping":
            optimizer = wrap(net, local)
        train(net, optimizer, range(12), scheduler=scheduler)
        return net

    assert_script_agrees(wrap, script)


def test_a_closure_is_evaluated_with_gradients_and_its_loss_returned(wrap):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, optim.Adam(net.parameters(), lr=0.01))
        losses = []

        def closure():
            optimizer.zero_grad()
            losses.append(loss_of(net, len(losses)))
            losses[-1].backward()
            return losses[-1]

        with torch.no_grad():
            for step in range(3):
                assert optimizer.step(closure) is losses[step]
        return net

    assert_script_agrees(wrap, script)


def test_hooks_from_before_and_after_wrapping_run_once_a_step(wrap):
    def script(wrap):
        net, calls = mlp(), []
        local = optim.SGD(net.parameters(), lr=0.1)

        def double_a_gradient(*_):
            net[0].weight.grad.mul_(2)

        local.register_step_pre_hook(double_a_gradient)
        optimizer = wrap(net, local)
        optimizer.register_step_post_hook(lambda *_: calls.append(net[0].bias.detach().clone()))
        train(net, optimizer, range(3))
        assert len(calls) == 3
        assert torch.equal(calls[-1], net[0].bias)
        return net

    assert_script_agrees(wrap, script)


def test_gradients_accumulate_between_steps(wrap):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, optim.Adam(net.parameters(), lr=0.01))
        for index in range(9):
            loss_of(net, index).backward()
            if index % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        return net

    assert_script_agrees(wrap, script)


def test_a_group_with_new_layers_and_new_options_joins_midway(wrap):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1))
        train(net, optimizer, range(3))
        head = seeded(lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)))
        net.append(head)
        optimizer.add_param_group({"params": head.parameters(), "lr": 0.02, "momentum": 0.9})
        train(net, optimizer, range(3, 7))
        return net

    assert_script_agrees(wrap, script)


def test_a_refused_group_leaves_the_optimizer_as_it_was(wrap):
    net = mlp()
    optimizer = wrap(net, optim.SGD(net.parameters()))
    with pytest.raises(stepwell.InvalidArgument, match="not in the module"):
        optimizer.add_param_group({"params": nn.Linear(2, 2).parameters()})
    train(net, optimizer, range(1))
    assert (len(optimizer.param_groups), optimizer.global_step) == (1, 1)


@pytest.mark.parametrize("clip", [False, True], ids=["scaled", "unscaled-to-clip"])
def test_a_scalers_overflow_becomes_a_skipped_round(wrap, client, name, clip):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1, momentum=0.9))
        scaler = torch.amp.GradScaler("cpu", init_scale=1000.0, growth_interval=2)
        for step in range(7):
            optimizer.zero_grad()
            scaler.scale(loss_of(net, step) * (torch.inf if step == 3 else 1)).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2000
        return net

    assert_script_agrees(wrap, script)
    assert client.read(name).global_step == 7


def test_a_gradient_that_is_not_finite_is_refused_and_the_loop_can_go_on(wrap):
    net, reference = mlp(), mlp()
    optimizer = wrap(net, optim.Adam(net.parameters()))
    (loss_of(net, 0) * torch.nan).backward()
    with pytest.raises(stepwell.NonFinite):
        optimizer.step()
    train(net, optimizer, range(2))
    train(reference, optim.Adam(reference.parameters()), range(2))
    assert_follows(net, reference)


def test_forked_data_loader_workers_leave_the_connection_alone(wrap):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, optim.Adam(net.parameters(), lr=0.01))
        data = [batch(step) for step in range(4)]
        loader = DataLoader(data, batch_size=None, num_workers=2, multiprocessing_context="fork")
        for _ in range(3):  # Later epochs fork while the step's stream is open.
            for inputs, targets in loader:
                optimizer.zero_grad()
                nn.functional.mse_loss(net(inputs), targets).backward()
                optimizer.step()
        return net

    assert_script_agrees(wrap, script)
