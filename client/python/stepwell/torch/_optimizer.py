"""A torch.optim.Optimizer whose steps the server takes."""

import weakref
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import nn

import stepwell
from stepwell.torch._mirror import Mirror
from stepwell.torch._options import Translator
from stepwell.torch._tracking import Stateful, Tracker

_CONNECT_OPTIONS = ("timeout", "connect_timeout")
_HOOKS = ("step", "state_dict", "load_state_dict")


class RemoteOptimizer(torch.optim.Optimizer):
    """Replaces DistributedDataParallel and a local optimizer. For one thread at a time.

    `step()` pushes the module's gradients and buffers, waits for the other workers, and copies the
    new values into the module. Call `close()`, or use `with`, at the end of this worker's data.

    Args:
        module: Holds the parameters, and names them. If the model exists, its weights are loaded.
        optimizer: torch.optim's SGD, Adam, AdamW, Adagrad or RMSprop. Its groups are shared, and
            its state is uploaded if the model is new. Do not step it afterwards.
        name: The model's name on the server.
        address: As for `stepwell.connect`.
        **options: Those of `stepwell.connect` and `Client.open`, such as `timeout`, `mode`,
            `worker`, `clip`, `wire` and `run_id`.
    """

    # GradScaler leaves out step() after an overflow, which would put this worker a round behind.
    # This makes it call step() regardless, with `grad_scale` and `found_inf` set on the optimizer.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        name: str,
        address: str | None = None,
        **options: Any,
    ) -> None:
        self._mirror = Mirror(module)
        self._translator = Translator(optimizer)
        self._wrapped = weakref.ref(optimizer)
        super().__init__(optimizer.param_groups, optimizer.defaults)
        # One list for both, so that a scheduler made for either steers the server.
        self.param_groups = optimizer.param_groups
        for hooks in (
            f"_optimizer_{kind}_{when}_hooks" for kind in _HOOKS for when in ("pre", "post")
        ):
            getattr(self, hooks).update(getattr(optimizer, hooks))
        self._tracker = Tracker(self.param_groups)
        #: The answer to the latest step or skip.
        self.last_reply: stepwell.Reply | None = None

        params = self._mirror.name(self._trainable())
        groups = self._groups({param: name for name, param in params.items()})
        client = stepwell.connect(
            address, **{key: options.pop(key) for key in _CONNECT_OPTIONS if key in options}
        )
        self._model = client.open(
            name,
            self._mirror.to_host(params),
            optimizer=self._translator.kind(**self._translator.options(self.defaults)),
            groups=groups,
            buffers=self._mirror.initial_buffers(),
            optimizer_state=self._state_for_server(params, optimizer.state),
            **options,
        )
        self._load()

    @property
    def global_step(self) -> int:
        """The number of steps that the model has taken, over all restarts."""
        return self._model.global_step

    @property
    def resumed(self) -> bool:
        """Whether the model was there before this worker opened it."""
        return self._model.resumed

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

    def step(  # type: ignore[override]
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
            with torch.enable_grad():  # type: ignore[no-untyped-call]
                loss = closure()
        if getattr(self, "found_inf", 0):
            self._skip(overflowed=True)
            return loss

        self._mirror.check_untouched()
        self._add_new_params()
        names = self._mirror.names
        params = (param for group in self.param_groups for param in group["params"])
        grads = {names[p]: grad for p in params if (grad := p.grad) is not None and p in names}
        self.last_reply = self._model.step(
            self._mirror.to_host(self._unscaled(grads)),
            groups=self._groups(names),
            buffers=self._mirror.to_host(self._mirror.changed_buffers()),
            weight=weight,
            cursor=self._cursor(overflowed=False),
            scalars={name: _number(value) for name, value in (scalars or {}).items()},
        )
        self._after_round()
        return loss

    def skip(self) -> None:
        """Sits this round out, and takes its result."""
        self._skip(overflowed=False)

    def pull(self) -> None:
        """Loads the server's values into the module. After a `Timeout`, this settles the step."""
        self._model.pull()
        self._load()

    def close(self) -> None:
        """Says that this worker has finished, so that rounds stop waiting for it."""
        self._model.close()

    def state_dict(self) -> dict[str, Any]:
        """Fetches the optimizer's state, in a form that the plain optimizer loads."""
        fetched = self._model.optimizer_state()
        for group in self.param_groups:
            for param in group["params"]:
                state = fetched.get(self._mirror.names.get(param, ""))
                if converted := self._translator.state_for_torch(state, param, group):
                    self.state[param] = converted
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
        groups = self.param_groups
        try:
            super().load_state_dict(state_dict)
            for group, loaded in zip(groups, self.param_groups, strict=True):
                group.update(loaded)
            # From the dict itself, as PyTorch has just cast the state to each parameter's dtype.
            ids = (index for group in state_dict["param_groups"] for index in group["params"])
            params = (param for group in groups for param in group["params"])
            state = {p: state_dict["state"].get(i, {}) for p, i in zip(params, ids, strict=True)}
        finally:
            self.param_groups = groups
            self.state.clear()
        self._add_new_params()
        self._model.load_optimizer_state(self._state_for_server(self._mirror.params, state))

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
        self._model.__exit__(kind, error, traceback)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a RemoteOptimizer holds a seat in a job; save its state_dict() instead")

    def _trainable(self) -> list[torch.Tensor]:
        return [p for group in self.param_groups for p in group["params"] if p.requires_grad]

    def _groups(self, names: Mapping[torch.Tensor, str]) -> list[dict[str, Any]]:
        return [
            self._translator.options(group)
            | {"params": [names[param] for param in group["params"] if param in names]}
            for group in self.param_groups
        ]

    def _add_new_params(self) -> None:
        """Uploads the parameters that have joined the optimizer, or been unfrozen."""
        if new := [param for param in self._trainable() if param not in self._mirror.names]:
            self._mirror.check_untouched()
            unsent = self._mirror.changed_buffers()
            self._model.add(
                self._mirror.to_host(self._mirror.name(new)), buffers=self._mirror.initial_buffers()
            )
            self._mirror.attach(self._model)
            self._mirror.load(keep=unsent)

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

    def _skip(self, overflowed: bool) -> None:
        self._mirror.check_untouched()
        self.last_reply = self._model.skip(cursor=self._cursor(overflowed))
        self._after_round()

    def _cursor(self, overflowed: bool) -> bytes | None:
        return self._tracker.cursor(overflowed) if self._tracker.active else None

    def _after_round(self) -> None:
        self._load()
        # Tells a scheduler of the wrapped optimizer that it is not stepping too early.
        for optimizer in (self, self._wrapped()):
            if optimizer is not None:
                optimizer._opt_called = True  # type: ignore[attr-defined]

    def _load(self) -> None:
        if not self._mirror.is_attached_to_all_of(self._model):
            self._mirror.attach(self._model)
        self._mirror.load()

    def _state_for_server(
        self, params: Mapping[str, torch.Tensor], state: Mapping[torch.Tensor, Any]
    ) -> dict[str, dict[str, Any]]:
        convert = self._translator.state_for_server
        return {name: convert(state[param]) for name, param in params.items() if param in state}

    def _position(self) -> dict[str, Any]:
        return {"model": self._model.name, "step": self.global_step}


def _number(value: Any) -> float:
    return float(value.detach() if isinstance(value, torch.Tensor) else value)
