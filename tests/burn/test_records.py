"""Burn itself is the judge: two small programs train with it, from files to files."""

import functools
import json
import subprocess

import numpy as np
import pytest

import stepwell
from tests.burn import cargo

pytestmark = pytest.mark.slow

SHAPES = {
    "layers.0.weight": (2, 3),
    "layers.0.bias": (3,),
    "layers.1.weight": (3, 1),
    "layers.1.bias": (1,),
}
#: What the judges' optimizers of these names are, with Burn's defaults spelled out.
OPTIMIZERS = {
    "sgd": stepwell.SGD(lr=0.01, momentum=0.9, dampening=0.1),
    "adam": stepwell.Adam(lr=0.01, eps=1e-5),
    "adamw": stepwell.AdamW(lr=0.01, eps=1e-5, weight_decay=0.1),
    "adagrad": stepwell.Adagrad(lr=0.01, eps=1e-5, lr_decay=0.1),
    "rmsprop": stepwell.RMSprop(lr=0.01, eps=1e-5, momentum=0.9, centered=True),
    "amsgrad": stepwell.Adam(lr=0.01, eps=1e-5, amsgrad=True),
    "lion": stepwell.Lion(lr=0.01),
    "adan": stepwell.Adan(lr=0.01),
    "lamb": stepwell.LAMB(lr=0.01),
    "adafactor": stepwell.Adafactor(lr=0.01, eps=(0, 1e-3), square_eps=1e-30),
    "muon": stepwell.AdamW(lr=0.01, eps=1e-5, weight_decay=0.1),
}
MUON = stepwell.Muon(lr=0.01, weight_decay=0, sgd_momentum=True)
GROUPS = {"muon": [{"params": ["layers.0.weight", "layers.1.weight"], "optimizer": MUON}]}
OLD_RECORDERS = [("mpk", "full"), ("mpk.gz", "double"), ("json", "full"), ("json.gz", "full")]
CASES = [("current", "bpk", "full", kind) for kind in OPTIMIZERS] + [
    ("v0_16", *recorder, kind)
    for recorder in OLD_RECORDERS
    for kind in ("sgd", "adam", "adamw", "adagrad", "rmsprop")
]


def train_in_burn(judge, ending, precision, kind, steps, source, target):
    """Returns the module's values, end to end."""
    target.mkdir()
    command = [cargo.program(f"judge-{judge}"), kind, str(steps), source, target, ending, precision]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def import_from(cli, name, folder, ending):
    state = folder / f"model-optim.{ending}"
    cli("import", name, folder / f"model.{ending}", "--optimizer-state", state)


def join(client, name, kind):
    params = {key: np.zeros(shape) for key, shape in SHAPES.items()}
    return client.open(name, params, optimizer=OPTIMIZERS[kind], groups=GROUPS.get(kind))


def values_of(model):
    return np.concatenate([model.params[key].ravel() for key in SHAPES])


def step(model):
    """With the gradient of the judges' loss."""
    model.step({key: 5 * np.cos(5 * values) for key, values in model.params.items()})


@pytest.mark.parametrize(("judge", "ending", "precision", "kind"), CASES)
def test_a_run_through_stepwell_follows_one_in_burn(
    cli, client, name, tmp_path, judge, ending, precision, kind
):
    burn = functools.partial(train_in_burn, judge, ending, precision, kind)
    first = burn(3, tmp_path, tmp_path / "first")
    straight = burn(6, tmp_path / "first", tmp_path / "straight")

    import_from(cli, name, tmp_path / "first", ending)
    model = join(client, name, kind)
    np.testing.assert_array_equal(values_of(model), np.float32(first))
    for _ in range(3):
        step(model)
    cli("export", name, tmp_path / f"model.{ending}", "--precision", precision)

    np.testing.assert_array_equal(
        np.float32(burn(0, tmp_path, tmp_path / "read")), values_of(model)
    )
    np.testing.assert_allclose(burn(3, tmp_path, tmp_path / "last"), straight, rtol=0, atol=1e-5)

    # Lion steps by signs, so its values could agree even if state had been lost on the way.
    def state_in(run):
        import_from(cli, f"{name}-{run}", tmp_path / run, ending)
        state = join(client, f"{name}-{run}", kind).optimizer_state()
        return np.concatenate(
            [np.ravel(state[key][slot]) for key in SHAPES for slot in sorted(state[key])]
        )

    np.testing.assert_allclose(state_in("last"), state_in("straight"), rtol=1e-3, atol=1e-4)


def test_state_that_only_one_optimizer_records_is_refused_to_another(cli, client, name, tmp_path):
    train_in_burn("current", "bpk", "full", "lamb", 1, tmp_path, tmp_path / "first")
    import_from(cli, name, tmp_path / "first", "bpk")
    with pytest.raises(stepwell.InvalidArgument, match="lamb, not adam"):
        step(join(client, name, "adam"))


def test_half_precision_goes_both_ways(cli, client, name, tmp_path):
    burn = functools.partial(train_in_burn, "v0_16", "mpk", "half", "sgd")
    rounded = np.float32(burn(3, tmp_path, tmp_path / "first")).astype(np.float16)
    import_from(cli, name, tmp_path / "first", "mpk")
    np.testing.assert_array_equal(values_of(join(client, name, "sgd")), rounded)
    cli("export", name, tmp_path / "model.mpk", "--precision", "half")
    np.testing.assert_array_equal(np.float32(burn(0, tmp_path, tmp_path / "read")), rounded)
