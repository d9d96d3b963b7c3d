"""grpcio, imported in a way that survives a fork."""

import os
import weakref
from typing import Any

# gRPC's fork handlers tear down and rebuild its threads around every fork, which stalls or crashes
# DataLoader's workers. Without them a child merely inherits a channel that it must leave alone.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

__all__ = ["grpc", "keep_in_children"]

_objects: "weakref.WeakSet[Any]" = weakref.WeakSet()
_inherited: list[Any] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend(_objects))


def keep_in_children(channel_or_call: object) -> None:
    """Stops a forked child from finalizing it, which would write to the parent's socket."""
    _objects.add(channel_or_call)
