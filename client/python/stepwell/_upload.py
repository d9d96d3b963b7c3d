"""Whole tensors on their way to the server: initial values and optimizer state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stepwell._arguments import named_items, number
from stepwell._arrays import I64, Array, as_array
from stepwell._attachments import Outgoing, content_frames
from stepwell._call import Call, Wait
from stepwell._connection import Connection
from stepwell._errors import InvalidArgument
from stepwell._frames import Plan
from stepwell._replica import Replica
from stepwell._row_frames import RowRun, RowsPlan
from stepwell._rows import value_run
from stepwell._tables import Device, Tables, device_code, table_changes, table_groups, table_specs
from stepwell.v1 import service_pb2, tensor_pb2

#: Arrays, or anything that NumPy can read as one, by name.
Tensors = Mapping[str, Any]

#: For each parameter, its slots, `SCALARS` and "step" count, named as torch.optim names them.
OptimizerState = Mapping[str, Mapping[str, Any]]

#: The parts of optimizer state that are one number for a whole parameter, besides "step".
SCALARS = ("eta", "mu", "mu_product")

#: For each further name of a tied tensor, the name that it is listed under.
Aliases = Mapping[str, str]

#: For each table, some ids and their values.
InitialRows = Mapping[str, tuple[Any, Any]]


class Upload:
    """Tensors that have been checked and described. It refers to the user's arrays."""

    def __init__(
        self,
        params: Tensors | None,
        buffers: Tensors | None,
        state: OptimizerState | None,
        aliases: Aliases | None = None,
        device: Device | None = None,
        tables: Tables | None = None,
        rows: InitialRows | None = None,
        attachments: Sequence[Outgoing] = (),
    ) -> None:
        self._attachments = attachments
        self.attachments = [attachment.spec for attachment in attachments]
        self._device = device_code(device)
        self.specs: list[tensor_pb2.Tensor] = []
        self._indices: list[int] = []  # The positions in `specs` of the dense tensors.
        self._arrays: list[Array] = []  # The values of those tensors.
        self._runs: list[RowRun] = []
        for name, value in named_items("parameters", params):
            array = as_array(f"parameter {name!r}", value, integers=False)
            self._add(array, name=name, role=tensor_pb2.ROLE_PARAMETER)
        for name, value in named_items("buffers", buffers):
            array = as_array(f"buffer {name!r}", value, integers=None)
            self._add(array, name=name, role=tensor_pb2.ROLE_BUFFER)
        self.specs += table_specs(tables, device)
        self.table_groups = table_groups(tables)
        #: What opening a model that has these tables does to them.
        self.table_changes = table_changes(tables, device)
        own = {spec.name: spec for spec in self.specs}
        for alias, name in named_items("aliases", aliases):
            if not isinstance(name, str) or name not in own:
                raise InvalidArgument(f"alias {alias!r} is for {name!r}, which is not listed")
            own[name].aliases.append(alias)
        for name, slots in named_items("optimizer state", state):
            self._add_state(name, dict(named_items(f"the state of {name!r}", slots)))
        for name, pair in named_items("rows", rows):
            self._add_rows(name, pair)

    def _add(self, array: Array, **fields: Any) -> None:
        dtype = tensor_pb2.DTYPE_I64 if array.dtype == I64 else tensor_pb2.DTYPE_F32
        self._indices.append(len(self.specs))
        self.specs.append(
            tensor_pb2.Tensor(shape=array.shape, dtype=dtype, device=self._device, **fields)
        )
        self._arrays.append(array)

    def _add_state(self, name: str, slots: dict[str, Any]) -> None:
        steps = _step_count(name, slots.pop("step", 0))
        scalars = [
            tensor_pb2.Scalar(name=key, value=number(f"state {key!r} of {name!r}", slots.pop(key)))
            for key in SCALARS
            if key in slots
        ]
        if scalars and not slots:
            raise InvalidArgument(f"state {scalars[0].name!r} of {name!r} must come with its slots")
        for slot, value in slots.items():
            array = as_array(f"state {slot!r} of {name!r}", value, integers=False)
            role = tensor_pb2.ROLE_STATE
            self._add(array, name=name, role=role, slot=slot, steps=steps, scalars=scalars)

    def _add_rows(self, name: str, pair: Any) -> None:
        tables = {s.name: at for at, s in enumerate(self.specs) if s.role == tensor_pb2.ROLE_TABLE}
        if name not in tables:
            raise InvalidArgument(f"there are rows for {name!r}, which is not in tables=")
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise InvalidArgument(f"the rows of table {name!r} must be a pair: (ids, values)")
        run = value_run(self.specs[tables[name]], *pair)
        run.table = tables[name]
        if run.count:
            self._runs.append(run)

    def frames(self, first: bytes = b"") -> Iterator[bytes]:
        dtypes = [array.dtype for array in self._arrays]
        plan = RowsPlan(self._runs, Plan(self._indices, self._arrays, dtypes))
        yield from plan.frames(self._arrays, first, b"")
        yield from content_frames(self._attachments)

    def send(
        self, connection: Connection, session: service_pb2.Session, wait: Wait, sequence: int = 0
    ) -> None:
        """Makes the Upload call. `sequence` is that of the push which needs the attachments."""
        request = service_pb2.UploadRequest(
            session=session,
            tensors=self.specs,
            attachments=self.attachments,
            sequence=sequence,
            groups=self.table_groups,
        )

        def converse(call: Call) -> None:
            call.send(self.frames(request.SerializeToString()))
            call.end()
            call.read(wait)

        connection.exchange("Upload", wait, converse)


def _step_count(name: str, value: Any) -> int:
    what = f'the "step" of {name!r}'
    steps = number(what, value)  # torch.optim counts in floats.
    if not (steps.is_integer() and 0 <= steps < 2**63):
        raise InvalidArgument(f"{what} must be a number of steps, not {value!r}")
    return int(steps)


def optimizer_state_of(replica: Replica) -> dict[str, dict[str, Any]]:
    """The state in a replica that was pulled with it, for the parameters that have any."""
    state: dict[str, dict[str, Any]] = {}
    for entry in replica.entries:
        if entry.spec.role == tensor_pb2.ROLE_STATE:
            slots = state.setdefault(entry.spec.name, {"step": entry.spec.steps})
            slots[entry.spec.slot] = replica.array(entry)
            slots.update((scalar.name, scalar.value) for scalar in entry.spec.scalars)
    return state
