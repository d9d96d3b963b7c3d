"""What each backup uploads, when one is taken, and which are kept."""

import stat

import numpy as np
import pytest

import stepwell
from tests.backups.servers import count, flip_a_bit, refusal, restored_steps, serving
from tests.python.waiting import PATIENCE, eventually


def rot_newest_table_file(data_dir):
    """Of those that are large enough for the damage to fall among their values."""
    files = [f for f in data_dir.glob("models/*/records/*/*") if f.stat().st_size > 100_000]
    flip_a_bit(max(files, key=lambda file: file.stat().st_mtime_ns))


def names(client):
    return [backup.name for backup in client.backups()]


@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_a_thousandth_of_the_rows_uploads_at_most_a_fiftieth(folder, device):
    random = np.random.default_rng(0)
    rows, dim = 50_000, 32
    ids = np.arange(rows)
    with serving(backup_to=folder) as client:
        tables = {"t": stepwell.Table(dim, stepwell.Adagrad(lr=0.1))}
        model = client.open("m", tables=tables, device=device)
        model.step({"t": stepwell.Rows(ids, random.standard_normal((rows, dim), "f"))})
        first = client.backup()
        assert first.uploaded_bytes == first.bytes > 2 * rows * dim * 4 * 0.8
        some = random.choice(ids, rows // 1000, replace=False)
        model.step({"t": stepwell.Rows(some, random.standard_normal((len(some), dim), "f"))})
        second = client.backup()
        values = model.lookup("t", ids)
    written = sum(path.stat().st_size for path in folder.glob(f"*/{second.name}*"))
    print(f"{written} bytes of {first.bytes}")
    assert 0 < second.uploaded_bytes < written <= 0.02 * first.bytes
    with serving(restore_from=folder) as client:
        assert np.array_equal(client.read("m").lookup("t", ids), values)


def test_the_newest_are_kept_with_all_that_they_need(folder):
    with serving(backup_to=folder, keep_backups=2) as client:
        count(client, 1, "still")
        taken = []
        for step in (1, 2, 3, 4):
            count(client, step)
            taken.append(client.backup())
        assert client.backups() == taken[2:]
    stored = sum(path.stat().st_size for path in (folder / "objects").iterdir())
    assert stored == taken[2].bytes + taken[3].uploaded_bytes < taken[2].bytes + taken[3].bytes
    assert restored_steps(folder, restore_backup=taken[2].name) == {"m": 3, "still": 1}
    assert restored_steps(folder) == {"m": 4, "still": 1}
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*")} == {0o600, 0o700}


def test_two_servers_on_one_prefix_leave_each_other_alone(folder):
    flags = {"backup_to": folder, "keep_backups": 1}
    with serving(**flags) as one, serving(**flags) as other:
        for step in (1, 2):
            count(one, step)
            count(other, 10 + step)
            ones, others = one.backup(), other.backup()
        assert names(one) == names(other) == [ones.name, others.name]
    message = refusal(restore_from=folder)
    assert all(part in message for part in ("several servers", ones.name, others.name))
    assert restored_steps(folder, restore_backup=ones.series) == {"m": 2}
    assert restored_steps(folder, restore_backup=others.name) == {"m": 12}


def test_nothing_is_removed_while_a_clone_adds_to_the_series(folder):
    with serving(backup_to=folder, keep_backups=1) as client:
        count(client, 1)
        first = client.backup()
        clones = f"{first.series}-0-20200101-000000-000000"
        (folder / "manifests" / clones).touch()
        second = client.backup()
        assert names(client) == [clones, first.name, second.name]
        assert f"another server took backup {clones}" in client.status().backup.problem


def test_a_restarted_server_builds_on_what_is_still_there(folder, tmp_path):
    with serving(tmp_path / "data", backup_to=folder) as client:
        count(client, 1)
        first = client.backup()
    with serving(tmp_path / "data", backup_to=folder) as client:
        eventually(lambda: client.status().backup.last == first)
        assert client.backup().uploaded_bytes == 0

        lost = next((folder / "objects").iterdir())
        size = lost.stat().st_size
        lost.unlink()
        mended = client.backup()
        assert mended.uploaded_bytes == size

        flip_a_bit(folder / "manifests" / mended.name)
        assert client.backup().uploaded_bytes == first.bytes
        assert [bool(each.problem) for each in client.backups()] == [False, False, True, False]
        assert mended.name in client.status().backup.problem
    assert restored_steps(folder) == {"m": 1}


def await_check(client):
    """Waits until the server has begun and ended a look at its models, by when its age falls."""
    for _ in range(2):
        ages = [client.status().backup.age]

        def has_fallen(ages=ages):
            ages.append(client.status().backup.age)
            return ages[-1] < ages[-2]

        eventually(has_fallen)


def test_automatic_backups_follow_changes_and_only_those(folder):
    with serving(backup_to=folder, backup_every="50ms") as client:
        await_check(client)
        assert client.backups() == []
        for step in (1, 2):
            count(client, step)
            await_check(client)
            taken = client.backups()
            assert taken[-1].models == {"m": step}
            await_check(client)
            assert client.backups() == taken
    assert restored_steps(folder) == {"m": 2}


def test_a_quarantined_model_is_carried_over(folder, tmp_path):
    data = tmp_path / "data"
    flags = {"backup_to": folder, "keep_backups": 1}
    with serving(data, **flags) as client:
        count(client, 1, "old")
        client.backup()
        count(client, 2, "old")
        count(client, 1, "new")
    for contents in data.glob("models/*/records/*/contents"):
        flip_a_bit(contents)
    with serving(data, **flags) as client:
        count(client, 3, "sound")
        backup = client.backup()
        assert 'model "old" only as an earlier backup did' in backup.problem
        assert 'lacks model "new"' in backup.problem
    assert restored_steps(folder) == {"old": 1, "sound": 3}


@pytest.mark.parametrize(("shards", "device"), [(1, "cpu"), (1, "disk"), (2, "cpu")])
def test_a_file_that_rots_does_not_displace_a_sound_backup(new_cluster, folder, shards, device):
    flags = {"backup_to": folder, "backup_every": "0s", "keep_backups": 1}
    cluster = new_cluster(shards, **flags).start()
    client = stepwell.connect(cluster.address, timeout=PATIENCE)
    tables = {"t": stepwell.Table(64, device=device)}
    model = client.open("m", tables=tables, optimizer=stepwell.SGD(lr=1))
    ids = np.arange(4000)
    sound = np.ones((len(ids), 64), "f")
    model.load_rows("t", ids, sound)
    assert not client.backup().problem
    model.load_rows("t", ids, np.random.default_rng(1).random(sound.shape, "f"))
    client.checkpoint("m", "rotten")
    rot_newest_table_file(cluster.data_dirs[-1])
    assert 'model "m" only as an earlier backup did' in client.backup().problem

    cluster.kill()
    restored = new_cluster(shards, restore_from=folder).start()
    reader = stepwell.connect(restored.address, timeout=PATIENCE).read("m")
    np.testing.assert_array_equal(reader.lookup("t", ids), sound)


def test_a_checkpoint_that_rots_is_left_out(folder, tmp_path):
    data = tmp_path / "data"
    with serving(data, backup_to=folder) as client:
        count(client, 1, size=100_000)
        client.checkpoint("m", "rotten")
        rot_newest_table_file(data)
        count(client, 2, size=100_000)
        assert 'lacks the damaged checkpoint "rotten"' in client.backup().problem
    assert restored_steps(folder) == {"m": 2}


def test_no_backup_is_taken_without_a_shard(new_cluster, folder):
    cluster = new_cluster(2, backup_to=folder, backup_every="50ms", keep_backups=1).start()
    client = stepwell.connect(cluster.addresses[0], timeout=60)
    count(client, 1)
    await_check(client)
    cluster.kill(1)
    eventually(lambda: "shard 1" in client.status().backup.problem)
    assert [backup.models for backup in client.backups()] == [{"m": 1}]
    cluster.start()
    count(client, 2)
    eventually(lambda: client.status().backup.last.models == {"m": 2})
    eventually(lambda: not client.status().backup.problem)
