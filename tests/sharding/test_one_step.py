"""Whatever reads three shards while they step sees a single step."""

import pytest

from tests.conformance.drivers import DRIVERS
from tests.sharding import job


@pytest.mark.parametrize("language", DRIVERS)
def test_pulls_that_race_with_steps_show_one_step(three_shards, new_actor, name, language):
    reader = new_actor(language, three_shards.address)
    with job.counting(job.connect(three_shards), name):
        reader.read(model=name)
        step = 0
        for _ in range(25):
            reader.pull(after=step)
            view = reader.view()
            job.assert_one_step(view)
            assert view.global_step > step
            step = view.global_step


def test_new_readers_that_race_with_steps_show_one_step(three_shards, name):
    client, steps = job.connect(three_shards), set()
    with job.counting(job.connect(three_shards), name):
        while len(steps) < 40:
            reader = client.read(name)
            job.assert_one_step(reader)
            steps.add(reader.global_step)


def test_checkpoints_taken_while_training_hold_one_step(three_shards, new_actor, name):
    client = job.connect(three_shards)
    readers = [new_actor(language, three_shards.address) for language in DRIVERS]
    with job.counting(job.connect(three_shards), name):
        for number, reader in enumerate(readers * 3):
            kept = client.checkpoint(name, f"kept-{number}")
            client.read(name).pull(after=kept.global_step)
            reader.read(model=name, checkpoint=kept.name)
            view = reader.view()
            job.assert_one_step(view)
            assert view.global_step == kept.global_step


def test_copies_taken_while_training_hold_one_step(three_shards, server, client, name, new_name):
    with job.counting(job.connect(three_shards), name):
        for copy in [new_name() for _ in range(5)]:
            job.cli(three_shards.address, "copy", name, "--to", server.address, "--as", copy)
            job.assert_one_step(client.read(copy))
