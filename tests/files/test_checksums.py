"""An export that has been damaged is refused, and one that was edited has a way in."""

import base64
import json
import random
import re

import numpy as np
import pytest
import safetensors.numpy

import stepwell
from stepwell import Rows, Table
from tests.files.samples import WEIGHT, edit, read_safetensors


@pytest.fixture
def trained(client, name):
    draw = np.random.default_rng(0)
    model = client.open(
        name,
        {"w": WEIGHT},
        buffers={"n": np.array([2**40 + 12345])},
        aliases={"tied": "w"},
        tables={"t": Table(2)},
        optimizer=stepwell.Adam(),
    )
    rows = Rows(draw.integers(2**62, size=2), draw.random((2, 2), np.float32))
    model.step({"w": draw.random((2, 3), np.float32), "t": rows})
    return model


def bits_of_values(whole, ending, tensors):
    """Each bit of a file's values, as its byte's position and its mask."""
    if ending == "json":  # These flips turn a digit into another.
        lists = re.finditer(rb'"bytes":\[[\d,]+', whole)
        return [(at, 1) for m in lists for at in range(*m.span()) if chr(whole[at]).isdigit()]
    found = (re.finditer(re.escape(data), whole) for _, _, data in tensors.values())
    places = sorted({at for each in found for match in each for at in range(*match.span())})
    return [(at, 1 << bit) for at in places for bit in range(8)]


@pytest.mark.parametrize(
    "tries",
    [
        4,
        pytest.param(50, marks=pytest.mark.slow),
        pytest.param(400, marks=[pytest.mark.slow, pytest.mark.release]),
    ],
)
@pytest.mark.parametrize("ending", ["safetensors", "bpk", "mpk", "json"])
def test_no_flipped_bit_of_a_value_is_imported(cli, trained, name, path, ending, tries):
    cli("export", name, path)
    tensors, main = read_safetensors(path), path.with_suffix(f".{ending}")
    del tensors["optimizer/step/w"]  # Burn's formats have no such tensor.
    cli("export", name, main)
    files = {file: file.read_bytes() for file in sorted(path.parent.glob(f"*.{ending}"))}
    bits = [(f, *bit) for f, data in files.items() for bit in bits_of_values(data, ending, tensors)]
    for file, at, mask in random.Random(0).sample(bits, min(tries, len(bits))):
        damaged = bytearray(files[file])
        damaged[at] ^= mask
        file.write_bytes(damaged)
        assert file.name in cli("import", f"{name}-twin", main, succeeds=False)
        file.write_bytes(files[file])
    assert "with optimizer state" in cli("import", f"{name}-twin", main)


def test_every_tensor_has_a_checksum_that_names_it(cli, trained, name, path):
    cli("export", name, path)
    assert json.loads(cli("inspect", path, "--json"))["verified"]
    whole = path.read_bytes()
    for tensor, values in safetensors.numpy.load_file(path).items():
        values.reshape(-1).view(np.uint8)[0] ^= 1
        edit(path, **{tensor: values})
        error = cli("inspect", path, succeeds=False)
        assert re.search(f'tensor "{tensor}".* does not match its checksum', error)
        path.write_bytes(whole)


def test_a_changed_job_is_refused(cli, client, name, path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD(), run_id="monday")
    cli("export", name, path)
    with safetensors.safe_open(path, "np") as file:
        written = file.metadata()["stepwell"].encode()
    changed = base64.b64encode(base64.b64decode(written).replace(b"monday", b"mondax"))
    path.write_bytes(path.read_bytes().replace(written, changed))
    assert "damaged" in cli("import", f"{name}-twin", path, "--edited", succeeds=False)


def test_an_edited_export_is_imported_when_it_is_said_to_be(cli, client, trained, name, path):
    cli("export", name, path)
    edit(path)  # Saving it again changes its layout, and none of its values.
    cli("import", f"{name}-same", path)
    edit(path, w=WEIGHT + 1, tied=WEIGHT + 1)
    assert "--edited" in cli("import", f"{name}-twin", path, succeeds=False)
    assert "at step 1" in cli("import", f"{name}-twin", path, "--edited")
    assert client.read(f"{name}-twin").params["w"].tolist() == (WEIGHT + 1).tolist()
