"""An export of the weights has the names, types and shapes that its tensors stand for."""

import ml_dtypes
import numpy as np
import pytest

import stepwell
from tests.files import raw_models
from tests.files.raw_models import parameter, table, tensors_of
from tests.files.samples import WEIGHT, entry, read_safetensors, safetensors_bytes
from tests.sharding import job

TYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
PAIRS = WEIGHT.reshape(3, 2)


def in_file(values, dtype):
    return dtype, list(values.shape), values.astype(TYPES[dtype]).tobytes()


def test_floats_have_their_own_types_only_among_the_weights_alone(lead, name, path):
    raw_models.create(lead, name, [parameter(each, WEIGHT, file_dtype=each) for each in TYPES])
    for flags in ([], ["--weights-only", "--precision=full"]):
        job.cli(lead, "export", name, path, *flags)
        assert read_safetensors(path) == {each: in_file(WEIGHT, "F32") for each in TYPES}

    for model in (name, f"{name}-again"):
        job.cli(lead, "export", model, path, "--weights-only")
        assert read_safetensors(path) == {each: in_file(WEIGHT, each) for each in TYPES}
        job.cli(lead, "import", f"{model}-again", path)


@pytest.mark.parametrize("flags", [[], ["--weights-only"], ["--precision=double"]], ids=str)
def test_a_complex_parameter_comes_back_as_it_went(cli, client, name, path, flags):
    path.write_bytes(safetensors_bytes({"z": entry([3], 0, 24, "C64")}, PAIRS.tobytes()))
    cli("import", name, path)
    cli("export", name, path.with_suffix(".mpk"))
    cli("import", f"{name}-burn", path.with_suffix(".mpk"))
    cli("export", f"{name}-burn", path, *flags)
    assert read_safetensors(path) == {"z": ("C64", [3], PAIRS.tobytes())}
    cli("import", f"{name}-again", path)
    assert client.read(f"{name}-again").params["z"].tolist() == PAIRS.tolist()


@pytest.mark.parametrize("ending", ["safetensors", "bpk", "mpk"])
def test_a_table_that_stands_for_a_tensor_is_written_as_one(lead, name, path, ending):
    rows = np.random.default_rng(0).standard_normal((100_000, 4), np.float32)
    rows[[5, -1]] = 0  # These two are never loaded.
    spec = table("t", 4, {"dense_rows": len(rows)}, aliases=["tied"], file_dtype="BF16")
    raw_models.create(lead, name, [spec])
    ids = np.flatnonzero(rows.any(axis=1))
    stepwell.connect(lead).open(name).load_rows("t", ids, rows[ids])

    job.cli(lead, "export", name, path.with_suffix(f".{ending}"), "--weights-only")
    job.cli(lead, "import", f"{name}-again", path.with_suffix(f".{ending}"))
    job.cli(lead, "export", f"{name}-again", path, "--weights-only")
    assert read_safetensors(path) == dict.fromkeys(["t", "tied"], in_file(rows, "BF16"))
    job.cli(lead, "export", f"{name}-again", path)
    assert read_safetensors(path).keys() == {"t.ids", "t.weight", "t.steps"}


@pytest.mark.parametrize(
    ("options", "row", "cause"),
    [({}, 2, "a row 2"), ({}, -1, "a row -1"), ({"init": {"std": 1}}, 0, "holds only 1")],
)
def test_a_table_that_does_not_fit_its_tensor_is_refused(
    server, client, cli, name, path, options, row, cause
):
    raw_models.create(server.address, name, [table("t", 1, {"dense_rows": 2, **options})])
    client.open(name).load_rows("t", [row], np.ones((1, 1), np.float32))
    error = cli("export", name, path, "--weights-only", succeeds=False)
    assert '"t"' in error
    assert cause in error


@pytest.mark.parametrize("way", ["export", "copy"])
def test_a_removed_tensor_stays_behind_and_shared_values_stay_shared(
    server, client, cli, name, path, way
):
    tensors = [parameter("gone", [1]), parameter("a", [2]), parameter("b", [2], shares="a")]
    raw_models.create(server.address, name, [*tensors, table("t", 1, {})])
    client.open(name).load_rows("t", [7], np.ones((1, 1), np.float32))
    raw_models.amend(server.address, name, {"index": 0, "remove": True})
    twin = f"{name}-twin"
    if way == "copy":
        cli("copy", name, "--to", server.address, "--as", twin)
    else:
        cli("export", name, path)
        assert "gone" not in read_safetensors(path)
        cli("import", twin, path)

    assert [tensor.name for tensor in tensors_of(server.address, twin)] == ["a", "b", "t"]
    model = client.open(twin)
    model.step({"b": np.ones(1, np.float32)})
    assert (model.params["a"], model.params["b"], model.lookup("t", [7])) == (1, 1, 1)
