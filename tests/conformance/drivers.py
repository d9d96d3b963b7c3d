"""The clients under test. Each has a driver, which turns JSON into calls of that client.

A driver holds one client, and then one model, reader or editor. It reads a request from a line of
its input, and writes a line in answer:

    {"call": "step", "grads": [{"name": "w", "shape": [1], "f32": "AACAPw=="}], "lr": 0.5}
    {"result": {"global_step": 1, ...}}    or    {"error": "Timeout", "message": "..."}

The calls and their keys are the methods of `PythonDriver` and their arguments; a key that is left
out takes the client's default. A tensor travels as its bytes in base64, under `f32` or `i64`.

To add a client, write such a program, and list it in `DRIVERS`.
"""

import base64
import dataclasses
import json
import os
import subprocess
from pathlib import Path

import numpy as np

import stepwell
from tests.burn import cargo

_USUAL_SERVER = Path(__file__).resolve().parents[2] / "build" / "bin" / "stepwell-server"
BIN = Path(os.environ.get("STEPWELL_SERVER", _USUAL_SERVER)).parent
_TYPES = {"f32": np.float32, "i64": np.int64}


def encode_tensors(tensors):
    """Plain Python numbers count as floats."""
    encoded = []
    for name, value in tensors.items():
        kind = "i64" if getattr(value, "dtype", None) == np.int64 else "f32"
        text = base64.b64encode(np.asarray(value, _TYPES[kind]).tobytes()).decode()
        encoded.append({"name": name, "shape": list(np.shape(value)), kind: text})
    return encoded


def decode_tensors(encoded):
    def elements(tensor):
        kind = "i64" if "i64" in tensor else "f32"
        return np.frombuffer(base64.b64decode(tensor[kind]), _TYPES[kind])

    return {tensor["name"]: elements(tensor).reshape(tensor["shape"]) for tensor in encoded}


def encode_array(array):
    return encode_tensors({"": array})[0]


def decode_array(encoded):
    return decode_tensors([encoded])[encoded["name"]]


