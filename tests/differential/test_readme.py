"""The README's example, seeded, ends on the same bits wherever it is killed."""

import itertools

import pytest

from tests.differential import results
from tests.differential.job import Jobs
from tests.differential.kills import Kill
from tests.docs.markdown import ROOT, python_source

pytestmark = pytest.mark.slow

STEP, CLOSE = "optimizer.step()", "optimizer.close()"
SCRIPT = f"""\
import torch; torch.default_generator.manual_seed(0)
{python_source(ROOT / "README.md")}
shared = dict(net=net.state_dict(), step=optimizer.global_step)
own = dict(next_draw=torch.rand(1))
"""


@pytest.fixture
def jobs(tmp_path):
    running = Jobs(tmp_path)
    yield running
    running.stop()


def at_every_step(trace):
    """Kills that leave the server at step 0, 1, 2 and so on, taking the loop's lines in turn."""
    first, second, *_ = (n for n, line in enumerate(trace) if line == STEP)
    lines = itertools.cycle(trace[first + 1 : second + 1])
    # A process that resumes runs the last step again, so its third iteration follows one new step.
    visits = [1, 2] + [3] * (trace.count(STEP) - 2)
    return [*map(Kill, lines, visits), Kill(CLOSE, 1)]


def test_one_run_that_is_killed_at_every_step(jobs):
    calm = jobs.run(SCRIPT, [[]])
    assert not calm.raised, calm.raised.traceback
    trace = calm.finished[0].trace

    killed = jobs.run(SCRIPT, [at_every_step(trace)])

    assert not killed.raised, killed.raised.traceback
    assert killed.kills == trace.count(STEP) + 1
    assert results.differences(killed.values(0), calm.values(0), results.same_bits) == []
