"""A bad file is refused with its cause, and leaves nothing behind."""

import io
import json
import pickle
import struct

import numpy as np
import pytest

import stepwell
from tests.files import raw_models
from tests.files.samples import ENDINGS, WEIGHT, burn_module, burn_record, entry
from tests.files.samples import safetensors_bytes as safetensors


def saved(save, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def burnpack(header):
    return b"NRUB\1\0" + struct.pack("<I", len(header)) + header


BAD = {
    "empty": (b"", "empty"),
    "pickle": (pickle.dumps({"w": 1}), "safetensors.torch.save_file"),
    "npz": (saved(np.savez, ids=WEIGHT), ".npz; convert it with safetensors.numpy"),
    "packed npz": (saved(np.savez_compressed, ids=WEIGHT), ".npz; convert it"),
    "npy": (saved(np.save, arr=WEIGHT), ".npy; convert it"),
    "bincode": (b"\x03f32\x03i32", "BinFileRecorder"),
    "pointer": (b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    "other json": (b'{"hidden_size": 768}', "neither a Burn record"),
    "deep json": (b'{"item":' + b"[" * 100_000, "nests over 64 deep"),
    "deep mpk": (b"\x81\xa4item" + b"\x91" * 100_000, "nests over 64 deep"),
    "deep bpk": (
        b"NRUB\1\0" + struct.pack("<I", 100_000) + b"\x81" * 100_000,
        "nests over 64 deep",
    ),
    "cut cbor": (burnpack(b"\xa1\x61a"), "CBOR"),
    "cbor key": (burnpack(b"\xa1\x01\x01"), "CBOR"),
    "cbor break": (burnpack(b"\xbf\x61a\xff"), "CBOR"),
    "huge cbor": (burnpack(b"\x9b" + b"\xff" * 8), "CBOR"),
    "long cbor": (burnpack(b"\x7b" + b"\xff" * 8), "CBOR"),
    "key twice": (burnpack(b"\xbf\x61w\x80\x61w\xa0\xff"), '"w" twice'),
    "newer bpk": (b"NRUB\2\0\0\0\0\0", "version 2"),
    "huge header": (struct.pack("<Q", 2**31) + b"{}", "header"),
    "wrong size": (safetensors({"w": entry([3], 0, 8)}, bytes(8)), '"w"'),
    "huge shape": (safetensors({"w": entry([2**32, 2**32], 0, 0)}), '"w"'),
    "overlap": (safetensors({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}, bytes(12)), '"b"'),
    "unknown type": (safetensors({"w": entry([16], 0, 8, "I4")}, bytes(8)), "I4"),
    "half a byte": (safetensors({"w": entry([3], 0, 1, "F4")}, bytes(1)), "inside a byte"),
    "name twice": (safetensors(b'{"w": {}, "w": {}}'), '"w" twice'),
    "state of a nan": (
        safetensors(
            {
                "w": entry([1], 0, 4),
                "optimizer/sum/w": entry([1], 4, 8),
                "optimizer/step/w": entry([], 8, 16, "I64"),
            },
            np.float32("nan").tobytes() + bytes(12),
        ),
        '"w" is nan',
    ),
    "escaping index": (b'{"weight_map": {"w": "../other"}}', "beside the index"),
    "missing part": (b'{"weight_map": {"w": "gone.safetensors"}}', "gone.safetensors"),
}


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_file_is_refused_with_its_cause(cli, client, name, tmp_path, kind):
    contents, cause = BAD[kind]
    (tmp_path / "file").write_bytes(contents)
    error = cli("import", name, tmp_path / "file", succeeds=False)
    assert cause in error.replace(str(tmp_path), "")
    assert name not in client.status().models


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_file_that_is_cut_short_is_refused(cli, client, name, tmp_path, ending):
    client.open(name, {"w": WEIGHT + 1}, optimizer=stepwell.SGD(lr=1))
    path = tmp_path / f"model.{ending}"
    cli("export", name, path)
    whole = path.read_bytes()
    for length in (1, 9, len(whole) // 2, len(whole) - 5):
        path.write_bytes(whole[:length])
        assert path.name in cli("import", f"{name}-cut", path, succeeds=False)
    assert f"{name}-cut" not in client.status().models


def test_an_import_never_replaces_a_model(cli, client, name, tmp_path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD(lr=1))
    (tmp_path / "model.json").write_text(json.dumps(burn_module()))
    assert name in cli("import", name, tmp_path / "model.json", succeeds=False)
    assert client.status().models[name].tensors == 1


def test_state_of_another_model_is_refused(cli, name, tmp_path):
    velocity = {"bytes": [0] * 4, "shape": [1], "dtype": "F32"}
    state = {"0800000000000": {"V1": {"Rank1": {"momentum": {"velocity": velocity}}}}}
    module, other = tmp_path / "model.json", tmp_path / "other.json"
    module.write_text(json.dumps(burn_module()))
    other.write_text(json.dumps(burn_record(state)))
    assert "of one run" in cli("import", name, module, "--optimizer-state", other, succeeds=False)


def test_a_failed_export_leaves_the_old_file_and_no_other(cli, client, name, tmp_path):
    client.open(name, {"a": WEIGHT, "a.b": WEIGHT}, optimizer=stepwell.SGD(lr=1))
    path = tmp_path / "model.mpk"
    path.write_text("old")
    assert "no place in a Burn module" in cli("export", name, path, succeeds=False)
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "old")]


def test_a_failed_export_leaves_the_earlier_pair_of_files(cli, client, name, tmp_path):
    model = client.open(name, {"w": WEIGHT + 1e6}, optimizer=stepwell.Adam())
    model.step({"w": WEIGHT})
    cli("export", name, tmp_path / "model.bpk")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model.step({"w": WEIGHT})
    cli("export", name, tmp_path / "model.bpk", "--precision=half", succeeds=False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_state_left_by_an_earlier_export_is_refused(cli, client, name, tmp_path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.Adam()).step({"w": WEIGHT})
    cli("export", name, tmp_path / "model.bpk")
    cli("export", name, tmp_path / "model.bpk", "--weights-only")
    files = [tmp_path / "model.bpk", "--optimizer-state", tmp_path / "model-optim.bpk"]
    assert "of step 1" in cli("import", f"{name}-again", *files, succeeds=False)
    assert "optimizer state" not in cli("import", f"{name}-again", tmp_path / "model.bpk")


def test_half_of_a_pair_is_refused_unless_that_is_asked_for(cli, client, name, tmp_path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.Adam()).step({"w": WEIGHT})
    for stem in ("a", "b"):
        cli("export", name, tmp_path / f"{stem}.bpk")
    (tmp_path / "b-optim.bpk").replace(tmp_path / "a-optim.bpk")
    twin = f"{name}-twin"
    assert "another export" in cli("import", twin, tmp_path / "a.bpk", succeeds=False)
    assert "b-optim.bpk" in cli("import", twin, tmp_path / "b.bpk", succeeds=False)
    assert "optimizer state" not in cli("import", twin, tmp_path / "b.bpk", "--no-optimizer-state")


@pytest.mark.slow
def test_a_burnpack_that_burn_would_refuse_is_not_written(server, cli, name, tmp_path):
    names = [str(number) for number in range(100_000)]
    raw_models.create(server.address, name, [raw_models.parameter("w", [], aliases=names)])
    assert "over 100000 tensors" in cli("export", name, tmp_path / "m.bpk", succeeds=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("file", ["x" * 300 + ".bpk", ".stepwell-x.bpk", "gone/model.bpk"])
def test_an_export_to_an_impossible_name_fails(cli, client, name, tmp_path, file):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD(lr=1))
    assert str(tmp_path) in cli("export", name, tmp_path / file, succeeds=False)
    assert not list(tmp_path.iterdir())


def test_an_export_keeps_the_state_of_one_that_was_cut_off(cli, client, name, tmp_path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.Adam()).step({"w": WEIGHT})
    (tmp_path / "model-optim.mpk.partial").write_text("old")
    assert "cut off" in cli("export", name, tmp_path / "model.mpk", succeeds=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_folder_in_the_states_place_leaves_the_old_model(cli, client, name, tmp_path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.Adam()).step({"w": WEIGHT})
    (tmp_path / "model.mpk").write_text("old")
    (tmp_path / "model-optim.mpk").mkdir()
    assert "is a folder" in cli("export", name, tmp_path / "model.mpk", succeeds=False)
    assert (tmp_path / "model.mpk").read_text() == "old"


def test_a_tensor_that_would_be_read_back_as_state_is_refused(cli, client, name, tmp_path):
    client.open(name, {"optimizer/x/y": WEIGHT}, optimizer=stepwell.SGD(lr=1))
    assert "optimizer/x/y" in cli("export", name, tmp_path / "m.safetensors", succeeds=False)
