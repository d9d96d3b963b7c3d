"""Many local steps for each step that the server takes."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import nn

import stepwell
from stepwell._arguments import number, whole_number
from stepwell._errors import IN_DOUBT
from stepwell._modes import Mode
from stepwell.torch import _state
from stepwell.torch._connect import connect
from stepwell.torch._exchange import Exchange
from stepwell.torch._fragments import Fragments
from stepwell.torch._mirror import Mirror
from stepwell.torch._tracking import Stateful, Tracker


class DiLoCo(torch.optim.Optimizer):
    """Trains locally, and now and then pushes global minus local. For one thread at a time.

    A site whose push is turned away as late drops its local progress for the global model, and
    carries on. Call `close()`, or use `with`, at the end of this site's data.

    Args:
        module: Holds the parameters, and names them. If the model exists, its weights are loaded.
        inner: Any torch optimizer. Its groups and state are shared, and stay on this site.
        name: The model's name on the server.
        outer: The server's optimizer, which takes global minus local for a gradient.
        every: The number of local steps between two pushes of a parameter.
        worker: This site's name.
        mode: As for `Client.open`.
        address: As for `stepwell.connect`.
        fragments: Pushes one of this many parts of the model at a time, that many times as often.
        overlap: Pushes in the background, and merges the result this many local steps later.
        **options: Those of `stepwell.connect` and `Client.open`, such as `timeout`, `clip`,
            `schedule`, `wire` and `run_id`.
    """

    def __init__(
        self,
        module: nn.Module,
        inner: torch.optim.Optimizer,
        name: str,
        *,
        outer: stepwell.Optimizer,
        every: int,
        worker: str | int | None = None,
        mode: Mode | None = None,
        address: str | None = None,
        fragments: int = 1,
        overlap: int | None = None,
        **options: Any,
    ) -> None:
        self._mirror = Mirror(module)
        if not isinstance(inner, torch.optim.Optimizer):
            raise stepwell.InvalidArgument(f"inner must be a torch.optim.Optimizer, not {inner!r}")
        self._interval, self._overlap = _timing(every, fragments, overlap)
        super().__init__(inner.param_groups, inner.defaults)
        self._inner = inner
        self.param_groups, self.state = inner.param_groups, inner.state
        _state.load_in_place(inner)
        params = self._mirror.name(self._trainable())
        self._fragments = Fragments(self._mirror, params, fragments)
        self._tracker = Tracker(self.param_groups)
        self._exchange: Exchange | None = None
        self._steps_since_push = 0
        self._pushes = 0
        self._closed = False
        #: The answer to the latest push that has been merged.
        self.last_reply: stepwell.Reply | None = None

        open_model: Callable[..., stepwell.Model] = connect(address, options).open
        self._model = open_model(
            name,
            self._mirror.to_host(params),
            optimizer=outer,
            mode=mode,
            worker=worker,
            buffers=self._mirror.initial_buffers(),
            aliases=self._mirror.aliases(params),
            **options,
        )
        self._mirror.attach(self._model)
        self._resynchronise()

    @property
    def global_step(self) -> int:
        """The number of outer steps, over all restarts, as of the latest merge."""
        return self._global_step

    @property
    def resumed(self) -> bool:
        """Whether the model was there before this site opened it."""
        return self._model.resumed

    def track(self, *, every_step: bool | None = None, **objects: Stateful) -> None:
        """As `RemoteOptimizer.track`, but the objects are committed with each push."""
        cursor = self._model.cursor if self._pushes == 0 else None
        self._tracker.track(objects, every_step, cursor)

    def step(self, closure: Callable[[], Any] | None = None, *, weight: float = 1.0) -> Any:
        """Takes a local step, and pushes or merges if that is due. Returns what `closure` does.

        Args:
            closure: Evaluates the model and its gradients.
            weight: The samples or tokens in this step. Their sum is the push's share of the mean.
        """
        if not 0 <= (weight := number("weight", weight)) < math.inf:
            raise stepwell.InvalidArgument(f"weight must be finite and at least 0, not {weight}")
        if self._closed:
            raise stepwell.InvalidArgument("the optimizer is closed; make another")
        loss = self._inner.step() if closure is None else self._inner.step(closure)
        self._fragments.note_step(weight)
        self._steps_since_push += 1
        if self._steps_since_push >= self._overlap:
            self._merge()
        if self._steps_since_push < self._interval:
            self._tracker.note_step()
            return loss
        exchange = self._prepare([self._next_fragment()], in_step=True)
        if self._overlap:
            exchange.start_in_background()
        else:
            self._merge()
        return loss

    def pull(self) -> None:
        """Drops this site's local progress for the global model."""
        self._merge()
        self._model.pull()
        self._resynchronise()

    def close(self) -> None:
        """Pushes what is unsent, loads the global model, and says that this site has finished."""
        if self._closed:
            return
        self._merge()
        if unsent := self._fragments.unsent():
            self._prepare(unsent, in_step=False)
            self._merge()
        else:
            self._model.pull()
        self._resynchronise()
        self._model.close()
        self._closed = True

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's."""
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Into the inner optimizer."""
        self._inner.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_inner"):  # The base class's constructor calls this too.
            raise stepwell.InvalidArgument(_FIXED_PARAMETERS)
        super().add_param_group(param_group)

    def __enter__(self) -> "DiLoCo":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """A clean exit closes the model. After an exception the site keeps its seat."""
        try:
            if kind is None and not self._model._connection.inherited:
                # A handle that has been superseded has no seat left to give up.
                with contextlib.suppress(stepwell.Fenced, stepwell.RolledBack, stepwell.NotFound):
                    self.close()
        finally:
            self._model._stop_heartbeat()

    def __getstate__(self) -> NoReturn:
        raise TypeError("a DiLoCo holds a seat in a job; save its state_dict() instead")

    def _trainable(self) -> list[torch.Tensor]:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def _next_fragment(self) -> int:
        # In Async, the other sites' steps could keep bringing this one back to the same fragment.
        is_async = isinstance(self._model.mode, stepwell.Async)
        return (self._pushes if is_async else self._global_step) % len(self._fragments)

    def _prepare(self, fragments: Collection[int], in_step: bool) -> Exchange:
        """Copies all that the push needs, since training may go on while it is sent."""
        if any(param not in self._mirror.names for param in self._trainable()):
            raise stepwell.InvalidArgument(_FIXED_PARAMETERS)
        cursor = None
        if self._tracker.active:  # A GradScaler lets step() run only if nothing has overflowed.
            cursor = self._tracker.cursor(False) if in_step else self._tracker.cursor_at_rest()
        sent = self._fragments.take(fragments)
        push = functools.partial(self._model.skip, cursor=cursor)
        if sent.weight > 0:
            buffers = {name: b.clone() for name, b in self._mirror.changed_buffers().items()}
            push = functools.partial(
                self._model.step,
                self._mirror.to_host(self._fragments.global_minus(sent.values)),
                buffers=self._mirror.to_host(buffers),
                weight=sent.weight,
                cursor=cursor,
            )
        self._exchange = Exchange(self._model, sent, push)
        self._steps_since_push = 0
        self._pushes += 1
        return self._exchange

    def _merge(self) -> None:
        """Completes the open exchange, if any. One that is in doubt stays open."""
        if (exchange := self._exchange) is None:
            return
        try:
            self.last_reply = exchange.finish()
        except stepwell.Error as error:
            if not isinstance(error, IN_DOUBT):
                self._exchange = None
                self._fragments.put_back(exchange.sent)
            raise
        self._exchange = None
        if self.last_reply.applied or exchange.sent.weight == 0:
            self._fragments.merge(exchange.sent.values)
            self._global_step = self._model.global_step
        else:
            self._resynchronise()

    def _resynchronise(self) -> None:
        self._fragments.resynchronise()
        self._global_step = self._model.global_step
        self._steps_since_push = 0


_FIXED_PARAMETERS = (
    "DiLoCo trains the parameters that it was made with; give the inner optimizer all of them, "
    "unfrozen, before wrapping it"
)


def _timing(every: int, fragments: int, overlap: int | None) -> tuple[int, int]:
    """The local steps from one push to the next, and from a push to its merge."""
    every = whole_number("every", every, range(1, 2**63))
    interval, rest = divmod(every, whole_number("fragments", fragments, range(1, 2**63)))
    if rest:
        raise stepwell.InvalidArgument(
            f"every must be a multiple of fragments, and {every} is not one of {fragments}"
        )
    if isinstance(overlap, bool):  # As RemoteOptimizer's is.
        raise stepwell.InvalidArgument(f"overlap must be a number of local steps, not {overlap}")
    delay = 0 if overlap is None else whole_number("overlap", overlap, range(2**63))
    if delay > interval:
        raise stepwell.InvalidArgument(
            f"overlap is {delay}, but the next push comes after {interval} local steps"
        )
    return interval, delay
