"""Holds a script to the rule: DDP's result or a named error, and the same bits after a kill."""

import collections

from tests.differential import kills, refusals, results, source
from tests.differential.ddp import Ddp
from tests.differential.job import Jobs

UNDISTURBED = ([], [])
NOT_AS_DDP = "it does not give DDP's result"
NOT_AS_UNDISTURBED = "a restart changes its result"


class Failure(AssertionError):
    """Says all that is needed to run the script again."""

    def __init__(self, parts, deaths, summary, details, raised):
        self.deaths, self.summary, self.details, self.raised = deaths, summary, details, raised
        lines = [f"seed {parts.seed}: {summary}", *details, "", repr(parts)]
        lines += [f"rank {rank} dies at {lives}" for rank, lives in enumerate(deaths) if lives]
        super().__init__("\n".join([*lines, "", source.through_stepwell(parts)]))

    @property
    def kind(self):
        """Is the same for two failures that look alike."""
        return self.summary, self.raised and self.raised.kind


class Harness:
    def __init__(self, folder):
        self._ddp = Ddp(folder)
        self._jobs = Jobs(folder)
        #: Of the scripts that kept the rule.
        self.counts = collections.Counter()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._ddp.stop()
        self._jobs.stop()

    def check(self, parts, deaths=None, fault=None):
        """Raises `Failure` unless the script of these parts keeps the rule.

        Args:
            deaths: For each rank, a list of `Kill`. By default they are drawn from the seed.
            fault: A function that breaks the wrapper, called in each worker's process.
        """
        script = source.through_stepwell(parts)
        ranks = self._ddp.run(source.under_ddp(parts))
        calm = self._jobs.run(script, UNDISTURBED, fault)
        if calm.raised and (refusal := refusals.expected(parts, calm.raised)):
            self.counts[f"refused for {refusal}"] += 1
            return
        wanted = [ranks[0]["shared"] | rank["own"] for rank in ranks]
        if details := _problems(calm, wanted, results.same_to_rounding):
            raise Failure(parts, UNDISTURBED, NOT_AS_DDP, details, calm.raised)

        deaths = deaths or kills.draw(parts.seed, calm.finished[0].trace)
        disturbed = self._jobs.run(script, deaths, fault)
        wanted = [calm.values(rank) for rank in range(2)]
        if details := _problems(disturbed, wanted, results.same_bits):
            raise Failure(parts, deaths, NOT_AS_UNDISTURBED, details, disturbed.raised)
        self.counts.update(matched=1, kills=disturbed.kills)

    def failure_of(self, parts, deaths=None, fault=None):
        try:
            self.check(parts, deaths, fault)
        except Failure as failure:
            return failure
        return None


def _problems(outcome, wanted, same):
    if outcome.raised:
        return [outcome.raised.traceback]
    return [
        f"rank {rank}: {difference}"
        for rank, values in enumerate(wanted)
        for difference in results.differences(outcome.values(rank), values, same)
    ]
