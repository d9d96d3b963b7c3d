"""Loads an export into a module whose `state_dict()` has more than tensors."""

from collections.abc import Mapping

import torch
from torch import nn

from stepwell.torch import _codec
from stepwell.torch._host import as_bytes


def load_export(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """As a strict `load_state_dict`, given the tensors of `stepwell export --weights-only`.

    A file can hold only dense tensors, so extra state and sparse buffers are there as bytes.
    """
    encoded = {n for n, value in module.state_dict().items() if not _codec.is_plain_tensor(value)}
    module.load_state_dict(
        {n: _codec.unpack(as_bytes(each)) if n in encoded else each for n, each in tensors.items()}
    )
