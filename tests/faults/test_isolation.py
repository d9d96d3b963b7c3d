"""What goes wrong with one model stays in it."""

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
