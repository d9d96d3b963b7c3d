"""Modules of every make: tied, wrapped, scripted, and in other layouts and types."""

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stepwell
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    assert_script_agrees,
    batch,
    loss_of,
    mlp,
    seeded,
    sgd,
    train,
)


def training(make, loss=loss_of):
    """A script that trains the module from `make`."""

    def script(wrap):
        net = seeded(make)
        optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.05, momentum=0.9))
        train(net, optimizer, range(5), loss=loss)
        return net

    return script


def test_tied_weights_are_stored_once(wrap, client, name):
    def make():
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
        net[2].weight = net[0].weight
        return net

    assert_script_agrees(wrap, training(make))
    assert set(client.read(name).params) == {"0.weight", "0.bias", "2.bias", "3.weight", "3.bias"}


def test_two_parameters_on_one_storage_both_move_it(wrap):
    def make():
        net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))
        net[2].weight = nn.Parameter(net[0].weight.detach())
        return net

    assert_script_agrees(wrap, training(make))


def test_complex_parameters_are_stepped_as_pytorch_does(wrap, exported):
    def script(wrap):
        net = seeded(lambda: nn.Linear(4, 2, dtype=torch.complex64))
        optimizer = wrap(net, optim.Adam(net.parameters(), lr=0.01))
        train(
            net, optimizer, range(5), loss=lambda net, step, _: net(batch(step)[0] * 1j).abs().sum()
        )
        return net

    assert_script_agrees(wrap, script)
    torch.testing.assert_close(exported(), dict(script(lambda _, plain: plain).state_dict()))


def test_float64_parameters_are_narrowed_only_on_request(wrap):
    net = mlp().double()
    with pytest.raises(stepwell.InvalidArgument, match="narrow=True"):
        wrap(net, optim.SGD(net.parameters()))
    optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1), narrow=True)
    train(net, optimizer, [0], loss=lambda net, step, _: net(batch(step)[0].double()).sum())
    reference = mlp()
    train(reference, sgd(reference), [0], loss=lambda net, step, _: net(batch(step)[0]).sum())
    assert_follows(net, reference.double())


def test_a_layer_that_hides_its_wrapper_keeps_the_names_of_its_state_dict(wrap, client, name):
    def make():
        return nn.Sequential(checkpoint_wrapper(nn.Linear(4, 3)), nn.Linear(3, 2))

    assert_script_agrees(wrap, training(make))
    assert set(client.read(name).params) == {"0.weight", "0.bias", "1.weight", "1.bias"}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
@pytest.mark.parametrize("traced", [False, True])
def test_a_scripted_module_trains_as_the_plain_one_does(wrap, traced):
    def make():
        net = nn.Sequential(nn.Linear(4, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 2))
        return torch.jit.trace(net, batch(0)[0]) if traced else torch.jit.script(net)

    assert_script_agrees(wrap, training(make))


def test_parameters_can_be_unfrozen_and_frozen_midway(wrap):
    def script(wrap):
        net = mlp()
        net[0].requires_grad_(False)
        optimizer = wrap(net, optim.AdamW(net.parameters(), lr=0.01))
        train(net, optimizer, range(2))
        net[0].requires_grad_(True)
        net[2].requires_grad_(False)
        train(net, optimizer, range(2, 5))
        return net

    assert_script_agrees(wrap, script)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_batch_norm_cnn_keeps_its_statistics_on_the_server(wrap, client, name, layout):
    def make():
        net = nn.Sequential(nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Conv2d(3, 2, 2))
        return net.to(memory_format=layout)

    def loss(net, step, worker):
        images = torch.randn(4, 2, 4, 4, generator=torch.Generator().manual_seed(step))
        assert net[0].weight.is_contiguous(memory_format=layout)
        return net(images.to(memory_format=layout)).square().mean()

    assert_script_agrees(wrap, training(make, loss))
    reference = training(make, loss)(lambda net, optimizer: optimizer)
    stored = client.read(name)
    for key, value in reference.state_dict().items():
        torch.testing.assert_close(torch.tensor({**stored.params, **stored.buffers}[key]), value)


@pytest.mark.parametrize("option", ["groups", "buffers", "tables", "optimizer_state"])
def test_an_option_that_comes_from_the_module_is_refused(wrap, option):
    net = nn.Linear(4, 2)
    with pytest.raises(stepwell.InvalidArgument, match=option):
        wrap(net, optim.SGD(net.parameters(), lr=1), **{option: {}})


def test_sparse_gradients_are_sent_as_dense_ones_if_momentum_moves_every_row(wrap):
    def loss(net, step, worker):
        return net(torch.tensor([step, 1, 1])).square().mean()

    assert_script_agrees(wrap, training(lambda: nn.Embedding(6, 3, sparse=True), loss))


def test_a_compiled_module_trains_as_the_plain_one_does(wrap, client, name):
    def make():
        return torch.compile(nn.Linear(4, 2), backend="eager")

    assert_script_agrees(wrap, training(make))
    assert set(client.read(name).params) == {"weight", "bias"}


def compile_a_layer(net):
    net[0] = torch.compile(net[0], backend="eager")
    return net


@pytest.mark.parametrize("dress", [nn.DataParallel, compile_a_layer])
def test_a_model_resumes_whatever_its_module_is_wrapped_in(wrap, dress):
    net, other = mlp(), mlp(seed=1)
    train(net, wrap(net, optim.SGD(net.parameters(), lr=0.1)), range(2))
    assert wrap(dress(other), optim.SGD(other.parameters(), lr=0.1)).resumed
    torch.testing.assert_close(list(other.parameters()), list(net.parameters()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_parameters_get_float32_masters(wrap, client, name, dtype):
    net = mlp().to(dtype)
    masters = mlp().to(dtype).float()
    # Most of these steps are too small for the module's own type to hold.
    optimizer = wrap(net, optim.SGD(net.parameters(), lr=2**-10))
    plain = optim.SGD(masters.parameters(), lr=2**-10)
    for step in range(20):
        optimizer.zero_grad()
        net(batch(step)[0].to(dtype)).square().mean().backward()
        for master, param in zip(masters.parameters(), net.parameters(), strict=True):
            master.grad = param.grad.float()
        optimizer.step()
        plain.step()

    stored = {key: torch.tensor(value) for key, value in client.read(name).params.items()}
    torch.testing.assert_close(stored, dict(masters.state_dict()), rtol=0, atol=0)
    assert_same_bits(net, masters.to(dtype))
