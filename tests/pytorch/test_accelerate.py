"""RemoteOptimizer inside Accelerate's wrappers."""

import pytest
import torch
from torch import optim

from tests.pytorch.training import assert_follows, assert_script_agrees, loss_of, mlp, train

pytestmark = pytest.mark.slow


@pytest.fixture
def accelerator():
    from accelerate import Accelerator

    return Accelerator(cpu=True)


def test_a_prepared_run_resumes_and_follows_the_plain_optimizer(wrap, accelerator):
    def run(wrap, until, tracked):
        net = mlp()
        inner = wrap(net, optim.AdamW(net.parameters(), lr=0.01))
        scheduler = optim.lr_scheduler.ExponentialLR(inner, 0.7)
        net, optimizer, scheduler = accelerator.prepare(net, inner, scheduler)
        if tracked:
            inner.track(scheduler=scheduler)
        train(
            net, optimizer, range(inner.global_step if tracked else 0, until), scheduler=scheduler
        )
        return net

    run(wrap, 3, tracked=True)
    assert_follows(run(wrap, 6, tracked=True), run(lambda net, plain: plain, 6, tracked=False))


def test_an_overflow_under_accelerate_is_a_round_like_any_other(wrap, accelerator, client, name):
    from accelerate.optimizer import AcceleratedOptimizer

    skipped = []

    def script(wrap):
        net, scaler = mlp(), torch.amp.GradScaler("cpu")
        optimizer = AcceleratedOptimizer(wrap(net, optim.SGD(net.parameters(), 0.1)), scaler=scaler)
        for step in range(4):
            optimizer.zero_grad()
            scaler.scale(loss_of(net, step) * (torch.inf if step == 1 else 1)).backward()
            optimizer.step()
            skipped.append(optimizer.step_was_skipped)
        return net

    assert_script_agrees(wrap, script)
    assert client.read(name).global_step == 4
    # Accelerate holds its scheduler back after a skip, which would set this worker's rate apart.
    assert not any(skipped[:4])
