"""Small seeded models and data, and the loop that trains them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import stepwell

_global_rng = threading.Lock()


def seeded(make, seed=0):
    """Calls `make` with a known random state, whichever thread this is."""
    with _global_rng:
        torch.manual_seed(seed)
        return make()


def mlp(seed=0):
    return seeded(lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), seed)


def sgd(net):
    return torch.optim.SGD(net.parameters(), lr=0.1)


def batch(step, worker=0):
    generator = torch.Generator().manual_seed(1000 * worker + step)
    return torch.randn(6, 4, generator=generator), torch.randn(6, 2, generator=generator)


def loss_of(net, step, worker=0):
    inputs, targets = batch(step, worker)
    return nn.functional.mse_loss(net(inputs), targets)


def train(net, optimizer, steps, *, scheduler=None, worker=0, loss=loss_of):
    for step in steps:
        optimizer.zero_grad()
        loss(net, step, worker).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def step_on_mean(net, optimizer, losses):
    optimizer.zero_grad()
    torch.stack(losses).mean().backward()
    optimizer.step()


def assert_follows(net, reference):
    """Equal to float32 rounding, buffers included."""
    torch.testing.assert_close(net.state_dict(), reference.state_dict(), rtol=1e-5, atol=1e-6)


def assert_same_bits(net, reference):
    torch.testing.assert_close(net.state_dict(), reference.state_dict(), rtol=0, atol=0)


def assert_script_agrees(wrap, script):
    """Runs `script(wrap)`, which returns its module, with and without Stepwell."""
    assert_follows(script(wrap), script(lambda net, optimizer: optimizer))


def await_prefetches(table):
    for waiting in table._source._prefetches.values():
        for prefetch in waiting:
            prefetch._task.result()


def run_workers(count, work):
    """Calls `work(rank, seat)` in a thread for each rank. `seat` holds options for wrapping."""
    with ThreadPoolExecutor(count) as pool:
        seats = [{"mode": stepwell.Sync(count), "worker": rank} for rank in range(count)]
        return list(pool.map(work, range(count), seats))
