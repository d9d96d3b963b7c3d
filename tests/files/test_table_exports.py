"""Exports of tables alone, whole or of what has changed, and `stepwell rows`."""

import functools
import json
import threading

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import stepwell
from stepwell import Rows, Table
from tests.conformance.drivers import BIN
from tests.files.samples import edit
from tests.python.waiting import in_background, run_command
from tests.sharding import job


@pytest.fixture
def cli(lead):
    return functools.partial(job.cli, lead)


@pytest.fixture
def client(lead):
    return stepwell.connect(lead, timeout=120)


@pytest.fixture
def model(client, name):
    """At step 1, with the rows -1 and 7 of "t", and 7 of "u"."""
    tables = {"t": Table(2, init=None), "u": Table(1, init=None, device="disk", dtype="f16")}
    opened = client.open(name, {"w": np.ones(1)}, tables=tables, optimizer=stepwell.SGD(lr=1))
    opened.step({"t": Rows([-1, 7], [[-0.1, 2], [-3, 4]]), "u": Rows([7], [[-5]])})
    return opened


def rows_in(tensors, table):
    ids, values = tensors[f"{table}.ids"].tolist(), tensors[f"{table}.weight"].tolist()
    return dict(zip(ids, values, strict=True))


def scan_entries(path):
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    return {key.split(".")[1]: int(metadata[key]) for key in metadata if "stepwell." in key}


def test_a_table_is_exported_alone_and_imported_as_a_model(cli, client, model, name, path):
    said = cli("export", name, path, "--table", "t")
    assert f'step 1 of table "t" of "{name}" (generation {model.generation}: 2 rows)' in said
    tensors = safetensors.numpy.load_file(path)
    assert tensors.keys() == {"t.ids", "t.weight"}
    assert rows_in(tensors, "t") == {-1: [np.float32(0.1), -2], 7: [3, -4]}
    assert scan_entries(path) == {"step": 1, "generation": model.generation}

    assert " and 1 table as " in cli("import", f"{name}-twin", path)
    twin = client.open(f"{name}-twin", tables={"t": Table(2, stepwell.SGD(lr=1), init=None)})
    twin.step({"t": Rows([7], [[1, 1]])})
    assert (twin.global_step, twin.lookup("t", [7]).tolist()) == (1, [[2, -5]])
    cli("export", f"{name}-twin", path)
    assert scan_entries(path) == {}


def test_changes_are_exported_with_the_ids_that_went(cli, client, model, name, path):
    cli("export", name, path, "--table", "t", "--since", "1")
    assert [each.size for each in safetensors.numpy.load_file(path).values()] == [0, 0, 0]

    model.delete_rows("t", [-1])
    model.step({"t": Rows([8], [[1, 1]]), "u": Rows([7], [[1]])})
    said = cli("export", name, path, "--since", "1", "--generation", str(model.generation))
    assert "step 2 of 2 tables" in said
    assert "since step 1: 2 rows, 1 deleted" in said
    tensors = safetensors.numpy.load_file(path)
    assert (rows_in(tensors, "t"), tensors["t.deleted"].tolist()) == ({8: [-1, -1]}, [-1])
    assert (rows_in(tensors, "u"), tensors["u.deleted"].tolist()) == ({7: [4]}, [])
    assert scan_entries(path) == {"step": 2, "since": 1, "generation": model.generation}

    listed = json.loads(cli("inspect", path, "--json"))
    assert (listed["global_step"], listed["since"], listed["verified"]) == (2, 1, True)
    assert [table["deleted"] for table in listed["tables"]] == [1, 0]
    refusal = cli("import", f"{name}-twin", path, succeeds=False)
    assert "only the rows that changed after step 1" in refusal
    assert f"{name}-twin" not in client.status().models
    edit(path, **{"t.deleted": np.int64([7])})
    assert '"t.deleted" of table "t" does not match' in cli("inspect", path, succeeds=False)


