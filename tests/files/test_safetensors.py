"""Python's safetensors is the judge."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import stepwell.torch
from tests.conformance.drivers import BIN
from tests.files.samples import BIAS, ENDINGS, WEIGHT, entry, safetensors_bytes
from tests.python.waiting import run_command
from tests.sharding import job

TENSORS = {
    "a.weight": WEIGHT,
    "a.count": np.array(7, np.int64),
    "a.empty": np.zeros((0, 2), np.float32),
    "b.mask": np.array([True, False]),
    "b.index": np.array([-3, 5], np.int32),
}


def assert_holds(path, tensors):
    found = safetensors.numpy.load_file(path)
    assert found.keys() == tensors.keys()
    for name, values in tensors.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize("ending", ENDINGS)
def test_tensors_pass_through_each_format_whatever_the_file_is_called(cli, name, tmp_path, ending):
    safetensors.numpy.save_file(TENSORS, tmp_path / "first")
    cli("import", name, tmp_path / "first")
    cli("export", name, tmp_path / f"second.{ending}")
    renamed = (tmp_path / f"second.{ending}").rename(tmp_path / "second.pt")
    assert json.loads(cli("inspect", renamed, "--json"))["format"] == ending
    cli("import", f"{name}-again", renamed)
    cli("export", f"{name}-again", tmp_path / "third.safetensors")
    assert_holds(tmp_path / "third.safetensors", TENSORS)


@pytest.mark.parametrize(("precision", "dtype"), [("half", np.float16), ("double", np.float64)])
@pytest.mark.parametrize("ending", ["safetensors", "bpk", "mpk", "json"])
def test_floats_take_the_precision_asked_for(cli, client, name, tmp_path, ending, precision, dtype):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD(lr=1))
    path = tmp_path / f"model.{ending}"
    cli("export", name, path, "--precision", precision)
    assert f"F{8 * dtype().itemsize}" in cli("inspect", path)
    cli("import", f"{name}-again", path)
    cli("export", f"{name}-again", tmp_path / "again.safetensors")
    assert_holds(tmp_path / "again.safetensors", {"w": WEIGHT.astype(dtype).astype(np.float32)})


@pytest.mark.parametrize(("indent", "length"), [(3, 0), (0, 0x8B1F)], ids=["space", "like gzip"])
def test_any_header_that_python_reads_is_read(cli, client, name, path, indent, length):
    header = (" " * indent + json.dumps({"w": entry([3], 0, 12)})).ljust(length)
    path.write_bytes(safetensors_bytes(header.encode(), BIAS.tobytes()))
    assert_holds(path, {"w": BIAS})
    cli("import", name, path)
    assert client.read(name).params["w"].tolist() == BIAS.tolist()


def test_half_precision_warns_only_with_optimizer_state(server, client, name, tmp_path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.Adam(lr=1)).step({"w": WEIGHT})
    command = [BIN / "stepwell", "--address", server.address, "export", name, "half.safetensors"]

    def warnings(*flags):
        words = [*command, "--precision=half", *flags]
        done = run_command(words, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    assert b"second moment" in warnings()
    assert warnings("--weights-only") == b""


def test_a_sharded_checkpoint_is_imported_by_its_index(cli, name, tmp_path):
    safetensors.numpy.save_file({"weight": WEIGHT}, tmp_path / "1.safetensors")
    safetensors.numpy.save_file({"bias": BIAS}, tmp_path / "2.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    homes = {"weight": "1.safetensors", "bias": "2.safetensors"}
    index.write_text(json.dumps({"metadata": {"total_size": 36}, "weight_map": homes}))
    cli("import", name, index)
    cli("export", name, tmp_path / "whole.safetensors")
    assert_holds(tmp_path / "whole.safetensors", {"weight": WEIGHT, "bias": BIAS})


def tied_net():
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))
    net[2].weight = net[0].weight
    return net


@pytest.mark.parametrize("imported", [False, True])
def test_load_state_dict_takes_an_export_with_tied_weights(server, cli, name, tmp_path, imported):
    path, net = tmp_path / "net.safetensors", tied_net()
    if imported:
        start = {key: values.clone() for key, values in tied_net().state_dict().items()}
        safetensors.torch.save_file(start, path)
        cli("import", name, path)
    optimizer = stepwell.torch.RemoteOptimizer(
        net, torch.optim.Adam(net.parameters()), name=name, address=server.address
    )
    if imported:
        torch.testing.assert_close(dict(net.state_dict()), start, rtol=0, atol=0)
    net(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()

    job.cli(server.address, "export", name, path, "--weights-only")
    other = tied_net()
    other.load_state_dict(safetensors.torch.load_file(path))
    torch.testing.assert_close(other.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_a_tied_weight_may_be_imported_under_its_second_name_alone(three_shards, name, tmp_path):
    path, saved, net = tmp_path / "net.safetensors", tied_net(), tied_net()
    safetensors.torch.save_file(
        {k: v for k, v in saved.state_dict().items() if k != "0.weight"}, path
    )
    job.cli(three_shards.address, "import", name, path)
    stepwell.torch.RemoteOptimizer(
        net, torch.optim.Adam(net.parameters()), name=name, address=three_shards.address
    )
    job.cli(three_shards.address, "export", name, path)
    for found in (dict(net.state_dict()), safetensors.torch.load_file(path)):
        torch.testing.assert_close(found, dict(saved.state_dict()), rtol=0, atol=0)


def test_an_export_goes_through_a_link_and_keeps_the_files_mode(cli, client, name, tmp_path):
    client.open(name, {"w": WEIGHT}, optimizer=stepwell.SGD(lr=1))
    (tmp_path / "private").touch(0o600)
    (tmp_path / "link.safetensors").symlink_to("private")
    cli("export", name, tmp_path / "link.safetensors")
    assert_holds(tmp_path / "private", {"w": WEIGHT})
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
@pytest.mark.release
def test_distilgpt2_goes_in_and_comes_out(cli, client, name, tmp_path):
    from huggingface_hub import hf_hub_download

    original = hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    cli("import", name, original)
    cli("export", name, tmp_path / "model.safetensors")
    client.delete(name)
    assert_holds(tmp_path / "model.safetensors", safetensors.numpy.load_file(original))
