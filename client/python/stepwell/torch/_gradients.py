"""An optimizer's gradients, from the end of the backward pass until they are pushed."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from stepwell.torch import _codec
from stepwell.torch._hooks import after_backward, current_backward, on_gradient
from stepwell.torch._host import as_real, fetch
from stepwell.torch._row_gradient import pooled_gradient
from stepwell.torch._tables import Tables
from stepwell.v1.service_pb2 import GradientEdits

_BLOCK = 1 << 14  # A sum of more float32 squares than this loses digits on a CPU.


class Gradients:
    """The gradients of the parameters that the server steps."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self.params: dict[str, torch.Tensor] = {}  #: By the server's names, without tables.
        self._pushed: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}
        self.watch: EditWatch | None = None

    def dense(self) -> dict[str, torch.Tensor]:
        return {name: grad for name, p in self.params.items() if (grad := p.grad) is not None}

    def digest(self) -> str:
        return _codec.fingerprint(self.dense() | self._tables.unpushed(expanded=True))

    def note_pushed(self, grads: Mapping[str, torch.Tensor]) -> None:
        """Keeps `unpushed` from listing these, unless they change."""
        self._pushed = {name: (weakref.ref(grad), grad._version) for name, grad in grads.items()}

    def unpushed(self) -> dict[str, Any]:
        """The gradients that no push has carried, by name. They are not copies."""
        fresh = {
            name: grad
            for name, grad in self.dense().items()
            if not (
                (last := self._pushed.get(name)) and last[0]() is grad and last[1] == grad._version
            )
        }
        return fresh | self._tables.unpushed()

    def put(self, gradients: Mapping[str, Any]) -> None:
        """Restores the gradients from what `unpushed` returned."""
        for name, param in self.params.items():
            param.grad = gradients[name].to(param.device) if name in gradients else None
        self._tables.put_gradients(gradients)
        if self.watch:
            self.watch.forget()


class EditWatch:
    """Measures what a script does to its gradients between the backward pass and the step.

    Under DistributedDataParallel the script would have done that to the workers' mean gradient.
    The server compares the workers' measurements, and refuses a round in which it matters.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()  # Autograd has a thread for each device.
        self._hooks: dict[torch.Tensor, torch.utils.hooks.RemovableHandle] = {}
        self._due: list[torch.Tensor] = []
        self._pass: int | None = None  # The latest backward pass that is to end with `_measure`.
        # The parameters that have been measured, by id.
        self._measured: dict[int, torch.Tensor] = {}
        # The norms of their gradients, as the backward pass left them.
        self._norms: dict[int, torch.Tensor] = {}

    def cover(self, params: Sequence[torch.Tensor]) -> None:
        for param in params:
            if param.requires_grad and param not in self._hooks:
                self._hooks[param] = on_gradient(param, self.note_ready)

    def note_ready(self, param: torch.Tensor) -> None:
        """Measures the gradient of `param` at the end of this backward pass, or else at once."""
        with self._lock:
            if (current := current_backward()) is None:
                self._record([param])
                return
            self._due.append(param)
            if self._pass != current:
                self._pass = current
                after_backward(self._measure)

    def forget(self) -> None:
        self._due, self._measured, self._norms = [], {}, {}

    def stop(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def edits(
        self, tensors: Mapping[int, torch.Tensor], expected: float, scale: float
    ) -> GradientEdits:
        """Describes what has happened to the gradients since, and forgets them.

        Args:
            tensors: The parameters, by their positions in the model's list.
            expected: The factor that `GradScaler.unscale_` has applied.
            scale: The factor that the gradients are still too large by.
        """
        grads = {at: grad for at, p in tensors.items() if (grad := _unpooled(p)) is not None}
        pooled = {at: each for at, p in tensors.items() if (each := pooled_gradient(p))}
        measured = {at: n for at, p in tensors.items() if (n := self._norms.get(id(p))) is not None}
        norms = fetch([*_norms_of(list(grads.values())), *measured.values()])
        after = dict(zip(grads, norms, strict=False))
        self.forget()

        factors = [math.nan] * (max(tensors, default=-1) + 1)
        for at, before in zip(measured, norms[len(grads) :], strict=True):
            if 0 < before < math.inf and after.get(at, 0) < math.inf:
                factors[at] = after.get(at, 0) / before / expected
        for at in pooled:  # Nothing has read it, let alone changed it.
            factors[at] = 1 / expected
        if not any(abs(factor - 1) > 1e-6 for factor in factors):
            return GradientEdits(factors=factors)
        others = fetch(_norms_of([each.expanded().grad for each in pooled.values()]))
        return GradientEdits(factors=factors, norm=math.hypot(*after.values(), *others) / scale)

    def _measure(self) -> None:
        with self._lock:
            # A gradient that was dropped before this pass belongs to another loss.
            for dropped in [
                key for key, param in self._measured.items() if _unpooled(param) is None
            ]:
                del self._measured[dropped], self._norms[dropped]
            self._record(self._due)
            self._due, self._pass = [], None

    def _record(self, params: Sequence[torch.Tensor]) -> None:
        grads = {id(param): grad for param in params if (grad := _unpooled(param)) is not None}
        self._measured |= {id(param): param for param in params if id(param) in grads}
        self._norms |= zip(grads, _norms_of(list(grads.values())), strict=True)


def _unpooled(param: torch.Tensor) -> torch.Tensor | None:
    """The parameter's `grad`, or None for a table's pooled gradient, which a read would expand."""
    return None if pooled_gradient(param) else param.grad


@torch.no_grad()
def _norms_of(grads: list[torch.Tensor]) -> list[torch.Tensor]:
    """The L2 norm of each gradient, on its own device. It waits for no device."""
    grads = [grad if _is_usual(grad) else _with_the_same_norm(grad) for grad in grads]
    return list(torch._foreach_norm(grads, 2, dtype=torch.float32)) if grads else []


def _is_usual(grad: torch.Tensor) -> bool:
    return grad.dtype is torch.float32 and not grad.is_sparse and grad.numel() <= _BLOCK


def _with_the_same_norm(grad: torch.Tensor) -> torch.Tensor:
    grad = as_real(grad._values() if grad.is_sparse else grad)
    if grad.is_cpu and grad.numel() > _BLOCK:
        grad = _norms_of_blocks(grad)
    return grad.float() if grad.dtype == torch.float64 else grad


def _norms_of_blocks(grad: torch.Tensor) -> torch.Tensor:
    flat, dtype = grad.reshape(-1), torch.promote_types(grad.dtype, torch.float32)
    whole = len(flat) // _BLOCK * _BLOCK
    norms = torch.linalg.vector_norm(flat[:whole].view(-1, _BLOCK), dim=1, dtype=dtype)
    return torch.cat([norms, flat[whole:].to(dtype)])
