"""Fixtures for the tests of stepwell.torch."""

import pytest
import torch

from stepwell.torch import RemoteOptimizer

torch.set_num_threads(1)


@pytest.fixture
def wrap(server, name):
    """Wraps an optimizer as a worker of this test's model."""

    def wrap(net, optimizer, **options):
        usual = {"address": server.address, "timeout": 120}
        return RemoteOptimizer(net, optimizer, name, **usual | options)

    return wrap
