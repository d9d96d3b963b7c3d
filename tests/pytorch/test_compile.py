"""torch.compile, of modules with tables and of the step."""

import pytest
import torch
from torch import nn, optim

import stepwell.torch
from tests.pytorch.training import (
    assert_same_bits,
    assert_script_agrees,
    loss_of,
    mlp,
    seeded,
    train,
)


def lookup_loss(net, step, worker):
    return net(torch.tensor([step, 1, 1])).square().mean()


@pytest.mark.parametrize(
    "table",
    [lambda: nn.Embedding(9, 4, sparse=True), lambda: stepwell.torch.Embedding(4)],
    ids=["sparse", "table"],
)
def test_a_compiled_module_with_a_table_trains_as_the_plain_one_does(server, new_name, table):
    def run(dress):
        net = seeded(lambda: nn.Sequential(table(), nn.Linear(4, 2)))
        plain = optim.SGD(net.parameters(), lr=0.1)
        with stepwell.torch.RemoteOptimizer(
            net, plain, new_name(), address=server.address
        ) as remote:
            train(dress(net), remote, range(3), loss=lookup_loss)
            return net, net[0](torch.arange(9))

    net, rows = run(lambda net: torch.compile(net, backend="aot_eager"))
    reference, expected = run(lambda net: net)
    assert_same_bits(net, reference)
    assert torch.equal(rows, expected)


def test_a_compiled_step_is_a_step(wrap):
    def script(wrap):
        net = mlp()
        optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1, momentum=0.9))

        @torch.compile(backend="eager")
        def step():
            optimizer.step()
            optimizer.zero_grad()

        for batch in range(3):
            loss_of(net, batch).backward()
            step()
        return net

    assert_script_agrees(wrap, script)
