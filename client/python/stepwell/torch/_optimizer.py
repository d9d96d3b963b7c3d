"""A torch.optim.Optimizer whose steps the server takes."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn

import stepwell
from stepwell._arguments import named_items, number
from stepwell._results import to_reply
from stepwell.torch import _state
from stepwell.torch._gradients import EditWatch, Gradients
from stepwell.torch._groups import Groups
from stepwell.torch._hooks import uncompiled, weakly
from stepwell.torch._host import gradient_arrays
from stepwell.torch._mirror import Mirror
from stepwell.torch._overlap import Overlap
from stepwell.torch._parcel import Parcel
from stepwell.torch._reading import line_of
from stepwell.torch._resume import Resume
from stepwell.torch._seat import Seat
from stepwell.torch._tables import Tables
from stepwell.torch._wrapped import Wrapped
from stepwell.torch._wrapper import Wrapper


class RemoteOptimizer(Wrapper):
    """Replaces DistributedDataParallel and a local optimizer. For one thread at a time.

    `step()` pushes the module's gradients and whatever else the script has changed in it, waits for
    the other workers, and writes the new values into the module. Call `close()`, or use `with`, at
    the end of this worker's data.

    Outside `Sync` a push may be turned away. The module then gets the current values all the same,
    `last_reply.applied` is false, and the tracked objects are committed with the next push instead.

    Args:
        module: Its `state_dict()` is the model. It gets the first worker's values or, if the model
            exists, the model's.
        optimizer: Any of torch.optim's but LBFGS, or Transformers' Adafactor. Its groups are
            shared, and its state is uploaded if the model is new. Do not step it afterwards. With
            a list of optimizers, each has parameters of its own, and all step atomically.
        name: The model's name on the server.
        address: As for `stepwell.connect`.
        frozen: "store" keeps frozen parameters on the server's disk. "check" only makes sure that
            every worker has the same ones.
        narrow: Lets float64 parameters be rounded to float32.
        check_gradients: Refuses a round in which workers have clipped or otherwise changed their
            own gradients, if that is not the same as changing the mean.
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
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        name: str,
        *,
        address: str | None = None,
        frozen: Literal["store", "check"] = "store",
        narrow: bool = False,
        check_gradients: bool = True,
        overlap: bool = False,
        **options: Any,
    ) -> None:
        if "groups" in options:
            raise stepwell.InvalidArgument("groups= cannot be given, as they are the optimizer's")
        seat = self._seat = Seat(
            Mirror(module, frozen), name, narrow, {"address": address, **options}
        )
        optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        wrapped = self._wrapped = Wrapped(optimizers)
        self._tables = Tables(seat, wrapped)
        self._gradients = Gradients(self._tables)
        self._overlap = Overlap() if overlap else None
        super().__init__(wrapped.groups, wrapped.defaults)
        self.param_groups = wrapped.groups
        self.state = _state.RemoteState(_slot_namer(wrapped))
        wrapped.share_hooks(self)

        # For a push in doubt: the model's step before it, and a digest of its gradients.
        self._doubt: tuple[int, str] | None = None
        self._loop_top: object = None
        self._has_stepped_since_top = False
        self._groups = Groups(wrapped, seat, self._tables, self._gradients)
        self._resume = Resume(seat, self, self._gradients)
        if any(isinstance(part, nn.parallel.DistributedDataParallel) for part in module.modules()):
            self._resume.state.note_ddp(stacklevel=3)
        elif check_gradients and seat.awaits_peers:
            self._gradients.watch = EditWatch()
            self._tables.report_gradients_to(weakly(self._gradients.watch.note_ready))
        self._groups.refresh()
        for each in optimizers:
            each.register_step_pre_hook(weakly(self._refuse_local_step))

    @property
    def global_step(self) -> int:
        """The number of steps that the model has taken, over all restarts.

        If the worker stopped without `close()`, it is one less until the first `step()`. A loop
        that goes by it then repeats its last iteration, in order to run the code after `step()`.
        """
        resume, reader = self._resume, sys._getframe(1)
        resume.prologue.note_position_read(reader)
        if resume.every_step:
            self._note_read(line_of(reader))
        return max(self._seat.model.global_step - resume.steps_to_repeat(), 0)

    @uncompiled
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
            weight: This worker's share of the round's mean, such as its batch size. 0 skips.
            scalars: Numbers to average over the round. They come back in `last_reply`.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            self._take_part(number("weight", weight), scalars)
        except BaseException:
            # GradScaler would leave these behind, and multiply its next scale by this one.
            vars(self).pop("grad_scale", None)
            vars(self).pop("found_inf", None)
            raise
        return loss

    @uncompiled
    def skip(self) -> None:
        """Sits this round out, and takes its result."""
        self._take_part(0, None)

    def pull(self) -> None:
        """Gives the module the server's values, in place of any changes that are yet to be pushed.

        This settles a step that is in doubt.
        """
        self._seat.reload()
        self._doubt = None
        self._tables.follow(wholly=True)

    def close(self) -> None:
        """Commits what has changed since the last step, and says that this worker has finished."""
        if self._seat.model._closed:
            return
        self._settle()
        self._tables.check_untouched(wholly=True)
        self._resume.commit_between_steps()
        self._leave()
        if self._gradients.watch:
            self._gradients.watch.stop()

    def state_dict(self) -> dict[str, Any]:
        """Fetches the optimizer's state, in a form that the plain optimizer loads.

        With several optimizers it has all their groups. `state_dicts` has a dict for each.
        """
        self._settle()  # So that the module's weights belong with this state.
        self._groups.refresh()
        fetched = self._fetch_state()
        names = {p: name for name, p in self._gradients.params.items()} | self._tables.names
        state = {}
        for group, translator in self._wrapped:
            kind, options = translator.kind, translator.options(group)
            # A checkpoint is read into such a state, and Adagrad fails on a parameter with none.
            wants_blanks = kind is stepwell.Adagrad or self._seat.model.global_step == 0
            for param in group["params"]:
                held = fetched.get(names.get(param, ""))
                if held is None and wants_blanks:
                    held = _state.blank(kind, options, param)
                if held is not None:
                    state[param] = translator.to_plain(held, param)
        remote, self.state = self.state, state  # type: ignore[assignment]
        try:
            return {**super().state_dict(), "stepwell": self._position()}
        finally:
            self.state = remote

    def state_dicts(self) -> list[dict[str, Any]]:
        """Fetches the state of each wrapped optimizer, in a form that it loads."""
        return self._wrapped.split(self.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any] | Sequence[dict[str, Any]]) -> None:
        """Loads the groups' options and, at step 0, uploads the state.

        After step 0 it raises unless the state is the model's own. It also takes a list with the
        state_dict of each wrapped optimizer.
        """
        self._settle()
        if isinstance(state_dict, Sequence):
            state_dict = self._wrapped.join(state_dict)
        groups, loaded = _state.load_groups(self, state_dict)
        model = self._seat.model
        if model.global_step > 0:
            self._check_is_current(state_dict.get("stepwell"), loaded)
        for (group, translator), options in zip(self._wrapped, groups, strict=True):
            group.update(options | translator.fixed, params=group["params"])
        if model.global_step == 0:
            self._groups.load_state(loaded)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds the group's parameters to the model. Every worker does so at the same step.

        With several optimizers, the group says which is to step it: `"optimizer": adamw`.
        """
        is_wrapped = hasattr(self, "_resume")  # The base class's constructor calls this too.
        if is_wrapped and self._wrapped.is_several:
            self._wrapped.add_group(param_group)
        else:
            super().add_param_group(param_group)
        if is_wrapped:
            try:
                self._settle()
                self._groups.add_new_parameters(load=True)
            except stepwell.InvalidArgument:
                self._wrapped.drop_last_group()
                raise

    def _refuse_local_step(self, stepped: torch.optim.Optimizer, *_: Any) -> None:
        if stepped in self._wrapped.alive() and not self._seat.model._closed:
            raise stepwell.InvalidArgument(
                "this optimizer has been wrapped, so its step would be taken twice; call step() on "
                "the RemoteOptimizer instead"
            )

    def _take_part(self, weight: float, scalars: Mapping[str, float] | None) -> None:
        found_inf = getattr(self, "found_inf", None)
        # Tells a scheduler of any of them that it is not stepping too early.
        for optimizer in (self, *self._wrapped.alive()):
            optimizer._opt_called = True  # type: ignore[attr-defined]
        self._settle()
        if self._repeats_step_in_doubt():
            return
        if self._resume.is_starting:
            self._groups.refresh()
        if self._resume.repeats(self, scaled=found_inf is not None):
            self.last_reply = to_reply(self._seat.model._seat.outcome)
            if self._gradients.watch:
                self._gradients.watch.forget()
        else:
            try:
                self._push(weight, scalars, None if found_inf is None else bool(found_inf))
            finally:
                if self._overlap:
                    self._overlap.end_step(
                        self._seat.model, self._gradients.params, found_inf is not None
                    )
        self._has_stepped_since_top = True

    def _repeats_step_in_doubt(self) -> bool:
        """Whether this step repeats one that was in doubt, and has since been taken.

        Raises if that step has been taken and this one has other gradients.
        """
        doubt, self._doubt = self._doubt, None
        model = self._seat.model
        if doubt is None or doubt[0] == model.global_step:
            return False
        self.last_reply = model._outcome
        if doubt[1] != self._gradients.digest():
            raise stepwell.InvalidArgument(
                f"an earlier step was in doubt, and has been settled as step {model.global_step}; "
                "this one has other gradients, and was not taken, so go on from global_step"
            )
        return True

    def _push(
        self, weight: float, scalars: Mapping[str, float] | None, overflowed: bool | None
    ) -> None:
        """Makes the step's push. `overflowed` is None unless a GradScaler has checked."""
        self._groups.add_new_parameters()
        self._tables.check_untouched()
        seat, grads = self._seat, self._gradients.dense()
        skips = weight == 0 or bool(overflowed)
        numbers = (
            None if weight == 0 else {n: _detached(v) for n, v in named_items("scalars", scalars)}
        )
        parcel = seat.pack(weight or None, numbers)
        push = parcel.request.push
        if skips:
            push.skip, push.veto = True, bool(overflowed)
            parcel.drop_spoiled_statistics()
            if self._overlap:
                self._overlap.begin_step(seat.model, {})
        else:
            push.hyperparameters.CopyFrom(self._groups.hyperparameters())
            self._add_gradients(parcel, grads, overflowed is not None)
        commit = self._resume.add_record(parcel, in_step=True, overflowed=bool(overflowed))
        step = seat.model.global_step
        try:
            reply = self.last_reply = seat.push_and_absorb(parcel)
        except BaseException:
            self._doubt = (step, self._gradients.digest()) if seat.is_busy else None
            raise
        if seat.has_counted(parcel, reply):
            self._resume.committed(commit, reply.global_step)
        if reply.vetoed:
            self._resume.state.report_overflow(True)
        if self._resume.has_neighbours():
            self._gradients.note_pushed(grads)
        self._tables.follow()

    def _add_gradients(self, parcel: Parcel, grads: dict[str, torch.Tensor], scaled: bool) -> None:
        pending = getattr(self, "grad_scale", None)
        scale = 1.0 if pending is None else float(pending)
        if (watch := self._gradients.watch) and not self._resume.state.is_in_ddp:
            replica, scaler = self._seat.mirror.replica, self._resume.state.scaler()
            tensors = {replica.by_name[name].index: p for name, p in self._gradients.params.items()}
            tensors |= {replica.table(name).index: p for p, name in self._tables.names.items()}
            unscaled = scaler.get_scale() if scaler and scaled and pending is None else 1
            edits = watch.edits(tensors, 1 / unscaled, scale)
            parcel.request.push.gradient_edits.CopyFrom(edits)
        ahead = (
            self._overlap.begin_step(self._seat.model, {} if scaled else grads)
            if self._overlap
            else {}
        )
        if ahead:
            grads = {name: grad for name, grad in grads.items() if name not in ahead}
        if pending is not None and grads:
            # In place, as GradScaler.unscale_ does; but a 16-bit gradient would underflow that way.
            grads = {
                n: g.detach() if g.element_size() >= 4 else g.float() for n, g in grads.items()
            }
            torch._foreach_mul_(list(grads.values()), 1 / scale)
        parcel.grads = {**ahead, **gradient_arrays(grads), **self._tables.gradients(scale)}

    def _settle(self) -> None:
        if self._seat.settle():
            self._tables.follow()

    @uncompiled
    def _note_read(self, place: object) -> None:
        """With `every_step=True`, commits when the loop comes back to its condition.

        Then there is nothing to repeat, as long as that iteration has left the module alone.
        """
        resume = self._resume
        if self._loop_top is None and resume.is_starting:
            self._loop_top = place if resume.prologue.is_where_tracked() else ()
        elif place == self._loop_top and self._has_stepped_since_top:
            self._has_stepped_since_top = False
            if not (resume.has_neighbours() or self._seat.is_busy or self._seat.mirror.changes()):
                resume.commit_between_steps()

    def _fetch_state(self) -> _state.State:
        return self._seat.model.optimizer_state() | self._tables.fetch_state()

    def _position(self) -> dict[str, Any]:
        model = self._seat.model
        return {"model": model.name, "step": model.global_step, "session": model._seat.session.id}

    def _check_is_current(self, position: Any, loaded: Mapping[torch.Tensor, Any]) -> None:
        """Raises unless `loaded` is the model's state, going by `position` if there is one."""
        own = self._position()
        if isinstance(position, dict):
            current = all(position.get(key) == own[key] for key in ("model", "step"))
        else:
            self._groups.refresh()
            state = self._wrapped.state_for_server(self._gradients.params, loaded)
            current = _state.same(
                state | self._tables.state_for_server(loaded), self._fetch_state()
            )
        if not current:
            self._resume.check_trainer()
            raise stepwell.InvalidArgument(
                f'model "{own["model"]}" is at step {own["step"]}, and the server holds its '
                "optimizer state; resuming needs no load_state_dict(), and to go back, restore a "
                "checkpoint with client.restore() or `stepwell restore`"
            )
        if position != own:  # Accelerate loads what it has just saved.
            self._resume.prologue.may_repeat = False


def _slot_namer(wrapped: Wrapped) -> Callable[[torch.Tensor], list[str]]:
    def names(param: torch.Tensor) -> list[str]:
        for group, translator in wrapped:
            if any(each is param for each in group["params"]):
                return _state.names_of(translator.kind, translator.options(group), param)
        return []

    return names


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value
