"""Packs what a script has changed in its module into a push."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import stepwell
from stepwell._arrays import DTYPES, F32, Array
from stepwell._attachments import Outgoing
from stepwell.torch import _attach
from stepwell.torch._host import WIRE_TYPES, Target, as_real, to_arrays
from stepwell.torch._mirror import Changes, Mirror
from stepwell.torch._survey import Member
from stepwell.v1 import service_pb2


@dataclass(slots=True)
class Parcel:
    """All that one push carries."""

    request: service_pb2.StepRequest
    changes: Changes
    grads: Mapping[str, Any] = field(default_factory=dict)
    buffers: Mapping[str, Array] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    attachments: list[Outgoing] = field(default_factory=list)
    #: The parameters that the script has changed.
    params: list[Member] = field(default_factory=list)
    edited: bool = False  #: Whether the server steps any of those.

    def drop_spoiled_statistics(self) -> None:
        """Leaves out running statistics that an overflow in the forward pass has made infinite."""
        self.buffers = {
            name: each for name, each in self.buffers.items() if np.isfinite(each).all()
        }

    def detach(self) -> None:
        """Copies what shares the module's memory, so that training may go on meanwhile."""
        self.buffers = {name: array.copy() for name, array in self.buffers.items()}
        self.values = {name: array.copy() for name, array in self.values.items()}
        self.attachments = [_attach.detached(attachment) for attachment in self.attachments]


def pack(
    mirror: Mirror, model: stepwell.Model, request: service_pb2.StepRequest, local: Collection[int]
) -> Parcel:
    """Packs the changes of a mirror that has just been refreshed. `local` is as for `Seat.pack`."""
    changes = mirror.changes(refreshed=True)
    parcel = Parcel(request, changes)
    request.push.complete = True
    if not changes:
        return parcel
    request.push.amendments.extend(changes.amendments)
    parcel.attachments += changes.attachments
    changed = [member for member in changes.members if id(member.value) not in local]
    parcel.params = [member for member in changed if member.is_parameter]
    _check_followed(mirror, parcel.params)
    parcel.edited = any(map(mirror.is_trained, parcel.params))
    entries = {m: mirror.entries[m] for m in changed if m in mirror.entries}
    averaged = sorted(e.spec.name for m, e in entries.items() if m.is_statistic and not e.is_param)
    arrays = to_arrays({entry.spec.name: m.value for m, entry in entries.items()})
    parcel.buffers = {name: arrays.pop(name) for name in averaged}
    edited = [member for member, entry in entries.items() if entry.is_param]
    parcel.values = arrays | _with_masters(mirror, model, edited)
    return parcel


def explained(error: stepwell.Error, parcel: Parcel) -> stepwell.Error:
    """Adds the remedy for a PyTorch script."""
    if error.reason == "values_differ":
        return error.restated(
            f"{error}. The script changes it between steps, and under DistributedDataParallel the "
            "workers would drift apart; change it by values that all workers have, and not by a "
            "worker's own data or random numbers"
        )
    if error.reason == "gradient_edits_differ":
        edits = parcel.request.push.gradient_edits
        factors = [factor for factor in edits.factors if not math.isnan(factor)]
        uniform = edits.norm > 0 and math.isclose(min(factors), max(factors), rel_tol=1e-4)
        limit = f"{edits.norm:.4g}" if uniform else "max_norm"
        return error.restated(
            f"{error}. In place of clip_grad_norm_ give RemoteOptimizer "
            f"clip=stepwell.ClipNorm({limit}), and in place of clip_grad_value_ give it "
            "clip=stepwell.ClipValue(limit). If the change is linear, as a mask is, give it "
            "check_gradients=False"
        )
    return error


def _check_followed(mirror: Mirror, params: Sequence[Member]) -> None:
    for member in params:
        if member in mirror.entries and not mirror.is_followed(member):
            raise stepwell.InvalidArgument(
                f"parameter {member.name!r} has joined the module since it was wrapped, and so "
                "lacks the model's values; add or prune layers before wrapping, or call pull()"
            )


def _with_masters(
    mirror: Mirror, model: stepwell.Model, edited: Sequence[Member]
) -> dict[str, Array]:
    """The values to set for edited parameters that hold rounded copies of the server's.

    An element that the script has not changed keeps the server's float32 value.
    """
    wire = DTYPES[model._encoding.wire]
    entries = {m: mirror.entries[m] for m in edited if m.value.element_size() < 4 or wire != F32}
    if not entries:
        return {}
    masters = {
        m: torch.empty(e.shape, dtype=torch.float32, device="cpu") for m, e in entries.items()
    }
    fork = mirror.replica.fork({entries[m].index: Target(t) for m, t in masters.items()})
    model._pull_exactly(fork, [entry.index for entry in entries.values()])
    merged = {}
    for member, master in masters.items():
        value = as_real(member.value.detach()).cpu()
        given = master.to(WIRE_TYPES[wire]).to(value.dtype)
        merged[entries[member].spec.name] = torch.where(value == given, master, value.float())
    return to_arrays(merged)
