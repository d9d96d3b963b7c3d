"""stepwell.hf.Trainer, beside Transformers' own."""

import functools
import subprocess
import sys

import pytest
import torch

import stepwell
from tests.frameworks.hf_scripts import gpt2, own_state_script, sentences, trainer_script
from tests.frameworks.hf_workers import (
    Failed,
    Killed,
    assert_same_bits,
    assert_weights_follow,
    run,
)

pytestmark = pytest.mark.slow

EARLY_STOPPING = {
    "patience": 2,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "eval_on_start": True,
    "save_strategy": "steps",
    "save_steps": 2,
    "save_total_limit": 1,
    "load_best_model_at_end": True,
    "metric_for_best_model": "rank",
    "greater_is_better": False,
}
# An epoch has five steps for one worker. For two it has three, of which the last is short.
SETTINGS = {
    "one worker": {},
    "two workers": {"workers": 2},
    "lora": {"workers": 2, "lora": True} | EARLY_STOPPING,
    "stream": {"stream": True, "max_steps": 12, "optim": "adafactor", "lora": True},
    "plateau": EARLY_STOPPING
    | {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}},
    "bf16": {"bf16": True, "optim": "sgd", "train_sampling_strategy": "group_by_length"},
}
DEATHS = {
    "one worker": [("on_substep_end", 1), ("on_evaluate", 5), ("on_optimizer_step", 8)],
    "two workers": [("on_step_end", 2), ("on_step_end", 5), ("on_train_end", 9)],
    "lora": [("on_step_end", 7)],
    "stream": [("on_step_end", 7)],
    "plateau": [("on_save", 4), ("on_step_end", 7)],
    "bf16": [("on_step_end", 9)],
}


@pytest.fixture(scope="module")
def new_job(server, new_name):
    return lambda: {"name": new_name(), "address": server.address}


@pytest.fixture(scope="module")
def undisturbed(new_job):
    @functools.cache
    def job_and_results(setting):
        job = new_job()
        return job, run(trainer_script, job=job, **SETTINGS[setting])

    return job_and_results


@pytest.fixture
def new_trainer(new_job, tmp_path):
    """Makes one in this process."""
    import transformers

    import stepwell.hf

    def make(job=None, **settings):
        usual = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "max_steps": 2}
        args = transformers.TrainingArguments(tmp_path, **usual | settings)
        return stepwell.hf.Trainer(gpt2(), args, train_dataset=sentences(32, 0), **job or new_job())

    return make


@pytest.mark.parametrize("setting", SETTINGS)
def test_it_trains_logs_and_saves_as_the_stock_trainer(undisturbed, setting):
    results, plain = undisturbed(setting)[1], run(trainer_script, job=None, **SETTINGS[setting])
    for result, reference in zip(results, plain, strict=True):
        assert_weights_follow(result, reference)
        assert result["log"] == [pytest.approx(entry, rel=1e-4) for entry in reference["log"]]
    torch.testing.assert_close(results[0]["saved"], plain[0]["saved"], rtol=1e-5, atol=1e-6)
    assert {entry["eval_seen"] for entry in results[0]["log"] if "eval_seen" in entry} == {7}
    if "patience" in SETTINGS[setting]:
        assert results[0]["step"] == 8


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_killed_job_ends_on_the_same_bits_with_no_local_files(undisturbed, new_job, setting):
    job = new_job()
    for death in DEATHS[setting]:
        with pytest.raises(Killed):
            run(trainer_script, job=job, die_at=death, **SETTINGS[setting])
    results = run(trainer_script, job=job, **SETTINGS[setting])
    for result, reference in zip(results, undisturbed(setting)[1], strict=True):
        assert_same_bits(result, reference)
        assert result["log"] == reference["log"]
        assert result["steps run"] <= reference["step"] - DEATHS[setting][-1][1] + 1


@pytest.mark.parametrize(
    "settings", [{}, {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}]
)
def test_collators_callbacks_and_loader_processes_resume_with_their_own_state(new_job, settings):
    job = new_job()
    for death in (3, 5):  # In the first epoch, and at the second one's first step.
        with pytest.raises(Killed):
            run(own_state_script, job=job, die_at=death, **settings)
    [result], [whole] = (run(own_state_script, job=x, **settings) for x in (job, new_job()))
    assert_same_bits(result, whole)


