"""What is imported comes out of `export --weights-only` as it went in, and can be trained."""

import json
import math
import random
import struct

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import stepwell
import stepwell.torch
from tests.files.samples import BIAS, WEIGHT, entry, read_safetensors, safetensors_bytes
from tests.sharding import job

TYPES_BY_BITS = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "U8", "I8", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0"],
    16: ["U16", "I16", "F16", "BF16"],
    32: ["U32", "I32", "F32"],
    64: ["U64", "I64", "F64", "C64"],
}
SHAPES = [[], [0, 3], [4], [3, 4], [2, 1, 6], [job.CHUNK + 4]]
METADATA = {"license": "mit", "format": "np", "": "", "é\n": '"😀"'}
MASK = np.triu(np.full((2, 2), -np.inf, np.float32), 1)


def odd_floats(bits):
    """-0, both infinities, the least denormal, and NaNs, for any width of the exponent."""
    sign = 1 << bits - 1
    tops = [(sign - 1) >> at << at for at in (7, 10, 23, 52) if at < bits]
    values = [sign, 1, 2 * sign - 1, *(t | b for t in tops for b in (0, sign, 1, sign | 5))]
    return b"".join(value.to_bytes(bits // 8, "little") for value in values)


def draw_tensors(seed):
    draw, tensors = random.Random(seed), {}
    for bits, dtypes in TYPES_BY_BITS.items():
        for dtype in dtypes:
            for shape in (SHAPES[2], *draw.sample(SHAPES, 2)):
                if (size := math.prod(shape) * bits) % 8 == 0:
                    tensors[f"{dtype}.{len(tensors)}"] = dtype, shape, draw.randbytes(size // 8)
            if bits >= 16:
                odd = odd_floats(bits)
                tensors[f"{dtype}.odd"] = dtype, [len(odd) * 8 // bits], odd
    return tensors


def write(path, tensors, metadata):
    header, values = {"__metadata__": metadata}, b""
    for name, (dtype, shape, data) in tensors.items():
        header[name] = entry(shape, len(values), len(values) + len(data), dtype)
        values += data
    path.write_bytes(safetensors_bytes(header, values))


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return {key: value for key, value in file.metadata().items() if key != "stepwell"}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))]
)
def test_every_type_comes_back_with_its_bytes_and_the_metadata(lead, name, path, seed):
    tensors = draw_tensors(seed)
    write(path, tensors, METADATA)
    job.cli(lead, "import", name, path)
    # Through a backup, and then through the weights themselves.
    for model, flags in [(name, []), (f"{name}-1", ["--weights-only"])]:
        job.cli(lead, "export", model, path, *flags)
        job.cli(lead, "import", f"{model}-1", path)
    for model in (name, f"{name}-1-1"):
        job.cli(lead, "export", model, path, "--weights-only")
        assert read_safetensors(path) == tensors
        assert metadata_of(path) == METADATA


@pytest.mark.parametrize("ending", ["bpk", "mpk"])
def test_metadata_passes_through_burns_formats(cli, name, path, ending):
    safetensors.numpy.save_file({"w": WEIGHT}, path, METADATA)
    cli("import", name, path)
    cli("export", name, path.with_suffix(f".{ending}"), "--weights-only")
    cli("import", f"{name}-again", path.with_suffix(f".{ending}"))
    cli("export", f"{name}-again", path)
    assert metadata_of(path) == METADATA


def test_the_metadata_of_an_indexs_parts_is_kept(cli, name, path, tmp_path):
    safetensors.numpy.save_file({"w": WEIGHT}, tmp_path / "1", {"license": "mit"})
    safetensors.numpy.save_file({"b": BIAS}, tmp_path / "2", {"license": "mit", "by": "me"})
    (tmp_path / "index").write_text(json.dumps({"weight_map": {"w": "1", "b": "2"}}))
    cli("import", name, tmp_path / "index")
    cli("export", name, path)
    assert metadata_of(path) == {"license": "mit", "by": "me"}


def test_types_and_metadata_outlast_a_restore_and_a_kill(mortal_server, path):
    server = mortal_server()
    tensors = {"w": ("F64", [1], struct.pack("<d", 0.1)), "h": ("BF16", [1], b"\x80\x3f")}
    write(path, tensors, METADATA)
    job.cli(server.address, "import", "m", path)
    with stepwell.connect(server.address).open("m", optimizer=stepwell.SGD(lr=1)) as model:
        job.cli(server.address, "checkpoint", "m", "start")
        model.step({"w": np.ones(1, np.float32)})
    job.cli(server.address, "restore", "m", "start")
    server.kill()
    server.start()
    for flags in ([], ["--checkpoint=start"]):
        job.cli(server.address, "export", "m", path, "--weights-only", *flags)
        assert (read_safetensors(path), metadata_of(path)) == (tensors, METADATA)


