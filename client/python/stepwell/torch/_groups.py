"""An optimizer's parameter groups, as the server is told of them."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch

import stepwell
from stepwell._optimizers import hyperparameters, optimizer_message
from stepwell.torch import _state
from stepwell.torch._gradients import Gradients
from stepwell.torch._seat import Seat
from stepwell.torch._survey import Member
from stepwell.torch._tables import Tables, table_modules
from stepwell.torch._wrapped import Wrapped
from stepwell.v1 import optimizer_pb2

_requires_grad = operator.attrgetter("requires_grad")


class Groups:
    """Follows which parameters the groups train, and with what options."""

    def __init__(self, wrapped: Wrapped, seat: Seat, tables: Tables, gradients: Gradients) -> None:
        """Opens the model. A new one gets the state of the `wrapped` optimizers."""
        self._wrapped, self._groups, self._seat = wrapped, wrapped.groups, seat
        self._tables, self._gradients = tables, gradients
        self._listed: tuple[object, list[int], list[bool]] = (None, [], [])
        # The ids of parameters that have been taken out of the module.
        self._dropped: set[int] = set()
        self._step_options: tuple[object, optimizer_pb2.Hyperparameters] | None = None

        params = {member.name: member.value for member in self._find_trainable()}
        plain_state = wrapped.plain_state()
        state = wrapped.state_for_server(params, plain_state)
        self._opened_with = self._accepting(state)
        seat.open(
            optimizer=self._opened_with,
            groups=self._described(params, state),
            tables=tables.declared(),
            state=state,
            rows=tables.initial_rows(),
            mirrored=tables.mirrored,
        )
        # The options that the model has, including any that the script left out.
        self._opened = seat.model._seat.hyperparameters
        self._is_scheduled = self._opened.HasField("schedule")
        if tables.attach() and self._is_scheduled:
            self._open_again(self._opened_with)
        if not seat.resumed:
            tables.load_state(plain_state)

    def refresh(self) -> list[Member]:
        """Catches up with the module and the groups. Returns the members that the model lacks."""
        mirror = self._seat.mirror
        mirror.refresh()
        self._wrapped.check_groups_are_shared()
        params = list(itertools.chain.from_iterable(group["params"] for group in self._groups))
        ids, trainable = list(map(id, params)), list(map(_requires_grad, params))
        if not all(trainable):
            trainable = [
                p.requires_grad or p in self._tables.names or p.grad is not None for p in params
            ]
        if self._listed[0] is mirror.members and self._listed[1:] == (ids, trainable):
            return []
        members = self._find_trainable()
        entries = mirror.entries
        self._gradients.params = {entries[m].spec.name: m.value for m in members if m in entries}
        self._step_options = None
        if watch := self._gradients.watch:
            watch.cover([m.value for m in (*members, *self._tables.mirrored.values())])
        new = [member for member in members if member not in entries]
        self._listed = (None, [], []) if new else (mirror.members, ids, trainable)
        return new

    def add_new_parameters(self, load: bool = False) -> None:
        """Uploads the parameters that have joined the optimizer, or been unfrozen.

        With `load`, one that the model has already gets the model's values.
        """
        new = self.refresh()
        if load:
            self._seat.load_unfollowed()
        if new:
            self._seat.add(new)
            self._tables.follow()
            self.refresh()
        if self._is_scheduled and (new or load):
            self._open_again(self._opened_with)

    def load_state(self, loaded: Mapping[torch.Tensor, Any]) -> None:
        """Uploads a plain optimizer's state, which the server takes only at step 0."""
        self.add_new_parameters()
        state = self._wrapped.state_for_server(self._gradients.params, loaded)
        accepting = self._accepting(state)
        may_be_refused = self._wrapped.is_several or accepting != self._opened_with
        if self._is_scheduled or (state and may_be_refused):
            self._open_again(accepting, state)
        if state:
            self._seat.model.load_optimizer_state(state)
        self._tables.load_state(loaded)

    def hyperparameters(self) -> optimizer_pb2.Hyperparameters:
        """The complete options for this step.

        They do not rely on those that the model was last opened with, since a worker that restarts
        may change those in the middle of a round.
        """
        own = self._tables.own_optimizers()
        key = [translator.options(group) for group, translator in self._wrapped], own
        if self._step_options is None or self._step_options[0] != key:
            self._tables.check_still_lazy()
            kind = self._wrapped.first.kind
            if len(key[0]) == 1 and not self._tables.names and not self._is_scheduled:
                message = hyperparameters(kind(**key[0][0]), None, None)
            else:
                # Under a schedule, every rate in a push must be the model's.
                base = kind(lr=self._opened_with.lr) if self._is_scheduled else kind()
                message = hyperparameters(base, self._described(self._gradients.params), None)
                for name, optimizer in own.items():
                    message.groups.add(params=[name], optimizer=optimizer_message(optimizer))
            if self._opened.HasField("clip"):
                message.clip.CopyFrom(self._opened.clip)
            self._step_options = key, message
        return self._step_options[1]

    def _find_trainable(self) -> list[Member]:
        """Tells the seat which tensors the server is to step, and returns their members."""
        params = [p for group in self._groups for p in group["params"]]
        dense = [param for param in params if param not in self._tables.names]
        stepped = {id(p) for p in self._gradients.params.values()}
        trained = [p for p in dense if p.requires_grad or p.grad is not None or id(p) in stepped]
        members = self._seat.train(trained, tables=self._tables.names)
        if strangers := set(map(id, trained)) - {id(member.value) for member in members}:
            self._check_strangers([p for p in trained if id(p) in strangers])
        translators = self._wrapped.translators()
        for member in members:
            translators[member.value].check_steps(member.name, member.value)
        return members

    def _check_strangers(self, params: list[torch.Tensor]) -> None:
        """Raises unless `params`, which are not in the module, were in it once and were removed."""
        survey = self._seat.mirror.survey
        tables = {id(module.weight): name for name, module in table_modules(survey).items()}
        former = {param: name for name, param in self._gradients.params.items()}
        present = {name for member in survey.members for name in member.names}
        for param in params:
            if id(param) in tables:
                raise stepwell.InvalidArgument(
                    f"{tables[id(param)]!r} is a table, which must be in the optimizer when that "
                    "is wrapped"
                )
            if former.get(param) in present:
                raise stepwell.InvalidArgument(
                    f"parameter {former[param]!r} was replaced in the module, as load_state_dict("
                    "assign=True) does; load weights before making the optimizer"
                )
            if param in former:
                self._dropped.add(id(param))
            elif id(param) not in self._dropped:
                raise stepwell.InvalidArgument(
                    f"the optimizer has a parameter of shape {tuple(param.shape)} that is not in "
                    "the module; pass a module that holds them all, such as a torch.nn.ModuleDict"
                )

    def _accepting(self, state: _state.State) -> stepwell.Optimizer:
        """The optimizer to open the model with, so that the server accepts the slots in `state`."""
        first = self._wrapped.first
        return first.optimizer(first.defaults, {slot for slots in state.values() for slot in slots})

    def _described(
        self, params: Mapping[str, torch.Tensor], state: _state.State | None = None
    ) -> list[dict[str, Any]]:
        """The groups for `params`, and for the tables that have no optimizer of their own.

        The groups of every optimizer but the first accept their part of `state`.
        """
        own = self._tables.own_optimizers()
        names = {param: name for name, param in params.items()}
        names |= {param: name for param, name in self._tables.names.items() if name not in own}
        described = []
        for group, translator in self._wrapped:
            listed = [name for param in group["params"] if (name := names.get(param))]
            held = state if state and translator is not self._wrapped.first else {}
            slots = {slot for name in listed for slot in held.get(name, ())}
            described.append({"params": listed, "optimizer": translator.optimizer(group, slots)})
        return described

    def _open_again(self, optimizer: stepwell.Optimizer, state: _state.State | None = None) -> None:
        groups = self._described(self._gradients.params, state)
        self._seat.open_again(optimizer=optimizer, groups=groups, tables=self._tables.declared())
        self._opened_with, self._step_options = optimizer, None
        self._tables.follow()
