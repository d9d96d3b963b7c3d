"""For each limit in docs/protocol.md, the input that has `n` of the thing that it limits."""

import dataclasses
from collections.abc import Callable

from stepwell.v1 import optimizer_pb2 as options
from stepwell.v1 import service_pb2 as pb
from stepwell.v1 import tensor_pb2 as tensors
from tests.soak.usage import MIB

WEEK = 7 * 24 * 3600
SGD = {"optimizer": {"lr": 1, "sgd": {}}}
#: So that a row and its id take 1 KiB.
DIM = 254


@dataclasses.dataclass(frozen=True)
class Limit:
    #: Sends the input to a `limits.Target`.
    send: Callable
    #: The last `n` that is allowed, and some that are not.
    allowed: float
    refused: tuple
    #: A pattern for the refusal, which must say which limit it is.
    named: str


def empty(name="w", shape=(0,), **fields):
    return tensors.Tensor(name=name, shape=shape, **fields)


def table(name="t", dim=DIM, **fields):
    return empty(name, (0, dim), role=tensors.ROLE_TABLE, table=fields)


def slots(*widths):
    return {"slots": [{"name": f"s{i}", "width": width} for i, width in enumerate(widths)]}


def rows(count, width, **naming):
    form = tensors.Rows.FORM_VALUES if width else tensors.Rows.FORM_IDS
    piece = tensors.Slice(count=count, rows={"form": form, "width": width}, **naming)
    return {"slices": [piece], "data": bytes(count * (8 + 4 * width))}


def in_parts(count, most):
    return [min(most, count - start) for start in range(0, count, most)]


def message_bytes(target, n):
    """Padded with a field that the server does not know, whose tag and length take 6 bytes."""
    size = n - 6
    length = bytes([size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21])
    target.call("GetCluster", pb.GetClusterRequest.FromString(b"\xa2\x06" + length + bytes(size)))


def checkpoint_name(target, n):
    model = target.create().model
    target.call("CreateCheckpoint", pb.CreateCheckpointRequest(model=model, name="c" * n))


def name_bytes(target, n):
    """A name of 1,016 bytes and a shape of one dimension count as 1 KiB."""
    target.declare(tensors=[empty(f"{i:01016}") for i in range(n)])


def state_slots(target, n):
    """The optimizer's own slots are fewer, so only a model that is imported without one has 8."""
    state = [empty(role=tensors.ROLE_STATE, slot=f"s{i}") for i in range(n)]
    target.import_model([empty(), *state])


def row_floats(target, n):
    """Seven slots as wide as the row, and one of a single float."""
    dim, rest = divmod(n, 8)
    target.import_model([table(dim=dim, optimizer="adam", **slots(*[dim] * 7, *[1] * rest))])


def write_rows(target, counts):
    session = target.create()
    frames = (pb.WriteRowsRequest(session=session, **rows(n, DIM, name="t")) for n in counts)
    target.call("WriteRows", *frames)


def lookup_ids(target, n):
    model = target.create(dim=1).model
    frames = [pb.LookupRequest(model=model, **rows(c, 0, name="t")) for c in in_parts(n, 2**17)]
    target.call("Lookup", *frames, pb.LookupRequest(last=True))


def push(target, **fields):
    target.call("Step", pb.StepRequest(session=target.create(), push={"sequence": 1, **fields}))


def crowded(target, workers, push_of, **pulled):
    """Pulls a model once each worker has pushed.

    What they leave counts towards the memory limit, so the model is deleted to make room for more.
    """
    model = "crowded"
    try:
        for worker in map(str, range(workers)):
            session = target.create(model=model, worker=worker, mode={"asynchronous": {}})
            pushed = {"sequence": 1, **push_of(worker)}
            target.call("Step", pb.StepRequest(session=session, push=pushed))
        target.call("Pull", pb.PullRequest(model=model, **pulled))
    finally:
        target.call("Delete", pb.DeleteRequest(model=model, force=True))


def job_mebibytes(target, n):
    """Each cursor leaves room for its worker's name."""
    crowded(target, n, lambda _: {"skip": True, "cursor": bytes(MIB - 64)}, job=True)


def attachment(name="a", inline=0, **fields):
    return tensors.Attachment(name=name, data=bytes(inline), **{"size": inline} | fields)


def attach(target, *attachments):
    push(target, attachments=attachments)


def inline_kibibytes(count, **fields):
    """Each has 64 KiB with its name, or what is left."""
    parts = enumerate(in_parts(count, 64))
    return [attachment(f"{i:04}", 1024 * size - 4, **fields) for i, size in parts]


def listed_mebibytes(target, n):
    """Each worker leaves room for the descriptions."""

    def attaching(worker):
        return {"attachments": inline_kibibytes(1020, worker=worker)}

    crowded(target, n, attaching, contents={"everything": True})


def scheduled(target, schedule):
    target.declare(hyperparameters=SGD | {"schedule": schedule})


def sequence_of(schedules):
    return {"sequential": {"schedules": schedules, "milestones": range(1, len(schedules))}}


def nested(depth):
    schedule = options.Schedule(constant={})
    for _ in range(depth - 1):
        schedule = options.Schedule(**sequence_of([schedule]))
    return schedule


def elastic(target, **fields):
    target.declare(mode={"elastic": {"min_workers": 1, **fields}})


def name_limit(kind, send):
    return Limit(send, 256, (257, 16 * MIB), f"{kind}.*256")


