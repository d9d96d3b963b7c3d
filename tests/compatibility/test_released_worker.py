"""A PyTorch job that the first release's client left in mid-run goes on under today's."""

import os
import subprocess
import sys

import pytest

from tests.docs.markdown import ROOT

pytestmark = pytest.mark.slow

SCRIPT = """
import random, sys
import numpy as np, torch, stepwell.torch
from torch import nn

address, *runs = sys.argv[1:]
for name, until in zip(runs[::2], runs[1::2]):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    net[0].requires_grad_(False)
    plain = torch.optim.AdamW(net.parameters())
    optimizer = stepwell.torch.RemoteOptimizer(net, plain, name, address=address)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    scaler = torch.amp.GradScaler("cpu", 1000.0, 1.7, growth_interval=2)
    optimizer.track(scheduler=scheduler, scaler=scaler, every_step=True)
    while optimizer.global_step < int(until):
        optimizer.zero_grad()
        inputs = torch.randn(8, 4) + np.random.normal() + random.random()
        scaler.scale(net(inputs).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    print([value.tolist() for value in net.state_dict().values()], scaler.state_dict())
"""


def test_it_ends_on_the_bits_that_the_released_client_would_have(release, server, new_name):
    def run(root, *runs):
        environment = os.environ | {"PYTHONPATH": str(root / "client" / "python")}
        command = [sys.executable, "-c", SCRIPT, server.address, *runs]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    odd, even = new_name(), new_name()  # The scale grows at every other step.
    expected, *_ = run(release, new_name(), "8", odd, "3", even, "4")
    assert run(ROOT, odd, "8", even, "8") == [expected] * 2
