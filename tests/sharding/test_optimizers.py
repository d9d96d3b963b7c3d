"""A model with every kind of optimizer ends on the same bits wherever it runs, or is refused."""

import hashlib

import numpy as np
import pytest
import safetensors.numpy

import stepwell
from stepwell._upload import Upload
from tests.every_optimizer import OPTIONS, make
from tests.sharding import job
from tests.sharding.job import CHUNK

STEPS = 7
# An Adafactor's "long" has a factor of two chunks, and "large" would reach each of three shards.
SHAPES = {
    f"{kind}.{size}": shape
    for kind in OPTIONS
    for size, shape in {"large": (33, 4001), "small": (5, 3), "empty": (0, 3)}.items()
} | {
    "Adafactor.long": (CHUNK + 5, 2),
    "Adafactor.stack": (2, 3, 4, 5),
    "Adafactor.vector": (CHUNK + 5,),
    "LAMB.scalar": (),
    "bias": (7,),
}
GROUPS = [
    {"params": [name for name in SHAPES if name.startswith(f"{kind}.")], "optimizer": make(kind)}
    for kind in OPTIONS
]
MATRIX = np.random.default_rng(0).standard_normal(SHAPES["Muon.large"], np.float32)


def noise(seed):
    random = np.random.default_rng(seed)
    return {name: random.random(shape, np.float32) - 0.5 for name, shape in SHAPES.items()}


def create(client, name, params=None, **options):
    usual = {"optimizer": stepwell.AdamW(0.01), "groups": GROUPS, "clip": stepwell.ClipNorm(50)}
    return client.open(name, params or noise(0), **usual | options)


def advance(model, until):
    """Each step leaves out a fifth of the gradients, and has a rate of its own."""
    while (step := model.global_step + 1) <= until:
        grads = {n: g for at, (n, g) in enumerate(noise(step).items()) if (at + step) % 5}
        assert model.step(grads, lr=0.1 / step).grad_norm > 50
    return model


def digests(model):
    """Of each parameter, with all of its optimizer state."""
    state = model.optimizer_state()
    return {
        name: {
            key: (np.shape(value), hashlib.sha256(np.asarray(value).tobytes()).hexdigest())
            for key, value in {"values": values, **state.get(name, {})}.items()
        }
        for name, values in model.params.items()
    }


@pytest.fixture(scope="module")
def expected(client, new_name):
    with create(client, name := new_name()) as model:
        result = digests(advance(model, STEPS))
    client.delete(name)
    return result


@pytest.fixture(params=["server", "three_shards"])
def place(request):
    return request.getfixturevalue(request.param)


def test_the_state_has_scalars_and_factors(expected):
    def shapes(name):
        return {key: shape for key, (shape, _) in expected[name].items() if key != "values"}

    assert shapes("ASGD.small") == {"step": (), "eta": (), "mu": (), "ax": (5, 3)}
    assert shapes("NAdam.large").keys() == {"step", "mu_product", "exp_avg", "exp_avg_sq"}
    stack = {"step": (), "row_var": (2, 3, 4, 1), "col_var": (2, 3, 1, 5)}
    assert shapes("Adafactor.stack") == stack


@pytest.mark.parametrize("device", ["cpu", "disk"])
def test_shards_and_devices_change_no_bit(place, name, device, expected):
    with create(job.connect(place), name, device=device) as model:
        assert digests(advance(model, STEPS)) == expected


@pytest.mark.parametrize(("shards", "device"), [(1, "disk"), (3, "cpu")])
def test_replay_and_restore_change_no_bit(new_cluster, shards, device, expected):
    cluster = new_cluster(shards).start()
    client = job.connect(cluster)
    model = advance(create(client, "m", device=device), 2)
    client.checkpoint("m", "early")
    advance(model, 5)
    cluster.kill()
    cluster.start()
    assert digests(advance(model, STEPS)) == expected

    client.restore("m", "early")
    model = client.open("m")
    assert model.global_step == 2
    advance(model, 3)
    cluster.kill()
    cluster.start()
    assert digests(advance(model, STEPS)) == expected