LIMITS = {
    "bytes in a message": Limit(message_bytes, 32 * MIB, (32 * MIB + 1, 128 * MIB), "33554432"),
    "a model's name": name_limit("model", lambda t, n: t.declare(model="m" * n)),
    "a worker's name": name_limit("worker", lambda t, n: t.declare(worker="w" * n)),
    "a run's name": name_limit("run", lambda t, n: t.declare(run_id="r" * n)),
    "a checkpoint's name": name_limit("checkpoint", checkpoint_name),
    "a scalar's name": name_limit("scalar", lambda t, n: push(t, scalars={"s" * n: 1})),
    "control characters": Limit(
        lambda t, n: t.declare(model=f"m{chr(n)}m"), 32, (31, 0, 127), "control"
    ),
    "a tensor's name": Limit(
        lambda t, n: t.declare(tensors=[empty("t" * n)]), 1024, (1025, 16 * MIB), "tensor.*1024"
    ),
    "dimensions": Limit(
        lambda t, n: t.declare(tensors=[empty(shape=[1] * n)]), 32, (33, 10**6), "32 dimensions"
    ),
    # The largest tensor is too large for the memory, so the one that is allowed is smaller.
    "elements": Limit(
        lambda t, n: t.declare(tensors=[empty(shape=[n])]),
        2**20,
        (2**40 + 1, 2**64 - 1),
        f"{2**40} elements",
    ),
    "tensors": Limit(
        lambda t, n: t.declare(tensors=[empty(str(i)) for i in range(n)]),
        65_536,
        (65_537, 200_000),
        "65536 tensors",
    ),
    "KiB of names and shapes": Limit(name_bytes, 4096, (4097, 30_000), "4.0 MiB of names"),
    "slots": Limit(state_slots, 8, (9, 50_000), "8 slots"),
    "tables": Limit(
        lambda t, n: t.declare(tensors=[table(str(i), 1) for i in range(n)]),
        1024,
        (1025, 60_000),
        "1024 tables",
    ),
    "values in a row": Limit(
        lambda t, n: t.declare(tensors=[table(dim=n)]), 16_384, (16_385, 2**39), "dim.*16384"
    ),
    "floats in a row": Limit(row_floats, 65_000, (65_001, 8 * 16_384), "floats.*65000"),
    "KiB in a slice": Limit(lambda t, n: write_rows(t, [n]), 4096, (4097, 30_000), "4.0 MiB"),
    "ids in a lookup": Limit(lookup_ids, 2**22, (2**22 + 1, 2**24), "4194304 ids"),
    "workers in Sync": Limit(
        lambda t, n: t.declare(mode={"sync": {"workers": n}}),
        1024,
        (1025, 2**32 - 1),
        "1024 workers",
    ),
    "the shortest lease": Limit(lambda t, n: elastic(t, lease=n), 0.1, (0.099, -1), "lease.*0.1"),
    "the longest lease": Limit(
        lambda t, n: elastic(t, lease=n), WEEK, (WEEK + 1, float("inf")), "lease.*604800"
    ),
    "grace": Limit(
        lambda t, n: elastic(t, grace=n), WEEK, (WEEK + 1, float("nan")), "grace.*604800"
    ),
    "schedules": Limit(
        lambda t, n: scheduled(t, sequence_of([{"constant": {}}] * (n - 1))),
        256,
        (257, 100_000),
        "256",
    ),
    "nested schedules": Limit(lambda t, n: scheduled(t, nested(n)), 8, (9, 40), "8 deep"),
    "a cursor": Limit(
        lambda t, n: push(t, cursor=bytes(n)), MIB, (MIB + 1, 30 * MIB), "cursor.*1.0 MiB"
    ),
    "MiB in a job": Limit(job_mebibytes, 24, (25, 33), "cursors.*24.0 MiB"),
    "attachments": Limit(
        lambda t, n: attach(t, *(attachment(str(i)) for i in range(n))),
        65_536,
        (65_537, 200_000),
        "65536 attachments",
    ),
    "an attachment's data": Limit(
        lambda t, n: attach(t, attachment(inline=n)), 65_536, (65_537, 30 * MIB), "data.*64.0 KiB"
    ),
    "an attachment's size": Limit(
        lambda t, n: attach(t, tensors.Attachment(name="a", size=n, digest_only=True)),
        2**40,
        (2**40 + 1, 2**64 - 1),
        "at most 1.0 TiB",
    ),
    "KiB of attachments": Limit(
        lambda t, n: attach(t, *inline_kibibytes(n)), 8192, (8193, 30_000), "8.0 MiB of names"
    ),
    "MiB of attachments in a copy": Limit(listed_mebibytes, 24, (25,), "attachments.*24.0 MiB"),
    "overrides": Limit(
        lambda t, n: push(t, overrides=[{}] * n), 4096, (4097, 200_000), "4096 overrides"
    ),
    "names in overrides": Limit(
        lambda t, n: push(t, overrides=[{"params": ["t"] * n}]),
        131_072,
        (131_073, 10**6),
        "131072 names",
    ),
    "admit_after": Limit(
        lambda t, n: t.declare(tensors=[table(admit_after=n)]),
        10**6,
        (10**6 + 1, 2**32 - 1),
        "admit_after.*1000000",
    ),
    "an init's std": Limit(
        lambda t, n: t.declare(tensors=[table(init={"std": n})]), 1e9, (1.01e9, 1e38), "std"
    ),
    "staleness_exponent": Limit(
        lambda t, n: t.declare(mode={"asynchronous": {"staleness_exponent": n}}),
        16,
        (16.01, float("inf")),
        "staleness_exponent.*16",
    ),
    "scalars": Limit(
        lambda t, n: push(t, scalars={str(i): 1 for i in range(n)}), 64, (65, 200_000), "64 scalars"
    ),
}
