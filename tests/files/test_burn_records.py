"""The layout of Burn's records, seen in JSON."""

import json

import numpy as np
import pytest

from tests.files.samples import (
    BIAS,
    BIAS_ID,
    WEIGHT,
    WEIGHT_ID,
    burn_module,
    burn_record,
    burn_tensor,
)

PRETTY = json.dumps(burn_module(), indent=2)
SAVED = {
    "mark": PRETTY.encode("utf-8-sig"),
    "crlf": PRETTY.replace("\n", "\r\n").encode(),
    "sorted": json.dumps(burn_module(), sort_keys=True).encode(),
    "utf-16": PRETTY.encode("utf-16"),
}


def item_of(path):
    return json.loads(path.read_text())["item"]


@pytest.mark.parametrize("how", SAVED)
def test_json_loads_however_it_was_saved(cli, name, tmp_path, how):
    (tmp_path / "in.json").write_bytes(SAVED[how])
    cli("import", name, tmp_path / "in.json")
    cli("export", name, tmp_path / "out.json")
    assert item_of(tmp_path / "out.json") == burn_module()["item"]


@pytest.mark.parametrize("ending", ["safetensors", "bpk", "mpk.gz"])
def test_ids_structure_and_state_survive_another_format(cli, name, tmp_path, ending):
    def adam(values, time):
        moments = {"moment_1": burn_tensor(values), "moment_2": burn_tensor(values**2)}
        return {"V1": {f"Rank{values.ndim}": {"momentum": {"time": time, **moments}}}}

    state = {WEIGHT_ID: adam(WEIGHT, 12), BIAS_ID: adam(BIAS, 5)}
    (tmp_path / "in.json").write_text(PRETTY)
    (tmp_path / "state.json").write_text(json.dumps(burn_record(state)))
    cli("import", name, tmp_path / "in.json", "--optimizer-state", tmp_path / "state.json")

    files = [tmp_path / f"mid.{ending}", "--optimizer-state", tmp_path / f"state.{ending}"]
    cli("export", name, *files)
    cli("import", f"{name}-again", *files)
    cli("export", f"{name}-again", tmp_path / "out.json")
    assert item_of(tmp_path / "out.json") == burn_module()["item"]
    assert item_of(tmp_path / "out-optim.json") == state


def test_an_older_record_of_values_loads(cli, name, tmp_path):
    uuid = "2d0a5d3e-3c0b-4f7e-9d55-0a6f1b7c8e90"
    old = {"w": {"id": uuid, "param": {"value": [0.25, -2, 1e-3], "shape": [3]}}}
    (tmp_path / "old.json").write_text(json.dumps(burn_record(old)))
    cli("import", name, tmp_path / "old.json")
    cli("export", name, tmp_path / "new.json")
    values = burn_tensor(np.array([0.25, -2, 1e-3], np.float32))
    assert item_of(tmp_path / "new.json") == {"w": {"id": uuid, "param": values}}
