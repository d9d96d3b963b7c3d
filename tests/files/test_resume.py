"""A job that goes through a file carries on as if it had not."""

import numpy as np
import pytest
import safetensors.numpy

import stepwell
from tests.files.samples import ENDINGS
from tests.sharding import job

pytestmark = pytest.mark.slow

OPTIMIZERS = {
    "sgd": stepwell.SGD(lr=0.1, momentum=0.9, dampening=0.1),
    "adam": stepwell.Adam(lr=0.1, amsgrad=True),
    "adamw": stepwell.AdamW(lr=0.1),
    "adagrad": stepwell.Adagrad(lr=0.1, lr_decay=0.1),
    "rmsprop": stepwell.RMSprop(lr=0.1, momentum=0.9, centered=True),
}


def carry(name, folder, ending, source, target, new_name=None):
    path = folder / f"model.{ending}"
    job.cli(source.address, "export", name, path)
    job.cli(target.address, "import", new_name or name, path)


@pytest.mark.parametrize("ending", ["safetensors", "bpk", "mpk"])
def test_fifty_steps_a_file_and_fifty_more_equal_a_hundred(server, client, name, tmp_path, ending):
    job.advance(job.join(client, name), 50)
    with stepwell.serve() as fresh:
        carry(name, tmp_path, ending, server, fresh)
        model = job.join(job.connect(fresh), name)
        assert (model.global_step, model.cursor) == (50, b"50")
        job.advance(model, 100)
        assert job.digest(model) == job.expected(100)


def test_a_file_goes_to_three_shards_and_back(server, client, three_shards, name, tmp_path):
    job.advance(job.join(client, name), 2)
    carry(name, tmp_path, "safetensors", server, three_shards)
    job.advance(job.join(job.connect(three_shards), name), 4)
    carry(name, tmp_path, "bpk", three_shards, server, f"{name}-back")
    model = job.join(client, f"{name}-back")
    job.advance(model, 6)
    assert job.digest(model) == job.expected(6)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_optimizers_state_survives_each_format(server, client, name, tmp_path, kind, ending):
    def join(name):
        params = {"layer.weight": np.ones((2, 3)), "layer.bias": np.zeros(3)}
        return client.open(name, params, optimizer=OPTIMIZERS[kind])

    def advance(model):
        for _ in range(3):
            model.step({name: np.cos(values * 5) for name, values in model.params.items()})
        return job.digest(model)

    original = join(name)
    advance(original)
    carry(name, tmp_path, ending, server, server, f"{name}-copy")
    assert advance(join(f"{name}-copy")) == advance(original)


@pytest.mark.parametrize("way", ["safetensors", "bpk", "copy"])
@pytest.mark.parametrize(
    "mode",
    [stepwell.Elastic(1, grace=2.5, lease=20), stepwell.Async(0, 3, staleness_exponent=0.5)],
    ids=["elastic", "async"],
)
def test_the_mode_and_the_schedule_go_along(server, client, cli, name, tmp_path, mode, way):
    one, twin = {"w": np.ones(1, np.float32)}, f"{name}-twin"
    paced = {"optimizer": stepwell.SGD(lr=1), "schedule": stepwell.ExponentialLR(0.5)}
    client.open(name, one, mode=mode, worker="a", **paced).step(one)
    if way == "copy":
        cli("copy", name, "--to", server.address, "--as", twin)
    else:
        cli("export", name, tmp_path / f"model.{way}")
        cli("import", twin, tmp_path / f"model.{way}")

    assert client.status(twin).models[twin].mode == mode
    assert client.open(twin, mode=mode, worker="a").step(one).lr_scale == 0.5


def test_an_export_during_training_is_of_one_step(cli, client, name, tmp_path):
    path = tmp_path / "model.safetensors"
    with job.counting(client, name):
        for _ in range(5):
            step = int(cli("export", name, path).split()[2])
            assert np.unique(safetensors.numpy.load_file(path)["w"]).tolist() == [step]


def test_a_checkpoint_is_exported_in_place_of_the_live_model(cli, client, name, tmp_path):
    model = client.open(name, {"w": np.zeros(1)}, optimizer=stepwell.SGD(lr=1))
    cli("checkpoint", name, "start")
    model.step({"w": np.ones(1, np.float32)})
    cli("export", name, tmp_path / "start.safetensors", "--checkpoint", "start")
    assert safetensors.numpy.load_file(tmp_path / "start.safetensors")["w"] == [0]


@pytest.mark.parametrize("shards", [1, 3])
def test_the_first_worker_gives_an_import_its_optimizer_for_good(new_cluster, tmp_path, shards):
    start = job.noise(0) | {"mean": np.zeros(job.SPREAD, "f"), "count": np.arange(job.CHUNK + 1)}
    safetensors.numpy.save_file(start, tmp_path / "start.safetensors")
    cluster = new_cluster(shards).start()
    job.await_health(cluster)
    job.cli(cluster.address, "import", "job", tmp_path / "start.safetensors")
    job.advance(job.join(job.connect(cluster), "job"), 2)
    cluster.kill()
    model = job.join(job.connect(cluster.start()), "job")
    assert model.global_step == 2
    job.advance(model, 4)
    assert job.digest(model) == job.expected(4)
