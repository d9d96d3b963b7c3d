"""`stepwell memlog FILE`, on whole files and on damaged ones."""

import gzip
import json

import pytest

from tests.memlog import logs

LINES = """\
2023-06-26 20:36:51.000000: I tensorflow/core/framework/log_memory.cc:34] __LOG_MEMORY__ \
MemoryLogRawAllocation { step_id: 7 operation: "é\\033[2J" num_bytes: 4096 allocation_id: 42 \
allocator_name: "gpu" }
Epoch 1/5
2023-06-26 20:36:52.000000: I tensorflow/core/framework/log_memory.cc:34] __LOG_MEMORY__ \
MemoryLogRawDeallocation { allocation_id: 42 allocator_name: "gpu" deferred: true }
2023-06-26 20:36:52.250000: I tensorflow/core/framework/log_memory.cc:34] __LOG_MEMORY__ \
MemoryLogRawDeallocation { allocation_id: 42 allocator_name: "gpu" }
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lines_are_read_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "stderr.txt"
    path.write_text(LINES, encoding, newline=newline)
    (gpu,) = logs.report(path)["allocators"]
    assert (gpu["peak_bytes"], gpu["peak_maker"]) == (4096, "é\x1b[2J")
    assert (gpu["live_bytes"], gpu["deferred_seconds"]) == (0, 0.25)


def test_names_cannot_steer_the_terminal():
    text = logs.memlog("-", input=LINES).stdout
    assert "peak: 4.0 KiB" in text
    assert "\x1b" not in text


def test_the_report_says_what_made_the_peak(pinned_log):
    (cpu,) = logs.report(pinned_log)["allocators"]
    assert sum(share["bytes"] for share in cpu["at_peak"]) == cpu["peak_bytes"] > 128 << 20
    text = logs.memlog(pinned_log).stdout
    for part in ("upload/w", "gradient/w", '"copy-on-write/w"', "live at the end: 0 B"):
        assert part in text


def test_the_timeline_has_counters_steps_and_deferred_slices(pinned_log, tmp_path):
    (cpu,) = logs.report(pinned_log, "--timeline", tmp_path / "trace.json")["allocators"]
    trace = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    levels = [event["args"]["bytes"] for event in trace if event["ph"] == "C"]
    assert (max(levels), levels[-1]) == (cpu["peak_bytes"], 0)
    phases = [event["ph"] for event in trace]
    assert [phases.count(phase) for phase in "ibe"] == [1, cpu["deferred"], cpu["deferred"]]
    assert "overwrite" in logs.memlog(pinned_log, "--timeline", pinned_log).stderr


def test_swapping_the_log_and_the_timeline_destroys_neither(pinned_log, tmp_path):
    log, trace = tmp_path / "log", tmp_path / "trace.json"
    log.write_bytes(pinned_log.read_bytes())
    logs.report(log, "--timeline", trace)
    assert "is not a memory log" in logs.memlog(trace, "--timeline", log).stderr
    trace.write_bytes(b"")
    assert "has no events" in logs.memlog(trace, "--timeline", log).stderr
    assert log.read_bytes() == pinned_log.read_bytes()


def test_naming_no_log_is_a_mistake_in_the_command_line():
    assert logs.memlog().returncode == 2


def test_a_file_that_a_crash_cut_off_is_reported(pinned_log, tmp_path):
    (tmp_path / "cut").write_bytes(pinned_log.read_bytes()[:-5])
    report = logs.report(tmp_path / "cut")
    assert report["events"] == logs.report(pinned_log)["events"] - 1
    assert "cut off" in report["warnings"][0]


def test_damage_is_refused_unless_it_is_skipped(pinned_log, tmp_path):
    path = tmp_path / "damaged"
    start, _, end = pinned_log.read_bytes().rpartition(b"gradient/w")
    path.write_bytes(start + b'gradient"w' + end)
    result = logs.memlog(path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "is damaged at" in result.stderr
    assert "could not be read" in logs.report(path, "--skip-damage")["warnings"][0]


def test_other_files_are_refused(tmp_path):
    (tmp_path / "notes").write_text("hello\n")
    (tmp_path / "packed").write_bytes(gzip.compress(LINES.encode()))
    for file, message in [
        ("notes", "is not a memory log"),
        ("packed", "gunzip"),
        ("missing", "cannot open"),
        (".", "cannot be read"),
    ]:
        result = logs.memlog(tmp_path / file)
        assert result.returncode == 1
        assert message in result.stderr
