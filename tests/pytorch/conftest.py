"""Fixtures for the tests of stepwell.torch."""

import pytest
import torch

from stepwell.torch import RemoteOptimizer

torch.set_num_threads(1)


@pytest.fixture
def wrap(server, name):
    """Wraps an optimizer as a worker of this test's model."""

    def wrap(net, optimizer, **options):
        return RemoteOptimizer(net, optimizer, name, server.address, **{"timeout": 120} | options)

    return wrap
