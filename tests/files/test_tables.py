"""Tables go through files and copies with all that training needs."""

import json
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import stepwell
from stepwell import Normal, Rows, Table
from tests.files.samples import ENDINGS, edit
from tests.files.test_resume import carry
from tests.python.waiting import in_background
from tests.sharding import job

IDS = np.arange(-20, 20) * 2**57
TABLES = {
    "users": Table(3, init=Normal(1, 7), admit_after=2, expire_after=4),
    "items": Table(2, stepwell.RowwiseAdagrad(lr=0.1), device="disk"),
    "unused": Table(1),
}


def join(client, name):
    return client.open(name, {"w": np.ones(2)}, tables=TABLES, optimizer=stepwell.Adam(lr=0.1))


def advance(model, steps):
    """Returns all that the model then holds."""
    for _ in range(steps):
        ids = np.random.default_rng(model.global_step).choice(IDS, 15)
        rows = {name: Rows(ids, np.cos(model.lookup(name, ids))) for name in ("users", "items")}
        model.step({"w": np.cos(model.params["w"]), **rows})
    held = [model.params["w"]]
    for records in (model.get_rows(name, IDS) for name in TABLES):
        held += [records.values, records.steps, *records.state.values()]
    return [array.tobytes() for array in held]


@pytest.fixture
def trained(client, name):
    model = join(client, name)
    advance(model, 5)
    return model


def devices(client, name):
    return {table.device for table in client.status(name).models[name].tables.values()}


@pytest.mark.parametrize("ending", ["safetensors", "bpk", "mpk"])
def test_what_the_first_release_exported_carries_on(cli, client, trained, name, ending):
    """That release exported the files from a model like `trained`."""
    folder = Path(__file__).parent / "format-1"
    cli("import", f"{name}-twin", folder / f"model.{ending}")
    twin = join(client, f"{name}-twin")
    assert twin.global_step == 5
    # NumPy's cosine, which made the gradients, rounds differently from one CPU to another.
    for model in (trained, twin):
        advance(model, 3)
    np.testing.assert_allclose(twin.params["w"], trained.params["w"], atol=1e-5)
    for table in TABLES:
        np.testing.assert_allclose(twin.lookup(table, IDS), trained.lookup(table, IDS), atol=1e-5)


@pytest.mark.parametrize("ending", ENDINGS)
def test_tables_carry_on_with_the_same_bits(server, client, trained, name, tmp_path, ending):
    carry(name, tmp_path, ending, server, server, f"{name}-twin")
    assert advance(client.open(f"{name}-twin"), 5) == advance(trained, 5)
    assert devices(client, f"{name}-twin") == {"cpu", "disk"}


@pytest.mark.parametrize("way", ["file", "copy"])
def test_tables_go_to_three_shards_on_disk_and_back(
    server, client, three_shards, trained, name, path, way
):
    def move(source, target, new_name, device):
        if way == "copy":
            where = ["--to", target.address, "--as", new_name, "--device", device]
            job.cli(source.address, "copy", name, *where)
        else:
            job.cli(source.address, "export", name, path)
            job.cli(target.address, "import", new_name, path, "--device", device)
        assert devices(job.connect(target), new_name) == {device}
        return job.connect(target).open(new_name)

    assert advance(move(server, three_shards, name, "disk"), 3) == advance(trained, 3)
    assert advance(move(three_shards, server, f"{name}-back", "cpu"), 3) == advance(trained, 3)


