"""Judges a finished job of the kills campaign, from its log and its model.

The ledger says which pushes made each step. That history must explain every bit of the model, and
agree with all that the workers were told.
"""

import collections

import numpy as np

from tests.faults.ledger_worker import AMOUNT, WORKERS
from tests.soak.kills_worker import digest
from tests.soak.reference import Reference


def read_history(model):
    """The pushes of each step, by step."""
    shares = -model.optimizer_state()["ledger"]["momentum_buffer"]
    ledger, last = model.params["ledger"], model.global_step
    assert np.array_equal(ledger != 0, shares != 0), "the ledger disagrees with its state"
    history = {step: [] for step in range(1, last + 1)}
    for push in np.flatnonzero(shares):
        step = last + 1 - float(ledger[push]) / float(shares[push])
        assert step in history, f"push {push} was not applied exactly once"
        history[step].append(int(push))
    for step, pushes in history.items():
        assert pushes, f"no push made step {step}"
        assert (shares[pushes] == AMOUNT / len(pushes)).all(), f"step {step} is not a mean"
    return history


class Audit:
    def __init__(self, events, history):
        self._events, self._history = events, history
        self._step_of = {push: step for step, pushes in history.items() for push in pushes}
        generations = dict.fromkeys(event["generation"] for event in self._of("opened"))
        #: Generations are numbered here in the order that they began.
        self._era = {generation: era for era, generation in enumerate(generations)}
        sent_in = {event["push"]: self._era[event["generation"]] for event in self._of("push")}
        assert self._step_of.keys() <= sent_in.keys(), "a push was made up"
        self._era_of_step = {0: 0}
        for step, pushes in history.items():
            eras = {sent_in[push] for push in pushes}
            assert len(eras) == 1, f"step {step} mixes generations"
            assert min(eras) >= self._era_of_step[step - 1], f"step {step} outlived a rollback"
            self._era_of_step[step] = min(eras)

    def _of(self, *kinds):
        return [event for event in self._events if event["kind"] in kinds]

    def _stands(self, generation, step):
        """False if a rollback has since undone that step of that generation."""
        era = self._era[generation]
        return era == len(self._era) - 1 or self._era_of_step.get(step, era + 1) <= era

    def check_replies(self):
        """An acknowledged push is in its step, unless a rollback undid that step."""
        counts = collections.Counter()
        for event in self._of("applied"):
            step = self._step_of.get(event["push"])
            if self._stands(event["generation"], event["made"]):
                assert step == event["made"], f"{event} is in step {step}"
                ranks = sorted(push % WORKERS for push in self._history[step])
                assert ranks == event["contributors"], f"{event} had contributors {ranks}"
                counts["pushes acknowledged and kept"] += 1
            else:
                assert step is None, f"{event} was rolled back, yet is in step {step}"
                counts["pushes acknowledged and rolled back"] += 1
        for event in self._of("turned-away"):
            assert event["push"] not in self._step_of, f"{event} was applied"
            counts["pushes turned away"] += 1
        counts["pushes kept whose worker never heard"] = (
            len(self._step_of) - counts["pushes acknowledged and kept"]
        )
        return counts

    def check_cursors(self):
        """On opening, a worker is told of its last push that counts."""
        for event in self._of("opened"):
            if self._stands(event["generation"], event["step"]):
                own = [
                    push
                    for push, step in self._step_of.items()
                    if push % WORKERS == event["rank"] and step <= event["step"]
                ]
                assert event["cursor"] == max(own, default=-1), f"{event} has a wrong cursor"

    def check_rollbacks(self, durability):
        """The journal allows none, and a snapshot none beyond the step that it was said to hold."""
        if durability == "journal":
            assert len(self._era) == 1 and not self._of("rolled-back"), "the job was rolled back"
        for event in self._of("snapshot"):
            assert self._stands(event["generation"], event["step"]), f"{event} was lost"

    def check_bits(self, workload, model):
        """Replays the history, and compares what workers saw on the way, and the end."""
        seen = collections.defaultdict(set)
        for event in self._of("opened", "applied", "turned-away"):
            if self._stands(event["generation"], event["step"]):
                seen[event["step"]].add(event["digest"])
        reference = Reference(workload)
        for step, pushes in self._history.items():
            reference.step(*pushes)
            assert seen[step] <= {digest(reference.values)}, f"a worker saw a wrong step {step}"
        reference.check(model)
        reference.check_state(model)


def audit(events, workload, model, durability):
    """Raises if anything is wrong, and otherwise returns counts."""
    judge = Audit(events, read_history(model))
    judge.check_rollbacks(durability)
    counts = judge.check_replies()
    judge.check_cursors()
    judge.check_bits(workload, model)
    return counts + collections.Counter(steps=model.global_step)
