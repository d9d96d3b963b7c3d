"""Sends gradients while the backward pass is still computing others."""

import threading
import weakref
from collections import Counter
from collections.abc import Mapping

import torch

import stepwell
from stepwell.torch._mirror import Mirror

_BUCKET_BYTES = 1 << 20


class Overlap:
    """A guess that cannot change a result.

    If a gradient that went ahead is changed before the step, by accumulation or clipping, the push
    is started again from the beginning.
    """

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror
        self._model: stepwell.Model | None = None  # From the end of the first step.
        self._lock = threading.Lock()
        self._hooked: set[torch.Tensor] = set()
        # With accumulation, only a step's last backward pass is worth sending.
        self._passes: Counter[str] = Counter()
        self._passes_last_step: Counter[str] = Counter()
        self._bucket: dict[str, torch.Tensor] = {}
        self._bucket_bytes = 0
        self._sent: dict[str, tuple[torch.Tensor, int]] = {}

    def begin_step(self, model: stepwell.Model, grads: Mapping[str, torch.Tensor]) -> None:
        """Withdraws what went ahead, unless it is a part of `grads` as they are now."""
        model._sends_ahead = True
        for name, (sent, version) in self._sent.items():
            if grads.get(name) is not sent or sent._version != version:
                model._withdraw()
                return

    def end_step(self, model: stepwell.Model, scaled: bool) -> None:
        """After a push or a skip, whether or not it succeeded. Scaled gradients never go ahead."""
        self._model = model
        model._withdraw()
        self._passes_last_step = Counter() if scaled else self._passes
        self._passes = Counter()
        self._bucket, self._bucket_bytes, self._sent = {}, 0, {}
        for param in self._mirror.names.keys() - self._hooked:
            if param.requires_grad:
                self._hook(param)

    def _hook(self, param: torch.Tensor) -> None:
        on_ready = weakref.WeakMethod(self._on_ready)  # The module may outlive the optimizer.
        param.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
            lambda ready: method(ready) if (method := on_ready()) else None
        )
        self._hooked.add(param)

    def _on_ready(self, param: torch.Tensor) -> None:
        with self._lock:  # Autograd has a thread for each device.
            self._collect(param)

    def _collect(self, param: torch.Tensor) -> None:
        name, model = self._mirror.names.get(param), self._model
        if name is None or model is None or param.grad is None:
            return
        self._passes[name] += 1
        if self._passes[name] != self._passes_last_step[name]:
            return
        self._bucket[name] = param.grad
        self._bucket_bytes += param.numel() * param.element_size()
        if self._bucket_bytes >= _BUCKET_BYTES:
            self._sent |= {name: (grad, grad._version) for name, grad in self._bucket.items()}
            model._send_ahead(self._mirror.to_host(self._bucket))
            self._bucket, self._bucket_bytes = {}, 0
