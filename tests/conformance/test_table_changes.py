"""Tables are added, changed, edited and dropped while their model trains."""

import pytest

import stepwell
from stepwell import Rows
from tests.conformance.actor import PLAIN, ZEROS, create_together
from tests.conformance.drivers import DRIVERS
from tests.python.waiting import in_background

ONE = Rows([1], [[1, 1]])
OPTIONS = ("admit_after", "expire_after", "max_rows", "device")


@pytest.fixture(params=DRIVERS)
def language(request):
    """The Rust crate has no tables."""
    return request.param


def step_together(workers, grads, **options):
    for stepping in [in_background(worker.step, grads, **options) for worker in workers]:
        stepping.result()


def test_a_table_is_added_with_an_optimizer_of_its_own_and_the_first_counts(connect, name):
    first, second = workers = create_together([connect(), connect()], name)
    step_together(workers, {"w": [1]})
    first.add(tables={"t": ZEROS | {"optimizer": PLAIN | {"lr": 4}}, "u": ZEROS})
    second.add(tables={"t": ZEROS | {"optimizer": PLAIN | {"lr": 8}}, "u": ZEROS})
    # An override makes each worker send the options that it knows.
    halved = [{"params": ["w"], "optimizer": PLAIN | {"lr": 0.5}}]
    step_together(workers, {"w": [1], "t": ONE, "u": ONE}, groups=halved)
    found = second.lookup_several({"t": [1], "u": [1]})
    assert (found["t"].tolist(), found["u"].tolist()) == ([[-4, -4]], [[-1, -1]])
    assert first.values() == {"w": [-1.5]}


def test_a_tables_options_are_changed_kept_and_removed(create, name, device):
    worker, other = create(), {"cpu": "disk", "disk": "cpu"}[device]
    worker.step({"t": ONE})
    worker.alter_table(table="t", admit_after=2, expire_after=9, max_rows=5, device=other)
    assert worker.table_status(name, "t", *OPTIONS) == [2, 9, 5, other]
    worker.step({"t": Rows([1, 2], [[1, 1], [1, 1]])})
    assert worker.scan("t").rows == {1: [-2, -2]}

    worker.alter_table(table="t", expire_after=None, cache_bytes=None)
    for table, options in [("t", {"max_rows": 0}), ("absent", {"max_rows": 1}), ("w", {})]:
        with pytest.raises(stepwell.InvalidArgument, match=f"""["']{table}["']"""):
            worker.alter_table(table=table, **options)
    assert worker.table_status(name, "t", *OPTIONS) == [2, None, 5, other]


def test_opening_again_replaces_the_options_that_are_not_at_their_defaults(connect, name):
    worker = connect().create(name, tables={"t": ZEROS | {"admit_after": 2, "max_rows": 7}})
    worker.open(model=name, tables={"t": ZEROS | {"expire_after": 5, "max_rows": 9}}, device="disk")
    assert worker.table_status(name, "t", *OPTIONS) == [2, 5, 9, "disk"]
    worker.open(model=name, tables={"t": ZEROS})
    assert worker.table_status(name, "t", *OPTIONS) == [2, 5, 9, "disk"]
    worker.open(model=name, tables={"t": ZEROS | {"device": "cpu"}})
    assert worker.table_status(name, "t", *OPTIONS) == [2, 5, 9, "cpu"]
    with pytest.raises(stepwell.InvalidArgument, match="dtype"):
        worker.open(model=name, tables={"t": ZEROS | {"dtype": "f16"}})


def test_a_table_is_dropped_and_another_takes_its_name(create, name):
    worker = create({"t": ZEROS | {"optimizer": {"kind": "Adagrad"}}, "u": ZEROS})
    worker.step({"t": ONE, "u": ONE})
    for _ in range(2):
        worker.drop_table(table="t")
    assert worker.status(model=name)["tables"].keys() == {"u"}
    for call in (lambda: worker.lookup("t", [1]), lambda: worker.step({"t": ONE})):
        with pytest.raises(stepwell.InvalidArgument, match=r"""["']t["']"""):
            call()
    with pytest.raises(stepwell.InvalidArgument, match="absent"):
        worker.drop_table(table="absent")

    worker.add(tables={"t": ZEROS | {"dim": 1}})
    worker.step({"w": [1], "t": Rows([2], [[1]]), "u": ONE}, lr=2)
    assert (worker.scan("t").rows, worker.scan("u").rows) == ({2: [-2]}, {1: [-3, -3]})
    assert worker.values() == {"w": [-2]}


def test_an_editor_changes_rows_and_tables_without_a_seat(create, connect, name):
    worker, editor = create({"t": ZEROS | {"optimizer": {"kind": "Adagrad", "lr": 1}}}), connect()
    with pytest.raises(stepwell.NotFound, match="absent"):
        editor.edit(model="absent")
    editor.edit(model=name)
    worker.step({"t": Rows([1, 2], [[2, 2], [2, 2]])})
    records = editor.get_rows("t", [1])
    assert records.state["sum"].tolist() == [[4, 4]]
    editor.delete_rows(table="t", ids=[1, 2, 12345])
    editor.load_rows(table="t", ids=[3], values=[[5, 6]])
    editor.put_rows("t", records)
    assert worker.scan("t").rows == {1: [-1, -1], 3: [5, 6]}
    with pytest.raises(stepwell.InvalidArgument, match=r"""["']t["']"""):
        editor.load_rows(table="t", ids=[3], values=[[1, 2, 3]])

    worker.add(tables={"u": ZEROS})
    editor.load_rows(table="u", ids=[3], values=[[7, 8]])
    assert editor.lookup("u", [3]).tolist() == [[7, 8]]
    editor.drop_table(table="t")
    worker.step({"w": [1], "t": ONE, "u": Rows([3], [[1, 1]])}, lr=2)  # It has not heard yet.
    assert (worker.values(), worker.scan("u").rows) == ({"w": [-2]}, {3: [5, 6]})
    assert [seat["name"] for seat in editor.status(model=name)["workers"]] == ["0"]


def test_a_purge_names_the_checkpoints_that_are_left_or_deletes_them(create, name):
    worker = create()
    worker.step({"t": Rows([1, 2], [[1, 1], [2, 2]])})
    worker.checkpoint(model=name, name="kept")
    worker.delete_rows(table="t", ids=[1])
    assert worker.purge(model=name) == ["kept"]
    assert worker.purge(model=name, delete_checkpoints=True) == []
    assert worker.checkpoints(model=name) == []
    worker.step({"t": Rows([2], [[1, 1]])})
    assert worker.scan("t").rows == {2: [-3, -3]}
    with pytest.raises(stepwell.NotFound, match="absent"):
        worker.purge(model="absent")
