"""A synchronous job of three workers, with tables, beside the NumPy model of what it must hold."""

import stepwell
from tests.python.pushing import together
from tests.python.waiting import PATIENCE, in_background
from tests.soak.reference import Reference, Workload
from tests.standbys.copies import found

MODEL = "trio"
#: Less than gRPC's keep-alive takes to give up on a frozen server, so that cannot be what helps.
TIMEOUT = 35


class Trio:
    """Worker 1 uses TCP, and the others shared memory."""

    def __init__(self, copies, address=None):
        self.workload = Workload(seed=1, rows=100)
        self.reference = Reference(self.workload)
        self.client = copies.connect(address, timeout=TIMEOUT)

        def join(rank):
            transport = "tcp" if rank == 1 else "auto"
            client = copies.connect(address, timeout=TIMEOUT, transport=transport)
            return self.workload.open(client, MODEL, mode=stepwell.Sync(3), worker=rank)

        self.workers = together(*(lambda rank=rank: join(rank) for rank in range(3)))

    def step(self, meanwhile=None):
        """Calls `meanwhile` while two of the pushes wait in their round, and returns its result."""
        pushes = [3 * self.reference.steps + rank for rank in range(3)]

        def push(rank):
            return in_background(self.workers[rank].step, self.workload.gradients(pushes[rank]))

        replies, result = [push(0), push(1)], None
        if meanwhile:
            found(lambda: self._pushed() == 2)
            result = meanwhile()
        replies.append(push(2))
        self.reference.step(*pushes)
        for reply in replies:
            assert reply.result(PATIENCE).global_step == self.reference.steps
        return result

    def check(self):
        for worker in self.workers:
            self.reference.check_params(worker)
        self.reference.check(self.client.read(MODEL))
        self.reference.check_state(self.workers[0])

    def _pushed(self):
        return sum(worker.pushed for worker in self.client.status(MODEL).models[MODEL].workers)
