"""An operator's mistake is named, and overwrites nothing: put right, the job has the same bits."""

import re
import shutil
import signal

import pytest

import stepwell
from tests.cluster import private_address
from tests.python.waiting import PATIENCE, eventually
from tests.sharding import job

pytestmark = pytest.mark.slow

NAME = "job"


def train(cluster, until):
    """Starts whatever is down, and checks the job's bits at step `until`."""
    client = job.connect(cluster.start())
    job.await_health(cluster)
    model = job.join(client, NAME)
    job.advance(model, until)
    assert job.digest(model) == job.expected(until)


@pytest.fixture
def durability():
    return "journal"


@pytest.fixture
def cluster(new_cluster, durability):
    """Stopped, with the job at step 1."""
    cluster = new_cluster(3, durability=durability)
    train(cluster, 1)
    cluster.stop()
    return cluster


def assert_named(cluster, says):
    """A worker who tries to go on is told, and status says it too."""
    client = stepwell.connect(cluster.addresses[0], timeout=1, connect_timeout=PATIENCE)

    def is_refused():
        with pytest.raises(stepwell.Error) as refusal:
            job.advance(job.join(client, NAME), 4)
        return re.search(says, str(refusal.value))

    eventually(is_refused)  # Until the servers have met, it only times out.
    eventually(lambda: re.search(says, job.cli(cluster.addresses[0], "status")))


def assert_resumes(cluster, step=1):
    assert job.connect(cluster.start()).read(NAME).global_step == step
    train(cluster, 3)


def test_a_wrong_index_or_a_swapped_volume_stops_the_server(cluster):
    for shard, other in ((1, 2), (0, 1), (2, 0)):
        with pytest.raises(stepwell.Unavailable, match=f"of shard {other} of 3.* is shard {shard}"):
            cluster.start(shard, data_dir=cluster.data_dirs[other])
    with pytest.raises(stepwell.Unavailable, match=r"of shard 1 of 3.* is shard 2 of 3"):
        stepwell.serve(cluster.data_dirs[1], cluster=",".join(cluster.addresses), shard=2)
    assert_resumes(cluster)


def test_a_shards_volume_serves_in_no_cluster_of_another_size(cluster):
    with pytest.raises(stepwell.Unavailable, match=r"shard 0 of 3.* alone.*stepwell copy"):
        stepwell.serve(cluster.data_dirs[0])
    with pytest.raises(stepwell.Unavailable, match=r"shard 1 of 3.*1 of 2.*stepwell copy"):
        cluster.start(1, cluster=",".join(cluster.addresses[:2]))
    assert_resumes(cluster)


def test_a_wrong_index_in_a_new_cluster_is_named(new_cluster):
    cluster = new_cluster(3).start(0, 2)
    flags = {"listen": cluster.addresses[1], "cluster": ",".join(cluster.addresses)}
    with stepwell.serve(cluster.data_dirs[1], shard=2, **flags):
        assert_named(cluster, "has --shard 2")
    train(cluster, 3)


def test_the_data_of_a_server_that_was_alone_joins_no_cluster(new_cluster):
    alone, cluster = new_cluster(1), new_cluster(3)
    train(alone, 1)
    alone.stop()
    for shard in (0, 1):
        with pytest.raises(stepwell.Unavailable, match=r"was alone.*stepwell copy"):
            cluster.start(shard, data_dir=alone.data_dirs[0])
    assert_resumes(alone)


@pytest.mark.parametrize(
    ("shard", "says"),
    [(0, "directory of shard 0 is empty"), (1, "its data directory is empty")],
    ids=["lead", "follower"],
)
def test_an_empty_volume_is_named(cluster, tmp_path, shard, says):
    cluster.start(shard, data_dir=tmp_path / "empty").start()
    assert_named(cluster, says)
    cluster.stop(shard)
    assert_resumes(cluster)


@pytest.mark.parametrize(
    ("durability", "shard", "behind", "how"),
    [
        pytest.param("journal", 0, 2, signal.SIGKILL, id="lead"),
        pytest.param("journal", 0, 1, signal.SIGTERM, id="lead by one step"),
        pytest.param("journal", 1, 1, signal.SIGKILL, id="follower"),
        pytest.param("snapshot", 0, 1, signal.SIGTERM, id="lead without a journal"),
        pytest.param("snapshot", 1, 1, signal.SIGTERM, id="follower without a journal"),
    ],
)
def test_an_older_volume_is_named(cluster, tmp_path, shard, behind, how):
    train(cluster, 1)
    cluster.send(shard, signal.SIGSTOP)  # As for a snapshot of its disk: no restart dates it.
    shutil.copytree(cluster.data_dirs[shard], tmp_path / "older")
    cluster.send(shard, signal.SIGCONT)
    train(cluster, 1 + behind)
    cluster.stop(how=how)

    cluster.start(shard, data_dir=tmp_path / "older").start()
    assert_named(cluster, "older")
    cluster.stop(shard)
    assert_resumes(cluster, step=1 + behind)


def test_the_volume_of_another_cluster_is_named(cluster, new_cluster):
    other = new_cluster(3)
    train(other, 2)
    other.stop()
    cluster.start(1, data_dir=other.data_dirs[1]).start()
    assert_named(cluster, "another cluster's")
    cluster.stop(1)
    assert_resumes(cluster)
    assert_resumes(other, step=2)


def test_lists_that_disagree_are_named(cluster):
    cluster.start(1, cluster=",".join([*cluster.addresses[:2], private_address()])).start()
    assert_named(cluster, "give every server the same list")
    cluster.stop(1)
    assert_resumes(cluster)


def test_durability_that_disagrees_is_named(cluster):
    cluster.start(1, durability="snapshot").start()
    assert_named(cluster, "--durability differs")
    cluster.stop(1)
    assert_resumes(cluster)


def test_restores_that_keep_failing_leave_one_copy_on_a_follower(new_cluster):
    def records(shard):
        return set(cluster.data_dirs[shard].glob("models/*/records/state-*/*.sst"))

    cluster = new_cluster(2).start()
    client = job.connect(cluster)
    job.advance(job.join(client, "m"), 1)
    before = records(0)
    client.checkpoint("m", "damaged")
    checkpoint = max(records(0) - before, key=lambda path: path.stat().st_size)
    with checkpoint.open("r+b") as file:
        file.seek(checkpoint.stat().st_size // 2)
        file.write(b"damage")

    counts = []
    for _ in range(4):
        with pytest.raises(stepwell.StateLost):
            client.restore("m", "damaged")
        counts.append(len(records(1)))
    assert len(set(counts)) == 1 and counts[0] > 0
    assert [each.name for each in client.checkpoints("m")] == ["damaged"]
