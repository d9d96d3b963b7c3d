"""Generated scripts give DDP's result or a named error, and the same bits after a kill.

`python -m tests.differential SEED` cuts a script that fails down to the parts that it needs.
"""

import pytest

from tests.differential.parts import QUICK_SEEDS, SLOW_SEEDS, draw


@pytest.mark.parametrize(
    "seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]
)
def test_a_script_keeps_the_rule(harness, seed):
    harness.check(draw(seed))
