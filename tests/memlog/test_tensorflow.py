"""Real TensorFlow reads our events, and we read its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.memlog import logs

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
PROTO = HERE.parents[1] / "proto"


def test_tensorflow_parses_every_event(pinned_log, tmp_path):
    # Only the envelope is generated, so the events in it are TensorFlow's own classes.
    envelope = "stepwell/memlog/v1/event.proto"
    subprocess.run(["protoc", "-I", PROTO, f"--python_out={tmp_path}", envelope], check=True)
    result = subprocess.run(
        [sys.executable, HERE / "read_with_tensorflow.py", pinned_log],
        env=os.environ | {"PYTHONPATH": str(tmp_path / Path(envelope).parent)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    kinds = result.stdout.split()
    assert set(kinds) == logs.KINDS
    assert len(kinds) == logs.report(pinned_log)["events"]


def test_tensorflows_own_log_is_read(tmp_path):
    program = "import tensorflow as tf; tf.function(lambda x: x @ x)(tf.ones((512, 512)))"
    path = tmp_path / "stderr"
    with path.open("wb") as log:
        variables = {"TF_CPP_MIN_LOG_LEVEL": "0", "TF_CPP_VMODULE": "log_memory=2"}
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | variables, stderr=log, check=True
        )
    report = logs.report(path)
    assert report["events"] == path.read_text().count("__LOG_MEMORY__") > 0
    assert report["seconds"] > 0
    assert max(allocator["peak_bytes"] for allocator in report["allocators"]) >= 2 << 20
