"""A torch.optim.Optimizer whose steps the server takes."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import nn

import stepwell
from stepwell._errors import IN_DOUBT
from stepwell.torch import _state
from stepwell.torch._connect import connect
from stepwell.torch._mirror import Mirror
from stepwell.torch._options import Translator
from stepwell.torch._overlap import Overlap
from stepwell.torch._tables import Tables, check_dense
from stepwell.torch._tracking import Stateful, Tracker

_HOOKS = ("step", "state_dict", "load_state_dict")
_DERIVED_OPTIONS = {"params", "groups", "buffers", "tables", "rows", "aliases", "optimizer_state"}


class RemoteOptimizer(torch.optim.Optimizer):
    """Replaces DistributedDataParallel and a local optimizer. For one thread at a time.

    `step()` pushes the module's gradients and buffers, waits for the other workers, and copies the
    new values into the module. Call `close()`, or use `with`, at the end of this worker's data.

    Outside `Sync` a push may be turned away. The module then gets the current values all the same,
    `last_reply.applied` is false, and the tracked objects are committed with the next push instead.

    Args:
        module: Holds the parameters, and names them. If the model exists, its weights are loaded.
        optimizer: torch.optim's SGD, Adam, AdamW, Adagrad, RMSprop or SparseAdam. Its groups are
            shared, and its state is uploaded if the model is new. Do not step it afterwards.
        name: The model's name on the server.
        address: As for `stepwell.connect`.
        overlap: Sends gradients during the backward pass, which saves time on a slow link.
        **options: Those of `stepwell.connect` and `Client.open`, such as `timeout`, `mode`,
            `worker`, `clip`, `schedule`, `wire` and `run_id`.
    """

    # GradScaler leaves out step() after an overflow, which would put this worker a round behind.
    # This makes it call step() regardless, with `grad_scale` and `found_inf` set on the optimizer.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        name: str,
        *,
        address: str | None = None,
        overlap: bool = False,
        **options: Any,
    ) -> None:
        if derived := _DERIVED_OPTIONS.intersection(options):
            raise stepwell.InvalidArgument(
                f"{min(derived)}= cannot be given, as it comes from the module and the optimizer"
            )
        self._mirror = Mirror(module)
        self._translator = Translator(optimizer)
        self._tables = Tables(self._mirror, optimizer, name)
        self._wrapped = weakref.ref(optimizer)
        super().__init__(optimizer.param_groups, optimizer.defaults)
        # One list for both, so that a scheduler made for either steers the server.
        self.param_groups = optimizer.param_groups
        for hooks in (
            f"_optimizer_{kind}_{when}_hooks" for kind in _HOOKS for when in ("pre", "post")
        ):
            getattr(self, hooks).update(getattr(optimizer, hooks))
        self._tracker = Tracker(self.param_groups)
        self._overlap = Overlap(self._mirror) if overlap else None
        #: The answer to the latest step or skip.
        self.last_reply: stepwell.Reply | None = None

        params = self._name_dense(self._trainable())
        groups = self._groups({param: name for name, param in params.items()})
        client = connect(address, options)
        self._scheduled = options.get("schedule") is not None
        state = _state.for_server(params, optimizer.state)
        open_model: Callable[..., stepwell.Model] = client.open
        self._open = functools.partial(open_model, name, **options)
        self._opened_with = self._translator.accepting(self.defaults, state)
        self._model = self._open(
            self._mirror.to_host(params),
            optimizer=self._opened_with,
            groups=groups,
            buffers=self._mirror.initial_buffers(),
            optimizer_state=state,
            aliases=self._mirror.aliases(params),
            tables=self._tables.declared(),
            rows=self._tables.initial_rows(),
        )
        self._translator.clear_options(self._model, self._tables.own_optimizers())
        self._tables.attach(self._model)
        if not self._model.resumed:
            self._tables.load_state(self._model, optimizer.state)
        self._resumed = self._model.resumed
        self._load()

    @property
    def global_step(self) -> int:
        """The number of steps that the model has taken, over all restarts."""
        return self._model.global_step

    @property
    def resumed(self) -> bool:
        """Whether the model was there before this worker opened it."""
        return self._resumed

    def track(self, *, every_step: bool | None = None, **objects: Stateful) -> None:
        """Commits the objects' `state_dict()` and the random number generators with each step.

        If this worker has committed them before, they are restored now, to where they stood at the
        top of the training loop. So call it last, just before the loop.

        Args:
            every_step: Whether the schedulers are stepped after every batch, and not once an epoch.
                By default this is learned from the first steps on.
            **objects: Schedulers, a GradScaler, a data loader, or anything else with state.
        """
        cursor = self._model.cursor if self.last_reply is None else None
        self._tracker.track(objects, every_step, cursor)
        late = self.last_reply is None and not cursor and self.global_step > 0
        if late and self._tracker.has_scheduler:
            warnings.warn(
                f"this worker has committed no state, so its scheduler starts afresh at step "
                f"{self.global_step}; keep workers' names, or run the schedule with schedule=",
                stacklevel=2,
            )

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        weight: float = 1.0,
        scalars: Mapping[str, float] | None = None,
    ) -> Any:
        """Takes part in one round. Returns what `closure` does.

        Args:
            closure: Evaluates the model and its gradients.
            weight: This worker's share of the round's mean, such as its batch size.
            scalars: Numbers to average over the round. They come back in `last_reply`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            found_inf = getattr(self, "found_inf", None)
            overflowed = None if found_inf is None else bool(found_inf)
            if overflowed:
                self._skip(overflowed)
            else:
                self._push(weight, scalars or {}, overflowed)
        except BaseException:
            # GradScaler would leave these behind, and multiply its next scale by this one.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        return loss

    def skip(self) -> None:
        """Sits this round out, and takes its result."""
        self._skip(overflowed=None)

    def pull(self) -> None:
        """Loads the server's values into the module. This settles a step that is in doubt."""
        with self._refreshing():
            self._model.pull()
        for weight in self._tables.sparse.values():
            weight.reload()

    def close(self) -> None:
        """Says that this worker has finished, so that rounds stop waiting for it."""
        with self._leaving():
            self._model.close()

    def state_dict(self) -> dict[str, Any]:
        """Fetches the optimizer's state, in a form that the plain optimizer loads."""
        if self._mirror.behind:  # So that the module's weights belong with this state.
            self._mirror.check_untouched()
            self.pull()
        fetched = self._model.optimizer_state() | self._tables.fetch_state(self._model)
        names = self._mirror.names | self._tables.names
        for group in self.param_groups:
            for param in group["params"]:
                state = fetched.get(names.get(param, ""))
                if converted := _state.for_torch(self._translator.kind, state, param, group):
                    self.state[param] = converted
                    if state and self._translator.sparse_only:  # SparseAdam counts in an int.
                        self.state[param]["step"] = state["step"]
        try:
            return {**super().state_dict(), "stepwell": self._position()}
        finally:
            self.state.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """At step 0, uploads the state. Later, accepts only the state of the current step."""
        if self.global_step > 0:
            if state_dict.get("stepwell") == self._position():
                return
            raise stepwell.InvalidArgument(
                f'model "{self._model.name}" is at step {self.global_step}, and the server holds '
                "its optimizer state; resuming needs no load_state_dict(), and to go back, restore "
                "a checkpoint with client.restore() or `stepwell restore`"
            )
        loaded = _state.load_groups(self, state_dict)
        self._add_new_params()
        state = _state.for_server(self._mirror.params, loaded)
        accepting = self._translator.accepting(self.defaults, state)
        if self._scheduled or (state and accepting != self._opened_with):
            self._open_again(accepting)
        if state:
            self._model.load_optimizer_state(state)
        self._tables.load_state(self._model, loaded)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group's parameters to the model. Every worker does so at the same step."""
        super().add_param_group(param_group)
        if hasattr(self, "_model"):  # The base class's constructor calls this too.
            try:
                self._add_new_params()
            except stepwell.InvalidArgument:
                self.param_groups.pop()
                raise

    def __enter__(self) -> "RemoteOptimizer":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """A clean exit closes the model. After an exception the worker keeps its seat."""
        with self._leaving() if kind is None else contextlib.nullcontext():
            self._model.__exit__(kind, error, traceback)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a RemoteOptimizer holds a seat in a job; save its state_dict() instead")

    def _dense(self) -> Iterator[torch.Tensor]:
        params = (param for group in self.param_groups for param in group["params"])
        return (param for param in params if param not in self._tables.names)

    def _trainable(self) -> list[torch.Tensor]:
        return [param for param in self._dense() if param.requires_grad or param.grad is not None]

    def _name_dense(self, params: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        named = self._mirror.name(params)
        check_dense(self._mirror, named, self._translator.sparse_only)
        return named

    def _groups(self, names: Mapping[torch.Tensor, str]) -> list[dict[str, Any]]:
        """For those parameters, and the tables that have no optimizer of their own."""
        if self._tables.names:
            own = self._tables.own_optimizers()
            names = {**names, **{p: n for p, n in self._tables.names.items() if n not in own}}
        return [
            self._translator.options(group)
            | {"params": [name for param in group["params"] if (name := names.get(param))]}
            for group in self.param_groups
        ]

    def _add_new_params(self) -> None:
        """Uploads the parameters that have joined the optimizer, or been unfrozen."""
        if new := [param for param in self._trainable() if param not in self._mirror.names]:
            self._mirror.check_untouched()
            unsent = self._mirror.changed_buffers()
            named = self._name_dense(new)
            self._model.add(
                self._mirror.to_host(named),
                buffers=self._mirror.initial_buffers(),
                aliases=self._mirror.aliases(named),
            )
            self._mirror.attach(self._model)
            self._mirror.load(keep=unsent)
            if self._scheduled:
                self._open_again(self._opened_with)

    def _open_again(self, optimizer: stepwell.Optimizer) -> None:
        """The only way to tell the server of more slots, or of the rates that a schedule scales."""
        self._mirror.check_untouched()
        unsent = self._mirror.changed_buffers()
        self._model = self._open(
            optimizer=optimizer,
            groups=self._groups(self._mirror.names),
            tables=self._tables.declared(),
        )
        self._opened_with = optimizer
        self._translator.clear_options(self._model, self._tables.own_optimizers())
        self._mirror.attach(self._model)
        self._mirror.load(keep=unsent)
        self._tables.follow(self._model)

    def _unscaled(self, grads: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        scale = getattr(self, "grad_scale", None)
        if scale is None:
            return grads
        inverse = scale.double().reciprocal().item()
        # In place, as GradScaler.unscale_ does; but a 16-bit gradient would underflow that way.
        return {
            name: (grad.detach() if grad.element_size() >= 4 else grad.float()).mul_(inverse)
            for name, grad in grads.items()
        }

    def _push(self, weight: float, scalars: Mapping[str, float], overflowed: bool | None) -> None:
        self._mirror.check_untouched()
        self._add_new_params()
        names = self._mirror.names
        grads = {names[p]: grad for p in self._dense() if (grad := p.grad) is not None}
        rows = self._tables.gradients(getattr(self, "grad_scale", None))
        own_rates = [{"params": [n], "lr": o.lr} for n, o in self._tables.own_optimizers().items()]
        if not grads:
            self._mirror.check_not_replaced()
        if self._overlap:
            self._overlap.begin_step(self._model, {} if overflowed is not None else grads)
        push = functools.partial(
            self._model.step,
            {**self._mirror.to_host(self._unscaled(grads)), **rows},
            groups=self._groups(names) + own_rates,
            buffers=self._mirror.to_host(self._mirror.changed_buffers()),
            weight=weight,
            scalars={name: _number(value) for name, value in scalars.items()},
        )
        self._take_part(push, overflowed)

    def _skip(self, overflowed: bool | None) -> None:
        self._mirror.check_untouched()
        self._take_part(self._model.skip, overflowed)

    def _take_part(self, push: Callable[..., stepwell.Reply], overflowed: bool | None) -> None:
        cursor = self._tracker.cursor(overflowed) if self._tracker.active else None
        try:
            with self._refreshing():
                self.last_reply = push(cursor=cursor)
        finally:
            if self._overlap:
                self._overlap.end_step(self._model, scaled=overflowed is not None)
        # Tells a scheduler of the wrapped optimizer that it is not stepping too early.
        for optimizer in (self, self._wrapped()):
            if optimizer is not None:
                optimizer._opt_called = True  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def _refreshing(self) -> Iterator[None]:
        """Surrounds a call that brings new values, and loads them into the module."""
        try:
            yield
            self._load()
        except BaseException as error:
            if isinstance(error, IN_DOUBT) or not isinstance(error, stepwell.Error):
                self._mirror.fall_behind()
            raise

    @contextlib.contextmanager
    def _leaving(self) -> Iterator[None]:
        """Surrounds giving up the seat, and leaves the module whole."""
        weights = self._tables.sparse.values()
        if not self._mirror.behind:  # Now, while a Sync round still waits for this worker.
            with contextlib.suppress(stepwell.NotFound):
                for weight in weights:
                    weight.complete()
        yield
        if self._mirror.behind:
            self._load()
            for weight in weights:
                weight.complete()
        for weight in weights:
            weight.detach()

    def _load(self) -> None:
        if not self._mirror.is_attached_to_all_of(self._model):
            self._mirror.attach(self._model)
        self._mirror.load()
        self._tables.follow(self._model)

    def _position(self) -> dict[str, Any]:
        return {"model": self._model.name, "step": self.global_step}


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
