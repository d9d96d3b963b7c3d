"""Many more of the simulation's schedules with standbys than CI runs. They ignore the seed."""

import json
import os
import subprocess

from tests.faults.job import ROOT

BATCHES = 1000
TESTS = "*Standbys*Keeps*"


def run(folder, seed, short):
    subprocess.run([ROOT / "scripts" / "setup", "--cpp-only", "simulation_test"], check=True)
    return simulate(folder, 1 if short else BATCHES)


def simulate(folder, batches):
    report = folder / "report.json"
    command = [ROOT / "build" / "tests" / "simulation_test", "--gtest_brief=1"]
    command += [f"--gtest_filter={TESTS}", f"--gtest_output=json:{report}"]
    variables = os.environ | {"STEPWELL_SIMULATION_BATCHES": str(batches)}
    subprocess.run(command, env=variables, check=True)
    tests = json.loads(report.read_text())["tests"]
    assert tests > 0, f"the simulation has no test like {TESTS}"
    return {"batches": batches, "tests": tests}
