"""Optimizer state on its way to the server and back."""

import copy

import pytest
import torch
from torch import optim
from torch.distributed.checkpoint import state_dict as checkpoint

import stepwell
from tests.pytorch.training import assert_follows, assert_script_agrees, mlp, train


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.Adam, {}),
        (optim.Adam, {"amsgrad": True}),
        (optim.SGD, {"momentum": 0.8}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.Adagrad, {"lr_decay": 0.1}),
    ],
)
def test_loading_at_step_zero_uploads_state_and_takes_its_options(wrap, kind, options):
    net = mlp()
    plain = kind(net.parameters(), lr=0.005, **options)
    train(net, plain, range(3))

    moved = copy.deepcopy(net)
    optimizer = wrap(moved, kind(moved.parameters()))
    optimizer.load_state_dict(plain.state_dict())
    train(moved, optimizer, range(3, 6))
    train(net, plain, range(3, 6))
    assert_follows(moved, net)
    assert not optimizer.resumed


def test_state_loads_into_a_group_that_was_added_after_wrapping(wrap):
    def make(net, wrap):
        optimizer = wrap(net, optim.SGD(net[0].parameters(), lr=0.1))
        optimizer.add_param_group({"params": net[2].parameters(), "momentum": 0.9})
        return optimizer

    net = mlp()
    plain = make(net, lambda net, optimizer: optimizer)
    train(net, plain, range(3))
    moved = copy.deepcopy(net)
    optimizer = make(moved, wrap)
    optimizer.load_state_dict(plain.state_dict())
    train(moved, optimizer, range(3, 6))
    train(net, plain, range(3, 6))
    assert_follows(moved, net)


def test_momentum_that_is_off_at_wrapping_is_kept_for_later(wrap):
    def script(wrap):
        net = mlp()
        optimizer = optim.SGD(net.parameters(), lr=0.1)
        for phase, momentum in enumerate([0.9, 0, 0.9]):
            optimizer.param_groups[0]["momentum"] = momentum
            if phase == 1:
                optimizer = wrap(net, optimizer)
            train(net, optimizer, range(2 * phase, 2 * phase + 2))
        return net

    assert_script_agrees(wrap, script)


def test_what_a_load_hook_returns_is_what_is_uploaded(wrap):
    net = mlp()
    plain = optim.Adam(net.parameters())
    train(net, plain, range(2))
    optimizer = wrap(net, optim.Adam(net.parameters()))
    empty = optimizer.state_dict()
    optimizer.register_load_state_dict_pre_hook(lambda *_: plain.state_dict())
    optimizer.load_state_dict(empty)
    torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adagrad])
def test_loading_the_current_step_changes_nothing(wrap, kind):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, kind(net.parameters(), lr=0.01))
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            optimizer.load_state_dict(optimizer.state_dict())
            train(net, optimizer, [step], scheduler=scheduler)
        return net

    assert_script_agrees(wrap, script)


def test_loading_another_step_raises_and_names_restore(wrap):
    net = mlp()
    optimizer = wrap(net, optim.Adam(net.parameters()))
    train(net, optimizer, [0])
    earlier = optimizer.state_dict()
    train(net, optimizer, [1])
    with pytest.raises(stepwell.InvalidArgument, match=r"at step 2.*restore"):
        optimizer.load_state_dict(earlier)


def test_a_saved_state_dict_loads_without_unpickling(wrap, tmp_path):
    net = mlp()
    optimizer = wrap(net, optim.Adam(net.parameters()))
    train(net, optimizer, range(2))
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    plain = optim.Adam(net.parameters())
    plain.load_state_dict(torch.load(tmp_path / "optimizer.pt", weights_only=True))
    assert plain.state[net[0].weight]["step"] == 2


def test_the_optimizer_itself_cannot_be_copied(wrap):
    net = mlp()
    with pytest.raises(TypeError, match="state_dict"):
        copy.deepcopy(wrap(net, optim.Adam(net.parameters())))


def test_loading_the_current_step_under_warm_up_takes_the_saved_rate(wrap):
    def begin(wrap):
        net = mlp()
        optimizer = wrap(net, optim.Adam(net.parameters(), lr=0.1))
        return net, optimizer, optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)

    net, optimizer, scheduler = begin(wrap)
    train(net, optimizer, range(3), scheduler=scheduler)
    saved = optimizer.state_dict(), scheduler.state_dict()
    net, optimizer, scheduler = begin(wrap)
    optimizer.load_state_dict(saved[0])
    scheduler.load_state_dict(saved[1])
    train(net, optimizer, range(3, 5), scheduler=scheduler)

    reference, plain, scheduler = begin(lambda net, plain: plain)
    train(reference, plain, range(5), scheduler=scheduler)
    assert_follows(net, reference)


def test_adams_state_loads_into_adamw_which_still_decouples_its_decay(wrap):
    def script(wrap):
        net = mlp()
        adam = optim.Adam(net.parameters(), lr=0.05, weight_decay=0.5)
        train(net, adam, range(2))
        optimizer = wrap(net, optim.AdamW(net.parameters()))
        optimizer.load_state_dict(adam.state_dict())
        train(net, optimizer, range(2, 4))
        return net

    assert_script_agrees(wrap, script)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("at", [0, 2])
def test_the_distributed_checkpoint_api_takes_no_step(wrap, flatten, at):
    options = checkpoint.StateDictOptions(flatten_optimizer_state_dict=flatten)
    net, reference = mlp(), mlp()
    optimizer, plain = wrap(net, optim.AdamW(net.parameters())), optim.AdamW(reference.parameters())
    train(net, optimizer, range(at))
    optimizer.zero_grad()
    weights, state = checkpoint.get_state_dict(net, optimizer, options=options)
    checkpoint.set_state_dict(
        net, optimizer, model_state_dict=weights, optim_state_dict=state, options=options
    )
    assert optimizer.global_step == at
    train(net, optimizer, range(at, 4))
    train(reference, plain, range(4))
    assert_follows(net, reference)


def test_a_distributed_checkpoint_of_a_plain_run_loads_into_a_new_model(wrap):
    net, reference = mlp(seed=1), mlp()
    plain = optim.AdamW(reference.parameters())
    train(reference, plain, range(2))
    weights, state = checkpoint.get_state_dict(reference, plain)
    optimizer = wrap(net, optim.AdamW(net.parameters()))
    checkpoint.set_state_dict(net, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(net, optimizer, range(2, 4))
    train(reference, plain, range(2, 4))
    assert_follows(net, reference)


def test_the_state_attribute_says_where_the_state_is(wrap):
    net = mlp()
    optimizer = wrap(net, optim.Adam(net.parameters()))
    with pytest.raises(stepwell.InvalidArgument, match=r"read it with state_dict\(\)"):
        optimizer.state[net[0].weight]["exp_avg"]
