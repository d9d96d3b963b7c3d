"""A small job that stores one of everything.

`python -m tests.compatibility.sample NAME` keeps its data directories beside this file, for every
later build to open. Add a sample with each format version, and never replace one.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import stepwell
from stepwell import Normal, Rows, Table
from tests.cluster import Cluster

FOLDER = Path(__file__).parent
#: Written by the server and the client of release 0.1, with this file as it was then.
RELEASED = "release-0.1.tar.gz"
SHARDS = (1, 3)
CHECKPOINT, SNAPSHOT, KILLED, LAST = 2, 4, 7, 9
LARGE = 70_000  # Two chunks, and a journal segment.
IDS = np.arange(-8, 8) * 0x0123_4567_89AB_CDEF
TABLES = {
    "adam": Table(3, init=Normal(1, seed=1)),
    "rowwise": Table(4, stepwell.RowwiseAdagrad(lr=0.1), device="disk", expire_after=3),
    "ftrl": Table(2, stepwell.FTRL(lr=0.1, l1=0.01), admit_after=2),
}
# The stored digests of later steps are those of the first release's FTRL.
FIRST_RULES = [{"params": ["ftrl"], "from_zero": True}]


def create(client):
    return client.open(
        "sample",
        {"w": np.arange(6, dtype="f").reshape(2, 3), "large": np.zeros(LARGE, "f")},
        buffers={"mean": np.zeros(2, "f"), "count": np.int64(0)},
        tables=TABLES,
        optimizer=stepwell.AdamW(lr=0.1),
        clip=stepwell.ClipNorm(100),
        schedule=stepwell.CosineLR(20, warmup=2),
        mode=stepwell.Async(max_ahead=1),
        worker="only",
        run_id="first",
    )


def reopen(client):
    return client.open("sample", mode=stepwell.Async(max_ahead=1), worker="only", run_id="first")


def train(model, until):
    """With no random numbers, since NumPy may change how it draws them."""
    while (step := model.global_step) < until:
        if step == SNAPSHOT + 1:
            model.load_rows("adam", IDS[:2], np.ones((2, 3), "f"))
            model.delete_rows("ftrl", IDS[:4])
        ids = IDS[step % 3 :: 2 + step % 2]
        grads = {name: Rows(ids, model.lookup(name, ids) + step + 1) for name in TABLES}
        grads |= {"w": model.params["w"] - step, "large": np.full(LARGE, step + 1, "f")}
        buffers = {"mean": np.full(2, step / 2, "f"), "count": np.int64(step)}
        model.step(grads, buffers=buffers, cursor=b"after %d" % step, groups=FIRST_RULES)


def digest(view):
    arrays = [*view.params.values(), *view.buffers.values()]
    for name in TABLES:
        records = view.get_rows(name, IDS)
        arrays += [records.values, records.steps, *records.state.values()]
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def unpack(archive, folder):
    """Puts a sample's data directories in the folder, and returns the digest of each state."""
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-xf", FOLDER / archive, "-C", folder], check=True)
    return json.loads((folder / "digests.json").read_text())


def check_carries_on(address, digests):
    """The stored job is whole, and trains on to the same bits, from its checkpoint too."""
    client = stepwell.connect(address, timeout=60)
    assert digest(client.read("sample", checkpoint="early")) == digests["checkpoint"]
    with reopen(client) as model:
        assert (model.global_step, model.cursor) == (KILLED, b"after 6")
        assert digest(model) == digests["killed"]
        train(model, LAST)
        assert digest(model) == digests["last"]

    client.restore("sample", "early")
    with reopen(client) as model:
        train(model, LAST)
        assert digest(model) == digests["last"]


def _store(folder, shards):
    """Leaves a checkpoint, a snapshot and a journal, and returns the digest of each state."""
    cluster = Cluster(folder, shards).start()
    client = stepwell.connect(cluster.address)
    model = create(client)
    train(model, CHECKPOINT)
    client.checkpoint("sample", "early")
    digests = {"checkpoint": digest(model)}
    train(model, SNAPSHOT)
    cluster.stop(0)
    cluster.start()
    train(model, KILLED)
    digests["killed"] = digest(model)
    cluster.kill()

    with tempfile.TemporaryDirectory() as copy:
        cluster = Cluster(shutil.copytree(folder, Path(copy) / "copy"), shards).start()
        with reopen(stepwell.connect(cluster.address)) as model:
            train(model, LAST)
            digests["last"] = digest(model)
        cluster.kill()
    return digests


def main(name):
    with tempfile.TemporaryDirectory() as folder:
        digests = [_store(Path(folder) / f"{shards}-shards", shards) for shards in SHARDS]
        assert all(each == digests[0] for each in digests)
        (Path(folder) / "digests.json").write_text(json.dumps(digests[0], indent=2))
        shutil.make_archive(FOLDER / name, "gztar", folder)


if __name__ == "__main__":
    main(sys.argv[1])
