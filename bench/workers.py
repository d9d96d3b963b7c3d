"""Stepwell's workers in Python and in C++, which take steps when told to."""

import json
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

import stepwell
from bench.servers import PROGRAMS
from bench.workloads import GRADIENT, INITIAL, Floats, Workload, seconds_of

MODEL = "bench"

Transport = Literal["tcp", "auto"]
Wire = Literal["f32", "bf16"]
Mode = Literal["sync", "async"]


def named(tensors: Iterable[Floats]) -> dict[str, Floats]:
    return {str(index): tensor for index, tensor in enumerate(tensors)}


class PythonWorker:
    def __init__(self, client: stepwell.Client, workload: Workload, wire: Wire = "f32") -> None:
        initial = named(workload.initial())
        self._model = client.open(MODEL, initial, optimizer=stepwell.AdamW(), wire=wire)
        self._gradients = named(workload.gradients())

    def take_steps(self, count: int) -> list[float]:
        """The seconds that each takes."""
        return [seconds_of(lambda: self._model.step(self._gradients)) for _ in range(count)]

    def final_params(self) -> Iterable[Floats]:
        return self._model.params.values()


class CppWorkers:
    """The threads of stepwell-bench-worker, from `cpp_workers`."""

    def __init__(self, process: subprocess.Popen[str], job: dict[str, object]) -> None:
        assert process.stdin is not None and process.stdout is not None
        self._input, self._output = process.stdin, process.stdout
        self._send(job)

    def take_steps(self, count: int) -> list[float]:
        """Every worker takes that many. Returns the seconds of each of the first worker's."""
        self.start_steps(count)
        return self.await_steps()

    def start_steps(self, count: int, delay: float = 0) -> None:
        """The first worker starts `delay` seconds after the others."""
        self._send({"steps": count, "delay": delay})

    def await_steps(self) -> list[float]:
        return list(self._receive())

    def final_params(self) -> Iterable[Floats]:
        """For each model, the pattern that all its parameters repeat. It ends the workers."""
        self._input.close()
        return [np.array(pattern, np.float32) for pattern in self._receive()]

    def _send(self, message: object) -> None:
        print(json.dumps(message), file=self._input, flush=True)

    def _receive(self) -> Any:
        if not (line := self._output.readline()):
            raise RuntimeError("stepwell-bench-worker failed")
        return json.loads(line)


@contextmanager
def cpp_workers(
    address: str,
    transport: Transport,
    sizes: Sequence[int],
    workers: int,
    models: int = 1,
    mode: Mode = "sync",
) -> Iterator[CppWorkers]:
    """Runs `workers` workers for each of `models` models."""
    job: dict[str, object] = {
        "address": address,
        "transport": transport,
        "models": [f"{MODEL}-{number}" for number in range(models)],
        "workers": workers,
        "mode": mode,
        "sizes": sizes,
        "initial": INITIAL.tolist(),
        "gradient": GRADIENT.tolist(),
    }
    program, pipe = PROGRAMS / "stepwell-bench-worker", subprocess.PIPE
    with subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True) as process:
        try:
            yield CppWorkers(process, job)
        finally:
            process.kill()
