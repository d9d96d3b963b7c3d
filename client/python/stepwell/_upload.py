"""Whole tensors on their way to the server: initial values and optimizer state."""

from collections.abc import Iterator, Mapping
from typing import Any

from stepwell._arguments import named_items, number
from stepwell._arrays import I64, Array, as_array
from stepwell._errors import InvalidArgument
from stepwell._frames import Plan
from stepwell._replica import Replica
from stepwell.v1 import tensor_pb2

#: Arrays, or anything that NumPy can read as one, by name.
Tensors = Mapping[str, Any]

#: For each parameter, its slots and its "step" count, named as torch.optim names them.
OptimizerState = Mapping[str, Mapping[str, Any]]

#: For each further name of a tied tensor, the name that it is listed under.
Aliases = Mapping[str, str]


class Upload:
    """Tensors that have been checked and described. It refers to the user's arrays."""

    def __init__(
        self,
        params: Tensors | None,
        buffers: Tensors | None,
        state: OptimizerState | None,
        aliases: Aliases | None = None,
    ) -> None:
        self.specs: list[tensor_pb2.Tensor] = []
        self._arrays: list[Array] = []
        for name, value in named_items("parameters", params):
            array = as_array(f"parameter {name!r}", value, integers=False)
            self._add(array, name=name, role=tensor_pb2.ROLE_PARAMETER)
        for name, value in named_items("buffers", buffers):
            array = as_array(f"buffer {name!r}", value, integers=None)
            self._add(array, name=name, role=tensor_pb2.ROLE_BUFFER)
        own = {spec.name: spec for spec in self.specs}
        for alias, name in named_items("aliases", aliases):
            if not isinstance(name, str) or name not in own:
                raise InvalidArgument(f"alias {alias!r} is for {name!r}, which is not listed")
            own[name].aliases.append(alias)
        for name, slots in named_items("optimizer state", state):
            for slot, value in named_items(f"the state of {name!r}", slots):
                if slot != "step":
                    array = as_array(f"state {slot!r} of {name!r}", value, integers=False)
                    steps = _step_count(name, slots.get("step", 0))
                    self._add(array, name=name, role=tensor_pb2.ROLE_STATE, slot=slot, steps=steps)

    def _add(self, array: Array, **fields: Any) -> None:
        dtype = tensor_pb2.DTYPE_I64 if array.dtype == I64 else tensor_pb2.DTYPE_F32
        self.specs.append(tensor_pb2.Tensor(shape=array.shape, dtype=dtype, **fields))
        self._arrays.append(array)

    def frames(self, first: bytes = b"") -> Iterator[bytes]:
        dtypes = [array.dtype for array in self._arrays]
        return Plan(range(len(dtypes)), self._arrays, dtypes).frames(self._arrays, first, b"")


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
            slots[entry.spec.slot] = entry.array
    return state
