"""Small modules to publish, and ways to change and check them."""

import copy

import torch
from torch import nn

from stepwell.torch._host import as_bytes
from tests.pytorch.training import seeded


class Policy(nn.Module):
    """Its embedding is tied to its head, and takes over a span in any type."""

    def __init__(self, tied=True):
        super().__init__()
        self.embed = nn.Embedding(4200, 128)
        self.norm = nn.BatchNorm1d(128)
        self.head = nn.Linear(128, 4200, bias=False)
        self.register_buffer("cache", torch.randn(3), persistent=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids)))


def policy(seed=0, dtype=torch.bfloat16, tied=True):
    return seeded(lambda: Policy(tied), seed).to(dtype)


def holding(**tensors):
    """A module with these buffers."""
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


@torch.no_grad()
def nudge(net, every=101):
    """Changes some elements of each parameter, as a small step does."""
    for param in net.parameters():
        values = param.flatten().clone()
        values[::every] *= 1.02
        param.copy_(values.view(param.shape))


def bits(net, dtype=None):
    """A copy of its tensors' bytes, with floats in `dtype` if that is given."""
    state = (net if dtype is None else copy.deepcopy(net).to(dtype)).state_dict()
    return {name: as_bytes(value).tobytes() for name, value in state.items()}


def assert_holds(net, expected):
    """`expected` is a module, or its `bits`."""
    own, expected = bits(net), expected if isinstance(expected, dict) else bits(expected)
    assert own.keys() == expected.keys()
    assert [name for name in own if own[name] != expected[name]] == []


def size_of(net):
    return sum(param.nbytes for param in net.parameters())
