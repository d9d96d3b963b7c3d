"""A push whose token is refused is in doubt, and its step still counts once."""

import contextlib

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import DiLoCo, RemoteOptimizer
from tests.security.secrets import TOKENS


@pytest.fixture
def token_file(tmp_path):
    (tmp_path / "token").write_text(TOKENS["write"])
    return tmp_path / "token"


@pytest.fixture
def guarded(tmp_path, token_file):
    """The options that reach a server with tokens."""
    (tmp_path / "tokens").write_text(f"{TOKENS['write']} write")
    with stepwell.serve(tokens=tmp_path / "tokens") as server:
        yield {"address": server.address, "token_file": token_file, "timeout": 120}


@pytest.fixture
def net():
    """Its one weight starts at 0, and always has a gradient of 1."""
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    net.weight.grad = torch.ones(1, 1)
    return net


@contextlib.contextmanager
def denied(token_file):
    token_file.write_text(TOKENS["read"])
    with pytest.raises(stepwell.PermissionDenied):
        yield
    token_file.write_text(TOKENS["write"])


def test_closing_gives_the_module_the_step(guarded, token_file, net):
    with (
        RemoteOptimizer(net, optim.SGD(net.parameters(), lr=1), "m", **guarded) as optimizer,
        denied(token_file),
    ):
        optimizer.step()
    assert (optimizer.global_step, net.weight.item()) == (1, -1)


def test_a_diloco_site_loses_no_local_step(guarded, token_file, net):
    inner = optim.SGD(net.parameters(), lr=1)
    with DiLoCo(net, inner, "m", outer=stepwell.SGD(lr=1), every=2, **guarded) as optimizer:
        optimizer.step()
        with denied(token_file):
            optimizer.step()
        for _ in range(4):
            optimizer.step()
    assert net.weight.item() == -6
