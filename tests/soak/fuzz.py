"""libFuzzer, under ASan and UBSan, on the request handlers and on each parser of outside bytes.

An input that fails is kept in `build/fuzz-long/failures`, and the error says how to run it again.
"""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import stepwell
from tests.fuzz.exports import export

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "fuzz-long"
FAILURES = BUILD / "failures"
HANDLERS = "requests"
#: The parsers behind `model-file-fuzzer`, which the first bytes of a file choose between.
MODEL_FILES = {
    "safetensors": ["safetensors"],
    "burnpack": ["bpk"],
    "message-pack": ["mpk", "mpk.gz"],
    "json": ["json", "json.gz"],
}
LIMITS = ["-timeout=60", "-malloc_limit_mb=256", "-rss_limit_mb=2048", "-max_len=16384"]
#: With a server's many edges, the entropic schedule's bookkeeping takes four fifths of the time.
TUNING = ["-entropic=0", "-close_fd_mask=3", "-print_funcs=0"]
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

    def __init__(self, folder, target, seed, seconds):
        self.target = target
        self._log = folder / f"{target}.log"
        corpus = folder / target
        corpus.mkdir(exist_ok=True)
        program = "model-file-fuzzer" if target in MODEL_FILES else "stepwell-fuzzer"
        self._program = BUILD / "bin" / program
        # To libFuzzer, a seed of 0 asks for a random one.
        options = [f"-seed={seed + 1}", f"-max_total_time={seconds}", *TUNING]
        options += [f"-artifact_prefix={FAILURES}/{target}-"]
        variables = {"STEPWELL_FUZZ_TARGET": target, "STEPWELL_FUZZ_SEEDS": str(corpus)}
        variables |= {"TMPDIR": str(folder), "ASAN_OPTIONS": ASAN_OPTIONS}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [self._program, *LIMITS, *options, corpus], env=os.environ | variables, stderr=log
            )

    def finish(self):
        """Waits for it, and returns whether it passed, with its counts or else its fault."""
        _, status, usage = os.wait4(self.process.pid, 0)
        log = self._log.read_text(errors="replace")
        again = f"STEPWELL_FUZZ_TARGET={self.target} {self._program} FILE"
        if status != 0:
            return False, f"{log[-8000:]}\n{self.target} failed; run the input again: {again}"
        from_seeds = re.search(r"INITED cov: (\d+)", log)[1]
        runs, edges = re.search(r"#(\d+)\s+DONE +cov: (\d+)", log).groups()
        return True, (
            f"{int(runs):,} executions, {int(edges):,} edges ({int(from_seeds):,} from the seeds), "
            f"{usage.ru_utime + usage.ru_stime:.0f} CPU seconds"
        )


def fuzz_together(folder, targets, seed, seconds):
    """Lets every target use all its time, so that one run shows all that fail."""
    FAILURES.mkdir(exist_ok=True)
    with contextlib.ExitStack() as stack:
        fuzzers = []
        for target in targets:
            fuzzers.append(Fuzzer(folder, target, seed, seconds))
            stack.callback(fuzzers[-1].process.kill)
        results = {fuzzer.target: fuzzer.finish() for fuzzer in fuzzers}
    faults = [text for passed, text in results.values() if not passed]
    assert not faults, "\n\n".join(faults)
    return {target: counts for target, (_, counts) in results.items()}


def seed_model_files(folder):
    paths = [folder / name / f"seed.{end}" for name, ends in MODEL_FILES.items() for end in ends]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
    with stepwell.serve(folder / "data") as server:
        export(server.address, "seed", paths)


def parsers():
    listing = subprocess.check_output([BUILD / "bin" / "stepwell-fuzzer"], env={}, text=True)
    return [*(name for name in listing.split() if name != HANDLERS), *MODEL_FILES]


def run(folder, seed, short):
    """The handlers have the machine to themselves, and then the parsers share it."""
    subprocess.run(["bash", "-euo", "pipefail", "-c", PREPARE], cwd=ROOT, check=True)
    seed_model_files(folder)
    seconds = 10 if short else 600
    counts = fuzz_together(folder, [HANDLERS], seed, seconds)
    return counts | fuzz_together(folder, parsers(), seed, seconds)
