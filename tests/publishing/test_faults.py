"""Whatever befalls the servers, versions only rise and each reader holds exactly one."""

import random

import numpy as np
import pytest

import stepwell
from stepwell._link import Link
from tests.faults.job import ending
from tests.publishing.versions import assert_holds, every_type, noise, nudged, weights
from tests.python.waiting import PATIENCE, eventually, in_background
from tests.standbys.copies import Copy


def connect(cluster):
    return stepwell.connect(cluster.address, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("shards", "shard", "point"),
    [
        (1, 0, "committed"),
        (1, 0, "applied"),
        (3, 0, "voted"),
        (3, 0, "committed"),
        (3, 1, "committed"),
    ],
)
def test_parts_that_are_retried_across_a_kill_count_once(new_cluster, shards, shard, point):
    cluster = new_cluster(shards).start()
    client, parts = connect(cluster), [weights(), {"more": noise("i1", 9000)}]

    def publish():
        return [in_background(client.publish, "m", parts[at], part=(at, 2)) for at in range(2)]

    assert [call.result(PATIENCE) for call in publish()] == [1, 1]
    reader = client.read("m")
    cluster.stop(shard)
    cluster.start(shard, fail_at=f"{point}:1")
    parts = [nudged(part) for part in parts]
    calls = publish()
    eventually(lambda: ending(cluster.servers[shard].pid))
    cluster.kill(shard)
    cluster.start()
    assert [call.result(PATIENCE) for call in calls] == [2, 2]
    reader.pull()
    assert_holds(reader, parts[0] | parts[1], 2)


def test_a_version_that_a_restore_undid_is_not_reused_after_a_restart(new_cluster):
    cluster = new_cluster(1).start()
    client = connect(cluster)
    client.publish("m", {"w": [1]})
    client.checkpoint("m", "first")
    client.publish("m", {"w": [2]}, version=57)
    client.restore("m", "first")
    cluster.kill()
    cluster.start()
    assert client.read("m").global_step == 1
    assert client.publish("m", {"w": [3]}) == 58


def test_a_rollback_does_not_make_later_restores_reuse_versions(new_cluster):
    cluster = new_cluster(1).start(durability="snapshot")
    client = connect(cluster)
    client.publish("m", {"w": [1]})
    client.checkpoint("m", "first")
    cluster.kill()
    cluster.start()
    assert [client.publish("m", {"w": [value]}) for value in (2, 3)] == [2, 3]
    client.restore("m", "first")
    assert client.publish("m", {"w": [4]}) == 4


def test_a_model_that_could_never_be_replaced_is_refused(new_cluster):
    client = connect(new_cluster(1, memory_limit="128MiB").start())  # 64 MiB for tensors.
    with pytest.raises(stepwell.ResourceExhausted, match="room for its next version"):
        client.publish("m", {"w": np.zeros(33 << 20, "u1")})
    assert client.status().models == {}


def test_readers_that_never_come_back_leave_few_copies_of_a_trained_model(new_cluster):
    client, ones = connect(new_cluster(1).start()), np.ones(1 << 20, "f4")
    with client.open("m", {"w": ones}, optimizer=stepwell.SGD()) as model:
        model.step({"w": ones})
        before = client.status().memory_reserved_bytes
        for _ in range(10):
            client.read("m")
            model.step({"w": ones})
        eventually(lambda: client.status().memory_reserved_bytes <= before + 2 * ones.nbytes)


