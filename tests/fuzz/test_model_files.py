"""A short, seeded run of libFuzzer on each parser."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import stepwell
from tests.files.samples import ENDINGS, WEIGHT
from tests.sharding import job

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def fuzzer():
    subprocess.run(["cmake", "--preset", "fuzz"], cwd=ROOT, check=True)
    build = ROOT / "build" / "fuzz"
    subprocess.run(["cmake", "--build", build, "-j2", "--target", "model-file-fuzzer"], check=True)
    return build / "bin" / "model-file-fuzzer"


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_mutation_of_an_export_breaks_its_parser(fuzzer, server, client, name, tmp_path, ending):
    others = {"buffers": {"n": np.int64(1)}, "tables": {"t": stepwell.Table(3)}}
    model = client.open(name, {"w": WEIGHT}, optimizer=stepwell.Adam(), **others)
    model.step({"w": WEIGHT, "t": stepwell.Rows([1, 2], WEIGHT)})
    job.cli(server.address, "export", name, tmp_path / f"seed.{ending}")
    limits = ["-seed=1", "-runs=5000", "-timeout=30", "-malloc_limit_mb=256"]
    subprocess.run([fuzzer, *limits, tmp_path], cwd=tmp_path, check=True)