@pytest.mark.parametrize("way", ["file", "copy"])
def test_narrow_bounded_and_altered_tables_carry_on_without_the_dropped(
    cli, client, three_shards, name, path, way
):
    tables = {
        "dropped": Table(2, stepwell.Adagrad()),
        "users": Table(3, dtype="bf16", max_rows=12),
        "items": Table(2, stepwell.RowwiseAdagrad(lr=0.1), dtype="f16", admit_after=3),
        "unused": Table(1),
    }
    model = client.open(name, {"w": np.ones(2)}, tables=tables, optimizer=stepwell.Adam(lr=0.1))
    advance(model, 4)
    model.drop_table("dropped")
    model.alter_table("items", admit_after=1)  # Its sightings count again below.
    if way == "copy":
        cli("copy", name, "--to", three_shards.address)
    else:
        cli("export", name, path)
        job.cli(three_shards.address, "import", name, path)

    copied = job.connect(three_shards).status(name).models[name].tables
    assert {table: (each.dtype, each.max_rows) for table, each in copied.items()} == {
        "users": ("bf16", 12),
        "items": ("f16", None),
        "unused": ("f32", None),
    }
    twin = job.connect(three_shards).open(name)
    for each in (model, twin):
        each.alter_table("items", admit_after=3)
    for _ in range(4):
        assert advance(twin, 1) == advance(model, 1)


def test_the_weights_of_a_bounded_table_are_all_imported(cli, client, name, path):
    model = client.open(name, tables={"t": Table(1, stepwell.SGD(lr=1), init=None, max_rows=2)})
    for touched in range(5):
        model.step({"t": Rows([touched], [[-1]])})
    for number, options in enumerate([["--weights-only"], ["--table", "t"]]):
        cli("export", name, path, *options)
        cli("import", f"{name}-{number}", path)
        assert client.read(f"{name}-{number}").lookup("t", [2, 3, 4]).tolist() == [[0], [1], [1]]


def test_a_table_is_ordinary_tensors(cli, trained, name, path):
    cli("export", name, path)
    tensors = safetensors.numpy.load_file(path)
    assert set(tensors["items.ids"]) == set(IDS[trained.get_rows("items", IDS).steps >= 0])
    records = trained.get_rows("users", tensors["users.ids"])
    assert tensors["users.weight"].tolist() == records.values.tolist()
    assert tensors["users.state.exp_avg"].tolist() == records.state["exp_avg"].tolist()
    assert set(tensors["users.sightings.counts"]) == {1}

    listed = {
        table["name"]: table for table in json.loads(cli("inspect", path, "--json"))["tables"]
    }
    assert listed["items"]["rows"] == len(tensors["items.ids"])
    assert "rowwise_adagrad" in cli("inspect", path)


def test_rows_may_be_added_but_no_id_twice(cli, client, trained, name, path):
    cli("export", name, path)
    tensors = safetensors.numpy.load_file(path)
    items = {k: np.concatenate([v, v[:1]]) for k, v in tensors.items() if k.startswith("items.")}
    items["items.weight"][-1] = 7
    edit(path, **items)
    cause = f'table "items": "items.ids" repeats the id {items["items.ids"][0]}'
    for flags in ([], ["--edited"]):
        assert cause in cli("import", f"{name}-twin", path, *flags, succeeds=False)

    items["items.ids"][-1] = 12345
    edit(path, **items)
    cli("import", f"{name}-twin", path, "--edited")
    rows = client.read(f"{name}-twin").lookup("items", items["items.ids"])
    assert rows.tolist() == items["items.weight"].tolist()


@pytest.mark.slow
def test_an_id_that_repeats_among_millions_is_found(cli, client, name, path):
    client.open(name, tables={"t": Table(1, stepwell.SGD())})
    cli("export", name, path, "--weights-only")
    ids = np.append(np.arange(5_000_000), 1234)
    edit(path, **{"t.ids": ids, "t.weight": np.zeros((len(ids), 1), np.float32)})
    assert "repeats the id 1234;" in cli("inspect", path, "--edited", succeeds=False)


def test_weights_alone_start_a_new_run(cli, client, trained, name, path):
    cli("export", name, path, "--weights-only", "--precision", "half")
    columns = {f"{table}.{column}" for table in TABLES for column in ("ids", "weight")}
    tensors = safetensors.numpy.load_file(path)
    assert tensors.keys() == {"w", *columns}

    cli("import", f"{name}-twin", path)
    twin, ids = join(client, f"{name}-twin"), tensors["users.ids"]
    records = twin.get_rows("users", ids)
    assert records.values.tolist() == trained.lookup("users", ids).astype(np.float16).tolist()
    assert not records.state["exp_avg"].any()
    advance(twin, 1)
    assert twin.global_step == 1


