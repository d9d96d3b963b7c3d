"""What goes wrong with one model stays in it."""

import shutil

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE

ONE = {"w": np.ones(4, "f4")}


def test_a_model_that_has_lost_its_entry_keeps_its_checkpoints(mortal_server):
    server = mortal_server()
    client = stepwell.connect(server.address, timeout=PATIENCE)
    for name in ("hit", "spared"):
        client.open(name, ONE, optimizer=stepwell.SGD(lr=1)).step(ONE)
    client.checkpoint("hit", "kept")
    server.kill()
    min(server.process.data_dir.glob("models/*/entry")).unlink()
    server.start()

    assert "catalog entry" in client.status("hit").models["hit"].problem
    assert client.open("spared").step(ONE).global_step == 2
    client.restore("hit", "kept")
    assert client.read("hit").params["w"].tolist() == [0] * 4


def test_a_model_that_can_never_fit_evicts_no_other(mortal_server):
    client = stepwell.connect(mortal_server(memory_limit="64MiB").address, timeout=PATIENCE)
    with client.open("finished", ONE, optimizer=stepwell.SGD()) as model:
        model.step(ONE)
    with pytest.raises(stepwell.ResourceExhausted, match="--memory-limit"):
        client.open("huge", {"w": np.zeros(4 << 20, "f4")}, optimizer=stepwell.Adam())
    assert not client.status("finished").models["finished"].unloaded


def test_what_an_upload_leaves_of_a_deleted_model_is_no_model(mortal_server):
    server = mortal_server()
    server.kill()
    (leftover := server.process.data_dir / "models/7/records").mkdir(parents=True)
    server.start()
    assert stepwell.connect(server.address, timeout=PATIENCE).status().models == {}
    assert not leftover.parent.exists()


def test_a_record_that_a_crash_left_is_freed_when_the_model_loads(mortal_server):
    server = mortal_server()
    client = stepwell.connect(server.address, timeout=PATIENCE)
    client.open("m", ONE, optimizer=stepwell.SGD(lr=1)).step(ONE)
    server.kill()
    (record,) = server.process.data_dir.glob("models/*/records/state-*")
    orphan = shutil.copytree(record, record.with_name("state-9.1"))
    server.start()
    assert client.open("m").global_step == 1
    assert not orphan.exists()
