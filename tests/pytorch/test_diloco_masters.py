"""Under DiLoCo, a 16-bit module is trained through float32 masters."""

import copy

import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import DiLoCo
from tests.pytorch.training import batch, mlp

EVERY = 4


@pytest.fixture
def site(server, name):
    def site(net, inner, **options):
        usual = {"outer": stepwell.SGD(lr=1), "every": EVERY, "address": server.address}
        return DiLoCo(net, inner, name, **usual | options)

    return site


def backward(net, step):
    inputs, targets = batch(step)
    loss = nn.functional.mse_loss(net(inputs.to(net[0].weight.dtype)).float(), targets)
    loss.backward()
    return loss


@pytest.mark.parametrize("options", [{}, {"fragments": 2, "overlap": 1}], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_global_model_follows_float32_on_the_same_gradients(site, client, name, dtype, options):
    net = mlp().to(dtype)
    reference = copy.deepcopy(net).float()
    plain = optim.AdamW(reference.parameters(), lr=1e-4)  # Mostly less than 16 bits can show.
    with site(net, optim.AdamW(net.parameters(), lr=1e-4), **options) as optimizer:
        for step in range(3 * EVERY + 1):
            optimizer.zero_grad()
            backward(net, step)
            for ours, theirs in zip(net.parameters(), reference.parameters(), strict=True):
                theirs.grad = ours.grad.float()
            optimizer.step()
            plain.step()

    stored = {key: torch.tensor(each) for key, each in client.read(name).params.items()}
    torch.testing.assert_close(stored, reference.state_dict(), rtol=0, atol=2e-7)
    rounded = {key: each.to(dtype) for key, each in stored.items()}
    torch.testing.assert_close(net.state_dict(), rounded, rtol=0, atol=0)


def test_an_edit_replaces_only_the_masters_that_it_changes(site, client, name):
    net = nn.LayerNorm(2, bias=False).bfloat16()
    with site(net, optim.SGD(net.parameters(), lr=2**-12)) as optimizer:
        for step in range(3):
            net.weight.grad = torch.ones(2).bfloat16()
            optimizer.step()
            if step == 1:
                net.weight.data[0] = 0.5
    assert client.read(name).params["weight"].tolist() == [0.5 - 2**-12, 1 - 3 * 2**-12]


def test_a_closure_sees_each_trial_in_the_module(site):
    net, losses = mlp().bfloat16(), []
    optimizer = site(net, optim.LBFGS(net.parameters(), lr=0.5, max_iter=5))

    def closure():
        optimizer.zero_grad()
        assert net[0].weight.grad is None
        losses.append(backward(net, 0).item())
        return losses[-1]

    assert optimizer.step(closure) == losses[0]
    assert losses[-1] < losses[0] / 2


def test_the_script_never_meets_a_master_even_after_a_failure(site):
    net = mlp().bfloat16()
    inner = optim.Adam(net.parameters())
    optimizer = site(net, inner)
    backward(net, 0)
    optimizer.step()
    with inner.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    ids = list(map(id, net.parameters()))
    assert list(map(id, inner.param_groups[0]["params"])) == list(map(id, inner.state)) == ids


def test_the_inner_state_stays_float32_through_a_state_dict(site):
    net = mlp().bfloat16()
    inner = optim.Adagrad(net.parameters())  # It makes its state at once, in 16 bits.
    optimizer = site(net, inner)
    backward(net, 0)
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    assert saved["state"][0]["sum"].dtype == torch.float32
    for loader in (optimizer, inner):
        optimizer.step()
        loader.load_state_dict(copy.deepcopy(saved))
        torch.testing.assert_close(inner.state_dict()["state"], saved["state"], rtol=0, atol=0)


def test_sparse_gradients_reach_the_masters(site, client, name):
    net = nn.Embedding.from_pretrained(torch.ones(2, 2).bfloat16(), freeze=False, sparse=True)
    with site(net, optim.SGD(net.parameters(), lr=2**-12)) as optimizer:
        net(torch.tensor([1])).sum().backward()
        optimizer.step()
    assert client.read(name).params["weight"].tolist() == [[1, 1], [1 - 2**-12] * 2]
