"""Reads and writes runs of a tensor's elements, whatever its device, strides and type."""

import contextlib
from collections.abc import Iterator

import torch

from stepwell._arrays import Array
from stepwell._deltas import UNSIGNED
from stepwell.torch._host import as_bytes, from_bytes

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Elements:
    """A tensor's elements row by row, as the bits of the type in which they travel.

    Where that is not the tensor's own type, they are converted on the way. Temporary memory is
    bounded by the run and two rows of the tensor.
    """

    def __init__(self, tensor: torch.Tensor, travels_as: torch.dtype) -> None:
        self._own, self._travels_as = tensor.dtype, travels_as
        self._bits = _as_integers(tensor.detach())

    def read(self, start: int, count: int) -> Array:
        """Unsigned integers, which may share the tensor's memory."""
        rows, run = _covering(self._bits, start, count)
        values = rows.reshape(-1)[run].view(self._own).to(self._travels_as)
        return as_bytes(values).view(UNSIGNED[values.element_size()])

    def write(self, start: int, bits: Array) -> None:
        with self._editing(start, len(bits)) as run:
            run.copy_(self._converted(bits))

    def write_at(self, start: int, count: int, positions: Array, bits: Array) -> None:
        """Sets some of `count` elements. `positions` are from `start`."""
        with self._editing(start, count) as run:
            places = torch.from_numpy(positions).to(run.device, torch.int64)
            run.scatter_(0, places, self._converted(bits))

    def _converted(self, bits: Array) -> torch.Tensor:
        values = from_bytes(bits.view("u1"), self._travels_as, bits.shape)
        return _as_integers(values.to(self._bits.device).to(self._own))

    @contextlib.contextmanager
    def _editing(self, start: int, count: int) -> Iterator[torch.Tensor]:
        rows, run = _covering(self._bits, start, count)
        in_order = rows.contiguous()
        yield in_order.view(-1)[run]
        if in_order is not rows:
            rows.copy_(in_order)


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """Views `tensor` as integers, which every operation supports and none rounds."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def _covering(tensor: torch.Tensor, start: int, count: int) -> tuple[torch.Tensor, slice]:
    """A small view of `tensor` that has those elements, and where they are among its own."""
    while not tensor.is_contiguous():
        width = tensor[0].numel()
        first, last = start // width, (start + count - 1) // width
        start -= first * width
        if first < last:
            tensor = tensor[first : last + 1]
            break
        tensor = tensor[first]
    return tensor, slice(start, start + count)
