"""Modules of every make: tied, frozen, compiled, with buffers, and in other layouts and types."""

import pytest
import torch
from torch import nn, optim

import stepwell
from tests.pytorch.training import (
    assert_same_bits,
    assert_script_agrees,
    batch,
    loss_of,
    mlp,
    seeded,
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


def test_frozen_parameters_are_never_uploaded(wrap, client, name):
    def make():
        return nn.Sequential(nn.Linear(4, 3).requires_grad_(False), nn.Linear(3, 2))

    assert_script_agrees(wrap, training(make))
    assert set(client.read(name).params) == {"1.weight", "1.bias"}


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


def test_masks_and_buffers_outside_the_state_dict_survive(wrap, client, name):
    def make():
        net = nn.Linear(4, 2)
        net.register_buffer("allowed", torch.tensor([True, False]))
        net.register_buffer("additive", torch.tensor([0.0, -torch.inf]))
        net.register_buffer("cache", torch.ones(2), persistent=False)
        return net

    assert_script_agrees(wrap, training(make))
    assert "cache" not in client.read(name).buffers


def test_sparse_and_expanded_buffers_stay_in_the_worker(wrap, client, name):
    net = nn.Linear(4, 2)
    net.register_buffer("neighbours", torch.eye(3).to_sparse())
    net.register_buffer("positions", torch.arange(4).expand(2, -1))
    net.register_buffer("one_row", torch.arange(4).expand(1, -1))
    wrap(net, optim.SGD(net.parameters(), lr=1)).skip()
    assert list(client.read(name).buffers) == ["one_row"]


def test_a_buffer_that_changes_its_shape_is_named(wrap):
    net = nn.Linear(4, 2)
    net.register_buffer("scale", torch.ones(1))
    optimizer = wrap(net, optim.SGD(net.parameters(), lr=1))
    net.scale.resize_(2).fill_(1)
    with pytest.raises(stepwell.InvalidArgument, match="scale"):
        optimizer.step()


def test_float64_buffers_are_rounded_with_a_warning(wrap):
    net = nn.Linear(4, 2)
    net.register_buffer("count", torch.tensor(2.0**24 + 1, dtype=torch.float64))
    with pytest.warns(UserWarning, match="float64 buffers"):
        wrap(net, optim.SGD(net.parameters(), lr=1))
    assert net.count == 2**24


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
