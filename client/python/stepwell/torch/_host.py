"""Moves tensors' values to and from the host's memory.

Nothing here runs on PyTorch's default device, and a batch of tensors waits for a GPU only once.
"""

import contextlib
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from stepwell._arrays import BF16, F16, F32, I64, Array, DType
from stepwell._published_types import TYPE_NAMES

K = TypeVar("K")

#: PyTorch's types, by the names that safetensors gives them, and the other way round.
TYPES = {code: getattr(torch, name) for code, name in TYPE_NAMES.items() if hasattr(torch, name)}
TYPE_CODES = {dtype: code for code, dtype in TYPES.items()}

#: The types in which values travel.
WIRE_TYPES = {F32: torch.float32, BF16: torch.bfloat16, F16: torch.float16, I64: torch.int64}
_ARRAY_TYPES = {dtype: wire for wire, dtype in WIRE_TYPES.items()}
_dtype_of = operator.attrgetter("dtype")


class _Memory:
    """Lends NumPy some memory, and keeps its owner alive."""

    def __init__(self, owner: object, address: int, size: int) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1"}


def lend(tensor: torch.Tensor) -> Array:
    """The bytes of a contiguous host tensor, which are valid until it is resized.

    `Tensor.numpy` would forbid that resizing for good, and lacks some types.
    """
    if tensor.numel() == 0:
        return np.empty(0, np.uint8)
    return np.asarray(_Memory(tensor.detach(), tensor.data_ptr(), tensor.nbytes))


def as_bytes(tensor: torch.Tensor) -> Array:
    """The bytes of any strided tensor's elements, row by row. They may share its memory."""
    return lend(tensor.detach().resolve_conj().resolve_neg().cpu().contiguous())


def from_bytes(contents: Array, dtype: torch.dtype, shape: Iterable[int]) -> torch.Tensor:
    """A host tensor that shares the memory of `contents`."""
    if contents.size == 0:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.from_numpy(contents).view(dtype).view(tuple(shape))


def byte_tensor(data: bytes) -> torch.Tensor:
    """Copies `data` into a flat uint8 tensor on the host."""
    return from_bytes(np.frombuffer(bytearray(data), np.uint8), torch.uint8, [len(data)])


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor as the pairs that optimizers step. It shares its memory."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def start_copies(
    tensors: Mapping[K, torch.Tensor],
) -> tuple[dict[K, torch.Tensor], Callable[[], None]]:
    """Starts to copy `tensors` into contiguous host tensors.

    Returns the copies, and a function that waits for them, which any thread may call. A tensor
    that is already on the host and contiguous is not copied.
    """
    on_gpus = [tensor for tensor in tensors.values() if tensor.is_cuda]
    slabs = _Slabs(sum(tensor.nbytes for tensor in on_gpus))
    copies = {}
    for key, tensor in tensors.items():
        tensor = tensor.detach()
        if tensor.is_cuda:
            copies[key] = slabs.take(tensor).copy_(tensor, non_blocking=True)
        else:
            copies[key] = tensor.cpu().contiguous()
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in {t.device for t in on_gpus}]

    def finish() -> None:
        for event in events:
            event.synchronize()

    return copies, finish


def copy_to_host(tensors: Mapping[K, torch.Tensor]) -> dict[K, torch.Tensor]:
    """`start_copies`, and the wait for them."""
    copies, finish = start_copies(tensors)
    finish()
    return copies


def start_arrays(
    tensors: Mapping[str, torch.Tensor],
) -> tuple[dict[str, Array], Callable[[], None]]:
    """As `start_copies`, with arrays that a push can carry."""
    strided = {
        name: t.to_dense() if t.layout != torch.strided else t for name, t in tensors.items()
    }
    copies, finish = start_copies({name: _travelling(t) for name, t in strided.items()})
    arrays = {n: lend(t).view(_ARRAY_TYPES[t.dtype]).reshape(t.shape) for n, t in copies.items()}
    return arrays, finish


