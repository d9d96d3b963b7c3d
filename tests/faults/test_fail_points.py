"""A server or a worker dies at a chosen stage, and the job gives the bits that it always does."""

import os
import signal

import pytest

from tests.faults.training import WORKERS
from tests.python.waiting import eventually, is_stopped

pytestmark = pytest.mark.slow

LEAD, FOLLOWER = 0, 1
LAST_GOOD_STEP = 4

either_durability = pytest.mark.parametrize("durability", ["journal", "snapshot"])


def at(points):
    return pytest.mark.parametrize(
        ("shard", "point"),
        [
            pytest.param(shard, point, id=f"{'follower' if shard else 'lead'}-{point}")
            for shard, names in points.items()
            for point in names
        ],
    )


@pytest.fixture
def run_until_death(new_cluster, new_job):
    """Runs the job, one worker on TCP and one on shared memory, until a shard has killed itself."""

    def run(shard, fail_at, **flags):
        cluster = new_cluster(3, **flags).start(shard, fail_at=fail_at).start()
        job = new_job(cluster).start(0, transport="tcp").start(1, transport="auto")
        job.await_death(cluster.servers[shard])
        cluster.kill(shard)
        return job

    return run


@either_durability
@at(
    {
        LEAD: ["staged", "prepared", "voted", "committed", "applied"],
        FOLLOWER: ["staged", "prepared", "committed", "applied"],
    }
)
def test_a_server_killed_in_a_step_changes_no_bit(run_until_death, durability, shard, point):
    passes = (LAST_GOOD_STEP + 1) * (WORKERS if point == "staged" else 1)
    # With no snapshot after the first, there are always steps to lose.
    job = run_until_death(shard, f"{point}:{passes}", durability=durability, snapshot_every="1h")
    assert job.furthest() == LAST_GOOD_STEP

    job.cluster.start()
    job.finish()
    for rank in range(WORKERS):
        assert bool(job.said("rolled-back", rank)) == (durability == "snapshot")


@either_durability
@at({LEAD: ["captured", "saved", "recorded"], FOLLOWER: ["saved"]})
def test_a_server_killed_in_a_snapshot_changes_no_bit(run_until_death, durability, shard, point):
    job = run_until_death(shard, f"{point}:4", durability=durability, snapshot_every="30ms")
    assert job.furthest() > 0

    job.cluster.start()
    job.finish()
    if durability == "journal":
        assert not job.said("rolled-back")
    for rank in range(WORKERS):
        reopened_at = [int(step) for (step,) in job.said("opened", rank)[1:]]
        assert 0 not in reopened_at, "the earlier snapshots were lost"


@at({LEAD: ["captured", "saved", "recorded"], FOLLOWER: ["saved"]})
def test_a_server_killed_in_creating_the_model_changes_no_bit(run_until_death, shard, point):
    job = run_until_death(shard, f"{point}:1")
    assert not job.said("opened")

    job.cluster.start()
    job.finish()


@pytest.mark.parametrize(("durability", "transport"), [("journal", "tcp"), ("snapshot", "auto")])
@pytest.mark.parametrize("stage", ["uploading", "staged", "waiting", "committed", "downloading"])
def test_a_worker_killed_in_a_step_changes_no_bit(
    new_cluster, new_job, durability, transport, stage
):
    job = new_job(new_cluster(3, durability=durability).start())
    options = {"transport": transport, "hook_step": LAST_GOOD_STEP}
    # A push waits in its round only for as long as the other worker holds back.
    job.start(0, **options, **({"hook": "idle"} if stage == "waiting" else {}))
    job.start(1, **options, hook=stage)
    job.await_death(job.workers[1])
    assert job.said("stage", 1) == [[stage]]

    job.kill(1)
    job.start(1, transport=transport)
    eventually(lambda: len(job.said("opened", 1)) == 2)
    counted = stage in ("committed", "downloading")
    assert job.said("opened", 1)[-1] == [str(LAST_GOOD_STEP + counted)]
    if stage == "waiting":
        eventually(lambda: is_stopped(job.workers[0].pid))
        os.kill(job.workers[0].pid, signal.SIGCONT)
    job.finish()
    assert not job.said("rolled-back")
