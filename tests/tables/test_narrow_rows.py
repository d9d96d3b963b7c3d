"""Tables that hold their rows as f16 or bf16."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stepwell
from stepwell import Rows, Table
from tests.tables.jobs import DIM, IDS, firsts, open_counter, table_status

NUMPY = {"f16": np.float16, "bf16": ml_dtypes.bfloat16}

pytestmark = pytest.mark.parametrize("dtype", NUMPY)


def rounded(values, dtype):
    return values.astype(NUMPY[dtype]).astype("f")


def test_first_and_written_values_are_rounded_to_nearest(any_client, new_name, dtype, device):
    def open_as(dtype):
        table = Table(DIM, stepwell.SGD(), dtype=dtype, device=device)
        return any_client.open(new_name(), tables={"t": table})

    with open_as("f32") as wide, open_as(dtype) as narrow:
        values = wide.lookup("t", IDS)
        assert_array_equal(narrow.lookup("t", IDS), rounded(values, dtype))
        narrow.load_rows("t", IDS, 3 * values)
        assert_array_equal(narrow.lookup("t", IDS), rounded(3 * values, dtype))


def test_steps_too_small_to_round_to_add_up_on_average(client, name, dtype):
    start = {"t": (IDS, np.full((len(IDS), DIM), 1.5))}
    spacing = float(ml_dtypes.finfo(NUMPY[dtype]).eps)
    with open_counter(client, name, table={"dtype": dtype}, rows=start) as model:
        for _ in range(20):
            model.step({"t": Rows(IDS, np.full((len(IDS), DIM), spacing / 8))})
        rows = model.lookup("t", IDS)
    assert_array_equal(rows, rounded(rows, dtype))
    moves = (1.5 - rows) / spacing
    assert moves.mean() == pytest.approx(20 / 8, rel=0.02)
    assert moves.var() == pytest.approx(20 * (1 / 8) * (7 / 8), rel=0.1), (
        "draws are not independent"
    )


def test_a_row_and_its_state_take_half_the_room(client, new_name, dtype):
    def size(dtype):
        tables = {"t": Table(256, stepwell.Adam(), dtype=dtype)}
        with client.open(new_name(), tables=tables) as model:
            model.step({"t": Rows(IDS, np.ones((len(IDS), 256)))})
        status = table_status(client, model.name)
        assert status.dtype == dtype
        return status.bytes

    assert size(dtype) == pytest.approx(size("f32") / 2, rel=0.05)


def test_a_write_beyond_the_types_range_is_refused(any_client, name, dtype):
    huge = {"f16": 7e4, "bf16": 3.4e38}[dtype]
    with open_counter(any_client, name, table={"dtype": dtype}) as model:
        with pytest.raises(stepwell.NonFinite, match='"t"'):
            model.load_rows("t", [1, 2], [[1.0] * DIM, [huge] * DIM])
        assert firsts(model, 1, 2) == [0, 0]
