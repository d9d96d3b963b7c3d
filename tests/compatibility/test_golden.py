"""The golden directories and backups of format 2 open whole, and train on to the same bits."""

import json
import subprocess

import pytest

import stepwell
from tests.cluster import Cluster
from tests.compatibility import laps
from tests.compatibility.golden import (
    CHECKPOINT,
    CHECKPOINTED,
    LAST,
    MODELS,
    SNAPSHOT,
    STORED,
    describe_all,
)
from tests.compatibility.sample import FOLDER, SHARDS
from tests.python.waiting import PATIENCE

pytestmark = pytest.mark.parametrize("shards", SHARDS)


def unpack(archive, folder):
    """Returns what every model should hold after each lap."""
    subprocess.run(["tar", "-xf", FOLDER / archive, "-C", folder], check=True)
    return json.loads((folder / "expected.json").read_text())


def check_carries_on(client, expected):
    assert set(client.status().models) == set(MODELS)
    assert describe_all(client) == expected[STORED]
    for model in CHECKPOINTED:
        assert laps.describe(client, model, "early") == expected[CHECKPOINT][model]
    laps.check_computed(client, STORED)

    laps.run(client, LAST)
    assert describe_all(client) == expected[LAST]

    for model in CHECKPOINTED:
        client.restore(model, "early")
        assert laps.describe(client, model) == expected[CHECKPOINT][model]


def test_a_golden_directory_carries_on(tmp_path, request, shards):
    expected = unpack("format-2.tar.gz", tmp_path)
    cluster = Cluster(tmp_path / f"{shards}-shards", shards)
    request.addfinalizer(cluster.kill)
    client = stepwell.connect(cluster.start().address, timeout=PATIENCE)

    # The snapshot has the history of the first deletions, and the log has the others.
    feed = client.read("tables").scan("memory", since=expected[CHECKPOINT]["tables"]["step"])
    reported = {id for batch in feed for id in [*batch.ids, *batch.deleted]}
    assert reported >= {*laps.deleted_ids(SNAPSHOT), *laps.deleted_ids(STORED)}
    check_carries_on(client, expected)


def test_a_golden_backup_carries_on(tmp_path, new_cluster, shards):
    expected = unpack("format-2-backup.tar.gz", tmp_path)
    cluster = new_cluster(shards, restore_from=tmp_path / f"{shards}-shards").start()
    check_carries_on(stepwell.connect(cluster.address, timeout=PATIENCE), expected)