class ProgramDriver:
    """A driver in a process of its own."""

    def __init__(self, program):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([program], stdin=pipe, stdout=pipe, text=True)

    def obey(self, request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        assert line, f"the driver exited with {self._process.wait()}"
        return json.loads(line)

    def signal(self, number):
        self._process.send_signal(number)

    def stop(self):
        with self._process:
            self._process.kill()


def _build(options):
    """An optimizer, a mode or a schedule, whose class is named by "kind"."""
    return getattr(stepwell, options["kind"])(**_convert(options, leaving="kind"))


def _convert(arguments, leaving):
    return {
        k: _FROM_JSON[k](v) if k in _FROM_JSON else v for k, v in arguments.items() if k != leaving
    }


def _group(group):
    return {"params": group["params"], "optimizer": _build(group["optimizer"])}


def _table(options):
    return stepwell.Table(**_convert(options, leaving=None))


def _rows(rows):
    return stepwell.Rows(**{key: decode_array(rows[key]) for key in rows.keys() - {"name"}})


_FROM_JSON = {
    "ids": decode_array,
    "values": decode_array,
    "set": decode_tensors,
    "wanted": decode_tensors,
    "state": decode_tensors,
    "rows": lambda tables: {rows["name"]: _rows(rows) for rows in tables},
    "tables": lambda tables: {name: _table(options) for name, options in tables.items()},
    "init": lambda init: init and stepwell.Normal(**init),
    "params": decode_tensors,
    "buffers": decode_tensors,
    "grads": decode_tensors,
    "cursor": str.encode,
    "optimizer": _build,
    "mode": _build,
    "schedule": _build,
    "schedules": lambda schedules: [_build(schedule) for schedule in schedules],
    "groups": lambda groups: [_group(group) for group in groups],
    "clip": lambda clip: (stepwell.ClipValue if "limit" in clip else stepwell.ClipNorm)(**clip),
}


def _describe(table):
    options = _pick(table, "dim", "device", "dtype", "max_rows", "admit_after", "expire_after")
    return options | _pick(table, "rows", "earliest_since", "evictions")


def _pick(source, *names):
    return {name: getattr(source, name) for name in names}


class PythonDriver:
    """The driver of the Python client, which needs no process."""

    def obey(self, request):
        try:
            return {"result": getattr(self, request["call"])(**_convert(request, leaving="call"))}
        except stepwell.Error as error:
            return {"error": type(error).__name__, "message": str(error)}

    def stop(self):
        self._handle = None

    def connect(self, address, **options):
        self._client = stepwell.connect(address, **options)

    def open(self, model, workers=None, mode=None, remove=(), **options):
        mode = mode if workers is None else stepwell.Sync(workers)
        self._handle = self._client.open(model, mode=mode, **options, **dict.fromkeys(remove))

    def read(self, model, **options):
        self._handle = self._client.read(model, **options)

    def edit(self, model):
        self._handle = self._client.edit(model)

    def purge(self, model, **options):
        return self._client.purge(model, **options)

    def status(self, model):
        status = self._client.status(model).models[model]
        fields = _pick(status, "global_step", "run_id", "optimizer", "parameters", "waiting_for")
        fields["mode"] = {"kind": type(status.mode).__name__, **dataclasses.asdict(status.mode)}
        fields["tables"] = {name: _describe(table) for name, table in status.tables.items()}
        return fields | {"workers": [dataclasses.asdict(worker) for worker in status.workers]}

    def checkpoint(self, model, name):
        return _pick(self._client.checkpoint(model, name), "name", "global_step")

    def checkpoints(self, model):
        return [_pick(kept, "name", "global_step") for kept in self._client.checkpoints(model)]

    def restore(self, model, name):
        return dataclasses.asdict(self._client.restore(model, name))

    def delete_checkpoint(self, model, name):
        self._client.delete_checkpoint(model, name)

    def delete(self, model, **options):
        self._client.delete(model, **options)

    def step(self, grads, rows=None, **options):
        if "set" in options:
            options["values"] = options.pop("set")
        return dataclasses.asdict(self._handle.step(grads | (rows or {}), **options))

    def lookup(self, table, ids):
        return encode_array(self._handle.lookup(table, ids))

    def lookup_several(self, wanted):
        return encode_tensors(self._handle.lookup(wanted))

    def get_rows(self, table, ids):
        records = self._handle.get_rows(table, ids)
        arrays = {key: encode_array(getattr(records, key)) for key in ("ids", "values", "steps")}
        return arrays | {"state": encode_tensors(records.state)}

    def load_rows(self, table, ids, values):
        self._handle.load_rows(table, ids, values)

    def delete_rows(self, table, ids):
        self._handle.delete_rows(table, ids)

    def put_rows(self, table, steps, **records):
        self._handle.put_rows(table, stepwell.RowRecords(steps=decode_array(steps), **records))

    def scan(self, table, **options):
        return [
            {key: encode_array(getattr(batch, key)) for key in ("ids", "values", "deleted")}
            | _pick(batch, "global_step", "generation")
            for batch in self._handle.scan(table, **options)
        ]

    def alter_table(self, table, **options):
        self._handle.alter_table(table, **options)

    def drop_table(self, table):
        self._handle.drop_table(table)

    def skip(self, **options):
        return dataclasses.asdict(self._handle.skip(**options))

    def pull(self, **options):
        self._handle.pull(**options)

    def add(self, params=None, **others):
        self._handle.add(params or {}, **others)

    def close(self):
        self._handle.close()

    def drop(self):
        """Lets go of the model without closing it."""
        self._handle = None

    def view(self):
        """What the model or reader shows, without asking the server."""
        handle = self._handle
        state = _pick(handle, "global_step", "generation")
        state |= {
            "params": encode_tensors(handle.params),
            "buffers": encode_tensors(handle.buffers),
        }
        if isinstance(handle, stepwell.Reader):
            return state | _pick(handle, "finished")
        cursor = None if handle.cursor is None else handle.cursor.decode()
        return state | _pick(handle, "resumed", "worker") | {"cursor": cursor}


class BurnDriver(PythonDriver):
    """The Rust crate has no call for a model's status, so Python's client stands by for that."""

    def __init__(self):
        self._crate = ProgramDriver(cargo.program("conformance-driver"))

    def obey(self, request):
        if request["call"] == "status":
            return super().obey(request)
        answer = self._crate.obey(request)
        if request["call"] == "connect" and "error" not in answer:
            return super().obey(request)
        return answer

    def stop(self):
        self._crate.stop()


#: Those that need no more than `scripts/setup`.
DRIVERS = {
    "python": PythonDriver,
    "cpp": lambda: ProgramDriver(BIN / "conformance-driver-cpp"),
}
ALL_DRIVERS = DRIVERS | {"burn": BurnDriver}