@pytest.mark.parametrize("language", ["python", "cpp"])
def test_the_weights_of_tables_alone_take_their_optimizers_when_opened(
    server, cli, client, new_actor, name, path, language
):
    client.open(name, tables={"t": Table(1, stepwell.SGD(lr=1))}).load_rows("t", [1], [[5.0]])
    cli("export", name, path, "--weights-only")
    cli("import", f"{name}-twin", path)
    twin = new_actor(language, server.address)
    twin.open(model=f"{name}-twin", tables={"t": {"dim": 1, "optimizer": {"kind": "SGD", "lr": 2}}})
    twin.step({"t": Rows([1], [[1]])})
    assert twin.lookup("t", [1]).tolist() == [[3]]


@pytest.mark.parametrize("servers", ["server", "three_shards"])
def test_an_export_during_training_has_the_rows_of_one_step(request, name, path, servers):
    servers = request.getfixturevalue(servers)
    table = Table(256, stepwell.SGD(lr=1), init=None, device="disk", cache_bytes=2**19)
    model = job.connect(servers).open(name, tables={"t": table})
    down = {"t": Rows(np.arange(4000), np.full((4000, 256), -1, np.float32))}
    model.step(down)
    done = threading.Event()

    def count():
        while not done.is_set():
            model.step(down)

    counting = in_background(count)
    try:
        for _ in range(3):
            step = int(job.cli(servers.address, "export", name, path).split()[2])
            tensors = safetensors.numpy.load_file(path)
            assert sorted(tensors["t.ids"]) == list(range(4000))
            assert np.unique(tensors["t.weight"]).tolist() == [step]
    finally:
        done.set()
        counting.result()


DAMAGE = {
    "no ids": ("users.ids", None),
    "no steps": ("users.steps", None),
    "no state": ("users.state.exp_avg_sq", None),
    "no sightings": ("users.sightings.counts", None),
    "a row short": ("users.weight", lambda values: values[1:]),
    "narrow": ("users.weight", lambda values: values[:, 1:].copy()),
    "float ids": ("users.ids", lambda ids: ids.astype(np.float64)),
    "future": ("users.steps", lambda steps: steps + 100),
    "negative step": ("users.steps", lambda steps: steps * 0 - 1),
    "not finite": ("users.weight", lambda values: values * np.nan),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_table_is_refused_by_name(cli, client, trained, name, path, kind):
    cli("export", name, path)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors, (column, spoil) = safetensors.numpy.load_file(path), DAMAGE[kind]
    values = tensors.pop(column)
    if spoil:
        tensors[column] = spoil(values)
    safetensors.numpy.save_file(tensors, path, metadata)
    assert 'table "users"' in cli("import", f"{name}-twin", path, "--edited", succeeds=False)
    assert f"{name}-twin" not in client.status().models


def test_a_failed_export_of_a_table_leaves_no_file(cli, client, name, path):
    clashing = {"t.weight": np.ones(1)}
    model = client.open(name, clashing, tables={"t": Table(1)}, optimizer=stepwell.SGD())
    model.load_rows("t", [1], [[1e6]])
    assert "overflows half" in cli("export", name, path, "--precision=half", succeeds=False)
    assert 'needs the name "t.weight"' in cli("export", name, path, succeeds=False)
    assert not list(path.parent.iterdir())


def test_initial_rows_may_not_repeat_an_id(client, name):
    with pytest.raises(stepwell.InvalidArgument, match="id 7 twice"):
        client.open(
            name, tables={"t": Table(1, stepwell.SGD())}, rows={"t": ([7, 7], [[1.0], [2.0]])}
        )
