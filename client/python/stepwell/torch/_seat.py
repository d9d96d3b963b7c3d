"""A module's seat in a job: what `RemoteOptimizer` and `DiLoCo` both do with the server."""

import inspect
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch

import stepwell
from stepwell._arrays import F32, SPARSE, wire_dtype
from stepwell._errors import IN_DOUBT
from stepwell._modes import worker_name
from stepwell._opening import open_request, take_seat
from stepwell._upload import Upload
from stepwell.torch import _attach, _layout
from stepwell.torch._checksums import Checksums
from stepwell.torch._mirror import Changes, Mirror
from stepwell.torch._neighbours import Roll
from stepwell.torch._parcel import Parcel, explained, pack
from stepwell.torch._survey import Member
from stepwell.v1 import service_pb2

_log = logging.getLogger("stepwell")
_seats: "Roll[Seat]" = Roll()

_CONNECT_OPTIONS = tuple(inspect.signature(stepwell.connect).parameters)
_DERIVED_OPTIONS = {"params", "buffers", "tables", "rows", "aliases", "optimizer_state"}


class Seat:
    """Opens the model for a module, and makes its pushes. For one thread at a time."""

    model: stepwell.Model  #: `open` sets this and `resumed`.
    resumed: bool

    def __init__(
        self, mirror: Mirror, name: str, narrow: bool, options: dict[str, Any], sparse: bool = False
    ) -> None:
        """`options` are those of `stepwell.connect` and `Client.open`.

        With `sparse`, their wire is ignored, and a parcel may have sparse gradients.
        """
        if derived := _DERIVED_OPTIONS.intersection(options):
            raise stepwell.InvalidArgument(
                f"{min(derived)}= cannot be given, as it comes from the module and the optimizer"
            )
        self.mirror = mirror
        self.name = name
        self._narrow = narrow
        wire = options.pop("wire", "f32")
        self._wire = SPARSE if sparse else wire_dtype(wire)
        self._device = options.pop("device", None)
        self._connect = {key: options.pop(key) for key in _CONNECT_OPTIONS if key in options}
        self.options = options  #: Those of `Client.open`.
        self._in_doubt: Changes | None = None
        self._trained: list[torch.Tensor] = []
        self._tables: list[torch.Tensor] = []
        self._ceded: list[torch.Tensor] = []  # What neighbours follow, as the mirror was last told.
        self._stepped_beside: set[int] = set()  # The ids of what neighbours step, or have stepped.
        self._worker = worker_name(options.get("worker"), options.get("mode"))
        #: A later seat with the same key takes this one's place.
        self.key = (name, self._worker, self._connect["address"])
        self._place = _seats.join(self.key, self)
        self._joined_at = self._place.now()
        self._is_open = False

    @property
    def awaits_peers(self) -> bool:
        """Whether every step is taken together with other workers, as under DDP."""
        mode = self.model.mode
        return isinstance(mode, stepwell.Sync) and mode != stepwell.Sync(1)

    @property
    def is_busy(self) -> bool:
        """Whether a push is in doubt, or the seat has been given up."""
        return self._in_doubt is not None or self.model._closed

    def is_beside(self, other: "Seat") -> bool:
        """Whether they are one worker's seats in two models."""
        return self._worker == other._worker and self.name != other.name

    def train(
        self, params: Iterable[torch.Tensor], tables: Iterable[torch.Tensor] = ()
    ) -> list[Member]:
        """Says what the server steps, densely and as tables. Returns the members of `params`."""
        self._trained, self._tables = list(params), list(tables)
        self._follow()
        if self._is_open:
            self._tell_neighbours()
        members = self._trained_members()
        for member in members:
            _layout.check_trainable(member, self._narrow)
        return members

    def edited_parameters(self) -> set[str]:
        """The names of the parameters that the script has changed since they were last synced."""
        return self.mirror.edited() & {m.name for m in self.mirror.members if m.is_parameter}

    def strays(self) -> list[Member]:
        """The trainable parameters that no wrapped optimizer has."""
        params = (m for m in self.mirror.members if m.is_parameter and m.value.requires_grad)
        return [member for member in params if not self.mirror.is_trained(member)]

    def open(
        self,
        state: Mapping[str, Any] | None = None,
        rows: Any = None,
        mirrored: Mapping[str, Member] | None = None,
        **given: Any,
    ) -> None:
        """Creates or resumes the model, and gives the module its values.

        Args:
            state: The optimizer's state, for a new model.
            rows: The initial rows of a new model's tables.
            mirrored: The members that are whole copies of tables, by name.
            **given: `optimizer`, `groups` and `tables`, as for `Client.open`.
        """
        mirror, params = self.mirror, self._trained_members()
        request = open_request(self.name, **self.options, **given)
        buffers = [member for member in mirror.members if _layout.suits_a_buffer(member)]
        listed = {*params, *buffers}
        others = [mirror.attached.describe(m, m.value) for m in mirror.members if m not in listed]
        # Never sent inline, or every snapshot would repeat them.
        frozen = [each for each in others if each.spec.parameter]
        attachments = _attach.inline_small((each for each in others if not each.spec.parameter), ())
        upload = _layout.upload(
            params,
            buffers,
            state,
            mirrored or {},
            device=self._device,
            tables=given.get("tables"),
            rows=rows,
            attachments=attachments + frozen,
        )
        self._connection = stepwell.connect(**self._connect)._connection
        self._extras = service_pb2.Encoding(attachments=True, touched=bool(mirrored))
        self._sit(request, upload)
        self.resumed, self._is_open = self.model.resumed, True
        self._check_none_is_missing(maybe_renamed=True)
        self._tell_neighbours()
        self.model._announce()

    def leave(self) -> None:
        """Hands what this seat has followed back to its neighbours."""
        neighbours = self._sharing_neighbours()
        self._is_open = False
        self._place.leave()
        for other in neighbours:
            other._follow()

    def reload(self) -> None:
        """Gives the module the model's latest values, and drops the script's changes."""
        self.settle(keep_edits=False)
        self.mirror.reload(self.model)

    def load_unfollowed(self) -> None:
        """Gives the model's values to members that have joined the module since it was wrapped."""
        mirror = self.mirror
        if any(not mirror.is_followed(member) for member in mirror.entries):
            with mirror.keeping_changes():
                mirror.reload(self.model)

    def open_again(self, **given: Any) -> None:
        """Opens the model with new options, keeping the script's changes.

        This is the only way to tell the server of more slots, or of the rates that a schedule
        scales.
        """
        with self.mirror.keeping_changes():
            self._sit(open_request(self.name, **self.options, **given), Upload(None, None, None))

    def add(self, params: Sequence[Member]) -> None:
        """Gives the model new parameters, and the running statistics that have come with them."""
        mirror = self.mirror
        self._check_none_is_missing(maybe_renamed=False)
        statistics = [
            member
            for member in mirror.members
            if member.is_statistic
            and _layout.suits_a_buffer(member)
            and member not in mirror.entries
        ]
        own = Checksums([member.value for member in params])
        before = own.read()
        with mirror.keeping_changes(but_for=[*params, *statistics]):
            wait = self.model._begin()
            self.model._upload(
                _layout.upload(params, statistics, None, {}, device=self._device), wait
            )
            self.model._pull(wait)
            mirror.absorb(self.model)
        if self.awaits_peers and self._wire == F32:
            for member, old, new in zip(params, before, own.read(), strict=True):
                if old != new and member.value.dtype != torch.float64:
                    raise stepwell.InvalidArgument(
                        f"another worker added parameter {member.name!r} with other values, so "
                        "the result would depend on who came first; seed new layers alike"
                    )

    def add_tables(self, tables: Mapping[str, stepwell.Table]) -> None:
        """Gives the model new tables, right after `open`."""
        self.model.add(tables=tables)
        self.mirror.absorb(self.model)
        # A warning, so that it shows by default: the script may expect it to have rows.
        _log.warning("added to %s, with no rows: %s", self.name, ", ".join(tables))

    def pack(
        self,
        weight: float | None = None,
        scalars: Mapping[str, float] | None = None,
        local: Collection[int] = (),
        whole: bool = False,
    ) -> Parcel:
        """A push with all that the script has changed, as of the mirror's last refresh.

        Args:
            weight: As for `Model.step`.
            scalars: As for `Model.step`.
            local: The ids of parameters whose changes are not to be sent as values.
            whole: Also sends what neighbours follow, so that the model has all of the module.
        """
        if whole and self._ceded:
            self._ceded = []
            self.mirror.follow(self._trained, self._tables)
        request = self.model._new_request(None, weight, scalars)
        parcel = pack(self.mirror, self.model, request, local)
        if self.model.mode != stepwell.Sync(1):
            self._check_none_is_stepped_locally(parcel.params)
        return parcel

    def push(self, parcel: Parcel) -> stepwell.Reply:
        """Pushes `parcel`, and waits for the outcome. The caller has the mirror absorb it."""
        model = self.model
        try:
            return model._submit(
                parcel.request,
                model._begin(),
                parcel.grads,
                parcel.buffers,
                parcel.values,
                parcel.attachments,
            )
        except stepwell.InvalidArgument as error:
            raise explained(error, parcel) from None

    def push_and_absorb(self, parcel: Parcel) -> stepwell.Reply:
        """Pushes `parcel`, and completes the update.

        `settle` finishes one that is left in doubt.
        """
        try:
            reply = self.push(parcel)
        except BaseException as error:
            if isinstance(error, IN_DOUBT) or not isinstance(error, stepwell.Error):
                self._in_doubt = parcel.changes
            raise
        self._in_doubt = parcel.changes  # Absorbing may have to call the server too.
        self.mirror.absorb(self.model, parcel.changes)
        self._in_doubt = None
        return reply

    def has_counted(self, parcel: Parcel, reply: stepwell.Reply) -> bool:
        """False if the push was turned away, or may have been."""
        harmless = parcel.request.push.skip and not parcel.changes
        return reply.applied or harmless or isinstance(self.model.mode, stepwell.Sync)

    def settle(self, keep_edits: bool = True) -> bool:
        """Completes a push in doubt, and loads the result. Returns whether there was one."""
        if (sent := self._in_doubt) is None:
            return False
        now = self.mirror.changes()
        before = dict(zip((member.name for member in sent.live), sent.checksums, strict=True))
        checksums = dict(zip(now.live, now.checksums, strict=True))
        for member in now.members if keep_edits else ():
            if member.is_parameter and checksums[member] != before.get(member.name):
                raise stepwell.InvalidArgument(
                    f"parameter {member.name!r} was changed while a step was in doubt, and that "
                    "step would overwrite it; call pull() to settle the step, and then change it"
                )
        try:
            pushed = self.model._settle() is not None
        except stepwell.Error as error:
            if not isinstance(error, IN_DOUBT):
                self._in_doubt = None
            raise
        self.mirror.absorb(self.model, sent if pushed else None)
        self._in_doubt = None
        return True

    def _trained_members(self) -> list[Member]:
        return [member for member in self.mirror.members if self.mirror.is_trained(member)]

    def _stepped_ids(self) -> set[int]:
        return set(map(id, (*self._trained, *self._tables)))

    def _sharing_neighbours(self) -> list["Seat"]:
        """The open seats of optimizers that step other parameters of this module."""
        others = [
            other for other in self._place.others() if other._is_open and self.is_beside(other)
        ]
        own = {id(member.value) for member in self.mirror.survey.live} if others else set()
        return [
            other
            for other in others
            if self._stepped_ids().isdisjoint(other._stepped_ids())
            and any(id(member.value) in own for member in other.mirror.survey.live)
        ]

    def _follow(self) -> None:
        """A tensor is followed by the optimizer that steps it, or else by the first wrapped."""
        own, self._ceded = self._stepped_ids(), []
        for other in self._sharing_neighbours():
            self._ceded += [*other._trained, *other._tables]
            self._stepped_beside |= other._stepped_ids()
            if other._joined_at < self._joined_at:
                other.mirror.refresh()
                self._ceded += [m.value for m in other.mirror.survey.live if id(m.value) not in own]
        self.mirror.follow(self._trained, [*self._tables, *self._ceded])

    def _tell_neighbours(self) -> None:
        for other in self._sharing_neighbours():
            other._follow()

    def _check_none_is_stepped_locally(self, edited: Sequence[Member]) -> None:
        mirror = self.mirror
        strays = [m for m in edited if m.value.requires_grad and not mirror.is_trained(m)]
        for member in filter(mirror.is_followed, strays):
            if id(member.value) not in self._stepped_beside:
                raise stepwell.InvalidArgument(
                    f"parameter {member.name!r} is trained on this worker alone, so the workers "
                    "would drift apart; give it to a wrapped optimizer, or if it is only ever "
                    "set, make it requires_grad_(False)"
                )

    def _check_none_is_missing(self, maybe_renamed: bool) -> None:
        """Raises if the model lacks a trained parameter, and is not merely to be given it.

        With `maybe_renamed`, the script may yet give it the name that it had when it stopped.
        """
        mirror = self.mirror
        taken = {entry.index for entry in mirror.entries.values()}
        spare = [e for e in mirror.replica.by_name.values() if e.is_param and e.index not in taken]
        stored = mirror.replica.attachments
        for member in self._trained_members():
            if member in mirror.entries or (
                member.name in stored and not stored[member.name].removed
            ):
                continue
            renamed = [
                e.spec.name
                for e in spare
                if _layout.matches(member.value, e) and _is_renaming(member.name, e.spec.name)
            ]
            if renamed and not maybe_renamed:
                raise stepwell.InvalidArgument(
                    f"the model has {renamed[0]!r} where the module has {member.name!r}; prune or "
                    "reparametrize the module as the run that is being resumed did, before the loop"
                )
            if not renamed and maybe_renamed:
                raise stepwell.InvalidArgument(
                    f"the model has no parameter {member.name!r}; wrap the optimizer without it "
                    "and then call add_param_group, or use a new model name"
                )

    def _sit(self, request: service_pb2.OpenRequest, upload: Upload) -> None:
        request.lenient = True
        wait = self._connection.start_wait()
        seat = take_seat(self._connection, request, upload, wait)
        self.model = stepwell.Model(
            self._connection,
            seat,
            self._wire,
            self._device,
            wait,
            self.mirror.replica,
            self._extras,
        )
        # A worker that resumes needs some extra state, in case it has committed none of its own.
        self.mirror.keeps_extra_state = self.awaits_peers and (self._is_open or not seat.resumed)
        self.mirror.absorb(self.model)
        self.mirror.keeps_extra_state = self.awaits_peers


def _is_renaming(a: str, b: str) -> bool:
    """As between one layer's "weight" and "weight_orig" or "parametrizations.weight.original"."""
    shorter, longer = sorted((a, b), key=len)
    layer, dot, attribute = shorter.rpartition(".")
    return longer.startswith(layer + dot) and attribute in longer.removeprefix(layer + dot)