def test_float64_is_trained_and_stays_exact_where_it_does_not_move(cli, client, name, path):
    safetensors.numpy.save_file({"w": np.array([0.1, 0.2])}, path)
    assert "1 tensors" in cli("import", name, path)
    model = client.open(name, {"w": np.zeros(2, np.float32)}, optimizer=stepwell.SGD(lr=1))
    model.step({"w": np.float32([0, 1])})
    cli("export", name, path, "--weights-only")
    found = safetensors.numpy.load_file(path)
    assert {k: v.tolist() for k, v in found.items()} == {"w": [0.1, float(np.float32(0.2) - 1)]}


def test_the_precision_of_an_export_of_weights_is_then_their_own(cli, client, name, path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD(lr=1))
    cli("export", name, path, "--weights-only", "--precision=bf16")
    cli("import", f"{name}-again", path)
    cli("export", f"{name}-again", path, "--weights-only")
    found = safetensors.torch.load_file(path)["w"]
    torch.testing.assert_close(found, torch.from_numpy(WEIGHT).bfloat16(), rtol=0, atol=0)


def test_a_value_that_has_outgrown_its_type_is_refused(cli, client, name, path):
    safetensors.numpy.save_file({"w": np.zeros(1, np.float16)}, path)
    cli("import", name, path)
    client.open(name, optimizer=stepwell.SGD(lr=1)).step({"w": np.float32([1e6])})
    assert "overflows half" in cli("export", name, path, "--weights-only", succeeds=False)


def test_a_mask_may_be_a_buffer_and_not_a_parameter(lead, name, path):
    mask = np.zeros(job.SPREAD, np.float32)
    mask[-1] = -np.inf
    safetensors.numpy.save_file({"w": BIAS, "mask": mask}, path)
    job.cli(lead, "import", name, path)
    client, own = stepwell.connect(lead), {"mask": np.zeros_like(mask)}
    with pytest.raises(stepwell.NonFinite, match='"mask"'):
        client.open(name, {"w": BIAS, **own}, optimizer=stepwell.SGD(lr=1))
    model = client.open(name, {"w": BIAS}, buffers=own, optimizer=stepwell.SGD(lr=1))
    model.step({"w": BIAS})
    assert (model.params["w"].any(), model.buffers["mask"][-1]) == (False, -np.inf)


def test_8_bit_floats_alone_are_kept_and_not_trained(lead, name, path):
    tensors, client = {"w": ("F8_E4M3", [3], b"abc")}, stepwell.connect(lead)
    write(path, tensors, {})
    job.cli(lead, "import", name, path)
    job.cli(lead, "export", name, path, "--weights-only")
    assert read_safetensors(path) == tensors
    with pytest.raises(stepwell.InvalidArgument, match='"w" was imported as "F8_E4M3"'):
        client.open(name, {"w": BIAS}, optimizer=stepwell.SGD(lr=1))


def test_a_module_trains_a_bfloat16_file_with_a_mask(server, cli, name, path):
    def build(mask):
        net = torch.nn.Linear(2, 2).bfloat16()
        net.register_buffer("mask", mask.bfloat16())
        return net

    saved, net = build(torch.from_numpy(MASK)), build(torch.zeros(2, 2))
    safetensors.torch.save_file(saved.state_dict(), path)
    cli("import", name, path)
    optimizer = stepwell.torch.RemoteOptimizer(
        net, torch.optim.SGD(net.parameters(), lr=1), name=name, address=server.address
    )
    torch.testing.assert_close(net.state_dict(), saved.state_dict(), rtol=0, atol=0)
    (net(torch.ones(2, 2).bfloat16()) + net.mask).softmax(1)[1, 0].backward()
    optimizer.step()
    optimizer.close()
    assert not torch.equal(net.weight, saved.weight)
    cli("export", name, path, "--weights-only")
    found = safetensors.torch.load_file(path)
    torch.testing.assert_close(found, dict(net.state_dict()), rtol=0, atol=0)


def test_a_module_of_wider_floats_trains_an_8_bit_file(server, cli, name, path):
    net = torch.nn.Linear(1, 1, bias=False)
    safetensors.torch.save_file({"weight": torch.tensor([[1.5]]).to(torch.float8_e4m3fn)}, path)
    cli("import", name, path)
    optimizer = stepwell.torch.RemoteOptimizer(
        net, torch.optim.SGD(net.parameters(), lr=1), name=name, address=server.address
    )
    net(torch.ones(1)).backward()
    optimizer.step()
    optimizer.close()
    cli("export", name, path, "--weights-only")
    assert safetensors.torch.load_file(path)["weight"].item() == net.weight.item() == 0.5
