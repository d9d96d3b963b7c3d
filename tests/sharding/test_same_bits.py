"""A job's bits do not depend on how many servers it has, or on being copied between them."""

import numpy as np
import pytest

import stepwell
from tests.sharding import job

STEPS = 6


@pytest.fixture(scope="module")
def alone(client, new_name):
    """The norms and the digest of the whole job, on one server."""
    name = new_name()
    norms = job.train_pair(client, name, STEPS)
    assert min(norms) > 1  # So every step was clipped.
    return norms, job.digest(client.read(name))


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("shards", [2, 3])
def test_any_number_of_servers_gives_the_same_bits(new_cluster, name, alone, shards, transport):
    client = job.connect(new_cluster(shards).start(), transport=transport)
    assert (job.train_pair(client, name, STEPS), job.digest(client.read(name))) == alone


def test_copying_from_two_to_three_to_one_midway_gives_the_same_bits(
    new_cluster, three_shards, server, client, name, alone
):
    two = new_cluster(2).start()
    norms = job.train_pair(job.connect(two), name, 2)
    said = job.cli(two.address, "copy", name, "--to", three_shards.address)
    assert said == f'copied step 2 of "{name}" to "{name}" at {three_shards.address}, on 3 shards\n'
    two.kill()

    norms += job.train_pair(job.connect(three_shards), name, 4)
    job.cli(three_shards.address, "copy", name, "--to", server.address)
    norms += job.train_pair(client, name, STEPS)
    assert (norms, job.digest(client.read(name))) == alone


def test_a_copy_has_the_cursor_and_the_optimizer_state(server, client, three_shards, name):
    original = job.join(client, name)
    job.advance(original, 2)
    job.cli(server.address, "copy", name, "--to", three_shards.address)

    copy = job.connect(three_shards).open(name)
    assert (copy.resumed, copy.global_step, copy.cursor) == (True, 2, b"2")
    np.testing.assert_equal(copy.optimizer_state(), original.optimizer_state())
    for model in (original, copy):
        job.advance(model, 3)
        assert job.digest(model) == job.expected(3)


def test_a_copy_survives_a_kill_of_its_new_servers(server, client, new_cluster, name):
    job.advance(job.join(client, name), 2)
    cluster = new_cluster(3).start()
    job.cli(server.address, "copy", name, "--to", cluster.address)
    cluster.kill()

    copy = job.connect(cluster.start()).open(name)
    job.advance(copy, 3)
    assert job.digest(copy) == job.expected(3)


def test_a_copy_never_replaces_a_model(server, client, three_shards, name):
    job.join(client, name)
    there = job.connect(three_shards).open(name, {"w": [5]}, optimizer=stepwell.SGD(lr=1))
    error = job.cli(server.address, "copy", name, "--to", three_shards.address, succeeds=False)
    assert name in error
    assert three_shards.address in error

    there.step({"w": [1]})
    assert there.params["w"].tolist() == [4]


def test_a_checkpoint_is_copied_under_a_new_name_within_a_cluster(three_shards, name, new_name):
    client, address, fork = job.connect(three_shards), three_shards.address, new_name()
    model = job.join(client, name)
    job.advance(model, 2)
    client.checkpoint(name, "two")
    job.advance(model, 3)
    job.cli(address, "copy", name, "--to", address, "--as", fork, "--checkpoint", "two")

    copy = client.open(fork)
    assert (copy.global_step, copy.cursor, client.checkpoints(fork)) == (2, b"2", [])
    job.advance(copy, 3)
    assert job.digest(copy) == job.digest(client.read(name)) == job.expected(3)


def test_copying_what_does_not_exist_creates_nothing(three_shards, server, client, name):
    copy = (three_shards.address, "copy", name, "--to", server.address)
    assert name in job.cli(*copy, succeeds=False)
    job.join(job.connect(three_shards), name)
    assert '"nope"' in job.cli(*copy, "--checkpoint", "nope", succeeds=False)
    assert name not in client.status().models
