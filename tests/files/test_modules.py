"""A module that was trained through the PyTorch wrapper goes through files and copies."""

import pytest
import safetensors.torch
import torch
from torch import nn

import stepwell.torch
from tests.sharding import job


class Net(nn.Module):
    """Has a tensor of each kind that the server stores in a way of its own."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.sparse = nn.Embedding(50, 300, sparse=True)
        self.frozen = nn.Linear(300, 300).bfloat16().requires_grad_(False)
        self.narrow = nn.Linear(300, 8).bfloat16()
        self.norm = nn.BatchNorm1d(8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.phase = nn.Parameter(torch.randn(8, dtype=torch.complex64))
        self.register_buffer("mask", torch.rand(8) < 0.8)
        self.register_buffer("total", torch.rand((), dtype=torch.float64))
        self.register_buffer("codes", torch.randn(8).to(torch.float8_e4m3fn))
        self.register_buffer("unsaved", torch.ones(8), persistent=False)

    def forward(self, ids):
        hidden = self.norm(self.narrow(self.frozen(self.sparse(ids).bfloat16())).float())
        hidden = self.second(nn.functional.dropout(self.first(hidden), 0.25))
        hidden = hidden * self.mask * self.unsaved + self.codes.float()
        self.total += hidden.detach().double().sum() / 3
        return (hidden * self.phase).abs().mean()


class Run:
    def __init__(self, address, name, seed):
        self.net = Net(seed)
        trained = [each for each in self.net.parameters() if each.requires_grad]
        inner = torch.optim.Adagrad(trained, lr=0.1)
        self.optimizer = stepwell.torch.RemoteOptimizer(self.net, inner, name=name, address=address)
        self.average = nn.Linear(300, 300).requires_grad_(False)  # Too large to travel inline.
        self.optimizer.track(average=self.average)

    def train(self, until):
        while self.optimizer.global_step < until:
            self.optimizer.zero_grad()
            loss = self.net(torch.randint(50, (16,)))
            loss.backward()
            self.average.weight.lerp_(loss.detach(), 0.1)
            self.optimizer.step()
        return bits(self.net.state_dict() | self.average.state_dict(prefix="average."))


def bits(tensors):
    return {
        name: (each.dtype, each.shape, each.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, each in tensors.items()
    }


def test_the_weights_are_the_state_dict(lead, name, path):
    run = Run(lead, name, seed=0)
    run.train(3)
    run.optimizer.close()
    job.cli(lead, "export", name, path, "--weights-only")

    exported, fresh = safetensors.torch.load_file(path), Net(seed=1)
    fresh.load_state_dict(exported, strict=True)
    assert bits(exported) == bits(fresh.state_dict()) == bits(run.net.state_dict())

    job.cli(lead, "import", f"{name}-again", path)
    again = Run(lead, f"{name}-again", seed=2)
    assert bits(again.net.state_dict()) == bits(exported)
    again.train(1)


@pytest.mark.parametrize("way", ["file", "copy"])
def test_the_job_carries_on_elsewhere_with_the_same_bits(
    server, three_shards, lead, name, path, way
):
    other = three_shards.address if lead == server.address else server.address
    run = Run(lead, name, seed=0)
    run.train(3)
    if way == "copy":
        job.cli(lead, "copy", name, "--to", other)
    else:
        job.cli(lead, "export", name, path)
        job.cli(other, "import", name, path)
    expected = run.train(6)
    assert Run(other, name, seed=1).train(6) == expected
