"""Sends gradients while the backward pass is still computing others."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping

import torch

import stepwell
from stepwell._arrays import Array
from stepwell.torch import _checksums
from stepwell.torch._hooks import on_gradient
from stepwell.torch._host import fetch, start_arrays

_BUCKET_BYTES = 1 << 20


class Overlap:
    """Sends gradients ahead of `step()`, in a way that cannot change a result.

    If a gradient that went ahead is changed before the step, by accumulation or clipping, the push
    is started again from the beginning.
    """

    def __init__(self) -> None:
        self._model: stepwell.Model | None = None  # From the end of the first step.
        self._lock = threading.Lock()
        self._names: dict[torch.Tensor, str] = {}
        self._hooked: set[torch.Tensor] = set()
        # With accumulation, only a step's last backward pass is worth sending.
        self._passes: Counter[str] = Counter()
        self._passes_last_step: Counter[str] = Counter()
        self._bucket: dict[str, torch.Tensor] = {}
        self._bucket_bytes = 0
        self._sent: dict[str, Array] = {}
        # The checksums of `_sent`, as they were sent.
        self._checksums: dict[str, int | torch.Tensor] = {}
        self._copying: list[Callable[[], None]] = []

    def begin_step(
        self, model: stepwell.Model, grads: Mapping[str, torch.Tensor]
    ) -> dict[str, Array]:
        """Returns the gradients that were sent ahead, if `grads` still has the same values.

        Otherwise it withdraws them, and returns none.
        """
        if self._sent.keys() <= grads.keys():
            now = [_checksums.start(grads[name]) for name in self._sent]
            checksums = fetch([*self._checksums.values(), *now])
            if checksums[: len(now)] == checksums[len(now) :]:
                for finish in self._copying:
                    finish()
                return self._sent
        model._withdraw()
        return {}

    def end_step(
        self, model: stepwell.Model, params: Mapping[str, torch.Tensor], scaled: bool
    ) -> None:
        """Call it after every push or skip, even a failed one. Scaled gradients never go ahead."""
        self._model = model
        model._withdraw()
        self._passes_last_step = Counter() if scaled else self._passes
        self._passes = Counter()
        self._bucket, self._bucket_bytes = {}, 0
        self._sent, self._checksums, self._copying = {}, {}, []
        self._names = {param: name for name, param in params.items()}
        for param in self._names.keys() - self._hooked:
            if param.requires_grad:
                on_gradient(param, self._on_ready)
                self._hooked.add(param)

    def _on_ready(self, param: torch.Tensor) -> None:
        with self._lock:  # Autograd has a thread for each device.
            self._collect(param)

    def _collect(self, param: torch.Tensor) -> None:
        name, model, grad = self._names.get(param), self._model, param.grad
        if name is None or model is None or grad is None or grad.is_sparse:
            return
        self._passes[name] += 1
        if (
            self._passes[name] != self._passes_last_step[name]
            or not model._gains_by_sending_ahead()
        ):
            return
        self._bucket[name] = grad
        self._bucket_bytes += grad.nbytes
        if self._bucket_bytes >= _BUCKET_BYTES:
            self._checksums |= {name: _checksums.start(g) for name, g in self._bucket.items()}
            arrays, finish = start_arrays(self._bucket)
            self._sent |= arrays
            self._copying.append(finish)
            model._send_ahead(arrays, finish)
            self._bucket, self._bucket_bytes = {}, 0
