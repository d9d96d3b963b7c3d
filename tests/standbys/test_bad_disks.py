"""A primary whose disk goes wrong gives way to the standby, which has the sound copy."""

import numpy as np
import pytest

import stepwell
from tests.faults.conftest import odd_disk, odd_disk_library  # noqa: F401
from tests.python.waiting import PATIENCE, in_background
from tests.standbys.copies import found

pytestmark = pytest.mark.slow

ONE = {"w": np.ones(4, "f4")}


def open_model(client):
    model = client.open("m", {"w": np.zeros(4, "f4")}, optimizer=stepwell.SGD(lr=1))
    model.step(ONE)
    return model


@pytest.mark.parametrize("fault", ["syncs-fail", "syncs-stall"])
def test_a_disk_that_fails_or_hangs(new_copies, odd_disk, monkeypatch, fault):  # noqa: F811
    # With two copies required the standby stays on the list, however busy the machine is.
    copies = new_copies(min_copies=2)
    for copy in copies.all:
        (odd_disk / copy.data_dir.name).mkdir()
        monkeypatch.setenv("ODD_DISK", str(odd_disk / copy.data_dir.name))
        copy.start()
    model = open_model(copies.start().connect())
    term, victim = copies.term(), copies.primary()
    (other,) = (copy for copy in copies.all if copy is not victim)
    switch = odd_disk / victim.data_dir.name / fault
    switch.touch()
    stepping = in_background(model.step, ONE)
    found(lambda: other.replication().term > term)

    switch.unlink()
    assert stepping.result(PATIENCE).global_step == 2
    assert (model.params["w"] == -2).all()


def test_a_damaged_file_is_mended_from_the_standby(new_copies):
    copies = new_copies(lease="30s").start()  # So that nothing else ends a term.
    client = copies.connect()
    open_model(client)
    client.checkpoint("m", "kept")
    damaged = copies.primary()
    (entry,) = damaged.data_dir.glob("models/*/checkpoints/*")
    sound = entry.read_bytes()
    entry.write_bytes(bytes(len(sound)))

    client.checkpoint("m", "next")
    assert copies.primary() is not damaged
    copies.await_in_sync()
    assert entry.read_bytes() == sound
    assert (client.read("m", checkpoint="kept").params["w"] == -1).all()
