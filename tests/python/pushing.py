"""Workers that use the parts of a push which the public client leaves to `stepwell.torch`."""

import numpy as np
import xxhash

import stepwell
from stepwell._arrays import F32
from stepwell._attachments import Outgoing
from stepwell._opening import open_request, take_seat
from stepwell._upload import Upload
from stepwell.v1 import service_pb2 as pb
from stepwell.v1 import tensor_pb2
from tests.python.waiting import PATIENCE, in_background

#: Enough elements for each of three shards to hold some.
SPREAD = 3 * 2**16 + 5
SGD = stepwell.SGD(lr=1)


def filled(value, size=SPREAD):
    return np.full(size, value, np.float32)


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def attachment(name, contents, *, inline=False, **fields):
    spec = tensor_pb2.Attachment(
        name=name,
        size=len(contents),
        digest=xxhash.xxh3_128_digest(contents),
        data=contents if inline else None,
        **fields,
    )
    return Outgoing(spec, None if inline else lambda: np.frombuffer(contents, np.uint8))


def removal(name, **fields):
    return Outgoing(tensor_pb2.Attachment(name=name, removed=True, **fields))


def join(client, name, params=None, *, buffers=None, attachments=(), shares=None, **options):
    """As `Client.open`, under SGD with a rate of 1. Updates list attachments and touched rows."""
    upload = Upload(params, buffers, None, tables=options.get("tables"), attachments=attachments)
    for spec in upload.specs:
        spec.shares = (shares or {}).get(spec.name, "")
    request = open_request(name, **({"optimizer": SGD} if upload.specs else {}) | options)
    wait = client._connection.start_wait()
    seat = take_seat(client._connection, request, upload, wait)
    extras = pb.Encoding(attachments=True, touched=True)
    return stepwell.Model(client._connection, seat, F32, None, wait, extras=extras)


def join_two(client, name, params, mode=None, **options):
    """Workers "0" and "1", by default of a Sync job."""
    options["mode"] = mode or stepwell.Sync(2)
    return together(*(lambda w=w: join(client, name, params, worker=w, **options) for w in "01"))


def push(model, grads=None, *, values=None, buffers=None, attachments=(), **fields):
    """`fields` are those of a Push. Without `grads` it is a skip."""
    wait = model._begin()
    request = model._new_request(None)
    request.push.MergeFrom(pb.Push(skip=grads is None, **fields))
    return model._submit(request, wait, grads or {}, buffers or {}, values or {}, attachments)


def together(*calls):
    return [future.result(PATIENCE) for future in [in_background(call) for call in calls]]


def refusals(*calls):
    """The error of each call, all of which must be refused."""
    errors = [future.exception(PATIENCE) for future in [in_background(call) for call in calls]]
    assert all(isinstance(error, stepwell.InvalidArgument) for error in errors), errors
    return errors


def header(model):
    """That of the worker's last update."""
    return model._replica.header


def contents(view, *names, own=()):
    """Fetches attachments: the model's by `names`, and the worker's `own`."""
    specs = [tensor_pb2.Attachment(name=name, size=1) for name in names]
    specs += [tensor_pb2.Attachment(name=name, size=1, worker=view.worker) for name in own]
    found = {}
    view._fetch(specs, lambda spec, data: found.update({spec.name: data.tobytes()}), view._begin())
    return found


def uniform(view):
    """The one value that each parameter and buffer is filled with."""
    return {name: np.unique(array).item() for name, array in (view.params | view.buffers).items()}
