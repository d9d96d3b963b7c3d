"""DiLoCo under `wire=TopK`: what a push leaves unsent is never lost."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn, optim

import stepwell
from stepwell.torch import DiLoCo
from tests.python.pushing import together
from tests.python.waiting import has_pushed, timing_out
from tests.pytorch import test_diloco_resuming as resuming
from tests.pytorch.resuming import Killed
from tests.pytorch.training import mlp, run_workers, seeded, sgd, train

EVERY = resuming.EVERY
WIRE = stepwell.TopK(density=0.25, bits=1)
#: The first push closes the round.
HASTY = stepwell.Elastic(1, grace=0)

script = resuming.script


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """Lists the files in the default folder, which is this test's own."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return lambda: sorted(tmp_path.glob("stepwell/sites/*/*"))


@pytest.fixture
def site(server, name):
    def site(net, inner=None, model=name, **options):
        usual = {"outer": stepwell.SGD(lr=1), "every": EVERY, "wire": WIRE, "timeout": 120}
        return DiLoCo(
            net, inner or sgd(net), model, **usual | {"address": server.address} | options
        )

    return site


class Walker:
    """A site whose gradients do not depend on its weights, so that their sum is known."""

    def __init__(self, site, dtype=torch.float32, **options):
        self.net = nn.ParameterDict({key: torch.zeros(40, dtype=dtype) for key in "ab"})
        self.optimizer = site(self.net, optim.SGD(self.net.parameters(), lr=1), **options)

    def walk(self, steps, seed=0):
        """Returns where those steps lead from zero."""
        grads = torch.randint(-9, 9, (steps, 2, 40), generator=torch.Generator().manual_seed(seed))
        for each in grads:
            for param, grad in zip(self.net.values(), each, strict=True):
                param.grad = grad.to(param.dtype)
            self.optimizer.step()
        return -grads.sum(0).numpy()

    def position(self):
        return torch.stack(list(self.net.values())).detach().float().numpy()


@pytest.fixture
def position(client, name):
    """Of the global model of `Walker`s."""
    return lambda: np.stack([client.read(name).params[key] for key in "ab"])


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_a_push_has_the_largest_entries_and_the_site_keeps_the_rest(site, position):
    walker = Walker(site)
    walked = walker.walk(EVERY)
    assert np.count_nonzero(position(), axis=1).tolist() == [10, 10]
    np.testing.assert_allclose(walker.position(), walked, atol=0.2)  # The reply is in bf16.

    walker.optimizer.close()
    assert walker.optimizer.global_step == 1
    np.testing.assert_allclose(walker.position(), position(), rtol=2**-8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fragments": 2, "overlap": 1, "transport": "tcp"},
        {"overlap": EVERY, "dtype": torch.bfloat16, "mode": HASTY, "worker": "a"},
        {"fragments": 2, "mode": stepwell.Async(), "worker": "a", "exact_resume": False},
    ],
    ids=str,
)
def test_after_a_flush_the_model_has_all_that_was_learned(site, position, options):
    walker = Walker(site, **options)
    walked = walker.walk(3 * EVERY + 1)
    walker.optimizer.close(flush=True)
    assert_near(position(), walked)


@pytest.mark.parametrize("later", [{}, {"wire": "f32"}, {"state_on_server": True}], ids=str)
def test_a_site_that_closed_sends_its_buffer_when_it_is_back(site, position, files, later):
    walker = Walker(site)
    walked = walker.walk(EVERY + 1)
    walker.optimizer.close()
    assert np.abs(position() - walked).max() > 1

    walker = Walker(site, **later)
    np.testing.assert_allclose(walker.position(), position(), rtol=2**-8)
    walker.optimizer.close(flush=True)
    assert_near(position(), walked)
    assert len(files()) == (0 if later else 1)


def test_sync_goes_on_when_only_one_site_flushes(site, position):
    def work(rank, seat):
        walker = Walker(site, **seat)
        walked = walker.walk(EVERY)
        walker.optimizer.close(flush=rank == 1)
        return walked

    walked, _ = run_workers(2, work)  # They take the same steps, so either has all that is left.
    assert_near(position(), walked)


@pytest.mark.parametrize("options", [{}, {"fragments": 2, "overlap": 1}], ids=str)
def test_a_late_push_loses_nothing_and_leaves_no_file(site, client, name, position, files, options):
    walker = Walker(site, mode=HASTY, worker="a", **options)
    other, walked = client.open(name, mode=HASTY, worker="b"), 0
    for seed in range(3):
        other.step({})
        walked += walker.walk(
            EVERY // options.get("fragments", 1) + options.get("overlap", 0), seed
        )
        assert not walker.optimizer.last_reply.applied
    assert not position().any()
    assert not files()
    assert_near(walker.position(), walked)

    other.step({})  # So the first attempt to flush is late too.
    walker.optimizer.close(flush=True)
    assert_near(position(), walked)


