"""What a real server logs, to a file and to a watcher."""

import collections
import os
import re
import subprocess

import pytest

import stepwell
from tests.conformance.drivers import BIN
from tests.memlog import logs
from tests.python.waiting import PATIENCE
from tests.sharding import job


def assert_balanced(path):
    report = logs.report(path)
    (cpu,) = report["allocators"]
    assert report["warnings"] == []
    assert cpu["peak_bytes"] > 0
    assert (cpu["live_bytes"], cpu["live_buffers"], cpu["deferred_pending"]) == (0, 0, 0)
    return report


@pytest.mark.parametrize("file", ["memory.tfrecord", "memory.log"])
def test_a_clean_run_balances_to_zero_and_so_does_its_recovery(tmp_path, file):
    path = tmp_path / file
    logs.train(path, data_dir=tmp_path / "data")
    first = assert_balanced(path)
    assert first["steps"] == 3

    with stepwell.serve(tmp_path / "data", memory_log=path) as server:
        client = stepwell.connect(server.address, timeout=PATIENCE)
        for name in client.status().models:
            client.read(name)  # A model is loaded when it is first used.
    assert_balanced(path)
    assert logs.report(f"{path}.previous") == first


def test_a_log_behind_a_link_is_set_aside_too(tmp_path):
    link, target = tmp_path / "link.log", tmp_path / "target.log"
    target.write_text("an earlier run")
    link.symlink_to(target)
    stepwell.serve(tmp_path / "data", memory_log=link).stop()
    assert link.is_symlink()
    assert (tmp_path / "target.log.previous").read_text() == "an earlier run"


def test_a_lead_and_a_follower_balance_and_open_each_step_once(new_cluster, tmp_path):
    cluster = new_cluster(2)
    paths = [tmp_path / f"{shard}.log" for shard in range(2)]
    for shard, path in enumerate(paths):
        cluster.start(shard, memory_log=path)
    for model in ("first", "second"):
        job.advance(job.join(job.connect(cluster), model), 3)
    cluster.stop()

    for path in paths:
        assert_balanced(path)
        steps = [body for kind, body in logs.events_in(path) if kind == "MemoryLogStep"]
        numbers = [re.search(r"step_id: (\d+) .*: step (\d+),", body).groups() for body in steps]
        assert numbers == list(zip("123456", "123123", strict=True))


def test_a_buffer_that_a_send_pins_is_freed_in_two_events(tmp_path):
    path = tmp_path / "memory.log"
    logs.train_past_a_reader(path)
    events = logs.events_in(path)
    assert {kind for kind, _ in events} == logs.KINDS

    frees = collections.defaultdict(list)
    for kind, body in events:
        if kind == "MemoryLogRawDeallocation":
            frees[re.search(r"allocation_id: (\d+)", body)[1]].append(body)
    deferred = {number: pair for number, pair in frees.items() if "deferred" in "".join(pair)}
    assert any("copy-on-write" in pair[0] for pair in deferred.values())
    for number, pair in deferred.items():
        assert pair[0] == pair[1] + "deferred: true "
        assert re.fullmatch(
            rf'step_id: -?\d+ operation: "\S+/w" allocation_id: {number} allocator_name: "cpu" ',
            pair[1],
        )
    (cpu,) = assert_balanced(path)["allocators"]
    assert cpu["deferred"] == len(deferred)
    assert cpu["deferred_seconds"] >= cpu["longest_deferred_seconds"] > 0


@pytest.mark.parametrize("file", ["memory.tfrecord", "memory.log"])
def test_the_cap_holds_and_what_is_left_out_is_counted(tmp_path, file):
    path = tmp_path / file
    logs.train(path, memory_log_limit="4KiB")
    assert 3500 < path.stat().st_size <= 4096
    dropped = logs.report(path)["dropped"]
    assert dropped > 100
    assert f"warning: {dropped:,} events dropped" in logs.memlog(path).stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"memory_log": "missing/memory.log"}, "--memory-log: cannot create"),
        ({"memory_log": "."}, "not a regular file"),
        ({"memory_log_limit": "1KiB"}, "at least 4KiB"),
    ],
)
def test_a_bad_setting_stops_the_start(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(stepwell.Unavailable, match=message):
        stepwell.serve(**flags)


def test_a_watcher_needs_no_file_and_does_not_hold_up_a_stop():
    with stepwell.serve() as server:
        command = [BIN / "stepwell", "--address", server.address, "memlog", "--follow"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as watcher:
            try:
                assert "following" in watcher.stderr.readline()
                job.advance(job.join(job.connect(server), "watched"), 2)
                assert any('handle: "watched: step 2,' in line for line in watcher.stdout)
            finally:
                server.stop()
            assert "the server is stopping" in watcher.communicate(timeout=PATIENCE)[1]


def test_only_an_admin_of_every_model_may_watch(tmp_path):
    grants = ["admin", "admin team-", "write", "read"]
    tokens = {grant: str(number) * 40 for number, grant in enumerate(grants)}
    (tmp_path / "tokens").write_text("".join(f"{tokens[grant]} {grant}\n" for grant in grants))
    with stepwell.serve(tokens=tmp_path / "tokens") as server:
        for grant, token in tokens.items():
            variables = {"STEPWELL_ADDRESS": server.address, "STEPWELL_TOKEN": token}
            result = logs.memlog("--follow", "--seconds", 0.1, env=os.environ | variables)
            if grant == "admin":
                assert result.returncode == 0, result.stderr
            else:
                assert result.returncode == 1
                assert "token" in result.stderr