def to_arrays(tensors: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """`start_arrays`, and the wait for them."""
    arrays, finish = start_arrays(tensors)
    finish()
    return arrays


def gradient_arrays(grads: Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """As `to_arrays`, but quicker for dense float32 gradients on the host.

    It uses `Tensor.numpy`, after which those gradients can never be resized.
    """
    if set(map(_dtype_of, grads.values())) <= {torch.float32}:
        # numpy() refuses a tensor that is sparse, on another device, or part of a graph.
        with contextlib.suppress(TypeError, RuntimeError):
            return dict(zip(grads, map(torch.Tensor.numpy, grads.values()), strict=True))
    return to_arrays(grads)


def fetch(numbers: Sequence[Any]) -> list[Any]:
    """Replaces each tensor in `numbers` with a plain number. It waits for each device once."""
    by_device: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for each in numbers:
        if isinstance(each, torch.Tensor):
            by_device[each.device].append(each)
    fetched = {device: iter(torch.stack(each).tolist()) for device, each in by_device.items()}
    return [next(fetched[n.device]) if isinstance(n, torch.Tensor) else n for n in numbers]


def _travelling(tensor: torch.Tensor) -> torch.Tensor:
    tensor = as_real(tensor.detach())
    if tensor.dtype in _ARRAY_TYPES:
        return tensor
    return tensor.float() if tensor.is_floating_point() else tensor.long()


class _Slabs:
    """Pinned memory for `total` bytes of tensors.

    PyTorch rounds each pinned block up to a power of two, so the tensors share a few such blocks.
    """

    _ALIGNMENT = 64

    def __init__(self, total: int) -> None:
        self._left = total
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, like: torch.Tensor) -> torch.Tensor:
        size = like.nbytes
        if size > len(self._free):
            slab = 1 << max(self._left.bit_length() - 1, 20)
            if size > slab:  # It is so large that waiting for its copy costs next to nothing.
                self._left -= size
                return torch.empty(like.shape, dtype=like.dtype, device="cpu")
            self._free = torch.empty(slab, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._left -= size
        taken = self._free[:size].view(like.dtype).view(like.shape)
        self._free = self._free[-(-size // self._ALIGNMENT) * self._ALIGNMENT :]
        return taken


class Target:
    """A tensor that receives its values piece by piece, each piece from any thread."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = as_real(tensor.data)  # Through `data`, which leaves its version alone.
        self._flat = self._tensor.view(-1) if self._tensor.is_contiguous() else None
        self._lock = threading.Lock()
        self._gathered: torch.Tensor | None = None
        self._missing = 0

    def memory(self, dtype: DType) -> Array | None:
        """The tensor's bytes, or None if elements of `dtype` cannot be copied straight there."""
        flat = self._flat
        as_is = flat is not None and flat.is_cpu and flat.dtype == WIRE_TYPES[dtype]
        return lend(flat) if flat is not None and as_is else None

    def restart(self) -> None:
        """Forgets the pieces of an update that was cut short."""
        self._gathered = None

    def write(self, start: int, values: Array) -> None:
        if values.size == 0:
            return
        memory: Any = _Memory(values, values.ctypes.data, values.nbytes)
        piece = from_bytes(np.asarray(memory), WIRE_TYPES[values.dtype], values.shape)
        tensor = self._tensor
        if tensor.is_cuda:  # PyTorch reuses pinned memory only once the GPU has read it.
            piece = piece.pin_memory()
        if self._flat is not None:
            self._flat[start : start + len(piece)].copy_(piece, non_blocking=tensor.is_cuda)
            return
        with self._lock:
            if self._gathered is None:
                self._gathered, self._missing = tensor.new_empty(tensor.numel()), tensor.numel()
            self._gathered[start : start + len(piece)].copy_(piece, non_blocking=tensor.is_cuda)
            self._missing -= len(piece)
            if self._missing == 0:
                tensor.copy_(self._gathered.view(tensor.shape))
                self._gathered = None
