"""Fixtures for the tests of stepwell.torch."""

import contextlib
import datetime
import functools

import pytest
import safetensors.torch
import torch
from torch import distributed, nn

from stepwell._lookup import Lookups
from stepwell.torch import RemoteOptimizer
from tests.pytorch import resuming
from tests.pytorch.relay import Relay

torch.set_num_threads(1)


@pytest.fixture
def wrap(server, name):
    """Wraps an optimizer as a worker of this test's model."""

    def wrap(net, optimizer, **options):
        usual = {"address": server.address, "timeout": 120}
        return RemoteOptimizer(net, optimizer, name, **usual | options)

    return wrap


@pytest.fixture
def data_parallel(monkeypatch):
    """Wraps a module in real DistributedDataParallel, with a gloo group for each thread."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = distributed.HashStore()
    # A rank that lets go of its group as it ends can leave the other in its last all-reduce.
    groups = []

    def wrap(net, rank, size):
        group = distributed.ProcessGroup(store, rank, size)
        gloo = distributed.ProcessGroup.BackendType.GLOO
        backend = distributed.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=60))
        group._register_backend(torch.device("cpu"), gloo, backend)
        group._set_default_backend(gloo)
        groups.append(group)
        return nn.parallel.DistributedDataParallel(net, process_group=group)

    # DistributedDataParallel wants a default group, even when it is given another.
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield wrap
    distributed.destroy_process_group()


@pytest.fixture
def exported(cli, name, tmp_path):
    """Returns the tensors of the model's export."""

    def export():
        cli("export", name, path := tmp_path / "model.safetensors", "--weights-only")
        return safetensors.torch.load(path.read_bytes())

    return export


@pytest.fixture
def assert_resumes(server, new_name):
    return functools.partial(resuming.assert_resumes, server.address, new_name)


@pytest.fixture
def lookups(monkeypatch):
    """Has an item for each lookup: by table, how many rows or sums came back."""
    made, find = [], Lookups.find

    def note(*arguments, **options):
        found = find(*arguments, **options)
        made.append({table: len(floats) for table, floats in found.floats.items()})
        return found

    monkeypatch.setattr(Lookups, "find", note)
    return made


@pytest.fixture
def traffic(server):
    with contextlib.closing(Relay(server.address)) as relay:
        yield relay
