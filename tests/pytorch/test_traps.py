"""Mistakes that would otherwise be silent, and steps that are cut short."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import stepwell
from tests.python.waiting import eventually, has_pushed, timing_out
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    loss_of,
    mlp,
    run_workers,
    sgd,
    train,
)


def test_weights_assigned_after_wrapping_raise(wrap):
    net = mlp()
    optimizer = wrap(net, sgd(net))
    net.load_state_dict(mlp(seed=1).state_dict(), assign=True)
    with pytest.raises(stepwell.InvalidArgument, match="was replaced"):
        train(net, optimizer, [0])


def test_stepping_the_wrapped_optimizer_raises(wrap):
    net = mlp()
    local = sgd(net)
    optimizer = wrap(net, local)
    with pytest.raises(stepwell.InvalidArgument, match="taken twice"):
        train(net, local, [0])
    assert_same_bits(net, mlp())
    optimizer.close()
    train(net, local, [0])


def test_weights_that_are_swapped_out_and_back_are_no_mistake(wrap):
    net = mlp()
    optimizer = wrap(net, sgd(net))
    train(net, optimizer, [0])
    saved = {key: value.clone() for key, value in net.state_dict().items()}
    net.load_state_dict(mlp(seed=1).state_dict())
    net.load_state_dict(saved)
    train(net, optimizer, [1])
    assert optimizer.global_step == 2


def test_a_step_that_raises_does_not_upset_the_scalers_next_one(wrap):
    net, reference = mlp(), mlp()
    optimizer = wrap(net, sgd(net))
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(net, 0)).backward()
    with pytest.raises(stepwell.InvalidArgument, match="weight"):
        scaler.step(optimizer, weight=-1)

    optimizer.zero_grad()
    scaler.scale(loss_of(net, 1)).backward()
    scaler.step(optimizer)
    train(reference, sgd(reference), [1])
    assert_follows(net, reference)


@pytest.fixture(params=["timeout", "ctrl-c"])
def in_doubt(request, wrap, client, name):
    """A module and its optimizer, whose first step was cut short and has since been applied."""
    nets = [mlp(), mlp()]
    cut_short, peer = run_workers(2, lambda rank, seat: wrap(nets[rank], sgd(nets[rank]), **seat))

    def interrupt():
        eventually(lambda: has_pushed(client, name))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    if request.param == "timeout":
        with timing_out(cut_short._seat.model, once=lambda: has_pushed(client, name)):
            train(nets[0], cut_short, [0])
    else:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
        with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
            pool.submit(interrupt)
            train(nets[0], cut_short, [0])
    peer.skip()
    peer.close()
    return nets[0], cut_short


@pytest.mark.parametrize("call", ["pull", "state_dict", "close"])
def test_settling_a_step_brings_the_module_up_to_date(in_doubt, call):
    net, optimizer = in_doubt
    assert_same_bits(net, mlp())
    getattr(optimizer, call)()
    reference = mlp()
    train(reference, sgd(reference), [0])
    assert_follows(net, reference)
    assert optimizer.global_step == 1


def test_a_step_in_doubt_that_is_repeated_counts_once(in_doubt):
    net, optimizer = in_doubt
    optimizer.step()
    reference = mlp()
    train(reference, sgd(reference), [0])
    assert_follows(net, reference)
    assert optimizer.global_step == optimizer.last_reply.global_step == 1


def test_another_step_settles_it_and_raises_and_the_loop_can_go_on(in_doubt):
    net, optimizer = in_doubt
    with pytest.raises(stepwell.InvalidArgument, match=r"settled as step 1.*was not taken"):
        train(net, optimizer, [1])
    net.load_state_dict(net.state_dict())
    train(net, optimizer, [1])
    assert optimizer.global_step == 2


def test_a_change_in_the_module_is_noticed_while_a_step_is_in_doubt(in_doubt):
    net, optimizer = in_doubt
    net.load_state_dict(mlp(seed=1).state_dict())
    with pytest.raises(stepwell.InvalidArgument, match="was changed"):
        train(net, optimizer, [1])
