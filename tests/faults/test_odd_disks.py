"""File systems that have quotas, refuse direct I/O, or count their room in an unusual way."""

import shutil

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE


@pytest.fixture
def server(odd_disk, tmp_path):
    with stepwell.serve(tmp_path / "data") as server:
        yield server


@pytest.fixture
def client(server):
    return stepwell.connect(server.address, timeout=PATIENCE)


def test_a_refusal_of_direct_io_is_logged_once(server, client, odd_disk):
    (odd_disk / "no-direct-io").touch()
    values = {"w": np.ones(1 << 20, "f4")}
    for name in "ab":
        model = client.open(name, values, optimizer=stepwell.SGD(lr=1))
        assert [model.step(values).global_step for _ in range(2)] == [1, 2]
    assert server.log().count("refuses direct I/O") == 1


def test_free_room_is_counted_in_fragments(client, tmp_path):
    assert 0 < client.status().disk_free_bytes <= shutil.disk_usage(tmp_path).total


def test_a_quota_refuses_pushes_only_until_there_is_room(client, odd_disk):
    quota_used_up = odd_disk / "quota-used-up"
    values = {"w": np.ones(1 << 20, "f4")}
    model = client.open("m", values, optimizer=stepwell.SGD(lr=1))
    quota_used_up.touch()
    with pytest.raises(stepwell.ResourceExhausted, match="quota"):
        model.step(values)
    assert not client.status().storage_error

    quota_used_up.unlink()
    assert model.step(values).global_step == 1
    assert not model.params["w"].any()
