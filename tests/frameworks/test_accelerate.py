"""stepwell.hf.Accelerator, beside Accelerate's own."""

import argparse
import functools
import io
import warnings

import pytest
import torch

import stepwell
from tests.frameworks.hf_scripts import (
    counting_script,
    enumerating_script,
    epochs_script,
    mistaken_script,
    new_accelerator,
    regression,
    two_phase_script,
)
from tests.frameworks.hf_workers import (
    Failed,
    Killed,
    assert_same_bits,
    assert_weights_follow,
    run,
)

pytestmark = pytest.mark.slow

# An epoch has fourteen batches for one worker, and seven for two. A step has two.
SETTINGS = {
    "one worker": {},
    "two workers": {"workers": 2},
    "two optimizers": {"workers": 2, "split": True},
    "loss scale": {"workers": 2, "scaled": True},
    "loader processes": {"num_workers": 1},
}
# The batch of each run in which it dies, and how many batches the last run has.
DEATHS = {
    "one worker": ([3, 16, 12], 22),
    "two workers": ([8, 7], 12),
    "two optimizers": ([13], 12),
    "loss scale": ([6], 19),
    "loader processes": ([24], 22),
}


@pytest.fixture(scope="module")
def new_job(server, new_name):
    return lambda: {"name": new_name(), "address": server.address}


@pytest.fixture(scope="module")
def undisturbed(new_job):
    return functools.cache(lambda setting: run(epochs_script, job=new_job(), **SETTINGS[setting]))


@pytest.mark.parametrize("setting", SETTINGS)
def test_it_trains_and_evaluates_as_the_stock_accelerator(undisturbed, setting):
    plain = run(epochs_script, job=None, **SETTINGS[setting])
    for result, reference in zip(undisturbed(setting), plain, strict=True):
        assert_weights_follow(result, reference)
        assert result["norms"] == pytest.approx(reference["norms"], rel=1e-5)
        assert result["rate"] == reference["rate"]


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_killed_loop_skips_what_is_done_and_ends_on_the_same_bits(undisturbed, new_job, setting):
    job, (deaths, batches) = new_job(), DEATHS[setting]
    for death in deaths:
        with pytest.raises(Killed):
            run(epochs_script, job=job, die_at=death, **SETTINGS[setting])
    results = run(epochs_script, job=job, **SETTINGS[setting])
    for result, reference in zip(results, undisturbed(setting), strict=True):
        assert_same_bits(result, reference)
        assert result["norms"] == reference["norms"][-len(result["norms"]) :]
        assert result["batches"] == batches


@pytest.mark.parametrize("workers", [1, 2])
def test_a_loop_that_counts_its_steps_ends_at_the_same_one(new_job, workers):
    [reference, *_] = run(counting_script, workers, job=new_job())
    assert_weights_follow(reference, run(counting_script, workers, job=None)[0])
    for asks, batches in ((False, 19), (True, 4)):
        job = new_job()
        with pytest.raises(Killed):
            run(counting_script, workers, job=job, asks=asks, die_at=17)
        [result, *_] = run(counting_script, workers, job=job, asks=asks)
        assert_same_bits(result, reference)
        assert result["batches"] == batches
        assert ("counts in done," in result["warnings"]) != asks


def test_a_loop_that_enumerates_its_batches_goes_through_one_epoch_again(new_job):
    job = new_job()
    for death in (20, 24):  # In the second epoch, and then in the third.
        with pytest.raises(Killed):
            run(enumerating_script, job=job, die_at=death)
    [result] = run(enumerating_script, job=job)
    assert_same_bits(result, run(enumerating_script, job=new_job())[0])
    assert result["batches"] == 14


@pytest.mark.parametrize(
    ("workers", "mistake", "message"),
    [
        (2, "reads the norm early", "read it after optimizer.step"),
        (2, "clips a part", "all the optimizer's parameters"),
        (1, "takes turns", "RemoteOptimizer"),
    ],
)
def test_what_would_give_another_result_raises(new_job, workers, mistake, message):
    with pytest.raises(Failed, match=f"InvalidArgument: .*{message}"):
        run(mistaken_script, workers, job=new_job(), mistake=mistake)


def loop(job, steps):
    """Takes its batches from no loader."""
    accelerator, (net, *_) = new_accelerator(job), regression()
    net, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters()))
    for _ in range(steps):
        optimizer.zero_grad()
        accelerator.backward(net(torch.randn(2, 4)).sum())
        optimizer.step()
    accelerator.end_training()
    return {"weights": net.state_dict()}


@pytest.mark.filterwarnings("ignore:the loop counts in")
def test_a_loop_with_no_loader_goes_through_its_steps_again(new_job):
    loop(job := new_job(), 3)
    with pytest.raises(stepwell.InvalidArgument, match="ended before"):
        loop(job, 2)
    assert_same_bits(loop(job, 5), loop(new_job(), 5))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_a_datasets_own_generators_resume(new_job, options):
    [whole], job = run(two_phase_script, job=new_job(), **options), new_job()
    assert len(set(whole["seen"])) == 12  # No epoch repeats the noise of another.
    for death in (10, 4):  # In the second pass over that dataset, and then between two passes.
        with pytest.raises(Killed):
            run(two_phase_script, job=job, die_at=death, **options)
    assert_same_bits(run(two_phase_script, job=job, **options)[0], whole)