def test_a_server_with_no_room_for_bases_still_gives_the_right_values(new_cluster):
    cluster = new_cluster(1, memory_limit="128MiB").start()  # That leaves 64 MiB for tensors.
    client, tensors = connect(cluster), {"w": noise("u2", 8 << 20)}
    client.publish("m", tensors)
    readers = []
    for seed in range(4):
        readers.append(client.read("m"))  # Each asks the server to keep another 16 MiB.
        client.publish("m", tensors := nudged(tensors, seed, share=0.001))
    for reader in readers:
        reader.pull()
        assert_holds(reader, tensors, 5)
    with pytest.raises(stepwell.ResourceExhausted):
        client.publish("m", {"w": tensors["w"], **dict.fromkeys("abcd", tensors["w"])})
    assert_holds(client.read("m"), tensors, 5)


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, pytest.param(3, marks=pytest.mark.release)])
def test_versions_rise_through_failovers(new_copies, shards):
    copies = new_copies(shards).start()
    client, tensors = copies.connect(), weights()
    client.publish("m", tensors, version=57)
    reader = client.read("m")
    for version, shard in ((58, 0), (59, shards - 1)):
        copies.start()
        tensors = nudged(tensors, version)
        publishing = in_background(client.publish, "m", tensors)
        copies.fail_over(shard, Copy.kill).wipe()
        assert publishing.result(PATIENCE) == version
        reader.pull()
        assert_holds(reader, tensors, version)


class Run:
    """A publisher and its readers, and all that was ever published."""

    def __init__(self, cluster, seed):
        self.cluster, self.random = cluster, random.Random(seed)
        self.client = connect(cluster)
        self.pool = every_type(seed) | weights(seed)
        self.names = list(self.pool)
        self.published, self.checkpoints, self.current = {}, [], 0
        self.publish()
        self.checkpoint()
        self.readers = [self.client.read("m") for _ in range(4)]
        for reader in self.readers:  # Half want every delta and half few, whatever they time.
            reader._link.note = lambda size, seconds: None
        for reader in self.readers[::2]:
            Link.note(reader._link, 10**9, seconds=1000)

    def publish(self, meanwhile=lambda: None):
        share = self.random.choice([0.001, 0.01, 0.01, 0.5])
        self.pool = nudged(self.pool, self.random.getrandbits(32), share)
        tensors = {name: self.pool[name] for name in self.names}
        publishing = in_background(self.client.publish, "m", tensors)
        meanwhile()
        self.current = publishing.result(PATIENCE)
        assert self.current == len(self.published) + 1
        self.published[self.current] = tensors

    def relist(self):
        self.names = self.random.sample(list(self.pool), len(self.pool) - self.random.randrange(4))
        self.publish()

    def race(self, meanwhile=lambda: None):
        """Some readers pull while a version is made."""
        before, readers = self.current, self.random.sample(self.readers, 2)
        pulls = [in_background(reader.pull) for reader in readers]
        self.publish(meanwhile)
        for reader, pulling in zip(readers, pulls, strict=True):
            pulling.result(PATIENCE)
            assert reader.global_step in (before, self.current)

    def kill(self):
        def restart():
            self.cluster.kill(self.random.randrange(len(self.cluster.servers)))
            self.cluster.start()

        self.race(restart)

    def pull(self):
        (reader,) = self.random.choices(self.readers, weights=[8, 4, 2, 1])  # Some lag.
        reader.pull()
        assert reader.global_step == self.current

    def checkpoint(self):
        self.checkpoints.append((f"c{len(self.checkpoints)}", self.current))
        self.client.checkpoint("m", self.checkpoints[-1][0])

    def restore(self):
        name, self.current = self.random.choice(self.checkpoints)
        assert self.client.restore("m", name).global_step == self.current


@pytest.mark.parametrize(
    ("shards", "seed"),
    [(1, 0), pytest.param(3, 1, marks=pytest.mark.slow)]
    + [
        pytest.param(1 + 2 * (seed % 2), seed, marks=[pytest.mark.slow, pytest.mark.release])
        for seed in range(2, 22)
    ],
)
def test_each_reader_always_holds_exactly_one_published_version(new_cluster, shards, seed):
    run = Run(new_cluster(shards).start(), seed)
    events = [run.publish] * 5 + [run.pull] * 12 + [run.race] * 4 + [run.kill] * 3
    events += [run.relist, run.checkpoint, run.restore] * 2
    for event in run.random.sample(events, len(events)):
        event()
        for reader in run.readers:
            assert_holds(reader, run.published[reader.global_step])
