"""The job's worker processes, and what they have seen."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import stepwell
from bench.network import LOOPBACK
from tests.faults import training
from tests.python.waiting import PATIENCE, eventually

ROOT = Path(__file__).resolve().parents[2]


def ending(pid):
    """How a child ended, or None if it has not. It is left for its owner to collect."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def reopen(path):
    """Opens a worker's output for its next life, without any last line that SIGKILL tore."""
    output = path.open("ab")
    output.truncate(path.read_bytes().rfind(b"\n") + 1)
    return output


class Job:
    """Workers on a three-shard `cluster`. `links` says where each one runs."""

    def __init__(self, cluster, folder, undisturbed, links=None):
        self.cluster = cluster
        self.workers = [None] * training.WORKERS
        self._links = links or [LOOPBACK] * training.WORKERS
        self._outputs = [folder / f"worker-{rank}" for rank in range(training.WORKERS)]
        self._undisturbed = undisturbed

    def start(self, *ranks, **options):
        """Starts those workers, or all. The options are those of worker.py."""
        for rank in ranks or range(training.WORKERS):
            flags = {"address": self.cluster.address, "rank": rank, **options}
            command = [sys.executable, "-m", "tests.faults.worker"]
            command += [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
            with reopen(self._outputs[rank]) as output, self._links[rank].far_end():
                self.workers[rank] = subprocess.Popen(
                    command,
                    cwd=ROOT,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    stdin=subprocess.PIPE,  # It ends if this closes.
                    stdout=output,
                    start_new_session=True,  # So that a C++ driver can be killed with it.
                )
        return self

    def kill(self, *ranks):
        for rank in ranks or range(training.WORKERS):
            if (worker := self.workers[rank]) is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
                worker.communicate()
                self.workers[rank] = None

    def said(self, word, *ranks):
        """The rest of each line that starts with `word`, from every life of those workers."""
        outputs = [self._outputs[rank] for rank in ranks] or self._outputs
        lines = [line.split() for path in outputs for line in path.read_text().split("\n")[:-1]]
        return [line[1:] for line in lines if line[0] == word]

    def furthest(self, *ranks):
        """The highest step that any of those workers has held."""
        return max((int(step) for step, _ in self.said("step", *ranks)), default=-1)

    def await_death(self, process):
        """Waits for a server or a worker to kill itself."""
        self._await(lambda: ending(process.pid), mortal=process)
        end = ending(process.pid)
        assert (end.si_code, end.si_status) == (os.CLD_KILLED, signal.SIGKILL)

    def await_progress(self, steps=3):
        """Waits until every worker is that far beyond anything seen so far."""
        goal = self.furthest() + steps
        self._await(lambda: all(self.furthest(r) >= goal for r in range(training.WORKERS)))

    def finish(self):
        """Checks that the job goes on, and that every step that anyone saw has the right bits."""
        self.await_progress()
        self.kill()
        for step, digest in self.said("step"):
            assert digest == self._undisturbed.digest(int(step)), f"step {step} differs"
        reader = stepwell.connect(self.cluster.address, timeout=PATIENCE).read(training.MODEL)
        assert reader.global_step >= self.furthest()
        assert training.digest(reader.params) == self._undisturbed.digest(reader.global_step)

    def describe(self):
        """For the report of a failure."""
        logs = {path.name: path.read_text() for path in self._outputs if path.exists()}
        logs |= {f"shard {i}": s.log() for i, s in enumerate(self.cluster.servers) if s}
        return "\n".join(
            line for name, log in logs.items() for line in [f"--- {name}", *log.splitlines()[-15:]]
        )

    def _await(self, condition, mortal=None):
        def check():
            for process in [*self.cluster.servers, *self.workers]:
                if process is not None and process is not mortal:
                    assert ending(process.pid) is None, "a process ended by itself"
            return condition()

        eventually(check)
