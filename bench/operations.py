"""What is done to a model besides stepping it, each timed once with default settings."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import stepwell
from bench.network import LOOPBACK
from bench.servers import PROGRAMS, running_server
from bench.workers import MODEL, named
from bench.workloads import WORKLOADS, Result, Workload

NAMES = ("many", "resnet50", "gpt2")
OPERATIONS = {
    "open": "Open a new model",
    "read": "Open a reader",
    "pull": "Pull a new step",
    "export": "Export, with optimizer state",
    "import": "Import that file",
    "copy": "Copy to another server",
    "checkpoint": "Checkpoint",
    "restore": "Restore",
    "restart": "Restart after a kill, until the model is open",
}


def measure() -> Iterator[Result]:
    for name in NAMES:
        yield from _Run(WORKLOADS[name]).results()


class _Run:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._gradients = named(workload.gradients())
        self._results: list[Result] = []

    def results(self) -> list[Result]:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "data")
            with running_server(LOOPBACK, data) as server:
                client = stepwell.connect(server.address)
                self._take_two_steps(client)
                self._move(client, Path(folder, "model.safetensors"))
                self._go_back(client)
                with client.open(MODEL) as model:  # So that there is a log to replay.
                    model.step(self._gradients)
                    model.step(self._gradients)
            start = time.perf_counter()
            with (
                running_server(LOOPBACK, data) as server,
                stepwell.connect(server.address).open(MODEL) as model,
            ):
                self._note("restart", start)
                self._workload.check(model.params.values(), steps=4)
        return self._results

    def _take_two_steps(self, client: stepwell.Client) -> None:
        initial = named(self._workload.initial())
        with self._timing("open"):
            model = client.open(MODEL, initial, optimizer=stepwell.AdamW())
        with model:
            model.step(self._gradients)
            with self._timing("read"):
                reader = client.read(MODEL)
            self._workload.check(reader.params.values(), steps=1)
            model.step(self._gradients)
            with self._timing("pull"):
                reader.pull()
            self._workload.check(reader.params.values(), steps=2)

    def _move(self, client: stepwell.Client, file: Path) -> None:
        with self._timing("export"):
            _command(client, "export", MODEL, str(file))
        with running_server() as other:
            destination = stepwell.connect(other.address)
            with self._timing("import"):
                _command(destination, "import", "imported", str(file))
            self._workload.check(destination.read("imported").params.values(), steps=2)
            destination.delete("imported")
            with self._timing("copy"):
                _command(client, "copy", MODEL, "--to", other.address)
            self._workload.check(destination.read(MODEL).params.values(), steps=2)
        file.unlink()

    def _go_back(self, client: stepwell.Client) -> None:
        with self._timing("checkpoint"):
            client.checkpoint(MODEL, "kept")
        with client.open(MODEL) as model:
            model.step(self._gradients)
        with self._timing("restore"):
            client.restore(MODEL, "kept")
        self._workload.check(client.read(MODEL).params.values(), steps=2)

    @contextmanager
    def _timing(self, operation: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._note(operation, start)

    def _note(self, operation: str, start: float) -> None:
        system, seconds = f"operation/{operation}", [time.perf_counter() - start]
        self._results.append(Result.of_timed(system, self._workload.name, seconds))


def _command(client: stepwell.Client, *arguments: str) -> None:
    command = [str(PROGRAMS / "stepwell"), "--address", client.address, *arguments]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        raise RuntimeError(f"stepwell {arguments[0]} failed: {run.stderr}")
