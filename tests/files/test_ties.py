"""Copies of a tied weight must agree."""

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import stepwell
import stepwell.torch
from tests.files.samples import WEIGHT, edit
from tests.sharding import job


def test_a_worker_may_tie_only_equal_tensors(lead, name, path):
    same = np.arange(job.SPREAD, dtype=np.float32)
    other = np.append(same[:-1], np.float32(0))
    safetensors.numpy.save_file({"a": same, "b": same.copy(), "c": other}, path)
    job.cli(lead, "import", name, path)

    def tie(alias):
        client = stepwell.connect(lead)
        return client.open(name, {"a": other}, aliases={alias: "a"}, optimizer=stepwell.SGD(lr=1))

    with pytest.raises(stepwell.InvalidArgument, match='"a" and "c" are tied'):
        tie("c")
    model = tie("b")
    model.step({"a": same})
    assert not model.params["a"].any()


@pytest.mark.parametrize("how", ["trained", "frozen", "shared"])
def test_a_module_may_not_tie_weights_that_differ(server, cli, name, path, how):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    safetensors.torch.save_file(net.state_dict(), path)
    cli("import", name, path)
    net[1].weight = torch.nn.Parameter(net[0].weight.data) if how == "shared" else net[0].weight
    net[0].weight.requires_grad_(how != "frozen")
    optimizer = torch.optim.SGD([each for each in net.parameters() if each.requires_grad])
    with pytest.raises(stepwell.InvalidArgument, match=r'"[01].weight" and "[01].weight" are tied'):
        stepwell.torch.RemoteOptimizer(net, optimizer, name=name, address=server.address)


def test_an_export_with_one_copy_edited_is_refused(cli, client, name, path):
    client.open(name, {"w": WEIGHT}, aliases={"tied": "w"}, optimizer=stepwell.SGD())
    cli("export", name, path)
    edit(path, tied=WEIGHT + 1)
    assert '"w" and "tied"' in cli("import", f"{name}-twin", path, "--edited", succeeds=False)
