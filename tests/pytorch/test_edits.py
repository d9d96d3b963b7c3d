"""What a script does to its weights and gradients counts, or is refused by name."""

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import _checksums
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    assert_script_agrees,
    loss_of,
    mlp,
    run_workers,
    seeded,
    sgd,
    step_on_mean,
    train,
)


def clamp_through_data(net):
    net[0].weight.data.clamp_(-0.2, 0.2)


@torch.no_grad()
def clamp_without_grad(net):
    net[0].weight.clamp_(-0.2, 0.2)


def replace_data(net):
    net[2].weight.data = nn.functional.normalize(net[2].weight.data)


def write_through_numpy(net):
    net[2].bias.detach().numpy()[0] = 0.25


def load_other_weights(net):
    net.load_state_dict(mlp(seed=1).state_dict())


EDITS = [
    clamp_through_data,
    clamp_without_grad,
    replace_data,
    write_through_numpy,
    load_other_weights,
]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_before_and_after_each_step_reaches_the_server(wrap, exported, edit):
    def work(rank, seat):
        net = mlp()
        with wrap(net, optim.Adam(net.parameters(), lr=0.05), **seat) as optimizer:
            edit(net)
            for step in range(3):
                train(net, optimizer, [step], worker=rank)
                edit(net)
        return net

    reference = mlp()
    plain = optim.Adam(reference.parameters(), lr=0.05)
    edit(reference)
    for step in range(3):
        step_on_mean(reference, plain, [loss_of(reference, step, rank) for rank in range(2)])
        edit(reference)
    for net in run_workers(2, work):
        assert_follows(net, reference)
    torch.testing.assert_close(exported(), dict(net.state_dict()), rtol=0, atol=0)


def test_a_layer_that_edits_its_own_weights_follows_pytorch(wrap):
    def script(wrap):
        net = seeded(lambda: nn.Embedding(6, 3, max_norm=0.5))
        optimizer = wrap(net, sgd(net))
        train(
            net, optimizer, range(5), loss=lambda net, step, _: net(torch.tensor([step, 1])).sum()
        )
        return net

    assert_script_agrees(wrap, script)


def test_an_edit_of_a_half_precision_weight_keeps_the_masters_of_the_rest(wrap, client, name):
    net = nn.Linear(2, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(net.weight)
    with wrap(net, optim.SGD(net.parameters(), lr=2**-12)) as optimizer:
        train(net, optimizer, [0], loss=lambda net, *_: net.weight.sum())
        net.weight.data[0, 0] = 0
    assert client.read(name).params["weight"].tolist() == [[0, 1 - 2**-12]]


def test_pull_drops_an_edit(wrap):
    net = mlp()
    optimizer = wrap(net, sgd(net))
    load_other_weights(net)
    optimizer.pull()
    assert_same_bits(net, mlp())


def errors_of_two(wrap, script, **options):
    """Runs `script(net, optimizer, rank)` on two workers, each of which must raise."""

    def work(rank, seat):
        net = mlp()
        optimizer = wrap(net, optim.SGD(net[0].parameters(), lr=0.1), **seat, **options)
        with pytest.raises(stepwell.InvalidArgument) as raised:
            script(net, optimizer, rank)
        return str(raised.value)

    return run_workers(2, work)


def test_edits_that_differ_by_worker_raise(wrap):
    def script(net, optimizer, rank):
        net[0].bias.data.fill_(rank)
        train(net, optimizer, [0], worker=rank)

    for error in errors_of_two(wrap, script):
        assert "0.bias" in error and "drift apart" in error


def test_parameters_that_each_worker_steps_for_itself_raise(wrap):
    def script(net, optimizer, rank):
        local = sgd(net[2])
        for step in range(2):
            train(net, optimizer, [step], worker=rank)
            local.step()

    for error in errors_of_two(wrap, script):
        assert "give it to a wrapped optimizer" in error


@pytest.mark.parametrize(
    ("clip", "remedy"),
    [
        (nn.utils.clip_grad_norm_, "clip=stepwell.ClipNorm(0.05)"),
        (nn.utils.clip_grad_value_, "clip=stepwell.ClipValue("),
    ],
)
def test_clipping_before_the_mean_raises_with_the_line_to_write(wrap, clip, remedy):
    def script(net, optimizer, rank):
        loss_of(net, 0, rank).backward()
        clip(net[0].parameters(), 0.05)
        optimizer.step()

    for error in errors_of_two(wrap, script):
        assert remedy in error


def test_gradients_that_one_worker_drops_raise(wrap):
    def script(net, optimizer, rank):
        loss_of(net, 0, rank).backward()
        if rank == 1:  # As a script does that skips a step on a spike.
            optimizer.zero_grad()
        optimizer.step()

    for error in errors_of_two(wrap, script):
        assert "changed their own gradients" in error


def halve(net):
    for param in net.parameters():
        param.grad.data /= 2


def clip_to_a_limit_that_is_never_reached(net):
    nn.utils.clip_grad_norm_(net.parameters(), 1e6)


def mask(net):
    net[0].weight.grad[0] = 0


@pytest.mark.parametrize(
    ("change", "options"),
    [(halve, {}), (clip_to_a_limit_that_is_never_reached, {}), (mask, {"check_gradients": False})],
)
def test_a_linear_change_of_scaled_gradients_is_the_same_change_of_the_mean(wrap, change, options):
    def work(rank, seat):
        net, scaler = mlp(), torch.amp.GradScaler("cpu")
        with wrap(net, sgd(net), **seat, **options) as optimizer:
            scaler.scale(loss_of(net, 0, rank)).backward()
            scaler.unscale_(optimizer)
            change(net)
            scaler.step(optimizer)
        return net

    reference = mlp()
    ((loss_of(reference, 0, 0) + loss_of(reference, 0, 1)) / 2).backward()
    change(reference)
    sgd(reference).step()
    for net in run_workers(2, work):
        assert_follows(net, reference)


def test_one_worker_may_clip_for_itself(wrap):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, sgd(net))
        loss_of(net, 0).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)
        optimizer.step()
        return net

    assert_script_agrees(wrap, script)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str
)
@pytest.mark.parametrize("size", [2, 1024, 5000])
def test_the_checksum_for_accelerators_sees_one_changed_bit_and_a_swap(dtype, size):
    tensor = (torch.arange(size) % 251).to(dtype)
    before = _checksums.on_device(tensor)
    assert _checksums.on_device(tensor.clone()) == before
    assert _checksums.on_device(tensor.flip(0)) != before
    for at in (0, tensor.nbytes // 2, tensor.nbytes - 1):
        for bit in (1, 128):
            changed = tensor.clone()
            changed.view(torch.uint8)[at] ^= bit
            assert _checksums.on_device(changed) != before
