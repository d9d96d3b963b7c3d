"""A waiting worker's call sleeps, but for telling the worker once a second whom it waits for."""

import asyncio
import time

import grpc
import numpy as np
import pytest

import stepwell
from stepwell.v1 import service_pb2 as pb
from tests.python.waiting import PATIENCE
from tests.soak.clients import CHANNEL_OPTIONS, two_way
from tests.soak.crowd import frames, take_seat
from tests.soak.usage import wake_ups

WORKERS = 256
VALUES = np.ones(4, "f4")
EARLY_NOTICES = 5  # These come at shorter intervals.
# One for the notice, and the rest for gRPC to send it. Polling at 10 Hz would take more.
WAKE_UPS_A_SECOND = 5


async def push(channel, session):
    call = two_way(channel, "Step", pb.Update)(timeout=PATIENCE)
    (frame,) = frames(pb.StepRequest, VALUES)
    frame.MergeFrom(pb.StepRequest(session=session, push={"sequence": 1}))
    await call.write(frame)
    return call


async def hear_notices(calls, count):
    for _ in range(count):
        for call in calls:
            assert (await call.read()).HasField("waiting")


async def stepped_values(call):
    while (update := await call.read()).HasField("waiting"):
        pass
    data = update.data
    while not update.last:
        update = await call.read()
        data += update.data
    return np.frombuffer(data, "f4")


async def wake_ups_a_second_for_each_waiter(server):
    async with grpc.aio.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
        straggler, *sessions = await asyncio.gather(
            *(take_seat(channel, rank, WORKERS, VALUES, PATIENCE) for rank in range(WORKERS))
        )
        calls = [await push(channel, session) for session in sessions]
        await hear_notices(calls, EARLY_NOTICES)

        start, before = time.monotonic(), wake_ups(server)
        await hear_notices(calls, 2)
        after, seconds = wake_ups(server), time.monotonic() - start

        calls.append(await push(channel, straggler))
        for call in calls:
            assert (await stepped_values(call)).tolist() == [0] * len(VALUES)
    woken = sum(count - before.get(thread, 0) for thread, count in after.items())
    return woken / len(sessions) / seconds


@pytest.mark.slow
def test_hundreds_of_waiting_workers_leave_the_server_asleep():
    with stepwell.serve(memory_limit="2GiB") as server:
        assert asyncio.run(wake_ups_a_second_for_each_waiter(server)) < WAKE_UPS_A_SECOND
