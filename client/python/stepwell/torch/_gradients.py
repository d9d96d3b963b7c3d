"""An optimizer's gradients, from the end of the backward pass until they are pushed."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepwell._receiver import Entry
from stepwell.torch._hooks import after_backward, on_gradient
from stepwell.torch._host import as_real, fetch
from stepwell.torch._tables import Tables
from stepwell.v1 import service_pb2

_BLOCK = 1 << 14  # A sum of more float32 squares than this loses digits on a CPU.


class Gradients:
    """Of the parameters that the server steps."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.params: dict[str, torch.Tensor] = {}  #: By the server's names, without tables.
        self._pushed: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}
        self.watch: EditWatch | None = None

    def dense(self) -> dict[str, torch.Tensor]:
        return {name: grad for name, p in self.params.items() if (grad := p.grad) is not None}

    def note_pushed(self, grads: Mapping[str, torch.Tensor]) -> None:
        """Keeps `unpushed` from listing these, unless they change."""
        self._pushed = {name: (weakref.ref(grad), grad._version) for name, grad in grads.items()}

    def unpushed(self) -> dict[str, Any]:
        """By name. They share the gradients' memory."""
        fresh = {
            name: grad
            for name, grad in self.dense().items()
            if not (
                (last := self._pushed.get(name)) and last[0]() is grad and last[1] == grad._version
            )
        }
        return fresh | self._tables.unpushed()

    def put(self, gradients: Mapping[str, Any]) -> None:
        """Makes the gradients what `unpushed` returned."""
        for name, param in self.params.items():
            param.grad = gradients[name].to(param.device) if name in gradients else None
        self._tables.put_gradients(gradients)
        if self.watch:
            self.watch.forget()


class EditWatch:
    """Measures what a script does to its gradients between the backward pass and the step.

    Under DistributedDataParallel the script would have done that to the mean of all the workers'
    gradients. The server compares the workers' measurements, and refuses a round in which it matters.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._hooks: dict[torch.Tensor, torch.utils.hooks.RemovableHandle] = {}
        self._due: list[torch.Tensor] = []
        self._norms: dict[torch.Tensor, torch.Tensor] = {}  # As the backward pass left them.

    def cover(self, params: Sequence[torch.Tensor]) -> None:
        for param in params:
            if param.requires_grad and param not in self._hooks:
                self._hooks[param] = on_gradient(param, self.note_ready)

    def note_ready(self, param: torch.Tensor) -> None:
        """During a backward pass, at whose end the gradient of `param` is measured."""
        with self._lock:
            self._due.append(param)
        after_backward(self._measure)

    def forget(self) -> None:
        self._due, self._norms = [], {}

    def stop(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def edits(
        self, params: Mapping[torch.Tensor, Entry], tensors: int, expected: float, scale: float
    ) -> service_pb2.GradientEdits:
        """Describes what has happened to the gradients since, and forgets them.

        Args:
            params: The model's tensor or table for each parameter.
            tensors: The length of the model's list.
            expected: The factor that `GradScaler.unscale_` has applied.
            scale: The factor that the gradients are still too large by.
        """
        present = [param for param in params if param.grad is not None]
        measured = [param for param in present if param in self._norms]
        values = fetch(_norms_of(present) + [self._norms[param] for param in measured])
        after = dict(zip(present, values, strict=False))
        self.forget()

        factors = [math.nan] * tensors
        for param, before in zip(measured, values[len(present) :], strict=True):
            if 0 < before < math.inf and 0 < after[param] < math.inf:
                factors[params[param].index] = after[param] / before / expected
        edited = any(abs(factor - 1) > 1e-6 for factor in factors)
        norm = math.hypot(*after.values()) / scale if edited else 0
        return service_pb2.GradientEdits(factors=factors, norm=norm)

    def _measure(self) -> None:
        with self._lock:
            due, self._due = [param for param in self._due if param.grad is not None], []
            self._norms |= zip(due, _norms_of(due), strict=True)


def _norms_of(params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Of their gradients, each on its own device, with no wait for any."""
    grads = [param.grad.detach() for param in params if param.grad is not None]
    grads = [as_real(grad._values() if grad.is_sparse else grad) for grad in grads]
    grads = [_norms_of_blocks(g) if g.is_cpu and g.numel() > _BLOCK else g for g in grads]
    grads = [grad.float() if grad.dtype == torch.float64 else grad for grad in grads]
    return list(torch._foreach_norm(grads, 2, dtype=torch.float32)) if grads else []


def _norms_of_blocks(grad: torch.Tensor) -> torch.Tensor:
    flat, dtype = grad.reshape(-1), torch.promote_types(grad.dtype, torch.float32)
    whole = len(flat) // _BLOCK * _BLOCK
    norms = torch.linalg.vector_norm(flat[:whole].view(-1, _BLOCK), dim=1, dtype=dtype)
    return torch.cat([norms, flat[whole:].to(dtype)])