def train(job, after_step=lambda *_: None, after_epoch=lambda *_: None, **settings):
    """Three epochs of four steps."""
    accelerator, (net, _, loader) = new_accelerator(job, **settings), regression()
    net, optimizer, loader = accelerator.prepare(net, torch.optim.Adam(net.parameters()), loader)
    for epoch in range(3):
        for inputs, _ in loader:
            optimizer.zero_grad()
            accelerator.backward(net(inputs).sum())
            optimizer.step()
            after_step(accelerator)
        after_epoch(accelerator, net, epoch)
    accelerator.end_training()


def test_catching_up_leaves_the_files_of_earlier_epochs_alone(new_job, tmp_path):
    def save(accelerator, net, epoch):
        accelerator.save_state(tmp_path / f"state {epoch}")
        accelerator.save_model(net, tmp_path / f"model {epoch}")
        accelerator.save(net.state_dict(), tmp_path / f"{epoch}.pt")
        accelerator.save(epoch, buffer := io.BytesIO())
        assert buffer.getvalue()

    def files():
        paths = [*tmp_path.rglob("*.safetensors"), *tmp_path.glob("*.pt")]
        return {path: path.read_bytes() for path in paths}

    train(job := new_job(), after_epoch=save)
    written = files()
    assert len(written) == 9
    (tmp_path / "2.pt").write_bytes(b"cut short")  # Only a save after the last step can be.
    (lost := tmp_path / "0.pt").unlink()  # Its weights are gone, and no others may stand in.
    del written[lost]
    train(job, after_epoch=save)
    assert files() == written


def test_checkpoints_that_are_named_automatically_keep_their_numbers(new_job, tmp_path):
    from accelerate.utils import ProjectConfiguration

    def save(accelerator):
        if accelerator.save_state().name == kills[-1]:
            kills.pop()
            raise Killed

    def weights(job, folder):
        project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=8)
        train(job, save, project_config=project)
        return {path.parent.name: path.read_bytes() for path in folder.rglob("*.safetensors")}

    job, kills = new_job(), [None, "checkpoint_6"]
    with pytest.raises(Killed):
        weights(job, tmp_path / "killed")
    assert weights(job, tmp_path / "killed") == weights(new_job(), tmp_path / "whole")


steps_taken = 0


def count_globally():
    global steps_taken
    steps_taken += 1


@pytest.mark.parametrize("where", ["state['step']", "args.step", "steps_taken", None])
def test_a_count_is_found_in_a_dict_an_object_or_a_global(new_job, where):
    """A progress bar, a scheduler and a registered object count too, and need no repeats."""
    from tqdm import tqdm

    class Registered(argparse.Namespace):
        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    def count(job):
        global steps_taken
        state, args, kept, steps_taken = {"step": 0}, Registered(step=0), Registered(step=0), 0
        accelerator, (net, loader, _) = new_accelerator(job), regression()
        accelerator.register_for_checkpointing(kept)
        optimizer, bar = torch.optim.SGD(net.parameters()), tqdm(file=io.StringIO())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        net, optimizer, loader = accelerator.prepare(net, optimizer, loader)
        for inputs, _ in loader:
            accelerator.backward(net(inputs).sum())
            optimizer.step()
            scheduler.step()
            bar.update()
            kept.step += 1
            state["step"] += where == "state['step']"
            args.step += where == "args.step"
            if where == "steps_taken":
                count_globally()
            if 5 in (state["step"], args.step, steps_taken, where or kept.step):
                break
        accelerator.end_training()
        return {"weights": net.state_dict()}

    whole = count(job := new_job())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_same_bits(count(job), whole)
    found = [str(each.message) for each in caught if "the loop counts" in str(each.message)]
    assert [text.split(", so")[0] for text in found] == [f"the loop counts in {where}"] * bool(
        where
    )


def test_a_loader_that_is_prepared_twice_stays_as_it_is(new_job):
    accelerator = new_accelerator(new_job())
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(8)))
    assert accelerator.prepare(loader) is loader


def test_what_cannot_work_raises_at_the_start(new_job, monkeypatch):
    from accelerate import DataLoaderConfiguration

    net, stateful = regression()[0], DataLoaderConfiguration(use_stateful_dataloader=True)
    with pytest.raises(stepwell.InvalidArgument, match="use_stateful_dataloader"):
        new_accelerator(new_job(), dataloader_config=stateful)
    with pytest.raises(stepwell.InvalidArgument, match="DeepSpeed"):
        new_accelerator(new_job(), deepspeed_plugin=object())
    with pytest.raises(stepwell.InvalidArgument, match="'mode'"):
        new_accelerator(new_job(), options={"mode": stepwell.Async()})
    with pytest.raises(stepwell.InvalidArgument, match="prepare the model"):
        new_accelerator(new_job()).prepare(torch.optim.SGD(net.parameters()))
    with pytest.raises(stepwell.InvalidArgument, match="resumes from the server"):
        new_accelerator(new_job()).load_state("saved")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(stepwell.InvalidArgument, match="cpu=True"):
        new_accelerator(new_job())
