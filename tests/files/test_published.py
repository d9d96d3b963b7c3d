"""The command exports, copies and describes a published model."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch

import stepwell
import stepwell.torch
from stepwell._published_types import NUMPY_TYPES
from tests.files.samples import WEIGHT, edit, read_safetensors
from tests.sharding import job


def random_bits(seed, dtype, shape):
    count = int(np.prod(shape)) * NUMPY_TYPES[dtype].itemsize
    bits = np.random.default_rng(seed).integers(2 if dtype == "BOOL" else 256, size=count)
    return bits.astype(np.uint8).view(NUMPY_TYPES[dtype]).reshape(shape)


def every_type(seed):
    """With a scalar, an empty tensor, and one that a cluster spreads over its shards."""
    shapes = {"I32": (), "U16": (2, 0), "BF16": (3, job.SPREAD)}
    return {each: random_bits(seed, each, shapes.get(each, (5, 30))) for each in NUMPY_TYPES}


def as_in_a_file(tensors):
    """`tensors` are named after their types."""
    return {each: (each, list(values.shape), values.tobytes()) for each, values in tensors.items()}


def test_every_type_is_exported_exactly_and_imports_as_any_weights_do(lead, name, path):
    client = stepwell.connect(lead)
    first, second = every_type(1), every_type(2)
    client.publish(name, first)
    client.checkpoint(name, "first")
    client.publish(name, second)

    job.cli(lead, "export", name, path, "--checkpoint=first", "--weights-only")
    assert read_safetensors(path) == as_in_a_file(first)
    assert "exported version 2" in job.cli(lead, "export", name, path)
    assert read_safetensors(path) == as_in_a_file(second)
    facts = json.loads(job.cli(lead, "inspect", path, "--json"))
    assert (facts["global_step"], facts["verified"]) == (2, True)

    assert "at step 0" in job.cli(lead, "import", f"{name}-again", path)
    job.cli(lead, "export", f"{name}-again", path, "--weights-only")
    assert read_safetensors(path) == as_in_a_file(second)


def test_a_module_loads_its_export_strictly_and_trains_on_from_it(server, cli, name, path):
    def tied():
        net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).bfloat16()
        net[1].weight = net[0].weight
        return net

    net, loaded, trained = tied(), tied(), tied()
    stepwell.torch.Publisher(net, name=name, address=server.address).publish()
    cli("export", name, path)
    loaded.load_state_dict(safetensors.torch.load_file(path))
    cli("import", f"{name}-again", path)
    optimizer = torch.optim.SGD(trained.parameters())
    stepwell.torch.RemoteOptimizer(trained, optimizer, name=f"{name}-again", address=server.address)
    for each in (loaded, trained):
        torch.testing.assert_close(each.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_precision_converts_only_wide_floats_and_an_edit_is_noticed(cli, client, name, path):
    others = {each: random_bits(0, each, (3,)) for each in ("C64", "I16")}
    client.publish(name, others | {"F32": WEIGHT.astype(ml_dtypes.bfloat16)})
    cli("export", name, path, "--precision=full")
    widened = WEIGHT.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert read_safetensors(path) == as_in_a_file(others | {"F32": widened})
    edit(path, F32=WEIGHT)
    assert "does not match its checksum" in cli("import", f"{name}-again", path, succeeds=False)


@pytest.mark.parametrize("ending", ["bpk", "mpk", "json"])
def test_burns_formats_take_the_types_that_they_have(cli, client, name, path, ending):
    tensors = {each: random_bits(0, each, (2, 3)) for each in ("BF16", "F64", "I8", "BOOL")}
    client.publish(name, tensors)
    record = path.with_suffix(f".{ending}")
    cli("export", name, record)
    cli("import", f"{name}-again", record)
    cli("export", f"{name}-again", path, "--weights-only")
    assert read_safetensors(path) == as_in_a_file(tensors)

    client.publish(name, {"small": random_bits(0, "F8_E5M2", (3,))})
    assert "Burn's formats lack" in cli("export", name, record, succeeds=False)


def test_a_copy_has_the_same_version_and_replaces_nothing(server, cluster_lead, name, path):
    tensors = every_type(3)
    stepwell.connect(server.address).publish(name, tensors, version=7)
    job.cli(server.address, "copy", name, "--to", cluster_lead)
    assert "exported version 7" in job.cli(cluster_lead, "export", name, path)
    assert read_safetensors(path) == as_in_a_file(tensors)

    stepwell.connect(cluster_lead).publish(name, tensors)
    assert "exists" in job.cli(cluster_lead, "copy", name, "--to", server.address, succeeds=False)


def test_status_says_that_it_is_published_and_the_rest_refuses(cli, client, name, path):
    client.publish(name, {"w": WEIGHT}, version=12)
    (model,) = json.loads(cli("status", name, "--json"))["models"]
    assert (model["published"], model["global_step"]) == (True, 12)
    assert model["mode"] == {"kind": "published"}
    facts = [line.split() for line in cli("status", name).splitlines()]
    assert ["mode", "published"] in facts
    assert ["version", "12"] in facts

    state = f"--optimizer-state={path.with_stem('state')}"
    assert "has no optimizer" in cli("export", name, path, state, succeeds=False)
    assert "has no tables" in cli("export", name, path, "--since=1", succeeds=False)
    assert '"w"' in cli("rows", name, "w", succeeds=False)
    assert not list(path.parent.iterdir())
