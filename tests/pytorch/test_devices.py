"""What matters on a GPU, as far as a CPU can show it."""

import pytest
import torch
from torch import nn, optim

import stepwell.torch
from stepwell.torch import _host
from tests.pytorch.training import assert_follows, seeded, train


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = nn.Embedding(9, 4, sparse=True)
        self.table = stepwell.torch.Embedding(4, padding_idx=0)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2).requires_grad_(False))

    def forward(self, ids):
        return self.head(self.sparse(ids) + self.table(ids))


def test_nothing_is_made_on_the_default_device(server, new_name):
    """A tensor on "meta" has no values, so using one fails."""
    ids = torch.tensor([0, 1, 2, 2])

    def run(default):
        name = new_name()
        for until in (2, 4):
            net = seeded(Mixed)
            average = seeded(lambda: nn.Linear(2, 2))
            plain = optim.Adagrad(net.parameters(), lr=0.1)
            with torch.device(default):
                optimizer = stepwell.torch.RemoteOptimizer(net, plain, name, address=server.address)
                optimizer.track(average=average)
                steps = range(optimizer.global_step, until)
                train(net, optimizer, steps, loss=lambda net, *_: net(ids).tanh().sum())
                optimizer.pull()
                state = optimizer.state_dict()["state"]
        return net, state

    (net, state), (reference, expected) = run("meta"), run("cpu")
    assert_follows(net, reference)
    torch.testing.assert_close(state, expected)


def test_a_data_parallel_replica_trains_the_table(wrap, client, name):
    table = stepwell.torch.Embedding(2, init=None)
    optimizer = wrap(table, optim.SGD(table.parameters(), lr=1))
    replica = table._replicate_for_data_parallel()  # As nn.DataParallel does on several GPUs.
    replica.weight = table.weight.clone()
    replica(torch.tensor([7])).sum().backward()
    optimizer.step()
    assert client.read(name).lookup("weight", [7]).tolist() == [[-1, -1]]


def test_a_scalers_scale_is_never_made_float64(wrap, monkeypatch):
    """Apple's GPUs have no such type."""
    net, scaler = seeded(Mixed), torch.amp.GradScaler("cpu")
    optimizer = wrap(net, optim.SGD(net.parameters(), lr=0.1))
    scaler.scale(net(torch.tensor([1, 2])).sum()).backward()
    monkeypatch.setattr(torch.Tensor, "double", None)
    scaler.step(optimizer)
    assert optimizer.last_reply.applied


@pytest.mark.parametrize("sizes", [[3 << 18] * 5, [100_000] * 90, [5 << 20, 1000, 9 << 17]])
def test_pinned_memory_is_taken_in_powers_of_two_and_little_is_wasted(monkeypatch, sizes):
    """PyTorch rounds a pinned block up to a power of two, so any other size wastes memory."""
    pinned, empty = [], torch.empty

    def note(size, *, pin_memory=False, **options):
        pinned.extend([size] * pin_memory)
        return empty(size, **options)

    tensors = [torch.zeros(size, dtype=torch.uint8) for size in sizes]
    monkeypatch.setattr(torch, "empty", note)
    slabs = _host._Slabs(sum(sizes))
    assert [slabs.take(tensor).shape for tensor in tensors] == [t.shape for t in tensors]
    assert pinned
    assert all(size.bit_count() == 1 for size in pinned)
    assert sum(pinned) <= 1.1 * sum(sizes) + (1 << 20)
