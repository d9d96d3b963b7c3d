"""The layout of Burn's records, seen in JSON."""

import json

import numpy as np
import pytest

import stepwell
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


def step_once(client, name, optimizer, **options):
    client.open(name, {"w": WEIGHT}, optimizer=optimizer, **options).step({"w": WEIGHT})


@pytest.mark.parametrize("ending", ["bpk", "json"])
@pytest.mark.parametrize("kind", ["Lion", "Adan", "LAMB", "Adafactor"])
def test_a_job_continues_from_burns_layout_to_the_same_bits(
    cli, client, name, tmp_path, kind, ending
):
    step_once(client, name, getattr(stepwell, kind)(lr=0.1))
    cli("export", name, tmp_path / f"model.{ending}")
    cli("import", f"{name}-copy", tmp_path / f"model.{ending}")
    original, copy = client.open(name), client.open(f"{name}-copy")
    for model in (original, copy):
        model.step({"w": -0.05 * WEIGHT})
    assert copy.params["w"].tobytes() == original.params["w"].tobytes()


FOREIGN = {
    "adadelta": {"optimizer": stepwell.Adadelta()},
    "radam": {"optimizer": stepwell.RAdam()},  # Its slots are Adam's.
    "muon": {"optimizer": stepwell.Muon()},
    "sgd_momentum": {
        "optimizer": stepwell.AdamW(),
        "groups": [{"params": ["w"], "optimizer": stepwell.Muon()}],
    },
}


@pytest.mark.parametrize("culprit", FOREIGN)
def test_state_that_burn_has_no_place_for_is_refused(cli, client, name, tmp_path, culprit):
    step_once(client, name, **FOREIGN[culprit])
    for files in (["m.bpk"], ["m.safetensors", "--optimizer-state", tmp_path / "state.bpk"]):
        error = cli("export", name, tmp_path / files[0], *files[1:], succeeds=False)
        assert culprit in error
        assert "one .safetensors file" in error
        assert not list(tmp_path.iterdir())
    cli("export", name, tmp_path / "m.safetensors")
    cli("export", name, tmp_path / "m.bpk", "--weights-only")


def test_an_older_record_of_values_loads(cli, name, tmp_path):
    uuid = "2d0a5d3e-3c0b-4f7e-9d55-0a6f1b7c8e90"
    old = {"w": {"id": uuid, "param": {"value": [0.25, -2, 1e-3], "shape": [3]}}}
    (tmp_path / "old.json").write_text(json.dumps(burn_record(old)))
    cli("import", name, tmp_path / "old.json")
    cli("export", name, tmp_path / "new.json")
    values = burn_tensor(np.array([0.25, -2, 1e-3], np.float32))
    assert item_of(tmp_path / "new.json") == {"w": {"id": uuid, "param": values}}
