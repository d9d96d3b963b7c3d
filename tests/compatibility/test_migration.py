"""A server may be killed at any point of migrating what release 0.1 wrote."""

import itertools
import os
import shutil
import signal
import subprocess

import pytest

from tests.cluster import Cluster
from tests.compatibility import sample
from tests.python.waiting import eventually

#: A library to preload. The process dies just before it changes or syncs the disk for the Nth time.
KILLER = """
#include <dlfcn.h>
#include <stdlib.h>

int raise(int);  // Its header would declare some of the functions below.
static int calls;

#define COUNTED(name)                                                                \\
  long name(long a, long b, long c, long d) {                                        \\
    if (__sync_add_and_fetch(&calls, 1) == atoi(getenv("KILL_AT"))) raise(9);        \\
    return ((long (*)(long, long, long, long))dlsym(RTLD_NEXT, #name))(a, b, c, d);  \\
  }

COUNTED(fsync) COUNTED(fdatasync) COUNTED(mkdir) COUNTED(link) COUNTED(rename)
COUNTED(remove) COUNTED(rmdir) COUNTED(unlink) COUNTED(unlinkat)
"""
#: What a kill leaves of STAGE_MARKS, in the order of docs/storage.md.
STAGE_MARKS = ("db/CURRENT", "models", "db.migrating", "label")
STAGES = {
    ("db/CURRENT",): "not begun",
    ("db/CURRENT", "models"): "copying",
    ("models", "db.migrating"): "old release shut out",
    ("models", "db.migrating", "label"): "committed",
    ("models", "label"): "done",
}


@pytest.fixture(scope="module")
def killer(tmp_path_factory):
    library = tmp_path_factory.mktemp("killer") / "killer.so"
    command = ["cc", "-w", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-ldl", "-o", library]
    subprocess.run(command, input=KILLER, text=True, check=True)
    return library


def kill_while_starting(cluster, shard, killer, call):
    """Kills a server at that call or once it listens, and returns how far its migration is."""
    data_dir = cluster.data_dirs[shard]
    ports, log = data_dir.with_name("ports"), data_dir.with_name("log")
    ports.unlink(missing_ok=True)
    command = [os.environ["STEPWELL_SERVER"], f"--data-dir={data_dir}", f"--port-file={ports}"]
    command += [f"--listen={cluster.addresses[shard]}", "--admin=127.0.0.1:0"]
    command += [f"--cluster={','.join(cluster.addresses)}", f"--shard={shard}"]
    environment = os.environ | {"LD_PRELOAD": str(killer), "KILL_AT": str(call)}
    with log.open("wb") as output:
        server = subprocess.Popen(command, env=environment, stderr=output)
    try:
        eventually(lambda: ports.exists() or server.poll() is not None)
    finally:
        server.kill()
    assert server.wait() == -signal.SIGKILL, log.read_text()
    return STAGES[tuple(mark for mark in STAGE_MARKS if (data_dir / mark).exists())]


def check_migrated(cluster, digests):
    try:
        sample.check_carries_on(cluster.start().address, digests)
    finally:
        cluster.kill()
    for data_dir in cluster.data_dirs:
        assert set(os.listdir(data_dir)) - {"scratch"} == {"label", "db", "models"}
        assert (data_dir / "db").is_file()


@pytest.mark.parametrize("shards", sample.SHARDS)
def test_it_is_killed_again_and_again(tmp_path, killer, shards):
    """Each start gets further than the last, from what that one left."""
    digests = sample.unpack(sample.RELEASED, tmp_path)
    cluster = Cluster(tmp_path / f"{shards}-shards", shards)
    for shard in range(shards):
        stages, call = ["not begun"], 1
        while stages[-1] != "done":
            stages.append(kill_while_starting(cluster, shard, killer, call))
            call += 1 + call // 2
        assert "copying" in stages
    check_migrated(cluster, digests)


@pytest.mark.slow
@pytest.mark.release
@pytest.mark.parametrize("shards", sample.SHARDS)
def test_it_is_killed_before_each_change_to_the_disk(tmp_path, killer, shards):
    """The shards of a cluster take the calls in turn, so each is killed at a different one."""
    seen = set()
    for call in itertools.count(1, shards):
        digests = sample.unpack(sample.RELEASED, tmp_path / str(call))
        cluster = Cluster(tmp_path / str(call) / f"{shards}-shards", shards)
        stages = {kill_while_starting(cluster, s, killer, call + s) for s in range(shards)}
        check_migrated(cluster, digests)
        shutil.rmtree(tmp_path / str(call))
        seen |= stages
        if stages == {"done"}:
            break
    assert seen == set(STAGES.values())
