"""A module as a read-only copy of a model."""

from collections.abc import Callable

import torch
from torch import nn

import stepwell
from stepwell._connection import Connection
from stepwell._reader import View
from stepwell.torch._mirror import Mirror
from stepwell.torch._row_source import RowSource
from stepwell.torch._survey import Member, place_of
from stepwell.torch._tables import table_modules
from stepwell.v1 import service_pb2, tensor_pb2


class ServedCopy:
    """For one thread at a time. The arguments are explained at `attach`."""

    def __init__(
        self,
        module: nn.Module,
        connection: Connection,
        subject: service_pb2.PullRequest,
        strict: bool,
    ) -> None:
        """Loads the module, or raises if it does not match the model."""
        self._mirror = Mirror(module, "store")
        self._mirror.follow((), ())
        self._mirror.replica.stages = True
        self._subject, self._strict = subject, strict
        self.view = View(connection, subject, self._mirror.replica)
        self._source = RowSource(self.view)
        self._tables = table_modules(self._mirror.survey)
        for name, table in self._tables.items():
            if table._source is not None and (trainer := table._source.trainer()):
                raise stepwell.InvalidArgument(
                    f'{name!r} is being trained in model "{trainer}"; attach another copy of the '
                    "module"
                )
        self._followed: set[str] | None = None  # Names that the model must go on having.
        # The module's members and the model's entries, as they were when they last matched.
        self._checked: tuple[object, object] = (None, None)
        self._sparse: dict[Member, str] = {}  # Whole copies of tables, and the names of those.
        self._scanned: dict[str, int] = {}  # The step that each of those shows.
        self._loaded = service_pb2.Version()  # As of the last pull that went through.
        self.pull(lambda: None)
        subject.wait = False  # From here on, a model that is missing has been deleted.
        for name, table in self._tables.items():
            if name in self._mirror.replica.tables:
                table._source, table._name = self._source, name

    def pull(self, before_writing: Callable[[], None]) -> None:
        """Brings the module to the latest step. If that raises, call it again before any use."""
        mirror, view, replica = self._mirror, self.view, self._mirror.replica

        def before_storing() -> None:
            self._check()
            before_writing()

        mirror.refresh()
        replica.before_storing = before_storing
        try:
            view._pull_into(replica, self._subject, view._connection.start_wait())
        finally:
            replica.before_storing = None
        if replica.header.version != self._loaded:
            before_storing()
            mirror.absorb(view)
            for member, table in self._sparse.items():
                self._copy_rows(table, member.value)
            self._source.follow(view)
            self._loaded = replica.header.version

    def _check(self) -> None:
        """Raises unless the model has all that the module is to get from it."""
        mirror, replica = self._mirror, self._mirror.replica
        if self._checked[0] is mirror.members and self._checked[1] is replica.entries:
            return
        tables = {n: e for e in replica.tables.values() for n in (e.spec.name, *e.spec.aliases)}
        self._sparse = {m: tables[m.name].spec.name for m in mirror.members if m.name in tables}
        shapes = {name: (0, table.embedding_dim) for name, table in self._tables.items()}
        shapes |= {m.name: tuple(m.value.shape) for m in self._sparse}
        for name in sorted(shapes.keys() & tables.keys()):
            self._check_table(name, shapes[name], tables[name].spec)

        own = {m.name for m in mirror.members if not m.hidden} | self._tables.keys()
        found = (shapes.keys() & tables.keys()) | self._stored_members()
        if missing := (own if self._strict else own & (self._followed or set())) - found:
            raise self._mismatch(f"the model lacks the module's {sorted(missing)}")
        if self._followed is None and self._strict and (spare := self._spare()):
            raise self._mismatch(f"the module lacks the model's {spare}")
        # A parameter leaves the attachments when another model's optimizer takes it over.
        self._followed = found - replica.attachments.keys()
        self._checked = mirror.members, replica.entries

    def _stored_members(self) -> set[str]:
        """The names of the members that the model has as tensors or attachments."""
        mirror, attachments = self._mirror, self._mirror.replica.attachments
        paired = {
            place_of(member.value): {entry.spec.name, *entry.spec.aliases}
            for member, entry in mirror.entries.items()
        }

        def is_stored(member: Member) -> bool:
            names = paired.get(place_of(member.value), set()) if member.is_live else set()
            if not names.isdisjoint((*member.names, member.path)):
                return True
            spec = attachments.get(member.name)
            # A buffer that training has removed is removed here too.
            return spec is not None and not (spec.removed and member.is_parameter)

        return {member.name for member in mirror.members if is_stored(member)}

    def _spare(self) -> list[str]:
        """The model's tensors and tables that would have no place in the module."""
        mirror, replica = self._mirror, self._mirror.replica
        paired = {entry.index for entry in mirror.entries.values()}
        spare = {name for name, entry in replica.by_name.items() if entry.index not in paired}
        spare |= replica.tables.keys() - self._tables.keys() - set(self._sparse.values())
        frozen = {
            n for n, each in replica.attachments.items() if each.parameter and not each.removed
        }
        return sorted(spare | (frozen - {member.name for member in mirror.members}))

    def _check_table(self, name: str, shape: tuple[int, ...], spec: tensor_pb2.Tensor) -> None:
        """`shape` is that of a sparse weight, or has 0 rows for a module that holds none."""
        rows, width = spec.table.dense_rows, spec.shape[1]
        if shape not in ((0, width), (rows, width)):
            raise stepwell.InvalidArgument(
                f"{name!r} does not match the model's table, which has "
                f"{rows or 'any number of'} rows of width {width}; make it as the workers do"
            )

    def _copy_rows(self, table: str, weight: torch.Tensor) -> None:
        """Copies into `weight` the rows that have changed since the last call, or else all."""
        # Rows that a scan leaves out, or says are deleted, are zeros.
        since = self._scanned.pop(table, None)
        if since is None:
            weight.data.zero_()
        try:
            for batch in self.view.scan(table, since):
                ids = torch.tensor(batch.ids, device=weight.device)
                weight.data[ids] = torch.tensor(batch.values, device="cpu").to(weight)
                weight.data[torch.tensor(batch.deleted, device=weight.device)] = 0
        except stepwell.FeedBroken:
            self._copy_rows(table, weight)
        else:
            self._scanned[table] = batch.global_step

    def _mismatch(self, problem: str) -> stepwell.InvalidArgument:
        return stepwell.InvalidArgument(
            f'model "{self._subject.model}": {problem}; make the module as the workers do, or '
            "attach it with strict=False"
        )
