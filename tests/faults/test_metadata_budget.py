"""What describes a model, and what its workers keep, stays within the memory limit."""

import numpy as np
import pytest

import stepwell
from tests.python.waiting import PATIENCE, in_background
from tests.soak.usage import MIB, peak_memory


def small_tensors(count):
    return {f"model.layers.{i}.attention.weight": np.ones(4, "f4") for i in range(count)}


@pytest.fixture
def client(mortal_server):
    server = mortal_server(memory_limit="128MiB")
    yield stepwell.connect(server.address, timeout=PATIENCE)
    assert peak_memory(server.process) < 128 * MIB


def test_checkpoints_take_no_memory(client):
    tensors = small_tensors(2000)
    client.open("m", tensors, optimizer=stepwell.Adam()).step(tensors)
    for number in range(100):
        client.checkpoint("m", f"kept-{number}")
    assert len(client.checkpoints("m")) == 100


def test_as_many_tensors_as_are_taken_can_be_restored(client):
    with pytest.raises(stepwell.ResourceExhausted, match="--memory-limit"):
        client.open("refused", small_tensors(60_000), optimizer=stepwell.Adam())
    tensors = small_tensors(8000)
    model = client.open("m", tensors, optimizer=stepwell.Adam())
    model.step(tensors)
    client.checkpoint("m", "kept")
    model.step(tensors)
    assert client.restore("m", "kept").global_step == 1


def test_cursors_are_refused_once_they_would_not_fit(client):
    def join(worker):
        options = {"optimizer": stepwell.SGD(), "mode": stepwell.Async(), "worker": str(worker)}
        return client.open("m", {"w": [0.0]}, **options)

    workers = [opening.result() for opening in [in_background(join, i) for i in range(40)]]
    with pytest.raises(stepwell.ResourceExhausted, match="cursors"):
        for worker in workers:
            worker.step({"w": [1.0]}, cursor=bytes(MIB))
    assert workers[0].step({"w": [1.0]}, cursor=b"short").global_step > 4


def test_many_tensors_and_long_cursors_are_replayed_within_the_limit(mortal_server):
    server = mortal_server(memory_limit="128MiB")
    client = stepwell.connect(server.address, timeout=PATIENCE)
    tensors = small_tensors(8000)
    model = client.open("m", tensors, optimizer=stepwell.Adam())
    model.step(tensors)
    for step in range(128):  # More cursors than the memory could hold at once.
        model.step(small_tensors(1), cursor=bytes([step]) * MIB)
    assert client.status("m").models["m"].journal_bytes > 128 * MIB
    server.kill()
    server.start()
    assert client.open("m").cursor == bytes([127]) * MIB
    assert peak_memory(server.process) < 128 * MIB