def test_a_restarted_site_that_was_left_behind_keeps_its_progress(site, client, name, position):
    options = {"mode": HASTY, "worker": "a", "fragments": 2}
    walked = Walker(site, **options).walk(EVERY // 2)
    client.open(name, mode=HASTY, worker="b").step({})
    Walker(site, **options).optimizer.close(flush=True)
    assert_near(position(), walked)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("late", [False, True])
def test_values_that_are_not_finite_stay_out_of_the_buffer(
    site, client, name, position, files, value, late
):
    walker = Walker(site, mode=HASTY, worker="a")
    walked, kept = walker.walk(EVERY), files()
    if late:
        client.open(name, mode=HASTY, worker="b").step({})
    walker.net["b"].data[3] = value
    try:
        walker.walk(EVERY, seed=1)
    except stepwell.NonFinite as error:
        walker.optimizer.pull()
        refusal = str(error)
    else:
        refusal = None
    assert '"b"' in refusal if refusal else late
    assert files() == kept
    walker.optimizer.close(flush=True)
    assert_near(position(), walked)


def test_a_push_that_the_disk_has_no_room_for_loses_nothing(site, position, files, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    walker = Walker(site)
    walked, kept = walker.walk(2 * EVERY - 1), files()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(stepwell.ResourceExhausted, match=r"No space.*state_dir="):
            walker.walk(1, seed=1)
    assert files() == kept
    walker.optimizer.close(flush=True)
    last = torch.randint(-9, 9, (2, 40), generator=torch.Generator().manual_seed(1))
    assert_near(position(), walked - last.numpy())


def test_both_files_are_kept_while_a_push_is_in_doubt(site, client, name, position, files):
    mode = stepwell.Elastic(2, grace=0)
    walker, other = Walker(site, mode=mode, worker="a"), client.open(name, mode=mode, worker="b")
    walked, _ = together(lambda: walker.walk(EVERY), other.skip)
    with timing_out(walker.optimizer._seat, once=lambda: has_pushed(client, name)):
        walker.walk(EVERY)
    assert len(files()) == 2

    other.close()
    walker.optimizer.close(flush=True)
    assert len(files()) == 1
    assert_near(position(), 2 * walked)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"state_on_server": True, "inner": "Odd"},
        {"overlap": 2, "dtype": torch.float16},
        {"fragments": 2, "dtype": torch.float64, "narrow": True},
        {"fragments": 2, "overlap": 1, "dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_a_killed_site_ends_on_the_same_bits(script, new_name, options):
    last = 3 * EVERY + options.get("overlap", 0)
    resuming.assert_survives(script, new_name, [(4, 5, 3), (last,)], **options)


def test_a_killed_site_of_a_cluster_ends_on_the_same_bits(script, new_name, three_shards):
    options = {"address": three_shards.address, "fragments": 2, "overlap": 1}
    resuming.assert_survives(script, new_name, [(5, 4)], **options)


@pytest.mark.slow
def test_a_sync_job_ends_on_the_same_bits_wherever_sigkill_comes(server, client, new_name, files):
    names, job = [new_name(), new_name()], Path(__file__).with_name("top_k_job.py")
    subprocess.run([sys.executable, job, server.address, *names], check=True, timeout=300)
    undisturbed, disturbed = map(client.read, names)
    assert undisturbed.global_step == disturbed.global_step == 6
    for key, values in undisturbed.params.items():
        assert values.tobytes() == disturbed.params[key].tobytes()
    assert len(files()) == 4  # One for each site of each model.


def test_any_wire_may_keep_its_state_in_a_folder(script, new_name, tmp_path, files):
    resuming.assert_survives(script, new_name, [(5,)], wire="int8", state_dir=tmp_path / "a/b")
    assert len(list(tmp_path.glob("a/b/*/*"))) == 2  # One for each model.
    assert not files()


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 100)])
def test_without_its_file_a_site_goes_on_only_if_told_to(script, name, files, harm):
    with pytest.raises(Killed):
        script(name, EVERY + 1)
    harm(*files())
    with pytest.raises(stepwell.StateLost, match=r"cannot be read.*accept_lost_state=True"):
        script(name)
    with (
        pytest.warns(UserWarning, match="'data' was not tracked"),
        pytest.warns(UserWarning, match="cannot be read.*state_on_server=True"),
    ):
        _, steps = script(name, accept_lost_state=True)
    assert steps == 3
    (file,) = files()
    assert file.stat().st_mode & 0o077 == file.parent.stat().st_mode & 0o077 == 0


