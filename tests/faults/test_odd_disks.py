"""File systems that have quotas, or that count their room in an unusual way."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE


@pytest.fixture
def quota_used_up(tmp_path):
    """A file whose presence means so."""
    return tmp_path / "quota-used-up"


@pytest.fixture
def client(tmp_path, monkeypatch, quota_used_up):
    source, library = Path(__file__).with_name("odd_disk.c"), tmp_path / "odd_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("QUOTA_USED_UP", str(quota_used_up))
    with stepwell.serve(tmp_path / "data") as server:
        yield stepwell.connect(server.address, timeout=PATIENCE)


def test_free_room_is_counted_in_fragments(client, tmp_path):
    assert 0 < client.status().disk_free_bytes <= shutil.disk_usage(tmp_path).total


def test_a_quota_refuses_pushes_only_until_there_is_room(client, quota_used_up):
    values = {"w": np.ones(1 << 20, "f4")}
    model = client.open("m", values, optimizer=stepwell.SGD(lr=1))
    quota_used_up.touch()
    with pytest.raises(stepwell.ResourceExhausted, match="quota"):
        model.step(values)
    assert not client.status().storage_error

    quota_used_up.unlink()
    assert model.step(values).global_step == 1
    assert not model.params["w"].any()
