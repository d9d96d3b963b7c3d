"""stepwell.torch gives the same bits on three shards as on one server."""

import pytest
import torch
from torch import nn

from stepwell.torch import RemoteOptimizer
from tests.pytorch.training import assert_same_bits, loss_of, run_workers, seeded

torch.set_num_threads(1)


def network():
    layers = [nn.Linear(4, 600), nn.BatchNorm1d(600), nn.Linear(600, 600), nn.Linear(600, 2)]
    return nn.Sequential(*layers)


def train(address, name, before_step, **options):
    """One of two workers' modules, and its optimizer's state."""

    def work(rank, seat):
        net = seeded(network)
        plain = torch.optim.AdamW(net.parameters())
        with RemoteOptimizer(
            net, plain, name, address=address, timeout=60, **seat, **options
        ) as optimizer:
            for step in range(4):
                optimizer.zero_grad()
                loss_of(net, step, rank).backward()
                before_step(net)
                optimizer.step()
            return net, optimizer.state_dict()["state"]

    return run_workers(2, work)[0]


@pytest.mark.parametrize(
    ("overlap", "transport", "before_step"),
    [
        pytest.param(False, "auto", lambda net: None, id="plain"),
        pytest.param(True, "auto", lambda net: None, id="overlap"),
        pytest.param(True, "tcp", lambda net: None, id="overlap on tcp"),
        pytest.param(True, "tcp", lambda net: net[2].weight.grad.mul_(0.5), id="scaled afterwards"),
        pytest.param(
            True, "tcp", lambda net: setattr(net[2].weight, "grad", None), id="dropped afterwards"
        ),
    ],
)
def test_three_shards_give_the_same_bits(
    server, three_shards, name, overlap, transport, before_step
):
    reference, reference_state = train(server.address, name, before_step, overlap=False)
    net, state = train(
        three_shards.address, name, before_step, overlap=overlap, transport=transport
    )
    assert_same_bits(net, reference)
    torch.testing.assert_close(state, reference_state, rtol=0, atol=0)
