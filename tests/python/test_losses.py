"""Calls that could lose a model: a delete that is repeated, and a step that overflows."""

import numpy as np
import pytest

import stepwell
from stepwell import _client
from tests.python.waiting import eventually


def create(client, name, value=0):
    return client.open(name, {"w": [value]}, optimizer=stepwell.SGD(lr=1))


@pytest.fixture
def lose_answer(monkeypatch):
    """Makes the next delete's answer get lost, after which `meanwhile` runs."""
    ask = _client.one_answer

    def lose(meanwhile):
        def once(*arguments):
            monkeypatch.setattr(_client, "one_answer", ask)
            ask(*arguments)
            meanwhile()
            raise stepwell.Unavailable("the answer was lost")

        monkeypatch.setattr(_client, "one_answer", once)

    return lose


def test_a_repeated_delete_spares_a_new_model_of_that_name(client, name, lose_answer):
    create(client, name)
    lose_answer(lambda: create(client, name, 7))
    client.delete(name)
    assert client.read(name).params["w"] == 7


def test_a_repeated_delete_spares_a_new_checkpoint_of_that_name(client, name, lose_answer):
    model = create(client, name)
    client.checkpoint(name, "best")
    model.step({"w": [1]})
    lose_answer(lambda: client.checkpoint(name, "best"))
    client.delete_checkpoint(name, "best")
    assert [each.global_step for each in client.checkpoints(name)] == [1]


def test_the_command_deletes_a_model_in_training_only_by_force(client, cli, name):
    model = create(client, name)
    assert "force" in cli("delete", name, "--yes", succeeds=False)
    model.step({"w": [1]})
    cli("delete", name, "--yes", "--force")
    assert name not in client.status().models


@pytest.mark.parametrize("shards", [1, 2])
def test_the_finite_state_outlasts_later_snapshots_and_a_restart(new_cluster, shards):
    servers = new_cluster(shards, snapshot_every="50ms").start()
    client = stepwell.connect(servers.address)
    ones = np.ones(200_000, np.float32)
    model = client.open("m", {"w": ones}, optimizer=stepwell.SGD(lr=1))

    def await_snapshot(step):
        eventually(lambda: client.status("m").models["m"].snapshot_step == step)

    model.step({"w": ones})
    await_snapshot(1)
    huge = ones.copy()
    huge[-1] = 1e18  # In a cluster, only a follower overflows.
    with pytest.raises(stepwell.Diverged):
        model.step({"w": huge}, lr=1e30)
    await_snapshot(2)
    servers.kill()
    servers.start()

    with pytest.raises(stepwell.Diverged):
        model.step({"w": ones})
    (kept,) = client.checkpoints("m")
    assert client.restore("m", kept.name).global_step == 1
    assert not client.read("m").params["w"].any()