def test_an_export_goes_on_to_the_same_bits(server, three_shards, new_name, tmp_path, expected):
    """From one server into a cluster, and back."""
    path, name = tmp_path / "model.safetensors", new_name()
    advance(create(job.connect(server), name), 2).close()
    for source, target, until in (server, three_shards, 4), (three_shards, server, STEPS):
        path.unlink(missing_ok=True)
        job.cli(source.address, "export", name, path)
        job.cli(target.address, "import", name := new_name(), path)
        with job.connect(target).open(name) as model:
            reached = digests(advance(model, until))
    assert reached == expected
    assert safetensors.numpy.load_file(path)["optimizer/mu_product/NAdam.small"].shape == ()


@pytest.mark.parametrize("way", ["open", "load"])
def test_state_that_python_moves_goes_on_to_the_same_bits(client, place, new_name, way):
    with advance(create(client, new_name()), 3) as source:
        state, params = source.optimizer_state(), dict(source.params)
        options = {"optimizer_state": state} if way == "open" else {}
        with create(job.connect(place), new_name(), params, **options) as copy:
            if way == "load":
                copy.load_optimizer_state(state)
            for model in source, copy:
                model.step(noise(9))
            assert digests(copy) == digests(source)


@pytest.mark.parametrize("kind", ["ASGD", "NAdam"])
def test_scalars_that_an_optimizer_does_not_know_go_with_its_next_step(client, name, kind):
    """With its own, they would be more than a snapshot can list."""
    ones = np.ones(2, np.float32)
    with client.open(name, {"w": ones}, optimizer=make(kind)) as model:
        upload = Upload(None, None, {"w": {"ax" if kind == "ASGD" else "exp_avg": ones}})
        for number in range(8):
            upload.specs[0].scalars.add(name=f"stray{number}", value=1)
        model._upload(upload, model._begin())
        model.step({"w": ones})
        assert not [key for key in model.optimizer_state()["w"] if key.startswith("stray")]


def test_muon_refuses_a_vector(client, name):
    params = {"w": np.eye(2, dtype=np.float32), "b": np.ones(2, np.float32)}
    refusal = pytest.raises(stepwell.InvalidArgument, match=r'"b" has shape \[2\].*only matrices')
    with refusal:
        client.open(name, params, optimizer=stepwell.Muon())
    with refusal:
        muon = {"params": ["w", "b"], "optimizer": stepwell.Muon()}
        client.open(name, params, optimizer=stepwell.AdamW(), groups=[muon])

    # A parameter that is in no group may never be stepped, so only its gradient is refused.
    with client.open(name, params, optimizer=stepwell.Muon(), groups=[{"params": ["w"]}]) as model:
        with refusal:
            model.step(params)
        assert model.step({"w": params["w"]}).global_step == 1


@pytest.mark.parametrize("kind", ["NAdam", "ASGD", "Rprop", "Adan", "LAMB", "Adafactor", "Muon"])
def test_some_optimizers_refuse_a_table(client, name, kind):
    for optimizer, table in (make(kind), stepwell.Table(2)), (None, stepwell.Table(2, make(kind))):
        with pytest.raises(stepwell.InvalidArgument, match=r'cannot step table "t".*Adagrad'):
            client.open(name, optimizer=optimizer, tables={"t": table})


@pytest.mark.parametrize("kind", ["Adadelta", "Adamax", "RAdam"])
def test_the_others_step_a_row_as_they_do_a_parameter(client, name, kind):
    row = np.float32([[1, -2, 3]])
    tables, rows = {"t": stepwell.Table(3)}, {"t": ([5], row)}
    with client.open(name, {"w": row}, optimizer=make(kind), tables=tables, rows=rows) as model:
        for step in range(8):
            model.step({"w": row - step, "t": stepwell.Rows([5], row - step)})
        assert model.lookup("t", [5]).tolist() == model.params["w"].tolist() != row.tolist()


