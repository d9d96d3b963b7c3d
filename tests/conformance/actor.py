"""What the tests hold: one client, in any language."""

from types import SimpleNamespace

import numpy as np

import stepwell
from tests.conformance.drivers import decode_array, decode_tensors, encode_array, encode_tensors
from tests.python.waiting import in_background

#: Subtracts the mean gradient, so that tests can state exact values.
PLAIN = {"kind": "SGD", "lr": 1.0}
#: A table whose rows start as zeros, for the same reason.
ZEROS = {"dim": 2, "init": None}


def _encode_ids(ids):
    return encode_array(np.asarray(ids, np.int64))


def _encode_rows(rows):
    encoded = {"ids": _encode_ids(rows.ids), "grads": encode_array(rows.grads)}
    if rows.offsets is not None:
        encoded["offsets"] = _encode_ids(rows.offsets)
    if rows.weights is not None:
        encoded["weights"] = encode_array(rows.weights)
    return encoded


def _by_row(values, ids):
    """The C++ client's rows are flat."""
    return values.reshape(len(ids), -1) if len(ids) else values.reshape(0)


class Actor:
    """Each of the driver's calls is a method, which raises errors as the Python client would."""

    def __init__(self, driver):
        self._driver = driver

    def __getattr__(self, call):
        return lambda **arguments: self._ask(call, **arguments)

    def create(self, model, params=None, *, optimizer=PLAIN, **options):
        """Opens a model whose default is one parameter, "w", of [0]."""
        self.open(model=model, params=params or {"w": [0]}, optimizer=optimizer, **options)
        return self

    def step(self, grads, values=None, **options):
        """A table's gradient is a `stepwell.Rows`."""
        if values is not None:
            options["set"] = encode_tensors(values)  # To a driver, "values" are a table's rows.
        dense = {name: g for name, g in grads.items() if not isinstance(g, stepwell.Rows)}
        for name in (name for name in grads if name not in dense):
            options.setdefault("rows", []).append({"name": name, **_encode_rows(grads[name])})
        return self._ask("step", grads=dense, **options)

    def lookup(self, table, ids):
        return _by_row(decode_array(self._ask("lookup", table=table, ids=ids)), ids)

    def lookup_several(self, wanted):
        arrays = {table: np.asarray(ids, np.int64) for table, ids in wanted.items()}
        found = decode_tensors(self._ask("lookup_several", wanted=arrays))
        return {table: _by_row(rows, wanted[table]) for table, rows in found.items()}

    def get_rows(self, table, ids):
        found = self._ask("get_rows", table=table, ids=ids)
        return stepwell.RowRecords(
            ids=decode_array(found["ids"]),
            values=_by_row(decode_array(found["values"]), ids),
            state={k: _by_row(rows, ids) for k, rows in decode_tensors(found["state"]).items()},
            steps=decode_array(found["steps"]),
        )

    def put_rows(self, table, records):
        arrays = vars(records) | {"steps": encode_array(records.steps)}
        self._ask("put_rows", table=table, **arrays)

    def scan(self, table, **options):
        """A whole scan: its `rows` as lists by id, and the set of ids that are `deleted`."""
        batches = self._ask("scan", table=table, **options)
        ids, values, deleted = (
            [each for batch in batches for each in decode_array(batch[key]).tolist()]
            for key in ("ids", "values", "deleted")
        )
        assert len({*ids, *deleted}) == len(ids) + len(deleted), "an id came twice"
        ((step, generation),) = {(batch["global_step"], batch["generation"]) for batch in batches}
        return SimpleNamespace(
            rows=dict(zip(ids, values, strict=True)),
            deleted=set(deleted),
            global_step=step,
            generation=generation,
            batches=len(batches),
        )

    def table_status(self, model, table, *keys):
        """The values under those keys."""
        status = self.status(model=model)["tables"][table]
        return [status[key] for key in keys]

    def send_signal(self, number):
        """To a driver that is a process of its own."""
        self._driver.signal(number)

    def view(self):
        state = self._ask("view")
        return SimpleNamespace(
            **state | {k: decode_tensors(state[k]) for k in ("params", "buffers")}
        )

    def values(self):
        """The parameters and buffers, as lists."""
        view = self.view()
        return {name: array.tolist() for name, array in (view.params | view.buffers).items()}

    def _ask(self, call, **arguments):
        for key in arguments.keys() & {"params", "buffers", "grads", "wanted", "state"}:
            arguments[key] = encode_tensors(arguments[key])
        for key, encode in (("ids", _encode_ids), ("values", encode_array)):
            if key in arguments:
                arguments[key] = encode(arguments[key])
        answer = self._driver.obey({"call": call, **arguments})
        if "error" in answer:
            raise getattr(stepwell, answer["error"])(answer["message"])
        return answer["result"]


def create_together(actors, model, params=None, **options):
    """Seats the actors as workers "0", "1" and so on of one job."""
    opening = [
        in_background(actor.create, model, params, worker=str(rank), workers=len(actors), **options)
        for rank, actor in enumerate(actors)
    ]
    return [opened.result() for opened in opening]


def create_in_turn(connect, model, workers, **options):
    """Seats a new actor under each name, in a mode whose workers need not come together."""
    return [connect().create(model, worker=worker, **options) for worker in workers]
