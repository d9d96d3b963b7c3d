"""The errors that a script may end with in place of DDP's result."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests.differential.parts import Parts


class Refusal(NamedTuple):
    name: str
    applies: Callable[[Parts], object]
    #: A pattern for the remedy, which the message must name.
    remedy: str


def _edits_differ(parts):
    """Under DDP, the ranks of such a script drift apart."""
    return parts.embedding == "max_norm" or (parts.edit == "noise" and parts.seeding != "alike")


REFUSALS = (
    Refusal(
        "clipping before the mean",
        lambda parts: parts.gradient_edit in ("norm clip", "value clip"),
        r"clip=",
    ),
    Refusal("float64", lambda parts: parts.has("float64") and not parts.narrow, r"narrow=True"),
    Refusal(
        "an optimizer that is not wrapped",
        lambda parts: not parts.second_is_wrapped,
        r"wrapped optimizer",
    ),
    Refusal("edits that differ by rank", _edits_differ, r"values that all workers have"),
    Refusal(
        "an edit of a sparse embedding",
        lambda parts: parts.sparse and parts.edit == "decay all",
        r"sparse=False",
    ),
    Refusal(
        "momentum for a sparse embedding, after wrapping",
        lambda parts: parts.sparse and parts.scheduler == "one cycle",
        r"make the scheduler that does, before wrapping",
    ),
    Refusal(
        "parting shared storage",
        lambda parts: parts.tie == "storage" and parts.pruning == "removed",
        r"tie them or part them before",
    ),
)


def expected(parts, raised):
    """The name of the refusal that this error is, or None if these parts give no cause for it."""
    if raised.kind != "stepwell.InvalidArgument":
        return None
    fitting = (r for r in REFUSALS if r.applies(parts) and re.search(r.remedy, raised.message))
    return next((refusal.name for refusal in fitting), None)
