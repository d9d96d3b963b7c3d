"""The work that every contestant does, and how it is timed and checked.

One step pushes every gradient, applies AdamW with PyTorch's defaults, and leaves every new
parameter in the worker's own memory.
"""

import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

LR = 1e-3
DECAY = 1e-2
_ROUNDING = float(np.finfo(np.float32).eps)

# Every tensor repeats these, so that the right answer is known for each of its elements.
_POSITIONS = np.arange(35)
INITIAL = ((_POSITIONS % 5 - 2) / 256).astype(np.float32)
GRADIENT = ((_POSITIONS % 7 - 3.5) / 2).astype(np.float32)


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _resnet50() -> list[int]:
    def convolution(inputs: int, outputs: int, side: int) -> list[int]:
        return [inputs * outputs * side * side, outputs, outputs]  # With its BatchNorm.

    sizes, inputs = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        sizes += convolution(inputs, 4 * width, 1)  # The shortcut.
        for _ in range(blocks):
            sizes += convolution(inputs, width, 1) + convolution(width, width, 3)
            sizes += convolution(width, 4 * width, 1)
            inputs = 4 * width
    return [*sizes, inputs * 1000, 1000]


def _gpt2_small() -> list[int]:
    d = 768
    block = [d, d, 3 * d * d, 3 * d, d * d, d, d, d, 4 * d * d, 4 * d, 4 * d * d, d]
    return [50257 * d, 1024 * d, *block * 12, d, d]


@dataclass(frozen=True)
class Workload:
    name: str
    sizes: list[int]  # Of each tensor, in elements.
    warmups: int
    repeats: int

    @property
    def steps(self) -> int:
        return self.warmups + self.repeats

    @property
    def bytes(self) -> int:
        return 4 * sum(self.sizes)

    def round_trips(self) -> list[tuple[int, int]]:
        """The bytes that go out and come back in each round trip of a step."""
        return [(self.bytes, self.bytes)]

    def initial(self) -> list[Floats]:
        return self._repeating(INITIAL)

    def gradients(self) -> list[Floats]:
        return self._repeating(GRADIENT)

    def _repeating(self, pattern: Floats) -> list[Floats]:
        longest = np.tile(pattern, max(self.sizes) // len(pattern) + 1)
        return [longest[:size].copy() for size in self.sizes]

    def time(self, step: Callable[[], object]) -> list[float]:
        """The seconds that each step takes, warm-ups included."""
        return [seconds_of(step) for _ in range(self.steps)]

    def check(
        self, params: Iterable[Floats], decay: float = DECAY, steps: int | None = None
    ) -> None:
        """Raises unless every element is within half a step of where the steps should leave it.

        Beyond that, it allows for float32's rounding, which counts after some thousands of steps.
        """
        expected, tolerance = INITIAL.astype(np.float64), LR / 2
        for _ in range(self.steps if steps is None else steps):
            # Under a constant gradient, Adam moves by the learning rate.
            expected = expected * (1 - LR * decay) - LR * np.sign(GRADIENT)
            tolerance += _ROUNDING * np.abs(expected).max()
        tile = np.tile(expected.astype(np.float32), 4096)
        for param in params:
            for start in range(0, param.size, tile.size):
                piece = param[start : start + tile.size]
                if not np.abs(piece - tile[: piece.size]).max() < tolerance:
                    raise RuntimeError(f"{self.name}: the parameters are wrong")


# Stepwell's log moves to a new file once it has 1 GiB, and `recycle_logs` starts it over in its
# last file. So large and gpt2 take steps that fill their last file, and the timed ones fit in it.
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("large", [1 << 20] * 32, 2, 6),
        Workload("many", [4096] * 200, 20, 60),
        Workload("tiny", [1024], 200, 400),
        Workload("resnet50", _resnet50(), 2, 3),
        Workload("gpt2", _gpt2_small(), 3, 3),
    )
}
#: Those that have targets.
CORE = ("large", "many", "tiny")


@dataclass(frozen=True)
class Result:
    system: str
    workload: str
    ms: float  # The median.
    p99_ms: float
    server_mib: float | None = None  # The peak of the server process's resident memory.
    worker_mib: float | None = None  # What the contestant adds to the worker's own memory.
    mean_ms: float | None = None
    server_cpu_ms: float | None = None  # For each step.
    worker_cpu_ms: float | None = None
    counts: dict[str, float] = field(default_factory=dict)  # Whatever else, under its label.

    @property
    def cpu_ms(self) -> float | None:
        """Of the worker and any server, if the worker's was measured."""
        if self.worker_cpu_ms is None:
            return None
        return self.worker_cpu_ms + (self.server_cpu_ms or 0)

    @staticmethod
    def of(
        system: str, workload: Workload, seconds: list[float], pid: int | None = None
    ) -> "Result":
        """From the seconds of all the workload's steps, warm-ups included."""
        return Result.of_timed(system, workload.name, seconds[workload.warmups :], pid)

    @staticmethod
    def of_timed(
        system: str, workload: str, seconds: list[float], pid: int | None = None
    ) -> "Result":
        ms = [1e3 * elapsed for elapsed in seconds]
        median, p99 = statistics.median(ms), float(np.percentile(ms, 99))
        peak = None if pid is None else _peak_mib(pid)
        return Result(system, workload, median, p99, peak, mean_ms=statistics.mean(ms))

    def print(self) -> None:
        print(json.dumps(dataclasses.asdict(self)), flush=True)


def reset_peak(pid: int) -> None:
    """For a server that lives through several workloads."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _peak_mib(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024