def test_a_refused_site_loses_nothing_once_its_file_is_back(site, files, position, tmp_path):
    walked = Walker(site).walk(EVERY)
    (file,) = files()
    away = file.rename(tmp_path / "away")
    with pytest.raises(stepwell.StateLost):
        Walker(site)
    away.rename(file)
    Walker(site).optimizer.close(flush=True)
    assert_near(position(), walked)


def test_a_site_that_had_closed_needs_its_file_only_to_go_on(site, files):
    walker = Walker(site)
    walker.walk(EVERY)
    walker.optimizer.close()
    os.unlink(*files())
    Walker(site).optimizer.close()
    with pytest.raises(stepwell.StateLost):
        Walker(site).walk(1)
    with pytest.raises(stepwell.StateLost):
        Walker(site).optimizer.close(flush=True)


@pytest.mark.parametrize(
    "options", [{"mode": HASTY, "worker": "a"}, {"exact_resume": False}], ids=str
)
def test_a_site_that_was_not_promised_the_same_bits_only_warns(site, files, options):
    Walker(site, **options).walk(EVERY)
    os.unlink(*files())
    with pytest.warns(UserWarning, match="cannot be read"):
        Walker(site, **options).walk(EVERY)


@pytest.mark.parametrize(("on_server", "later_steps"), [(True, EVERY), (False, 0), (False, EVERY)])
def test_a_restore_brings_back_the_buffer_if_it_is_still_there(
    site, client, name, position, on_server, later_steps, recwarn
):
    walker = Walker(site, state_on_server=on_server)
    walked, checkpointed = walker.walk(EVERY), position()
    client.checkpoint(name, "early")
    walker.walk(later_steps, seed=1)
    client.restore(name, "early")

    if is_lost := bool(later_steps and not on_server):
        with pytest.raises(stepwell.StateLost, match="after a restore"):
            Walker(site)
    Walker(site, state_on_server=on_server, accept_lost_state=is_lost).optimizer.close(flush=True)
    assert any("after a restore" in str(each.message) for each in recwarn) == is_lost
    assert_near(position(), checkpointed if is_lost else walked)


def test_a_job_that_has_paused_for_years_keeps_its_state(site, new_name, files, position):
    walked = Walker(site).walk(EVERY)
    (file,) = files()
    for path in (file, file.parent):
        os.utime(path, (0, 0))
    Walker(site, model=new_name()).walk(EVERY)
    Walker(site).optimizer.close(flush=True)
    assert_near(position(), walked)


def test_a_state_dir_inside_the_default_folder_is_never_abandoned(site, new_name, tmp_path):
    chosen = tmp_path / "stepwell/sites/mine"
    Walker(site, model=new_name(), state_dir=chosen).walk(EVERY)
    os.utime(chosen, (0, 0))  # Pushes touch only the folder within it.
    Walker(site)
    assert len(list(chosen.glob("*/*"))) == 1


def test_a_user_with_no_home_is_asked_for_a_folder(site, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)  # As in a container with any user's id.
    monkeypatch.chdir(tmp_path)
    with pytest.raises(stepwell.InvalidArgument, match=r"no home folder.*state_dir="):
        site(mlp())
    Walker(site, state_on_server=True).walk(EVERY)
    assert not (tmp_path / "~").exists()


def test_a_push_takes_an_eightieth_of_the_bytes_and_its_reply_little_more(site, traffic):
    net = seeded(lambda: nn.Sequential(nn.Linear(4, 512), nn.Linear(512, 512), nn.Linear(512, 2)))
    inner = optim.Adam(net.parameters())
    optimizer = site(net, inner, wire=stepwell.TopK(), **traffic.options)
    optimizer.track(inner=inner, data=torch.Generator())
    for _ in range(2):
        traffic.take()
        train(net, optimizer, range(EVERY))
    assert traffic.take() < 3 * sum(param.nbytes for param in net.parameters()) / 80


def test_mistakes_are_explained(site, wrap, client, name, tmp_path):
    (tmp_path / "file").touch()
    net = mlp()
    for remedy, mistake in [
        ("another state_dir=", lambda: site(net, state_dir=tmp_path / "file")),
        ("must be a path", lambda: site(net, state_dir=True)),
        ("not both", lambda: site(net, state_dir=tmp_path, state_on_server=True)),
        (r"stepwell\.TopK\(", lambda: site(net, wire="topk")),
        ("DiLoCo alone", lambda: wrap(net, sgd(net), wire=WIRE)),
        ("DiLoCo alone", lambda: client.open(name, {"w": [0.0]}, wire=WIRE)),
    ]:
        with pytest.raises(stepwell.InvalidArgument, match=remedy):
            mistake()
    assert name not in client.status().models
