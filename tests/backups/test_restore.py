"""Every server and disk is lost, and the job goes on from its backup."""

import numpy as np
import pytest

import stepwell
from tests.backups.servers import count, flip_a_bit, refusal, restored_steps, serving
from tests.python import pushing
from tests.sharding import job
from tests.tables.jobs import bits_of_mixed, open_mixed, train_mixed


def lose_and_restore(cluster, source):
    cluster.kill()
    cluster.wipe()
    return job.connect(cluster.start(restore_from=source))


@pytest.mark.parametrize(
    ("shards", "store", "durability"),
    [
        (1, "folder", "journal"),
        (3, "folder", "snapshot"),
        pytest.param(3, "bucket", "journal", marks=pytest.mark.slow),
    ],
)
def test_a_restored_job_ends_on_the_same_bits(new_cluster, request, shards, store, durability):
    location = request.getfixturevalue(store)
    flags = {"backup_to": location, "backup_every": "0s", "durability": durability}
    cluster = new_cluster(shards, **flags).start()
    client = job.connect(cluster)
    old = job.join(client, "m")
    job.advance(old, 2)
    backup = client.backup()
    assert (backup.models, backup.shards, backup.problem) == ({"m": 2}, shards, "")
    job.advance(old, 3)

    client = lose_and_restore(cluster, location)
    with pytest.raises(stepwell.RolledBack):
        job.advance(old, 4)
    model = job.join(client, "m")
    assert (model.global_step, model.cursor) == (2, b"2")
    job.advance(model, 3)

    # It is an ordinary server from here on, and its own backups are the newest.
    if durability == "journal":
        cluster.kill()
        cluster.start()
    job.advance(model, 4)
    assert client.backup().series != backup.series
    model = job.join(lose_and_restore(cluster, location), "m")
    assert model.global_step == 4
    job.advance(model, 5)
    assert job.digest(model) == job.expected(5)


@pytest.mark.parametrize(("shards", "device"), [(1, "disk"), (3, "cpu")])
def test_checkpoints_attachments_and_tables_survive(new_cluster, folder, shards, device):
    cluster = new_cluster(shards, backup_to=folder, backup_every="0s").start()
    client = job.connect(cluster)
    frozen = pushing.noise(300_000)
    pushing.join(client, "a", {"w": [0.0]}, attachments=[pushing.attachment("frozen", frozen)])
    model = open_mixed(client, "t", device)
    bits = {}
    for step in (1, 2, 3):
        train_mixed(model, step)
        bits[step] = bits_of_mixed(model)
        client.checkpoint("t", f"at-{step}")
    client.restore("t", "at-2")  # So that the backup is of a later timeline than the first.
    checkpoints = client.checkpoints("t")
    assert client.backup().models == {"a": 0, "t": 2}

    client = lose_and_restore(cluster, folder)
    assert pushing.contents(client.read("a"), "frozen") == {"frozen": frozen}
    assert client.checkpoints("t") == checkpoints
    model = open_mixed(client, "t", device)
    assert bits_of_mixed(model) == bits[2]
    train_mixed(model, 3)
    assert bits_of_mixed(model) == bits[3]
    client.restore("t", "at-1")
    assert bits_of_mixed(client.read("t")) == bits[1]


def test_a_backup_during_training_is_of_one_step_on_all_shards(new_cluster, folder):
    cluster = new_cluster(3, backup_to=folder, backup_every="0s").start()
    client = job.connect(cluster)
    with job.counting(client, "m"):
        while (step := client.backup().models["m"]) < 3:
            pass
    reader = lose_and_restore(cluster, folder).read("m")
    assert reader.global_step == step
    job.assert_one_step(reader)


@pytest.fixture
def backup(folder):
    """One in `folder`, of model "m" at step 2."""
    with serving(backup_to=folder) as client:
        count(client, 2)
        return client.backup()


def test_data_is_never_replaced(backup, folder, tmp_path):
    with serving(tmp_path / "data") as client:
        count(client, 5)
    assert "it has data" in refusal(tmp_path / "data", restore_from=folder)
    with serving(tmp_path / "data") as client:
        assert np.all(client.read("m").params["w"] == 5)


def test_a_restore_that_was_cut_short_is_done_again(backup, folder, tmp_path):
    data = tmp_path / "data"
    (data / "models" / "1").mkdir(parents=True)
    (data / "models" / "1" / "entry").write_text("half")
    (data / "restoring").touch()
    assert "cut short" in refusal(data)
    assert restored_steps(folder, data_dir=data) == {"m": 2}
    assert not (data / "restoring").exists()


def test_damage_is_named_and_leaves_no_data(backup, folder, tmp_path):
    data = tmp_path / "data"
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) >= 3
    for path in files:
        whole = path.read_bytes()
        for harm in (flip_a_bit, lambda path: path.write_bytes(path.read_bytes()[:-1])):
            harm(path)
            assert str(path.relative_to(folder)) in refusal(data, restore_from=folder)
            assert list(data.iterdir()) == []
            path.write_bytes(whole)
    assert restored_steps(folder, data_dir=data) == {"m": 2}
    lost = next((folder / "objects").iterdir())
    lost.unlink()
    assert f"{lost.name} is missing" in refusal(restore_from=folder)


def test_a_mistake_is_named(backup, folder, new_cluster):
    assert "no backup there" in refusal(restore_from=folder / "elsewhere")
    assert 'no backup or series "x"' in refusal(restore_from=folder, restore_backup="x")
    assert "s3://BUCKET/PREFIX" in refusal(backup_to="gs://bucket")
    assert "no credentials" in refusal(backup_to="s3://bucket")
    with pytest.raises(stepwell.Unavailable, match=r"is of 1 shard.* one of 3"):
        new_cluster(3).start(1, restore_from=folder)
