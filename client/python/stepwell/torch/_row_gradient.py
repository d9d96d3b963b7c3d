"""The gradient of a table whose rows the worker does not hold."""

import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from stepwell.torch._bags import Bags, is_smaller_pooled, joined, sum_rows
from stepwell.torch._hooks import after_backward, uncompiled

_collecting = threading.Lock()  # Autograd has a thread for each device.
_plain_grad: Any = torch.Tensor.grad
_ZERO_GRADS = {
    inspect.unwrap(owner.zero_grad).__code__ for owner in (nn.Module, torch.optim.Optimizer)
}


class RowGradient(NamedTuple):
    """`grad` has a row for each of the distinct `ids` or, if it is pooled, for each bag of them."""

    ids: torch.Tensor
    grad: torch.Tensor
    ends: torch.Tensor | None = None  # These two are as in `Bags`, if it is pooled.
    weights: torch.Tensor | None = None

    def bags(self) -> Bags:
        assert self.ends is not None
        return Bags(self.ids, self.ends, self.weights)

    def expanded(self) -> "RowGradient":
        """The same gradient, with a row for each distinct id."""
        if self.ends is None:
            return self
        ids, order = self.ids.sort(stable=True)
        distinct, counts = ids.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
        weights = None if self.weights is None else self.weights[order.to(self.weights.device)]
        users = Bags(
            torch.repeat_interleave(self.bags().lengths())[order], counts.cumsum(0), weights
        )
        return RowGradient(distinct, sum_rows(self.grad, users))

    def plus(self, other: "RowGradient") -> "RowGradient":
        if self.ends is not None and other.ends is not None:
            bags = joined([self.bags(), other.bags()])
            return RowGradient(
                bags.ids, torch.cat([self.grad, other.grad]), bags.ends, bags.weights
            )
        first, second = self.expanded(), other.expanded()
        ids, places = torch.unique(torch.cat([first.ids, second.ids]), return_inverse=True)
        before, now = places.to(first.grad.device).split([len(first.ids), len(second.ids)])
        total = first.grad.new_zeros(len(ids), first.grad.shape[1])
        total.index_copy_(0, before, first.grad).index_add_(0, now, second.grad)
        return RowGradient(ids, total)


class TableWeight(nn.Parameter):
    """Stands for a table in an optimizer's groups, and holds no values.

    Its `grad` has a row for each distinct id. A gradient that is smaller with a row for each bag is
    kept and pushed in that form, unless something reads `grad` first.
    """

    def __init__(self, data: torch.Tensor, requires_grad: bool = True) -> None:
        self._arrived: list[RowGradient] = []
        self._pooled: RowGradient | None = None  # It stands in for the plain `grad`.
        self._ids = torch.zeros(0, dtype=torch.int64, device="cpu")  # Those of the plain `grad`.
        self._mark = (0, 0)  # The id and the version of the plain `grad` as it was made.
        #: Called with this weight when a backward pass, or a read of `grad`, has made a new
        #: gradient.
        self.on_ready: Callable[[torch.Tensor], None] | None = None

    @property
    def grad(self) -> torch.Tensor | None:
        if (pooled := self._pooled) is not None:
            # zero_grad reads each gradient only to drop it, so an empty one saves the expansion.
            if sys._getframe(1).f_code in _ZERO_GRADS:
                pooled = RowGradient(pooled.ids[:0], pooled.grad[:0])
            self._make(pooled, expand=True)
        grad: torch.Tensor | None = _plain_grad.__get__(self)
        return grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self._pooled = None
        _plain_grad.__set__(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def collect(self, gradient: RowGradient) -> None:
        """Adds `gradient` when this backward pass ends, since that changes the weight's shape."""
        with _collecting:
            self._arrived.append(gradient)
        after_backward(self._merge)

    def get_gradient(self) -> RowGradient | None:
        """What has gathered since `zero_grad`, in whichever form it has."""
        if self._pooled is not None or (grad := self.grad) is None:
            return self._pooled
        # zero_grad(set_to_none=False) leaves rows of zeros, which are not touched rows.
        if (id(grad), grad._version) != self._mark and not grad.any():
            return RowGradient(self._ids[:0], grad[:0])
        return RowGradient(self._ids, grad)

    def set_gradient(self, gradient: RowGradient | None) -> None:
        self.grad = None
        if gradient is None:
            return
        grad = gradient.grad.to(self.device)
        if gradient.ends is not None:
            self._pooled = gradient._replace(grad=grad)
            return
        self.data = grad.new_zeros(()).expand_as(grad)  # A gradient must have its shape.
        self.grad, self._ids, self._mark = grad, gradient.ids, (id(grad), grad._version)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return TableWeight, (self.data, self.requires_grad)

    def _merge(self) -> None:
        with _collecting:
            arrived, self._arrived = self._arrived, []
        if not arrived:
            return
        total = self.get_gradient()
        for gradient in arrived:
            gradient = gradient._replace(grad=gradient.grad.to(self.device))
            total = total.plus(gradient) if total is not None and len(total.ids) else gradient
        assert total is not None
        stays = total.ends is None or is_smaller_pooled(total.bags(), self.shape[1])
        self._make(total, expand=not stays)

    @uncompiled
    def _make(self, gradient: RowGradient, expand: bool) -> None:
        # A script may read `grad` in inference mode, and go on to train.
        with torch.inference_mode(False):
            self.set_gradient(gradient.expanded() if expand else gradient)
        if self.on_ready:
            self.on_ready(self)


def pooled_gradient(param: torch.Tensor) -> RowGradient | None:
    """The gradient of any parameter, if reading its `grad` would expand it."""
    return param._pooled if isinstance(param, TableWeight) else None