def test_a_parameter_keeps_its_kind_through_a_restart(new_cluster):
    cluster, params = new_cluster(3).start(), {"w": MATRIX}

    def opened(optimizer):
        groups = [{"params": ["w"], "optimizer": optimizer}]
        return job.connect(cluster).open("m", params, optimizer=stepwell.SGD(), groups=groups)

    opened(stepwell.LAMB()).step(params)
    cluster.stop()
    cluster.start()
    with pytest.raises(stepwell.InvalidArgument, match='"w" is lamb, not adam;'):
        opened(stepwell.Adam()).step(params)
    assert opened(stepwell.LAMB()).step(params).global_step == 2


def test_a_step_with_no_room_for_muons_scratch_space_is_refused(mortal_server):
    client = job.connect(mortal_server(memory_limit="256MiB"))
    # With its buffer and a gradient it takes 3/5 of the memory, and its step takes 4/5 more.
    side = int((client.status().memory_limit_bytes / 5 / 4) ** 0.5)
    params = {"large": np.ones((side, side), np.float32), "small": np.eye(2, dtype=np.float32)}
    with client.open("m", params, optimizer=stepwell.Muon(ns_steps=0)) as model:
        with pytest.raises(stepwell.ResourceExhausted):
            model.step(params)
        assert model.step({"small": params["small"]}).global_step == 1
        assert list(model.optimizer_state()) == ["small"]


def test_weights_that_a_cluster_has_spread_refuse_muon(three_shards, name, tmp_path):
    safetensors.numpy.save_file({"w": MATRIX}, path := tmp_path / "weights.safetensors")
    job.cli(three_shards.address, "import", name, path)
    client = job.connect(three_shards)
    with pytest.raises(
        stepwell.InvalidArgument, match=r'needs parameter "w" on one shard.*new name'
    ):
        client.open(name, optimizer=stepwell.Muon())
    with client.open(name, optimizer=stepwell.AdamW()) as model:
        assert model.step({"w": MATRIX}).global_step == 1


@pytest.mark.parametrize("in_a_group", [False, True])
def test_a_matrix_that_is_added_in_a_cluster_is_kept_whole(
    client, three_shards, new_name, in_a_group
):
    def run(client):
        muon = {"optimizer": make("Muon")}
        grouped = {"optimizer": stepwell.AdamW(), "groups": [{"params": ["old"], **muon}]}
        with client.open(new_name(), {"old": MATRIX}, **grouped if in_a_group else muon) as model:
            model.step({"old": MATRIX})
            model.add({"new": MATRIX.T})
            groups = [{"params": ["new"], **muon}] if in_a_group else None
            model.step({"old": -MATRIX, "new": -MATRIX.T}, groups=groups)
            assert model.optimizer_state()["new"].keys() == {"step", "momentum_buffer"}
            return digests(model)

    assert run(job.connect(three_shards)) == run(client)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (stepwell.Adan(betas=(0.9, 0.99)), "betas must be three numbers"),
        (stepwell.NAdam(betas=(0.9, 0.99, 0.999)), "betas must be two numbers"),
        (stepwell.Adafactor(eps=1e-3), "eps must be two numbers"),
        (stepwell.LAMB(eps=(1e-3, 1e-3)), "eps must be a number"),
        (stepwell.Rprop(etas=(1.2, 0.5)), r"rprop.eta_minus is 1.2, but must be in \(0, 1\)"),
        (stepwell.Muon(ns_steps=2.5), "ns_steps is 2.5, but must be a whole number"),
        (stepwell.Muon(adjust_lr_fn="rms"), "adjust_lr_fn must be one of .*match_rms_adamw"),
    ],
)
def test_a_bad_option_is_named(client, name, optimizer, message):
    with pytest.raises(stepwell.InvalidArgument, match=message):
        client.open(name, {"w": np.eye(2, dtype=np.float32)}, optimizer=optimizer)
