"""The quick set of scripts notices when a fault is put back into the wrapper."""

import pytest

from tests.differential import faults
from tests.differential.harness import NOT_AS_DDP, NOT_AS_UNDISTURBED
from tests.differential.parts import QUICK_SEEDS, draw

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("fault", "has_cause", "summary"),
    [
        (
            faults.generators_are_not_restored,
            lambda parts: parts.data == "torch" or parts.has("dropout"),
            NOT_AS_UNDISTURBED,
        ),
        (
            faults.edits_through_data_are_not_seen,
            lambda parts: parts.edit in ("clamp data", "decay all", "swap", "follow"),
            NOT_AS_DDP,
        ),
        (faults.all_buffers_are_averaged, lambda parts: parts.has("queue", "centre"), NOT_AS_DDP),
    ],
    ids=["generators", "edits", "buffers"],
)
def test_a_fault_is_caught_by_the_values_that_it_changes(harness, fault, has_cause, summary):
    def catches(parts):
        failure = harness.failure_of(parts, fault=fault)
        by_values = failure and failure.summary == summary and not failure.raised
        return by_values and not harness.failure_of(parts)

    assert any(catches(parts) for parts in map(draw, QUICK_SEEDS) if has_cause(parts))
