"""Sending gradients during the backward pass changes no result."""

import pytest
import torch

import stepwell.torch
from stepwell.torch import _optimizer, _overlap


def train(server, name, overlap, passes, before_step):
    """The final weights, and the gradients that were under way after the last backward pass."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3)))
    plain = torch.optim.AdamW(net.parameters())
    with stepwell.torch.RemoteOptimizer(
        net, plain, name, address=server.address, transport="tcp", overlap=overlap
    ) as optimizer:
        for step, count in enumerate(passes):
            optimizer.zero_grad()
            for _ in range(count):
                net(torch.randn(4, 600)).square().mean().backward()
            ahead = set(optimizer._seat.model._stream.ahead) if step > 0 else set()
            before_step(net)
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(net.parameters()), ahead


@pytest.mark.parametrize(
    ("passes", "before_step"),
    [
        pytest.param([1, 1, 1, 1], lambda net: None, id="plain"),
        pytest.param([2, 2, 2, 3, 3], lambda net: None, id="accumulation"),
        pytest.param(
            [1, 1, 1, 1],
            lambda net: torch.nn.utils.clip_grad_norm_(net.parameters(), 1e-9),
            id="clipped afterwards",
        ),
        pytest.param(
            [1, 1, 1, 1], lambda net: net[2].weight.grad.data.neg_(), id="changed through data"
        ),
        pytest.param(
            [1, 1, 1, 1], lambda net: setattr(net[2].weight, "grad", None), id="dropped afterwards"
        ),
    ],
)
def test_overlap_gives_the_same_bits(server, new_name, passes, before_step):
    expected, _ = train(server, new_name(), False, passes, before_step)
    weights, ahead = train(server, new_name(), True, passes, before_step)
    assert "2.weight" in ahead
    assert torch.equal(weights, expected)


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_each_gradient_is_brought_to_the_host_once(wrap, monkeypatch, transport):
    """On a GPU that is a copy."""
    net = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3)))
    optimizer = wrap(net, torch.optim.SGD(net.parameters()), transport=transport, overlap=True)
    brought = []

    def note(module, name):
        bring = getattr(module, name)
        monkeypatch.setattr(module, name, lambda grads: brought.extend(grads) or bring(grads))

    note(_overlap, "start_arrays")
    note(_optimizer, "gradient_arrays")
    for _ in range(3):
        brought.clear()
        net(torch.ones(600)).sum().backward()
        early = len(brought)
        optimizer.step()
    assert sorted(brought) == sorted(net.state_dict())
    assert (early > 0) == (transport == "tcp")
