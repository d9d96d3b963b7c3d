"""What `RemoteOptimizer` and `DiLoCo` have in common as optimizers."""

from abc import ABC, abstractmethod
from types import TracebackType
from typing import NoReturn, TypeVar

import torch

import stepwell
from stepwell.torch._resume import Resume
from stepwell.torch._seat import Seat
from stepwell.torch._tracking import Trackable

W = TypeVar("W", bound="Wrapper")


class Wrapper(torch.optim.Optimizer, ABC):
    """An optimizer that holds a seat in a job, and resumes its training loop."""

    _seat: Seat
    _resume: Resume
    #: The answer to the latest push.
    last_reply: stepwell.Reply | None = None

    @property
    def resumed(self) -> bool:
        """Whether the model was there before this worker opened it."""
        return self._seat.resumed

    def track(self, *, every_step: bool | None = None, **objects: Trackable) -> None:
        """Commits the state of `objects` with each push, and restores it now if there is any.

        It restores the global random number generators too, so call it just before the loop.

        Args:
            every_step: Promises that the schedulers are stepped after every `step()`, or that they
                are not. Only a loop that does not go by `global_step` needs it.
            **objects: A data loader, an average of the weights, a generator of random numbers, or
                anything else with `state_dict()` and `load_state_dict()`, of any size.
        """
        if every_step is not None:
            self._resume.every_step = every_step
        self._resume.track(objects)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._resume.is_starting:
            self._resume.note_zero_grad()
        super().zero_grad(set_to_none)

    @abstractmethod
    def close(self) -> None:
        """Commits what is left, and says that this worker has finished."""

    def __enter__(self: W) -> W:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """A clean exit closes the model. After an exception the worker keeps its seat."""
        self._seat.model._exit(kind, self.close)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} holds a seat in a job; save its state_dict() instead"
        )

    def _leave(self) -> None:
        self._seat.model.close()
        self._resume.leave()
        self._seat.leave()
