"""Being told of gradients during a backward pass."""

import weakref
from collections.abc import Callable

import torch

OnReady = Callable[[torch.Tensor], None]


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """For a hook on something that may outlive the optimizer."""
    weak = weakref.WeakMethod(method)
    return lambda *arguments: alive(*arguments) if (alive := weak()) else None


def on_gradient(param: torch.Tensor, method: OnReady) -> torch.utils.hooks.RemovableHandle:
    """Calls `method` whenever autograd has added to `param.grad`."""
    hook: torch.utils.hooks.RemovableHandle
    hook = param.register_post_accumulate_grad_hook(weakly(method))  # type: ignore[no-untyped-call]
    return hook


def after_backward(callback: Callable[[], None]) -> None:
    """Has autograd call it when the backward pass that is under way has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
