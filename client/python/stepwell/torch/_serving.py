"""`attach`: a module that serves a model, and follows its training."""

import contextlib
import functools
import math
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import stepwell
from stepwell._arguments import number, optional_text, text
from stepwell._arrays import reply_code, wire_dtype
from stepwell._client import Wire
from stepwell.torch._hooks import uncompiled
from stepwell.torch._served_copy import ServedCopy
from stepwell.v1 import service_pb2


def attach(
    module: nn.Module,
    name: str,
    *,
    address: str | None = None,
    checkpoint: str | None = None,
    max_age: float | None = 0.0,
    strict: bool = True,
    wait: bool = False,
    wire: Wire = "f32",
    **options: Any,
) -> "Served":
    """Loads a model into a module for serving, tables included. It takes no seat, and never writes.

    From then on a forward pass of `module` first brings it up to the model's latest step. Any
    number of threads may run one at once, and each sees the tensors of a single step. A table's
    rows are looked up as they are needed, so they are of that step or a later one.

    Args:
        module: A module that was made as the workers make theirs.
        name: The model's name on the server.
        address: As for `stepwell.connect`.
        checkpoint: Serves this checkpoint of the model, which never changes.
        max_age: A forward pass asks for a newer step only if none has asked within this many
            seconds. With None it never asks, and only `pull` updates the module.
        strict: As for `load_state_dict`: raises if either side has a tensor that the other lacks.
        wait: Waits for the model to be created.
        wire: How values travel.
        **options: Those of `stepwell.connect`, such as `timeout` and `token`.
    """
    if max_age is not None and not number("max_age", max_age) >= 0:
        raise stepwell.InvalidArgument(f"max_age must be 0 or more seconds, or None, not {max_age}")
    subject = service_pb2.PullRequest(
        model=text("the model's name", name),
        checkpoint=optional_text("checkpoint", checkpoint),
        wait=bool(wait),
        encoding=service_pb2.Encoding(wire=reply_code(wire_dtype(wire)), attachments=True),
    )
    connection = stepwell.connect(address, **options)._connection
    asked_at = time.monotonic()
    copy = ServedCopy(module, connection, subject, strict)
    return Served(module, copy, math.inf if checkpoint or max_age is None else max_age, asked_at)


class Served:
    """Keeps a module up to date with its model. See `attach`. Thread-safe.

    The module holds a reference to it, so the caller need not.
    """

    def __init__(
        self, module: nn.Module, copy: ServedCopy, max_age: float, asked_at: float
    ) -> None:
        self._copy, self._max_age = copy, max_age
        self._turn = threading.Lock()  # Held to update the module, or to begin using it.
        self._asked_at: float | None = asked_at  # When the last update began. None if it failed.
        self._left = threading.Condition()
        self._users: set[int] = set()  # The threads that are using the module. Under `_left`.
        self._surround_forward(module)

    @property
    def global_step(self) -> int:
        """The step that the module's tensors show."""
        return self._copy.view.global_step

    @property
    def generation(self) -> int:
        """A number that changes when the model is created, restored or rolled back."""
        return self._copy.view.generation

    def pull(self) -> None:
        """Brings the module up to the latest step, once the passes under way have ended."""
        if threading.get_ident() in self._users:
            raise stepwell.InvalidArgument(
                "pull() cannot be called inside hold() or a forward pass"
            )
        with self._turn:
            self._update()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Updates the module as a forward pass does, and keeps its tensors so for the whole block.

        Use it to call the module's parts or other methods, or to make several passes at one step.
        The block must not wait for another thread's pass, which may be waiting for it to end.
        """
        if threading.get_ident() in self._users:
            yield
            return
        try:
            self._enter()
            yield
        finally:
            self._leave()

    def detach(self) -> None:
        """Stops following. The module keeps its values, and its tables still read the server's."""
        self._max_age = math.inf

    def __repr__(self) -> str:
        return (
            f"<stepwell.torch.Served {self._copy.view._subject.model!r}, step {self.global_step}>"
        )

    def _surround_forward(self, module: nn.Module) -> None:
        """Wraps `module.forward` in `hold`.

        Hooks would miss a direct call of `forward`, and the end of a pass that Ctrl-C stops.
        """
        earlier = module.forward
        unbound = earlier.__func__ if getattr(earlier, "__self__", None) is module else None  # type: ignore[attr-defined]

        @functools.wraps(unbound or earlier)
        def forward(own: nn.Module, *arguments: Any, **options: Any) -> Any:
            # A deep copy of the module has this method too, and keeps the values that it has.
            with self.hold() if own is module else contextlib.nullcontext():
                return (types.MethodType(unbound, own) if unbound else earlier)(
                    *arguments, **options
                )

        vars(module)["forward"] = types.MethodType(forward, module)

    @uncompiled
    def _enter(self) -> None:
        oldest = time.monotonic() - self._max_age
        with self._turn:
            # Threads that have waited here together share the next update.
            if self._asked_at is None or self._asked_at < oldest:
                self._update()
            with self._left:
                self._users.add(threading.get_ident())

    @uncompiled
    def _leave(self) -> None:
        with self._left:
            self._users.discard(threading.get_ident())
            self._left.notify()

    def _update(self) -> None:
        asked_at = time.monotonic()
        with torch.inference_mode(False), torch.no_grad():
            self._copy.pull(self._clear_for_writing)
        self._asked_at = asked_at

    def _clear_for_writing(self) -> None:
        with self._left:
            self._left.wait_for(lambda: not self._users)
        self._asked_at = None
