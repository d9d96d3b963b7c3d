"""Status and timeouts say which shard is missing, and servers start in any order."""

import json
import re
import signal
from functools import partial

import numpy as np
import pytest

import stepwell
from tests.conformance.drivers import DRIVERS
from tests.python.waiting import (
    await_push,
    await_timeout,
    despite_timeouts,
    eventually,
    in_background,
)
from tests.sharding import job


def states(text, cluster):
    """The last column of the shard table."""
    rows = [rf"^{shard} +{address} .*  (\S.*)$" for shard, address in enumerate(cluster.addresses)]
    return [re.search(row, text, re.MULTILINE)[1] for row in rows]


def test_any_server_shows_every_shard(three_shards, name):
    job.join(job.connect(three_shards), name)
    for address in three_shards.addresses:
        assert states(job.cli(address, "status"), three_shards) == ["up"] * 3
        assert "HOLDS" in job.cli(address, "status", name)
        status = json.loads(job.cli(address, "status", name, "--json"))
        assert [shard["address"] for shard in status["shards"]] == three_shards.addresses
        assert all(s["memory_reserved_bytes"] and not s["problem"] for s in status["shards"])
        assert [held > 0 for held in status["models"][0]["shard_bytes"]] == [True] * 3


def test_a_server_that_is_alone_shows_no_shards(server):
    assert "SHARD" not in job.cli(server.address, "status")
    assert json.loads(job.cli(server.address, "status", "--json"))["shards"] == []


def test_status_names_the_worker_and_the_follower_that_a_round_awaits(new_cluster, name):
    cluster = new_cluster(3).start()
    client = job.connect(cluster)
    joining = [in_background(job.join, client, name, rank, workers=2) for rank in range(2)]
    first, second = (joined.result() for joined in joining)
    pushed = in_background(job.advance, first, 1)
    await_push(client, name)
    assert 'waiting for worker "1" to push\n' in job.cli(cluster.address, "status")

    cluster.kill(1)
    eventually(lambda: client.status().shards[1].problem == "it is down")
    text = job.cli(cluster.address, "status")
    assert states(text, cluster) == ["up", "it is down", "up"]
    assert re.search(f"waiting for .*shard 1 at {cluster.addresses[1]}", text)
    status = json.loads(job.cli(cluster.address, "status", "--json"))
    assert [shard["problem"] for shard in status["shards"]] == ["", "it is down", ""]
    assert f"shard 1 at {cluster.addresses[1]}" in status["models"][0]["waiting_for"]

    cluster.start()
    assert job.advance(second, 1) == pushed.result()
    eventually(lambda: not client.status(name).models[name].waiting_for)


def test_a_follower_says_that_the_lead_is_down(new_cluster, name):
    cluster = new_cluster(3).start(1, 2)
    for model in ([], [name]):
        text = job.cli(cluster.address, "status", *model)
        assert states(text, cluster) == ["it is down", "up", "up"]
        assert "only shard 0 knows the models" in text
    status = json.loads(job.cli(cluster.address, "status", "--json"))
    assert [shard["problem"] for shard in status["shards"]] == ["it is down", "", ""]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)], ids=str)
def test_servers_start_in_any_order_with_a_worker_waiting(new_cluster, name, order):
    cluster = new_cluster(3)

    def work(until):
        model = job.join(stepwell.connect(cluster.addresses[order[0]], timeout=60), name)
        job.advance(model, until)
        return job.digest(model)

    for until in (1, 3):
        cluster.start(order[0])
        working = in_background(work, until)
        cluster.start(*order[1:])
        assert working.result() == job.expected(until)
        cluster.kill()


def test_a_reader_that_a_frozen_follower_holds_up_is_told_which(new_cluster):
    cluster = new_cluster(2).start()
    job.connect(cluster).open("m", {"a": [0.0]}, optimizer=stepwell.SGD())
    reader = job.connect(cluster, timeout=6)
    cluster.send(1, signal.SIGSTOP)
    await_timeout(lambda: reader.read("m"), f"shard 1 at {cluster.addresses[1]}")
    cluster.kill(1)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("down", [0, 1], ids=["lead", "follower"])
def test_a_timeout_names_the_shard_that_is_down(new_cluster, new_actor, down, how):
    cluster = new_cluster(3).start()
    job.await_health(cluster)
    workers, readers = (
        {language: new_actor(language, cluster.address, timeout=1) for language in DRIVERS}
        for _ in range(2)
    )
    for name, worker in workers.items():
        despite_timeouts(partial(worker.create, name, {"a": [0], "b": [0], "c": [0]}))
    cluster.send(down, how)

    def told(call, *arguments, **options):
        naming = f"shard {down} at {cluster.addresses[down]}"
        return in_background(await_timeout, partial(call, *arguments, **options), naming)

    calls = [told(each.step, {"a": [1], "b": [2], "c": [3]}) for each in workers.values()]
    # Readers learn of a follower from the lead, which allows it two seconds of silence.
    assert stepwell.Client.status.__wrapped__(job.connect(cluster)).shards[down].problem
    calls += [told(reader.read, model=name) for name, reader in readers.items()]
    for call in calls:
        call.result()

    cluster.kill(down)
    cluster.start()
    for worker in workers.values():
        despite_timeouts(worker.pull)
        assert worker.values() == {"a": [-1], "b": [-2], "c": [-3]}


def test_what_a_model_holds_takes_in_its_tables_and_every_shard(three_shards, name):
    client = job.connect(three_shards)
    dense = {"w": np.ones(3 << 18, np.float32)}
    table = stepwell.Table(64, stepwell.Adagrad())
    with client.open(name, dense, optimizer=stepwell.SGD(), tables={"t": table}) as model:
        model.step({"t": stepwell.Rows(np.arange(3000), np.ones((3000, 64), np.float32))})
    status = client.status(name).models[name]
    rows = status.tables["t"]
    assert sum(status.shard_bytes) == dense["w"].nbytes + rows.bytes
    assert max(status.shard_bytes) < 1.1 * min(status.shard_bytes)
    # A parameter takes as much again for its gradient.
    assert status.memory_bytes - rows.memory_bytes == pytest.approx(2 * dense["w"].nbytes, rel=0.01)
