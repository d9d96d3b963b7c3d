"""Makes and reads models in the protocol's own messages, which can say more than any client."""

import numpy as np
import xxhash

from stepwell.v1 import service_pb2 as pb
from stepwell.v1 import tensor_pb2
from tests.python.waiting import PATIENCE
from tests.soak.clients import Raw

_FRAME = 2**20
_JOB = {
    "hyperparameters": {"optimizer": {"lr": 1, "sgd": {}}},
    "mode": {"sync": {"workers": 1}},
    "workers": [{"name": "0"}],
}


def _call(address, method, requests, response_type):
    with Raw(address) as raw:
        return list(raw.start(method, requests, response_type, PATIENCE))


def attachment(name, contents, dtype="U8", shape=None, *, inline=False, **fields):
    """A description, and the contents that go with it."""
    described = tensor_pb2.Attachment(
        name=name,
        size=len(contents),
        digest=xxhash.xxh3_128_digest(contents),
        data=contents if inline else None,
        dtype=dtype,
        shape=[len(contents)] if shape is None else shape,
        **fields,
    )
    return described, b"" if described.digest_only else contents


def parameter(name, values, **fields):
    values = np.asarray(values, np.float32)
    return tensor_pb2.Tensor(name=name, shape=values.shape, **fields), values


def table(name, dim, options, **fields):
    spec = tensor_pb2.Tensor(name=name, shape=[0, dim], role="ROLE_TABLE", table=options, **fields)
    return spec, np.zeros(0, np.float32)


def create(address, name, tensors, attachments=()):
    """A job of one worker, "0", under plain SGD."""
    listed = {"tensors": [t for t, _ in tensors], "attachments": [a for a, _ in attachments]}
    frames = [pb.ImportRequest(model=name, job=_JOB, **listed)]
    for index, (_, values) in enumerate(tensors):
        if values.size:
            slices = [{"index": index, "count": values.size}]
            frames.append(pb.ImportRequest(slices=slices, data=values.tobytes()))
    for index, (described, contents) in enumerate(attachments):
        for offset in range(0, 0 if described.HasField("data") else len(contents), _FRAME):
            data = contents[offset : offset + _FRAME]
            part = {"index": index, "offset": offset, "count": len(data), "dtype": "DTYPE_BYTES"}
            frames.append(pb.ImportRequest(slices=[part], data=data))
    _call(address, "Import", frames, pb.ImportResponse)


def amend(address, name, *amendments, worker="0"):
    """Takes a step that does nothing else, on a server that is alone."""
    opening = pb.OpenRequest(model=name, worker=worker)
    session = _call(address, "Open", [opening], pb.OpenResponse)[-1].opened.session
    push = {"sequence": 1, "amendments": amendments}
    _call(address, "Step", [pb.StepRequest(session=session, push=push)], pb.Update)


def _pull(address, name):
    request = pb.PullRequest(model=name, contents={"everything": True})
    return _call(address, "Pull", [request], pb.Update)


def tensors_of(address, name):
    return list(_pull(address, name)[0].header.tensors)


def attachments_of(address, name):
    """As `attachment` gives them, by worker and name. `address` is the lead's."""
    frames = _pull(address, name)
    listed = frames[0].header.attachments
    contents = [bytearray(described.data) for described in listed]
    for frame in frames:
        # Contents come last, so the frame's data is read from its end.
        parts = [part for part in frame.slices if part.dtype == tensor_pb2.DTYPE_BYTES]
        start = len(frame.data) - sum(part.count for part in parts)
        for part in parts:
            contents[part.index] += frame.data[start : start + part.count]
            start += part.count
    for described in listed:
        for place in ("step", "blob", "offset"):
            described.ClearField(place)
    return by_owner(zip(listed, map(bytes, contents), strict=True))


def by_owner(attachments):
    return {(each.worker, each.name): (each, contents) for each, contents in attachments}
