"""Runs a script undisturbed, and again with a stop after each of its steps."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn, optim

from stepwell.torch import RemoteOptimizer
from tests.pytorch.training import assert_same_bits

STEPS = 9


class Killed(Exception):
    pass


def start(wrap, stop_after):
    """The top of a script. It dies just after committing step `stop_after`."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))
    optimizer = wrap(net, optim.AdamW(net.parameters(), lr=0.01))

    def die(*_):
        if optimizer.last_reply.global_step == stop_after:
            raise Killed

    optimizer.register_step_post_hook(die)
    return net, optimizer


def assert_resumes(address, new_name, script, stops=range(1, STEPS + 1)):
    """`script(net, optimizer)` must end with the same weights, and return the same."""

    def run(name, stop_after=None):
        wrap = functools.partial(RemoteOptimizer, name=name, address=address)
        net, optimizer = start(wrap, stop_after)
        result = script(net, optimizer)
        assert optimizer.global_step == STEPS
        return net, result

    reference, expected = run(new_name())
    for stop in stops:
        name = new_name()
        with pytest.raises(Killed):
            run(name, stop)
        net, result = run(name)
        assert_same_bits(net, reference)
        assert result == expected
