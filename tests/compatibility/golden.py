"""Makes the golden data directories and backups, which hold the models of `laps`.

    export STEPWELL_SERVER=build/bin/stepwell-server
    .venv/bin/python -m tests.compatibility.golden format-2

That writes format-2.tar.gz and format-2-backup.tar.gz beside this file. Once a format is released,
never replace its files: every later build must open what that release wrote.

Each archive has a folder for one server, a folder for three shards, and `expected.json`. The
expected values come from a server that ran every lap without a stop, and so never read its disk.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import stepwell
from tests.cluster import Cluster
from tests.compatibility import laps
from tests.compatibility.sample import FOLDER, SHARDS
from tests.python.waiting import PATIENCE

#: The laps after which come the checkpoint, the snapshot, the kill and the backup, and the end.
CHECKPOINT, SNAPSHOT, STORED, LAST = range(4)
CHECKPOINTED = ("dense", "tables", "sparse", "published")
MODELS = (*CHECKPOINTED, "restored")


def describe_all(client):
    return {model: laps.describe(client, model) for model in MODELS}


def run_lap(client, lap):
    laps.run(client, lap)
    if lap == CHECKPOINT:
        for model in CHECKPOINTED:
            client.checkpoint(model, "early")


def record_expected():
    """What every model holds after each lap."""
    expected = []
    with stepwell.serve() as server:
        client = stepwell.connect(server.address, timeout=PATIENCE)
        for lap in range(LAST + 1):
            run_lap(client, lap)
            expected.append(describe_all(client))
    return expected


def _store(folder, shards, **flags):
    """Runs the laps up to STORED, with the last of them only in the logs, and kills the servers."""
    cluster = Cluster(folder, shards, snapshot_every="1h", **flags).start()
    try:
        client = stepwell.connect(cluster.address, timeout=PATIENCE)
        for lap in range(STORED):
            run_lap(client, lap)
        cluster.stop(0)  # The lead takes a snapshot as it stops.
        cluster.start()
        before = {model: client.read(model).global_step for model in MODELS}
        run_lap(client, STORED)
        models = client.status().models
        assert all(models[model].snapshot_step == before[model] for model in MODELS), models
        # Either would take over 750 KiB if it were logged whole.
        assert all(models[model].journal_bytes < 200_000 for model in ("sparse", "published"))
        if "backup_to" in flags:
            assert not client.backup().problem
    finally:
        cluster.kill()
    for data_dir in cluster.data_dirs:
        shutil.rmtree(data_dir / "scratch")


def main(name):
    expected = json.dumps(record_expected(), indent=2)
    with tempfile.TemporaryDirectory() as temporary:
        volumes, backups, others = (Path(temporary) / each for each in ("data", "backup", "other"))
        for shards in SHARDS:
            leaf = f"{shards}-shards"
            _store(volumes / leaf, shards)
            _store(others / leaf, shards, backup_to=backups / leaf, backup_every="0s")
        for folder, archive in ((volumes, name), (backups, f"{name}-backup")):
            (folder / "expected.json").write_text(expected)
            shutil.make_archive(FOLDER / archive, "gztar", folder)


if __name__ == "__main__":
    main(sys.argv[1])