@pytest.mark.parametrize("setting", ["lora", "plateau"])
def test_a_job_that_has_ended_takes_no_more_steps(undisturbed, client, setting):
    job, [reference, *_] = undisturbed(setting)
    [result, *_] = run(trainer_script, job=job, **SETTINGS[setting])
    assert_same_bits(result, reference)
    assert result["log"] == reference["log"]
    status = client.status().models[job["name"]]
    assert status.global_step == reference["step"] and status.finished


def test_a_job_goes_on_when_max_steps_is_raised(new_trainer, new_job, monkeypatch):
    monkeypatch.setattr("stepwell.hf._trainer_state._ENTRIES_PER_PAGE", 2)
    job, constant = new_job(), {"lr_scheduler_type": "constant", "logging_steps": 1}
    trainer = new_trainer(job, **constant)
    trainer.train()
    trainer.args.max_steps = 6
    for _ in range(2):
        assert trainer.train(resume_from_checkpoint=True).global_step == 6
    assert [entry["step"] for entry in trainer.state.log_history] == [1, 2, 3, 4, 5, 6, 6]
    whole = new_trainer(max_steps=6, **constant)
    whole.train()
    torch.testing.assert_close(trainer.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"per_device_train_batch_size": 4}, "same data and batch size"),
        ({"gradient_accumulation_steps": 2}, "gradient accumulation"),
        ({"learning_rate": 0.5}, "another learning rate"),
    ],
)
def test_resuming_with_other_settings_raises(new_trainer, new_job, change, message):
    job = new_job()
    new_trainer(job, save_strategy="no").train()
    with pytest.raises(stepwell.InvalidArgument, match=message):
        new_trainer(job, **change).train()


def test_resuming_with_fewer_workers_raises(undisturbed):
    with pytest.raises(Failed, match=r"stepwell.*workers"):
        run(trainer_script, job=undisturbed("two workers")[0])


def test_a_worker_with_no_output_folder_may_ask_to_resume(new_trainer, tmp_path):
    trainer = new_trainer(save_strategy="no")
    trainer.args.output_dir = str(tmp_path / "on another machine")
    assert trainer.train(resume_from_checkpoint=True).global_step == 2


def test_a_checkpoint_cannot_start_a_new_job(new_trainer):
    new_trainer().train()
    with pytest.raises(stepwell.InvalidArgument, match="from_pretrained"):
        new_trainer().train(resume_from_checkpoint=True)


@pytest.mark.parametrize(
    ("settings", "variable", "message"),
    [
        ({"fsdp": True}, None, "FSDP"),
        ({}, "ACCELERATE_USE_DEEPSPEED", "DeepSpeed"),
        ({"auto_find_batch_size": True}, None, "auto_find_batch_size"),
        ({"ignore_data_skip": True}, None, "ignore_data_skip"),
    ],
)
def test_a_setting_that_cannot_work_raises_at_once(
    new_job, tmp_path, monkeypatch, settings, variable, message
):
    import transformers

    import stepwell.hf

    args = transformers.TrainingArguments(tmp_path, use_cpu=True, **settings)
    if variable:
        monkeypatch.setenv(variable, "true")
    with pytest.raises(stepwell.InvalidArgument, match=message):
        stepwell.hf.Trainer(gpt2(), args, **new_job())


@pytest.mark.parametrize(
    ("stop", "resume", "is_refused"), [(3, None, True), (3, True, True), (2, True, False)]
)
def test_the_stock_trainer_resumes_rightly_or_names_ours(
    new_job, tmp_path, stop, resume, is_refused
):
    import transformers

    import stepwell.torch

    def train(job, stop=None, resume=None):
        class Stop(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step == stop:
                    raise Killed

        net = gpt2()
        remote = stepwell.torch.RemoteOptimizer(net, torch.optim.AdamW(net.parameters()), **job)
        args = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, use_cpu=True, report_to="none", disable_tqdm=True
        )
        transformers.Trainer(
            net, args, train_dataset=sentences(32, 0), optimizers=(remote, None), callbacks=[Stop]
        ).train(resume_from_checkpoint=resume)
        return {"weights": net.state_dict()}

    job = new_job()
    with pytest.raises(Killed):
        train(job, stop)
    if is_refused:
        with pytest.raises(stepwell.InvalidArgument, match=r"stepwell\.hf\.Trainer"):
            train(job, resume=resume)
    else:
        assert_same_bits(train(job, resume=resume), train(new_job()))


def test_importing_stepwell_imports_no_framework():
    frameworks = {"torch", "accelerate", "transformers"}
    code = f"import sys, stepwell; assert not {frameworks} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