def test_a_checkpoints_table_goes_to_standard_output(cli, lead, model, name):
    cli("checkpoint", name, "first")
    model.step({"u": Rows([7], [[1]])})
    options = ["--table", "u", "--checkpoint", "first", "--precision", "half"]
    command = [BIN / "stepwell", "--address", lead, "export", name, "-", *options]
    done = run_command(command, capture_output=True)
    assert done.returncode == 0, done.stderr
    tensors = safetensors.numpy.load(done.stdout)
    assert (rows_in(tensors, "u"), tensors["u.weight"].dtype) == ({7: [5]}, np.float16)
    assert b"exported step 1" in done.stderr


def test_an_export_that_is_refused_leaves_the_earlier_file(cli, model, name, path):
    path.write_text("earlier")
    cli("checkpoint", name, "first")
    model.load_rows("t", [1], [[1e6, 0]])
    refused = functools.partial(cli, "export", name, succeeds=False)
    assert "overflows half" in refused(path, "--table", "t", "--precision", "half")
    assert '"absent"' in refused(path, "--table", "absent")
    assert "only safetensors" in refused(path.with_suffix(".bpk"), "--table", "t")
    assert "leave out --since" in refused(path, "--since", "2")
    cli("restore", name, "first")
    stale = ["--since", "1", "--generation", str(model.generation)]
    assert "leave out --since" in refused(path, "--table", "t", *stale)
    assert [each.read_text() for each in path.parent.iterdir()] == ["earlier"]


def test_changes_exported_during_training_are_of_one_step(cli, client, lead, name, path):
    table = Table(64, stepwell.SGD(lr=1), init=None)
    model = client.open(name, tables={"t": table, "u": table})
    down = dict.fromkeys("tu", Rows(np.arange(5000), np.full((5000, 64), -1, np.float32)))
    model.step(down)
    done = threading.Event()

    def count():
        while not done.is_set():
            model.step(down)

    def check(*tables):
        tensors = safetensors.numpy.load_file(path)
        for each in tables:
            assert sorted(tensors[f"{each}.ids"]) == list(range(5000))
            assert np.unique(tensors[f"{each}.weight"]).tolist() == [scan_entries(path)["step"]]

    counting = in_background(count)
    try:
        cli("export", name, path, "--table", "t", "--since", "0")
        check("t")
        command = [BIN / "stepwell", "--address", lead, "export", name, path, "--since", "0"]
        both = run_command(command, capture_output=True, text=True)
        if both.returncode == 0:
            check("t", "u")
        else:
            assert "a file is of one step; export each with --table" in both.stderr
    finally:
        done.set()
        counting.result()


def test_rows_are_shown_by_id_or_all(cli, model, name):
    shown = cli("rows", name, "t", "7", "-1", "-5", str(2**64 - 1))
    assert shown == "7\t3 -4\n-1\t0.1 -2\n-5\t0 0\t(not stored)\n-1\t0.1 -2\n"
    assert sorted(cli("rows", name, "t").splitlines()) == ["-1\t0.1 -2", "7\t3 -4"]
    assert json.loads(cli("rows", name, "u", "7", "--json", "010")) == {
        "table": "u",
        "dim": 1,
        "rows": [{"id": 7, "step": 1, "values": [5]}, {"id": 10, "step": None, "values": [0]}],
    }

    cli("checkpoint", name, "first")
    model.delete_rows("u", [7])
    facts = {"table": "u", "dim": 1, "global_step": 1, "generation": model.generation}
    assert json.loads(cli("rows", name, "u", "--json")) == facts | {"rows": []}
    kept = json.loads(cli("rows", name, "u", "--json", "--checkpoint", "first"))
    assert kept["rows"] == [{"id": 7, "values": [5]}]
    assert cli("rows", name, "u", "7", "--checkpoint", "first") == "7\t5\n"
    for ids in ([], ["1"]):
        assert '"absent"' in cli("rows", name, "absent", *ids, succeeds=False)
