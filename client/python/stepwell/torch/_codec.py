"""Encodes state as JSON text and a list of tensors.

Decoding builds only the types that are listed here, so nothing from the server can run code.
"""

import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

import stepwell
from stepwell._arrays import Array
from stepwell.torch._host import TYPE_CODES, as_bytes, byte_tensor, from_bytes

#: What the state of a tracked object, or a module's extra state, may hold.
SUPPORTED = "tensors, arrays, numbers, strings and plain containers"

_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_SPARSE_PARTS = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
_LENGTH_BYTES = 8


def encode(state: Any) -> tuple[bytes, list[torch.Tensor]]:
    """Returns the text and tensors for `state`. Raises TypeError if it has an unsupported value.

    The tensors share memory with those of `state`.
    """
    tensors: list[torch.Tensor] = []
    return json.dumps(_encode(state, tensors), separators=(",", ":")).encode(), tensors


def decode(text: bytes, tensors: Sequence[torch.Tensor]) -> Any:
    """Undoes `encode`. Raises InvalidArgument if the text is malformed."""
    try:
        return json.loads(text, object_hook=lambda tagged: _decode(*tagged.popitem(), tensors))
    except (ValueError, TypeError, LookupError, RuntimeError, AttributeError) as error:
        raise stepwell.InvalidArgument(f"the stored state cannot be read: {error}") from error


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a tensor that a safetensors file could hold."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and value.dtype in TYPE_CODES
    )


def pack(state: Any) -> Array:
    """All of `state` as bytes."""
    return np.concatenate(list(packed_parts(state)))


def packed_parts(state: Any) -> Iterator[Array]:
    """The bytes of `pack`, a tensor at a time."""
    text, tensors = encode(state)
    forms = [[_name(tensor.dtype), list(tensor.shape)] for tensor in tensors]
    header = json.dumps([text.decode(), forms]).encode()
    start = bytearray(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
    yield np.frombuffer(start, np.uint8)
    yield from map(as_bytes, tensors)


def unpack(contents: Array) -> Any:
    """Undoes `pack`. Raises InvalidArgument if the bytes are malformed."""
    at = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES].tobytes(), "little")
    tensors = []
    try:
        text, forms = json.loads(contents[_LENGTH_BYTES:at].tobytes())
        for name, shape in forms:
            dtype = _constant(name, torch.dtype)
            size = torch.Size(shape).numel() * dtype.itemsize
            tensors.append(from_bytes(contents[at : at + size].copy(), dtype, shape))
            at += size
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise stepwell.InvalidArgument(f"the stored state cannot be read: {error}") from error
    return decode(text.encode(), tensors)


def fingerprint(state: Any) -> str:
    """A digest of all of `state`."""
    text, tensors = encode(state)
    digest = xxh3_128(text)
    for tensor in tensors:
        digest.update(as_bytes(tensor).data)
    return digest.hexdigest()


def _encode(value: Any, tensors: list[torch.Tensor]) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encode(item, tensors) for item in value]
    if isinstance(value, Mapping):
        pairs = [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]
        tagged = {_TAGS.get(kind, "dict"): pairs}
        if metadata := getattr(value, "_metadata", None):  # The versions of a module's layers.
            return {"with_metadata": [tagged, _encode(metadata, tensors)]}
        return tagged
    if kind in _TAGS:
        return {_TAGS[kind]: [_encode(item, tensors) for item in value]}
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value.detach(), tensors)
    if kind is bytes:
        return {"bytes": _encode_tensor(byte_tensor(value), tensors)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        form = [value.dtype.str, list(value.shape), _encode(value.tobytes(), tensors)]
        return {"array" if isinstance(value, np.ndarray) else "scalar": form}
    if kind is complex:
        return {"complex": [value.real, value.imag]}
    if kind in (torch.dtype, torch.device):
        return {kind.__name__: _name(value)}
    raise TypeError(f"it holds a {kind.__name__}")


def _encode_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
    def parts(*each: Any) -> Any:
        return _encode(list(each), tensors)

    if tensor.layout == torch.sparse_coo:
        indices, values = tensor._indices(), tensor._values()
        return {"coo": parts(indices, values, tensor.shape, tensor.is_coalesced())}
    if tensor.layout in _SPARSE_PARTS:
        indices = [getattr(tensor, part)() for part in _SPARSE_PARTS[tensor.layout]]  # type: ignore[assignment]
        return {"compressed": parts(*indices, tensor.values(), tensor.shape, _name(tensor.layout))}
    if tensor.is_complex() and tensor.dtype not in TYPE_CODES:
        return {"pairs": _encode_tensor(torch.view_as_real(tensor.resolve_conj()), tensors)}
    if not is_plain_tensor(tensor) or tensor.is_meta:
        raise TypeError(f"it holds a tensor of {tensor.dtype} on {tensor.device}")
    tensors.append(tensor)
    return {"tensor": [len(tensors) - 1, tensor.device.type]}


def _decode(tag: str, value: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if tag == "tensor":
        position, device = value
        on_a_gpu = device == "cuda" and torch.cuda.is_available()
        return tensors[position].cuda() if on_a_gpu else tensors[position]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](value)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(value))
    return _DECODERS[tag](value)


def _with_metadata(value: Any) -> Any:
    mapping = OrderedDict(value[0])
    mapping._metadata = value[1]  # type: ignore[attr-defined]
    return mapping


def _array(value: Any) -> Array:
    dtype, shape, contents = value
    return np.frombuffer(bytearray(contents), dtype).reshape(shape)


def _coo(value: Any) -> torch.Tensor:
    *parts, coalesced = value
    return torch.sparse_coo_tensor(
        *parts, device=parts[1].device, is_coalesced=coalesced, check_invariants=True
    )


def _compressed(value: Any) -> torch.Tensor:
    *parts, layout = value
    return torch.sparse_compressed_tensor(
        *parts,
        layout=_constant(layout, torch.layout),
        device=parts[2].device,
        check_invariants=True,
    )


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "with_metadata": _with_metadata,
    "bytes": lambda tensor: as_bytes(tensor).tobytes(),
    "array": _array,
    "scalar": lambda value: _array(value)[()],
    "complex": lambda value: complex(*value),
    "dtype": lambda name: _constant(name, torch.dtype),
    "device": torch.device,
    "coo": _coo,
    "compressed": _compressed,
    "pairs": torch.view_as_complex,
}


def _name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _constant(name: str, kind: type) -> Any:
    if not isinstance(constant := vars(torch).get(name), kind):
        raise ValueError(f"{name!r} is no {kind.__name__}")
    return constant
