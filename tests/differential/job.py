"""Runs a script in worker processes, and restarts those that are killed."""

import dataclasses
import signal

import stepwell
from tests.differential import worker
from tests.differential.processes import PATIENCE, Child, next_to_speak


@dataclasses.dataclass
class Outcome:
    #: By rank.
    finished: dict[int, worker.Finished] = dataclasses.field(default_factory=dict)
    #: The first error, which ends the job.
    raised: worker.Raised | None = None
    kills: int = 0

    def values(self, rank):
        results = self.finished[rank].results
        return results["shared"] | results["own"]


class Jobs:
    """Has a server to itself, and leaves it empty after each job."""

    def __init__(self, folder):
        self._server = stepwell.serve(folder / "data")
        self._client = stepwell.connect(self._server.address)

    def run(self, source, kills, fault=None):
        """Runs one worker for each entry of `kills`, which lists how its processes die.

        Each process first calls `fault`, if there is one.
        """
        pending = [iter(lives) for lives in kills]
        ranks = {}

        def start(rank):
            environment = {
                "STEPWELL_ADDRESS": self._server.address,
                "RANK": str(rank),
                "WORLD_SIZE": str(len(kills)),
            }
            ranks[Child(worker.main, source, environment, next(pending[rank], None), fault)] = rank

        try:
            for rank in range(len(kills)):
                start(rank)
            return _supervise(ranks, start)
        finally:
            for child in ranks:
                child.stop()
            for name in self._client.status().models:
                self._client.delete(name)

    def stop(self):
        self._server.stop()


def _supervise(ranks, start):
    outcome = Outcome()
    while ranks and not outcome.raised:
        child = next_to_speak(list(ranks))
        if child is None:
            message = f"ranks {sorted(ranks.values())} were still running after {PATIENCE} s"
            return Outcome(raised=worker.Raised("hang", message, message))
        match child.pipe.recv():
            case worker.Finished() as finished:
                outcome.finished[ranks[child]] = finished
            case worker.Raised() as raised:
                outcome.raised = raised
            case worker.Dying():
                assert child.exit_code() == -signal.SIGKILL
                outcome.kills += 1
                start(ranks[child])
        child.stop()
        del ranks[child]
    return outcome
