"""The procedures of docs/operations.md."""

import json
import shutil

import numpy as np
import pytest

import stepwell
from tests.deploy.programs import BUILD, run
from tests.small_disk import serve_on_small_disk

pytestmark = pytest.mark.slow


def command(server, *words):
    return run(BUILD / "bin/stepwell", "--address", server.address, *words)


def status(server):
    return json.loads(command(server, "status", "m", "--json"))["models"][0]


def open_model(server, size=4):
    client = stepwell.connect(server.address, timeout=60)
    return client.open("m", {"w": np.zeros(size, np.float32)}, optimizer=stepwell.SGD(lr=1))


def step(model, gradient=1, **options):
    model.step({"w": np.full_like(model.params["w"], gradient)}, **options)


def test_a_diverged_model_returns_to_a_checkpoint():
    with stepwell.serve() as server:
        model = open_model(server)
        step(model)
        command(server, "checkpoint", "m", "good")
        with pytest.raises(stepwell.NonFinite):
            step(model, np.nan)
        assert not status(server)["diverged"]
        with pytest.raises(stepwell.Diverged):
            step(model, 1e15, lr=1e30)
        assert status(server)["diverged"]

        command(server, "restore", "m", "good")

        with pytest.raises(stepwell.RolledBack):
            step(model)
        assert not status(server)["diverged"]
        with open_model(server) as model:
            step(model, lr=0.5)
            assert (model.global_step, model.params["w"][0]) == (2, -1.5)


def test_training_goes_on_once_a_full_disk_has_room(tmp_path, monkeypatch):
    with (
        serve_on_small_disk(tmp_path, monkeypatch) as (server, leave_free),
        open_model(server, 1 << 20) as model,
    ):

        def fill():
            leave_free(8)
            with pytest.raises(stepwell.ResourceExhausted, match="disk has"):
                step(model)

        for number in range(12):
            step(model)  # Checkpoints of one step would share their files.
            command(server, "checkpoint", "m", f"c{number}")
        fill()
        for number in range(12):
            command(server, "delete-checkpoint", "m", f"c{number}")
        step(model)
        fill()
        leave_free(64)
        step(model)
        assert (model.global_step, model.params["w"][0]) == (14, -14)


def test_a_lost_shard_needs_the_backup_of_every_shard(new_cluster, tmp_path):
    cluster = new_cluster(3).start()
    with open_model(cluster, 1 << 18) as model:
        step(model)
    cluster.stop()
    backups = [shutil.copytree(data, tmp_path / data.name) for data in cluster.data_dirs]
    with open_model(cluster.start(), 1 << 18) as model:
        step(model)
    cluster.stop()

    cluster.wipe(1)
    shutil.copytree(backups[1], cluster.data_dirs[1])
    with pytest.raises(stepwell.StateLost, match="shard 1"):
        open_model(cluster.start(), 1 << 18)
    cluster.stop()
    cluster.wipe()
    for backup, data in zip(backups, cluster.data_dirs, strict=True):
        shutil.copytree(backup, data)

    with open_model(cluster.start(), 1 << 18) as model:
        assert (model.global_step, set(model.params["w"])) == (1, {-1})


def test_a_copy_made_while_training_replaces_a_lost_volume(new_cluster):
    cluster = new_cluster(2).start()
    with stepwell.serve() as spare:
        with open_model(cluster) as model:
            step(model)
            command(cluster, "copy", "m", "--to", spare.address, "--as", "m-monday")
            step(model)
        cluster.kill()
        cluster.wipe()

        command(spare, "copy", "m-monday", "--to", cluster.start().address, "--as", "m")

    with open_model(cluster) as model:
        assert (model.global_step, model.params["w"][0]) == (1, -1)
