"""Several optimizers in one loop, as a GAN has."""

import itertools

import pytest
import torch
from torch import nn, optim

from stepwell.torch import RemoteOptimizer
from tests.pytorch.resuming import STEPS, Killed
from tests.pytorch.training import (
    assert_follows,
    assert_same_bits,
    batch,
    loss_of,
    run_workers,
    seeded,
    sgd,
)

ITERATIONS = 3


def make_gan():
    generator = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4))
    return nn.ModuleDict({"generator": generator, "critic": nn.Linear(4, 1)})


def train_gan(wrap, rank=0, on_step=lambda: None, driver="generator"):
    """The generator's graph is kept while the critic steps. `driver` says where the loop is."""
    net = seeded(make_gan)
    optimizers = {
        part: wrap(net, optim.Adam(net[part].parameters(), lr=0.01), part)
        for part in ("critic", "generator")
    }
    for iteration in range(getattr(optimizers[driver], "global_step", 0), ITERATIONS):
        real = batch(iteration, rank)[0]
        fake = net.generator(real.flip(0))
        losses = {
            "critic": lambda fake, real: net.critic(fake.detach()).mean() - net.critic(real).mean(),
            "generator": lambda fake, real: -net.critic(fake).square().mean(),
        }
        for part, optimizer in optimizers.items():
            optimizer.zero_grad()
            losses[part](fake, real).backward()
            optimizer.step()
            on_step()
            net.critic.weight.data.mul_(0.9)
    return net


@pytest.fixture
def wrapper(server):
    def wrapper(name, **seat):
        options = {"address": server.address, "timeout": 120, **seat}
        return lambda net, plain, part: RemoteOptimizer(net, plain, f"{name}-{part}", **options)

    return wrapper


def test_a_graph_that_is_kept_over_the_other_optimizers_step_stays_valid(wrapper, name):
    assert_follows(train_gan(wrapper(name)), train_gan(lambda net, plain, part: plain))


@pytest.mark.parametrize("driver", ["critic", "generator"])
def test_a_worker_that_is_killed_after_either_step_ends_on_the_same_bits(wrapper, new_name, driver):
    def run(name, stop_after):
        def work(rank, seat):
            steps = itertools.count(1)

            def die():
                if next(steps) == stop_after:
                    raise Killed

            if rank == 1 and stop_after:
                with pytest.raises(Killed):
                    train_gan(wrapper(name, **seat), rank, die, driver)
            return train_gan(wrapper(name, **seat), rank, driver=driver)

        return run_workers(2, work)

    expected = run(new_name(), None)
    for stop_after in range(1, 2 * ITERATIONS + 1):
        for net, reference in zip(run(new_name(), stop_after), expected, strict=True):
            assert_same_bits(net, reference)


@pytest.mark.parametrize("driver", [0, 1])
def test_noise_that_both_steps_use_is_drawn_again(wrapper, new_name, driver):
    def run(name, stop_after=None):
        net, steps = seeded(make_gan), itertools.count(1)
        optimizers = [wrapper(name)(net, sgd(net[part]), part) for part in ("critic", "generator")]
        for _ in range(optimizers[driver].global_step, ITERATIONS):
            fake = net.generator(torch.randn(6, 4))
            for optimizer, inputs in zip(optimizers, (fake.detach(), fake), strict=True):
                optimizer.zero_grad()
                net.critic(nn.functional.dropout(inputs)).tanh().mean().backward()
                optimizer.step()
                if next(steps) == stop_after:
                    raise Killed
        return net

    expected = run(new_name())
    for stop_after in range(1, 2 * ITERATIONS + 1):
        with pytest.raises(Killed):
            run(name := new_name(), stop_after)
        assert_same_bits(run(name), expected)


def test_a_local_optimizer_beside_a_lone_workers_resumes(assert_resumes):
    def script(net, optimizer):
        net.gain = nn.Parameter(torch.ones(()))
        local = optim.Adamax([net.gain], lr=0.1)
        optimizer.pull()
        while (step := optimizer.global_step) < STEPS:
            net.zero_grad()
            (loss_of(net, step) * net.gain.square()).backward()
            optimizer.step()
            local.step()

    assert_resumes(script)
