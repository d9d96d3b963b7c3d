"""Tells whether tensors have changed, by checksums that are computed where the tensors are."""

import functools
from collections.abc import Iterable, Sequence

import torch
from xxhash import xxh3_64_intdigest

from stepwell.torch._host import as_bytes, as_real, fetch, lend

_ROW = 1 << 10  # In words.
_BLOCK_ROWS = 1 << 12  # Bounds the temporary memory, at 32 MiB.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


class Checksums:
    """Checksums of some strided tensors, each of which must keep its memory and its shape."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [_in_memory_order(tensor) for tensor in tensors]
        self._views = [
            lend(tensor).data if tensor.is_cpu and tensor.is_contiguous() else None
            for tensor in self._tensors
        ]
        self._all_in_view = None not in self._views

    def read(self, positions: Iterable[int] | None = None) -> list[int]:
        """The checksums of the tensors at `positions`, or of all. It waits once for each device."""
        if positions is None and self._all_in_view:
            return list(map(xxh3_64_intdigest, self._views))  # type: ignore[arg-type]
        positions = range(len(self._tensors)) if positions is None else positions
        return fetch(
            [
                start(self._tensors[at])
                if (view := self._views[at]) is None
                else xxh3_64_intdigest(view)
                for at in positions
            ]
        )


def start(tensor: torch.Tensor) -> int | torch.Tensor:
    """The checksum of `tensor` as it is now, for `fetch`. It does not wait for a device."""
    if tensor.is_cpu:
        return xxh3_64_intdigest(as_bytes(_in_memory_order(tensor)).data)
    return on_device(_in_memory_order(tensor))


def on_device(tensor: torch.Tensor) -> torch.Tensor:
    """A checksum made of tensor operations alone: each word times a weight for its place."""
    words = _as_words(tensor).reshape(-1)
    columns, rows = _weights(tensor.device)
    whole = len(words) // _ROW * _ROW
    total = (words[whole:] * columns[: len(words) - whole]).sum()
    for block in torch.split(words[:whole].view(-1, _ROW), _BLOCK_ROWS) if whole else ():
        total = total * rows[0] + ((block * columns).sum(1) * rows[: len(block)]).sum()
    return total


def of_rows(matrix: torch.Tensor) -> torch.Tensor:
    """A checksum for each row, on the device of `matrix`."""
    columns, _ = _weights(matrix.device)
    total = torch.zeros(len(matrix), dtype=torch.int64, device=matrix.device)
    for part in torch.split(_as_words(matrix), _ROW, dim=1):
        total = total * columns[0] + (part * columns[: part.shape[1]]).sum(1)
    return total


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    tensor = as_real(tensor.detach())
    tensor = tensor.reshape(tensor.shape or 1).contiguous()
    return tensor.view(_WORDS[tensor.element_size()])


@functools.cache
def _weights(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The random weights of columns and rows. They are odd, so no change to one word can cancel."""
    generator = torch.Generator("cpu").manual_seed(0)
    drawn = torch.randint(
        -(2**63), 2**63 - 1, [_ROW + _BLOCK_ROWS], generator=generator, device="cpu"
    )
    odd = (drawn | 1).to(device)
    return odd[:_ROW], odd[_ROW:]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view that is contiguous if any is, as for `channels_last`."""
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
