"""Attachments go through files and copies."""

import json

import numpy as np
import pytest

import stepwell
from tests.files import raw_models
from tests.files.raw_models import attachment, attachments_of, by_owner, parameter, table
from tests.files.samples import ENDINGS, edit, entry, read_safetensors, safetensors_bytes
from tests.sharding import job

LARGE = np.random.default_rng(0).bytes(3 * 2**20 + 8)
W = [parameter("w", [1, 2])]
W_IN_FILE = {"w": ("F32", [2], np.float32([1, 2]).tobytes())}
WEIGHTS = [
    attachment("frozen", LARGE, "BF16", [len(LARGE) // 4, 2], parameter=True, aliases=["tied"]),
    attachment("mask", b"\1\0", "BOOL", [2], inline=True),
    attachment("none", b"", "F32", [0, 3], inline=True),
    attachment("phase", np.complex64([1 + 2j]).tobytes(), "C64", [], inline=True),
    attachment("extra", b"an object", encoded=True),
    attachment("stepwell/7", LARGE[:16], "U64", [2]),
    attachment("checked", LARGE[:8], "F64", [1], digest_only=True),
]
PRIVATE = [
    attachment("average", LARGE[::-1], "F8_E5M2", hidden=True),
    attachment("frozen", b"the worker's own", worker="0", inline=True),
    attachment("inner", LARGE[: 2**20 + 1], worker="0"),
]


def test_weights_are_ordinary_tensors_and_nothing_else_is_there(lead, name, path):
    raw_models.create(lead, name, W, WEIGHTS + PRIVATE)
    job.cli(lead, "export", name, path, "--weights-only")
    frozen = ("BF16", [len(LARGE) // 4, 2], LARGE)
    assert read_safetensors(path) == W_IN_FILE | {
        "frozen": frozen,
        "tied": frozen,
        "mask": ("BOOL", [2], b"\1\0"),
        "none": ("F32", [0, 3], b""),
        "phase": ("C64", [], np.complex64([1 + 2j]).tobytes()),
        "extra": ("U8", [9], b"an object"),
        "stepwell/7": ("U64", [2], LARGE[:16]),
    }
    job.cli(lead, "import", f"{name}-again", path)
    assert attachments_of(lead, f"{name}-again") == by_owner(WEIGHTS)


@pytest.mark.parametrize("way", [*ENDINGS, "copy"])
def test_every_attachment_goes_along_with_a_whole_job(
    server, cluster_lead, lead, name, tmp_path, way
):
    other = cluster_lead if lead == server.address else server.address
    raw_models.create(lead, name, [*W, table("t", 2, {})], WEIGHTS + PRIVATE)
    ids = np.arange(300_000 if way == "copy" else 300)  # Frames of rows come among the contents.
    stepwell.connect(lead).open(name).load_rows("t", ids, np.ones((len(ids), 2), np.float32))
    if way == "copy":
        job.cli(lead, "copy", name, "--to", other)
    else:
        job.cli(lead, "export", name, tmp_path / f"model.{way}")
        job.cli(other, "import", name, tmp_path / f"model.{way}")
    assert attachments_of(other, name) == by_owner(WEIGHTS + PRIVATE)
    assert stepwell.connect(other).read(name).lookup("t", ids).all()


@pytest.mark.parametrize("dtype", ["F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"])
def test_safetensors_takes_8_bit_floats_and_burn_refuses_them(server, cli, name, path, dtype):
    every_value = bytes(range(256))
    path.write_bytes(
        safetensors_bytes(
            {"scale": entry([16, 16], 0, 256, dtype), "w": entry([2], 256, 264)},
            every_value + W_IN_FILE["w"][2],
        )
    )
    assert "2 tensors" in cli("import", name, path)
    cli("export", name, path, "--precision=full")
    assert read_safetensors(path) == W_IN_FILE | {"scale": (dtype, [16, 16], every_value)}
    assert f'"scale" is of type {dtype}' in cli(
        "export", name, path.with_suffix(".bpk"), succeeds=False
    )


@pytest.mark.parametrize(("dtype", "shape"), [("F32", [2]), ("C128", [1]), ("U8", [2**40, 2**40])])
def test_contents_that_do_not_fit_their_type_are_bytes(server, cli, name, path, dtype, shape):
    odd = [attachment("odd", bytes(16), dtype, shape)]
    raw_models.create(server.address, name, W, odd)
    cli("export", name, path)
    assert read_safetensors(path)["odd"] == ("U8", [16], bytes(16))
    cli("import", f"{name}-again", path)
    assert attachments_of(server.address, f"{name}-again") == by_owner(odd)


@pytest.mark.parametrize("inline", [False, True])
def test_an_edited_attachment_gets_a_new_digest(server, cli, name, path, inline):
    """With the old one, a worker would keep its own values, and never see the edit."""
    raw_models.create(server.address, name, W, [attachment("a", b"old", inline=inline)])
    cli("export", name, path)
    edit(path, a=np.frombuffer(b"new", np.uint8))
    cli("import", f"{name}-edited", path, "--edited")
    expected = by_owner([attachment("a", b"new", inline=inline)])
    assert attachments_of(server.address, f"{name}-edited") == expected


@pytest.mark.parametrize("change", [None, np.zeros(4, np.uint8), np.zeros(3, np.int8)])
def test_an_attachment_that_is_gone_or_reshaped_is_refused(server, cli, name, path, change):
    raw_models.create(server.address, name, W, [attachment("a", b"old")])
    cli("export", name, path)
    edit(path, a=change)
    assert 'attachment "a"' in cli("import", f"{name}-edited", path, succeeds=False)


def test_inspect_says_which_tensor_holds_each_attachment(server, cli, name, path):
    raw_models.create(server.address, name, W, WEIGHTS + PRIVATE)
    cli("export", name, path)
    listed, tensors = json.loads(cli("inspect", path, "--json")), read_safetensors(path)
    found = {(a["worker"], a["name"]): tensors[a["tensor"]][2] for a in listed["attachments"]}
    stored = by_owner(WEIGHTS + PRIVATE).items()
    assert found == {key: contents for key, (each, contents) in stored if not each.digest_only}
    assert {t["name"]: (t["dtype"], t["shape"]) for t in listed["tensors"]} == {
        name: (dtype, shape) for name, (dtype, shape, _) in tensors.items()
    }
    assert "average" in cli("inspect", path)
