"""Up to 1,024 Sync workers on one thread, each with a connection of its own.

As threads or processes with the real client, their polling alone would fill a small machine.
"""

import asyncio
import resource

import grpc
import numpy as np

from stepwell.v1 import service_pb2 as pb
from tests.soak.clients import CHANNEL_OPTIONS, two_way

MODEL = "crowd"
FRAME = 1 << 18  # In elements, as the clients cut them.
GRADIENTS = 32  # A worker's gradient is the initial values times its rank modulo this.


def frames(request_type, values):
    for start in range(0, len(values), FRAME):
        part = values[start : start + FRAME]
        yield request_type(slices=[{"offset": start, "count": len(part)}], data=part.tobytes())


async def take_seat(channel, rank, workers, values, timeout):
    call = two_way(channel, "Open", pb.OpenResponse)(timeout=timeout)
    request = pb.OpenRequest(
        model=MODEL,
        worker=str(rank),
        mode={"sync": {"workers": workers}},
        hyperparameters={"optimizer": {"lr": 1, "sgd": {}}},
        tensors=[{"name": "w", "shape": values.shape}],
    )
    await call.write(request)
    while not (response := await call.read()).HasField("opened"):
        if response.send_values:
            for frame in frames(pb.OpenRequest, values):
                await call.write(frame)
            await call.done_writing()
    return response.opened.session


async def read_update(call):
    updates = [await call.read()]
    while not updates[-1].last:
        updates.append(await call.read())
    return np.frombuffer(b"".join(update.data for update in updates), "f")


async def work(address, rank, workers, steps, values, gradient, timeout):
    async with grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) as channel:
        session = await take_seat(channel, rank, workers, values, timeout)
        call = two_way(channel, "Step", pb.Update)(timeout=timeout)
        for step in range(1, steps + 1):
            await call.write(pb.StepRequest(session=session))  # As the clients announce a push.
            for frame in gradient:
                await call.write(frame)
            await call.write(pb.StepRequest(push={"sequence": step}))
            assert np.array_equal(await read_update(call), values * (1 - 15.5 * step))


def train(address, workers, steps, values, timeout):
    """For an exact mean, `workers` must be a power of two from 32, and `values` small integers."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # The usual soft limit is 1,024.
    gradients = [list(frames(pb.StepRequest, values * factor)) for factor in range(GRADIENTS)]

    async def together():
        await asyncio.gather(
            *(
                work(address, rank, workers, steps, values, gradients[rank % GRADIENTS], timeout)
                for rank in range(workers)
            )
        )

    asyncio.run(together())
