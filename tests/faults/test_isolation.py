"""What goes wrong with one model stays in it."""

import resource
import shutil

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE, eventually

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


def test_snapshots_that_fail_on_one_shard_do_not_fill_another(new_cluster):
    cluster = new_cluster(2).start(durability="snapshot")
    client = stepwell.connect(cluster.address, timeout=PATIENCE)
    values = {"w": np.ones(4 << 20, "f4")}
    client.open("m", values, optimizer=stepwell.SGD()).step(values)
    resource.prlimit(cluster.servers[0].pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    hasty = stepwell.connect(cluster.address, timeout=2, connect_timeout=PATIENCE)
    for _ in range(3):
        with pytest.raises(stepwell.Error):
            hasty.checkpoint("m", "refused")
    eventually(lambda: len(list(cluster.data_dirs[1].glob("models/*/records/state-*"))) == 1)
