"""Running plain Python inside PyTorch's backward passes and compiled code."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

OnReady = Callable[[torch.Tensor], None]
F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """Keeps `torch.compile` from tracing into it."""
    return cast(F, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def weakly(method: Callable[..., None]) -> Callable[..., None]:
    """Wraps a method for use as a hook, without keeping its object alive."""
    weak = weakref.WeakMethod(method)
    return lambda *arguments: alive(*arguments) if (alive := weak()) else None


def on_gradient(param: torch.Tensor, method: OnReady) -> torch.utils.hooks.RemovableHandle:
    """Calls `method` whenever autograd has added to `param.grad`."""
    hook: torch.utils.hooks.RemovableHandle
    hook = param.register_post_accumulate_grad_hook(weakly(method))  # type: ignore[no-untyped-call]
    return hook


def current_backward() -> int | None:
    """Identifies the backward pass that is under way, if one is."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def after_backward(callback: Callable[[], None]) -> None:
    """Has autograd call it when the backward pass that is under way has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
