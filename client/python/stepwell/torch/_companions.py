"""Finds the objects that work with an optimizer, whether or not the script has tracked them.

PyTorch's schedulers and scalers point to their optimizer, and it knows nothing of them, so only the
garbage collector can list them.
"""

import gc
import sys
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler


def find(groups: list[dict[str, Any]], identity: int | None, strays: Collection[int]) -> list[Any]:
    """The optimizer's schedulers and scaler, and other optimizers of its module.

    Args:
        groups: The optimizer's parameter groups.
        identity: The optimizer's `id()`, by which a scaler knows it during a step. With None, a
            scaler is found only if it is the only one.
        strays: The ids of the module's trainable parameters that no wrapped optimizer has.
    """
    bases = (LRScheduler, torch.amp.GradScaler, *([torch.optim.Optimizer] if strays else []))
    kinds = {kind for base in bases for kind in _subclasses(base)}
    # An instance refers to its class.
    instances = [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
    scalers = sum(isinstance(each, torch.amp.GradScaler) for each in instances)
    found = []
    for each in instances:
        if isinstance(each, LRScheduler):
            # It may be for just one of several optimizers that were wrapped together.
            steered = getattr(getattr(each, "optimizer", None), "param_groups", ())
            wanted = any(group is own for group in steered for own in groups)
        elif isinstance(each, torch.amp.GradScaler):
            stepping = getattr(each, "_per_optimizer_states", ())
            wanted = scalers == 1 if identity is None else identity in stepping
        else:
            params = (p for group in vars(each).get("param_groups", ()) for p in group["params"])
            wanted = any(id(param) in strays for param in params)
        if wanted:
            found.append(each)
    nested = {id(inner) for each in found for inner in getattr(each, "_schedulers", ())}
    return [each for each in found if id(each) not in nested]


def is_in_ddp(module: nn.Module) -> bool:
    """Whether something has wrapped `module`, or a part of it, in DistributedDataParallel."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    own = set(map(id, module.parameters()))
    kinds = set(_subclasses(nn.parallel.DistributedDataParallel))
    wrappers = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    return any(id(param) in own for each in wrappers for param in each.parameters())


def report_overflow(scaler: torch.amp.GradScaler, identity: int, overflowed: bool) -> None:
    """Overrules what `scaler` has found in the gradients of the optimizer with that id."""
    if identity in scaler._per_optimizer_states:
        for found in scaler._per_optimizer_states[identity]["found_inf_per_device"].values():
            found.fill_(float(overflowed))


def watch_position(
    scheduler: LRScheduler, on_read: Callable[[FrameType], None]
) -> Callable[[], None]:
    """Calls `on_read` when the script first reads the scheduler's `last_epoch`.

    Returns a function that stops the watch. The scheduler's own `step()` stops it too.
    """
    kind = type(scheduler)

    def read(self: LRScheduler) -> Any:
        stop()
        on_read(sys._getframe(1))
        return self.last_epoch

    def write(self: LRScheduler, value: int) -> None:
        vars(self)["last_epoch"] = value

    def step(self: LRScheduler, *arguments: Any, **options: Any) -> Any:
        stop()  # Its own reads say nothing of the script's position.
        return self.step(*arguments, **options)

    def stop() -> None:
        scheduler.__class__ = kind

    watching = {"last_epoch": property(read, write), "step": step, "__module__": kind.__module__}
    if "last_epoch" in vars(scheduler):
        scheduler.__class__ = type(kind.__name__, (kind,), watching)
    return stop


def _subclasses(kind: type) -> Iterator[type]:
    yield kind
    for subclass in list[type](kind.__subclasses__()):
        yield from _subclasses(subclass)
