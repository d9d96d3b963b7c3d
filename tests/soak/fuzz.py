"""libFuzzer, under ASan and UBSan, on the request handlers and on each parser of outside bytes.

An input that fails is kept in `build/fuzz-long/failures`, and the output says how to run it again.
`STEPWELL_FUZZ_TARGETS` may name the targets to run, with spaces between them.
"""

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import stepwell
from tests.fuzz.exports import export
from tests.soak import usage

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "fuzz-long"
FAILURES = BUILD / "failures"
#: The parsers behind `model-file-fuzzer`, which the first bytes of a file choose between.
MODEL_FILES = {
    "safetensors": ["safetensors"],
    "burnpack": ["bpk"],
    "message-pack": ["mpk", "mpk.gz"],
    "json": ["json", "json.gz"],
}
LIMITS = ["-timeout=60", "-malloc_limit_mb=256", "-rss_limit_mb=2048", "-max_len=16384"]
#: With a server's many edges, the entropic schedule's bookkeeping takes four fifths of the time.
TUNING = ["-entropic=0", "-close_fd_mask=3", "-print_funcs=0", "-print_final_stats=1"]
#: Running a failed input again gives the stacks of its allocations.
ASAN_OPTIONS = "quarantine_size_mb=32:malloc_context_size=0"
PREPARE = """
source scripts/lib/common.sh
scripts/setup stepwell
install_packages clang-16 libclang-rt-16-dev llvm
build_preset fuzz-long stepwell-fuzzer model-file-fuzzer
"""


class Fuzzer:
    """One target's process, which runs from construction. Its corpus is `folder / target`."""

    def __init__(self, folder, target, seed):
        self.target = target
        self._log = folder / f"{target}.log"
        self._seconds = 0
        corpus = folder / target
        corpus.mkdir(exist_ok=True)
        program = "model-file-fuzzer" if target in MODEL_FILES else "stepwell-fuzzer"
        self._program = BUILD / "bin" / program
        # To libFuzzer, a seed of 0 asks for a random one.
        options = [f"-seed={seed + 1}", f"-artifact_prefix={FAILURES}/{target}-", *TUNING]
        variables = {"STEPWELL_FUZZ_TARGET": target, "STEPWELL_FUZZ_SEEDS": str(corpus)}
        variables |= {"TMPDIR": str(folder), "ASAN_OPTIONS": ASAN_OPTIONS}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [self._program, *LIMITS, *options, corpus], env=os.environ | variables, stderr=log
            )

    def is_done(self, seconds):
        """Asks it to stop once it has had that much CPU time, which a busy machine cannot cut."""
        if self.process.poll() is not None:
            return True
        self._seconds = usage.cpu_seconds(self.process)
        if self._seconds >= seconds:
            self.process.send_signal(signal.SIGUSR1)
        return False

    def result(self):
        """Whether it passed, with its counts or else its fault."""
        log = self._log.read_text(errors="replace")
        again = f"STEPWELL_FUZZ_TARGET={self.target} {self._program} FILE"
        if self.process.returncode != 0:
            return False, f"FAILED\n{log[-8000:]}\nRun the input again: {again}"
        edges = [int(count) for count in re.findall(r" cov: (\d+)", log[log.index("INITED") :])]
        runs = int(re.search(r"number_of_executed_units: (\d+)", log)[1])
        return True, (
            f"{runs:,} executions, {edges[-1]:,} edges ({edges[0]:,} from the seeds), "
            f"{self._seconds:.0f} CPU seconds"
        )


def fuzz(folder, targets, seed, seconds):
    """Runs one target on each core, and prints each result as soon as the target ends.

    It goes on past a failure, so that one run shows them all.
    """
    FAILURES.mkdir(exist_ok=True)
    waiting, running, failed = list(targets), [], []
    with contextlib.ExitStack() as stack:
        while waiting or running:
            while waiting and len(running) < len(os.sched_getaffinity(0)):
                running.append(Fuzzer(folder, waiting.pop(0), seed))
                stack.callback(running[-1].process.kill)
            time.sleep(1)
            for fuzzer in [fuzzer for fuzzer in running if fuzzer.is_done(seconds)]:
                running.remove(fuzzer)
                passed, text = fuzzer.result()
                print(f"{fuzzer.target}: {text}", flush=True)
                if not passed:
                    failed.append(fuzzer.target)
    assert not failed, f"these targets failed: {' '.join(failed)}"


def seed_model_files(folder):
    paths = [folder / name / f"seed.{end}" for name, ends in MODEL_FILES.items() for end in ends]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
    with stepwell.serve(folder / "data") as server:
        export(server.address, "seed", paths)


def all_targets():
    listing = subprocess.check_output([BUILD / "bin" / "stepwell-fuzzer"], env={}, text=True)
    return [*MODEL_FILES, *listing.split()]


def chosen_targets() -> list[str]:
    """Those that STEPWELL_FUZZ_TARGETS names, each once, or else all of them."""
    known = all_targets()
    chosen = os.environ.get("STEPWELL_FUZZ_TARGETS", "").split()
    for name in chosen:
        if name not in known:
            raise ValueError(f"STEPWELL_FUZZ_TARGETS: {name} is not one of {', '.join(known)}")
    return list(dict.fromkeys(chosen)) or known


def run(folder, seed, short):
    subprocess.run(["bash", "-euo", "pipefail", "-c", PREPARE], cwd=ROOT, check=True)
    targets = chosen_targets()
    if any(target in MODEL_FILES for target in targets):
        seed_model_files(folder)
    fuzz(folder, targets, seed, seconds=10 if short else 600)
    return {"targets": len(targets)}
