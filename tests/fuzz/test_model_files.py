"""A short, seeded run of libFuzzer on each parser."""

import subprocess
from pathlib import Path

import pytest

from tests.files.samples import ENDINGS
from tests.fuzz.exports import export

pytestmark = [pytest.mark.slow, pytest.mark.release]

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def fuzzer():
    subprocess.run(["cmake", "--preset", "fuzz"], cwd=ROOT, check=True)
    build = ROOT / "build" / "fuzz"
    subprocess.run(["cmake", "--build", build, "-j2", "--target", "model-file-fuzzer"], check=True)
    return build / "bin" / "model-file-fuzzer"


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_mutation_of_an_export_breaks_its_parser(fuzzer, server, name, tmp_path, ending):
    export(server.address, name, [tmp_path / f"seed.{ending}"])
    limits = ["-seed=1", "-runs=5000", "-timeout=30", "-malloc_limit_mb=256"]
    subprocess.run([fuzzer, *limits, tmp_path], cwd=tmp_path, check=True)
