"""Servers restart at other addresses under the same names, and running workers find them."""

import time

import pytest

from tests.faults.network import isolated, spread_cluster

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("client", ["python", "cpp"])
@isolated
def test_a_job_follows_its_servers_names(tmp_path, new_job, client):
    with spread_cluster(tmp_path, 2) as (cluster, spare):
        job = new_job(cluster).start(client=client, pause=0.005)
        job.await_progress()

        def move(what, destinations):
            print(f"{time.strftime('%X')} step {job.furthest()}: {what}")
            cluster.kill(*destinations)
            cluster.move(destinations)
            cluster.start()
            job.await_progress()

        at = cluster.links
        move("a follower moves", {1: spare[0]})
        move("the lead moves", {0: spare[1]})
        move("the followers swap", {1: at[2], 2: at[1]})
        move("the lead and a follower swap", {0: at[1], 1: at[0]})
        move("all take their neighbour's place", {0: at[1], 1: at[2], 2: at[0]})
        job.finish()

    assert len(job.said("opened")) == len(job.workers), "a worker had to open the model again"


@pytest.mark.parametrize("client", ["python", "cpp"])
@isolated
def test_a_job_recovers_from_names_that_change_after_the_servers_swap(tmp_path, new_job, client):
    """Stale names lead to live servers, so no broken connection prompts another look-up."""
    with spread_cluster(tmp_path, 0) as (cluster, _):
        job = new_job(cluster).start(client=client, pause=0.005)
        job.await_progress()

        for a, b in (1, 2), (0, 1):
            print(f"{time.strftime('%X')} step {job.furthest()}: shards {a} and {b} swap")
            cluster.kill(a, b)
            cluster.links[a], cluster.links[b] = cluster.links[b], cluster.links[a]
            cluster.start()
            before = job.furthest()
            time.sleep(2)  # Longer than any back-off, so everyone reaches the wrong server.
            assert job.furthest() <= before + 1
            cluster.publish()
            job.await_progress()
        job.finish()
