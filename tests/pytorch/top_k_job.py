"""Runs a Sync job of two sites under TopK, undisturbed and then with one of them killed.

Its arguments are the server's address, and a name for each of the two models. The sites are
forked, so that PyTorch is imported only once.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import warnings

import torch
from torch import nn

import stepwell
from stepwell._step_stream import StepStreams
from stepwell.torch import DiLoCo
from stepwell.torch._site_record import SiteRecord

ROUNDS = 6

#: Each run of the victim is killed just before this call of this function.
MOMENTS = [
    (os, "replace", 2),  # A file is half made.
    (StepStreams, "exchange", 2),  # The file is there, and its push has not been sent.
    (SiteRecord, "commit", 1),  # The push has counted, and the file before it is still there.
    (torch.optim.Adam, "step", 5),  # In the middle of a round.
    (DiLoCo, "close", 1),
]


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 300), nn.Dropout(0.2), nn.Tanh(), nn.Linear(300, 16))


def die_at(owner, name, call):
    function, calls = getattr(owner, name), itertools.count(1)

    def mortal(*arguments, **options):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)

    setattr(owner, name, mortal)


def train(address, name, site, moment=None):
    warnings.simplefilter("error", UserWarning)
    if moment:
        die_at(*moment)
    net = make_net()
    with DiLoCo(
        net,
        torch.optim.Adam(net.parameters(), 0.01),
        name,
        outer=stepwell.SGD(lr=1.5),
        every=3,
        worker=site,
        mode=stepwell.Sync(2),
        wire=stepwell.TopK(density=0.02, bits=2),
        address=address,
        timeout=120,
    ) as optimizer:
        torch.manual_seed(site)
        while optimizer.global_step < ROUNDS:
            inputs = torch.randn(8, 16)
            optimizer.zero_grad()
            (net(inputs) - inputs).square().mean().backward()
            optimizer.step(weight=1 + site)


def run(address, name, moments):
    def start(*arguments):
        process = fork.Process(target=train, args=(address, name, *arguments), daemon=True)
        process.start()
        return process

    fork = multiprocessing.get_context("fork")
    steady = start(0)
    for moment in [*moments, None]:
        (victim := start(1, moment)).join()
        assert victim.exitcode == (-signal.SIGKILL if moment else 0), moment
    steady.join()
    assert steady.exitcode == 0


if __name__ == "__main__":
    address, undisturbed, disturbed = sys.argv[1:]
    torch.set_num_threads(1)
    torch.optim.Adam(make_net().parameters()).step()  # Its imports take seconds.
    run(address, undisturbed, [])
    run(address, disturbed, MOMENTS)
