"""Clipping of the workers' mean gradient, which only the server has."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

import stepwell
from stepwell._optimizers import Clip, hyperparameters
from stepwell.torch import RemoteOptimizer
from stepwell.torch._parcel import Parcel


class ClippingOptimizer(RemoteOptimizer):
    """A RemoteOptimizer whose `clip` may differ from step to step."""

    clip: Clip | None = None

    def _add_gradients(self, parcel: Parcel, *args: Any, **kwargs: Any) -> None:
        if self.clip is not None:
            parcel.request.push.hyperparameters.clip.CopyFrom(
                hyperparameters(None, None, self.clip).clip
            )
        super()._add_gradients(parcel, *args, **kwargs)


class PendingNorm(torch.Tensor):
    """Stands for a norm that the server has yet to compute. `settle` makes it a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], *_: Any, **__: Any) -> NoReturn:
        raise stepwell.InvalidArgument(
            "with several workers, the norm that clip_grad_norm_() returns is known only once the "
            "server has all their gradients; read it after optimizer.step()"
        )


def pending_norm(device: torch.device) -> torch.Tensor:
    return torch.zeros((), device=device).as_subclass(PendingNorm)


def settle(norm: torch.Tensor, value: float) -> None:
    norm.__class__ = torch.Tensor
    norm.fill_(value)
