"""The gradient of a table whose rows the worker does not hold."""

import threading
from collections.abc import Callable

import torch

from stepwell.torch._hooks import after_backward

_collecting = threading.Lock()  # Autograd has a thread for each device.


class RowGradient:
    """Keeps a row for each distinct id in `weight.grad`.

    The replicas that `nn.DataParallel` makes of a module share this, and so the real weight.
    """

    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight
        self._arrived: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._ids = torch.zeros(0, dtype=torch.int64, device="cpu")
        self._mark = (0, 0)  # The id and the version of the gradient as it was made.
        #: Is given the weight during a backward pass that changes its gradient.
        self.on_ready: Callable[[torch.Tensor], None] | None = None

    def add(self, ids: torch.Tensor, grad: torch.Tensor) -> None:
        """During a backward pass. The weight keeps its shape until autograd is done with it."""
        with _collecting:
            self._arrived.append((ids, grad))
        after_backward(self._merge)
        if self.on_ready:
            self.on_ready(self._weight)

    def get(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The ids and the gradients that have gathered since `zero_grad`."""
        grad = self._weight.grad
        if grad is None:
            return None
        # zero_grad(set_to_none=False) leaves rows of zeros, which are not touched rows.
        if (id(grad), grad._version) != self._mark and not grad.any():
            return self._ids[:0], grad[:0]
        return self._ids, grad

    def set(self, gradient: tuple[torch.Tensor, torch.Tensor] | None) -> None:
        self._weight.grad = None
        if gradient is not None:
            self._ids, grad = gradient[0], gradient[1].to(self._weight.device)
            self._weight.data = grad.new_zeros(()).expand_as(
                grad
            )  # A gradient must have its shape.
            self._weight.grad = grad
            self._mark = (id(grad), grad._version)

    def _merge(self) -> None:
        with _collecting:
            arrived, self._arrived = self._arrived, []
        for ids, grad in arrived:
            grad = grad.to(self._weight.device)
            if (earlier := self.get()) is not None:
                ids, places = torch.unique(torch.cat([earlier[0], ids]), return_inverse=True)
                before, now = places.to(grad.device).split([len(earlier[1]), len(grad)])
                total = grad.new_zeros(len(ids), grad.shape[1])
                grad = total.index_copy_(0, before, earlier[1]).index_add_(0, now, grad)
            self.set((ids, grad))
