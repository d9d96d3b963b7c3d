"""Scripts for Trainer and Accelerate. Each is plain if `job` is None, and uses Stepwell if not."""

import collections
import functools
import os
import random
import warnings

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from tests.frameworks.hf_workers import die

WORDS, TOKENS = 32, 8
# The groups are kept alive, because PyTorch may deadlock when a plain script's DDP drops the last
# reference to one.
_groups = []


def gpt2(lora=False):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"n_positions": TOKENS, "n_embd": 8, "n_layer": 1, "n_head": 2}
    net = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes))
    if not lora:
        return net
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(net, config)


def sentences(count, seed):
    """Samples differ in their number of labels, so means over tokens and over workers differ."""
    rows = torch.randint(WORDS, (count, TOKENS), generator=torch.Generator().manual_seed(seed))
    unlabelled = (torch.arange(TOKENS) > 1 + at % (TOKENS - 1) for at in range(count))
    return [
        {"input_ids": row, "labels": row.masked_fill(mask, -100)}
        for row, mask in zip(rows, unlabelled, strict=True)
    ]


def mask_at_random(examples):
    batch = torch.utils.data.default_collate(examples)
    batch["input_ids"].masked_fill_(torch.rand(batch["input_ids"].shape) < 0.2, 0)
    return batch


class Stream(IterableDataset):
    def __init__(self, examples):
        self.examples = examples

    def __iter__(self):
        return iter(self.examples)


def trainer_script(job, lora=False, stream=False, patience=None, die_at=None, **settings):
    """`die_at` is a callback's event and the step at which the last worker dies in it."""
    import transformers

    import stepwell.hf

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            steps_run.append(None)
            assert job is None or trainer.model_wrapped is net

    def die_if_due(args, state, *_, **__):
        if state.global_step == die_at[1] and args.process_index == args.world_size - 1:
            die()

    watch, net, examples, steps_run = Watch(), gpt2(lora), sentences(20, seed=1), []
    if die_at:
        setattr(watch, die_at[0], die_if_due)
    usual = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-3,  # The gradient of the keys' bias is nothing but rounding.
        "weight_decay": 0.1,
        "max_grad_norm": 0.05 if lora else 0.5,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 2,
        "logging_steps": 3,
        "eval_strategy": "epoch",
        "per_device_eval_batch_size": 2,
        "save_strategy": "no",
        "include_num_input_tokens_seen": "all",
    }
    args = transformers.TrainingArguments(
        "out", use_cpu=True, report_to="none", disable_tqdm=True, **usual | settings
    )
    # It is best at the second evaluation, and depends on the predictions of all the workers.
    rise = lambda: abs(trainer.state.global_step - 4)  # noqa: E731
    make = transformers.Trainer if job is None else functools.partial(stepwell.hf.Trainer, **job)
    trainer = make(
        net,
        args,
        data_collator=mask_at_random,
        train_dataset=Stream(examples) if stream else examples,
        eval_dataset=sentences(7, seed=2),
        compute_metrics=lambda p: {"seen": len(p.label_ids), "rank": rise() + p.predictions.std()},
        callbacks=[watch, *([transformers.EarlyStoppingCallback(patience)] if patience else [])],
    )
    output = trainer.train()
    trainer.save_model("final")
    timed = ("runtime", "per_second")
    return {
        "weights": net.state_dict(),
        "step": output.global_step,
        "steps run": len(steps_run),
        "log": [
            {key: value for key, value in entry.items() if not key.endswith(timed)}
            for entry in trainer.state.log_history
        ],
        "saved": _read_weights("final") if args.should_save else None,
    }


class SeededCollator:
    """Makes its generator on first use, as Transformers' own do when they are given a seed."""

    generator = None

    def __call__(self, examples):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        batch = torch.utils.data.default_collate(examples)
        mask = torch.rand(batch["input_ids"].shape, generator=self.generator) < 0.2
        batch["input_ids"].masked_fill_(mask, 0)
        return batch


def own_state_script(job, die_at=None, **settings):
    """A Trainer with a seeded collator, and a callback that averages weights and ends the job."""
    import transformers

    import stepwell.hf

    class Averaging(transformers.TrainerCallback):
        def __init__(self):
            self.counts, self.recent = collections.defaultdict(int), collections.deque(maxlen=9)
            self.average, self.is_told_to_stop = None, False

        def on_train_begin(self, *_, model, **__):
            self.model = model

        def on_step_end(self, args, state, control, **_):
            if self.is_told_to_stop:
                die()
            self.is_told_to_stop = state.global_step + 1 == die_at
            weight = self.model.lm_head.weight.detach()
            self.average = (
                weight.clone() if self.average is None else self.average.lerp(weight, 0.3)
            )
            self.recent.append(float(weight.sum()))
            self.counts[state.global_step % 2] += 1
            control.should_training_stop = self.counts[0] == 4

        def on_train_end(self, *_, **__):
            self.model.lm_head.weight.data.copy_(self.average + sum(self.recent))

    usual = {"per_device_train_batch_size": 2, "eval_strategy": "steps", "eval_steps": 2}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = transformers.TrainingArguments("out", use_cpu=True, **usual | quiet | settings)
    data = {"train_dataset": sentences(8, seed=1), "eval_dataset": sentences(2, seed=2)}
    net = gpt2()
    stepwell.hf.Trainer(net, args, SeededCollator(), callbacks=[Averaging], **data, **job).train()
    return {"weights": net.state_dict()}


def _read_weights(folder):
    from safetensors.torch import load_file

    [name] = (name for name in os.listdir(folder) if name.endswith(".safetensors"))
    return {key: value.clone() for key, value in load_file(f"{folder}/{name}").items()}


def new_accelerator(job, **settings):
    import accelerate

    import stepwell.hf

    make = accelerate.Accelerator if job is None else stepwell.hf.Accelerator
    accelerator = make(cpu=True, **settings, **job or {})
    _groups.append(torch.distributed.group.WORLD)
    return accelerator


def add_noise(examples):
    inputs, targets = torch.utils.data.default_collate(examples)
    return inputs + 0.1 * torch.randn_like(inputs), targets


def regression(**loader_options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1))
    inputs = torch.randn(28, 4)
    examples = list(zip(inputs, inputs.sum(1, keepdim=True), strict=True))
    loader = DataLoader(examples, 2, shuffle=True, collate_fn=add_noise, **loader_options)
    return net, loader, DataLoader(examples[:7], 2)


class Mortal(nn.MSELoss):
    """A loss that kills the last worker at a certain call. The Accelerator cannot see its count."""

    def __init__(self, accelerator, die_at):
        super().__init__()
        self._calls, self.die_at = 0, die_at if accelerator.is_last_process else None

    @property
    def calls(self):
        return self._calls

    def forward(self, *tensors):
        self._calls += 1
        if self.calls == self.die_at:
            die()
        return super().forward(*tensors)


class Average:
    def __init__(self, net):
        self.net, self.bias = net, torch.zeros(1)

    def update(self):
        self.bias.lerp_(list(self.net.parameters())[-1].detach(), 0.3)

    def state_dict(self):
        return {"bias": self.bias}

    def load_state_dict(self, state):
        self.bias.copy_(state["bias"])


def epochs_script(job, die_at=None, split=False, scaled=False, num_workers=0, **settings):
    """A loop that counts nothing. `split` has two optimizers, and `scaled` a loss scale."""
    accelerator = new_accelerator(job, gradient_accumulation_steps=2, **settings)
    if scaled:  # Accelerate makes one only for a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, growth_interval=3)
    net, loader, held_out = regression(num_workers=num_workers)
    optimizers = [torch.optim.AdamW(net[0 if split else slice(None)].parameters(), lr=0.05)]
    if split:
        optimizers.append(torch.optim.SGD(net[3].parameters(), lr=0.05, momentum=0.9))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.95)
    average, criterion = Average(net), Mortal(accelerator, die_at)
    accelerator.register_for_checkpointing(average)
    *optimizers, model, loader, held_out, scheduler = accelerator.prepare(
        *optimizers, net, loader, held_out, scheduler
    )
    assert isinstance(loader, DataLoader) and (job is None or model is net)
    norms = []
    for _ in range(3):
        model.train()
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(criterion(model(inputs), targets))
                if accelerator.sync_gradients and not scaled:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                scheduler.step()
            if accelerator.sync_gradients:
                average.update()
        model.eval()
        with torch.no_grad():
            predictions = [accelerator.gather_for_metrics(model(x)) for x, _ in held_out]
    accelerator.save_state("saved")
    accelerator.end_training()
    return {
        "weights": net.state_dict() | {"average": average.bias, "out": torch.cat(predictions)},
        "norms": [float(norm) for norm in norms],
        "rate": scheduler.get_last_lr(),
        "batches": criterion.calls,
    }


def counting_script(job, die_at=None, asks=False):
    """A loop that ends by its own count. With `asks`, it starts that from `global_step`."""
    accelerator = new_accelerator(job)
    net, loader, _ = regression()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    criterion, done = Mortal(accelerator, die_at), accelerator.global_step if asks else 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        while done < 19:
            for inputs, targets in loader:
                optimizer.zero_grad()
                accelerator.backward(criterion(model(inputs), targets))
                accelerator.clip_grad_value_(model.parameters(), 0.2)
                optimizer.step()
                scheduler.step()
                done += 1
                if done == 19:
                    break
    accelerator.end_training()
    return {
        "weights": net.state_dict(),
        "batches": criterion.calls,
        "warnings": "\n".join(str(each.message) for each in caught),
    }


def enumerating_script(job, die_at=None):
    """A loop that accumulates by the batches' numbers, and steps its scheduler in each epoch."""
    accelerator = new_accelerator(job)
    net, loader, _ = regression()
    optimizer = torch.optim.Adam(net.parameters(), lr=0.05)
    model, optimizer, loader = accelerator.prepare(net, optimizer, loader)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    criterion = Mortal(accelerator, die_at)
    next(iter(loader))  # As a script does to print a sample.
    for _ in range(3):
        for at, (inputs, targets) in enumerate(loader):
            accelerator.backward(criterion(model(inputs), targets))
            if at % 3 == 2 or at == len(loader) - 1:
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    return {"weights": net.state_dict(), "batches": criterion.calls}


class Jittered(torch.utils.data.Dataset):
    """Adds noise from generators of its own."""

    def __init__(self):
        self.old, self.new = np.random.RandomState(1), np.random.default_rng(2)
        self.transforms = [functools.partial(_jitter, generator=random.Random(3))]

    def __len__(self):
        return 4

    def __getitem__(self, at):
        return self.transforms[0](torch.full([4], at + self.old.rand() + self.new.random()))


def _jitter(inputs, generator):
    return inputs + generator.random()


def two_phase_script(job, die_at=None, **loader_options):
    """Trains on two loaders in turn. One draws from its dataset's generators."""
    accelerator, (net, *_) = new_accelerator(job), regression()
    own = DataLoader(Jittered(), **loader_options)
    shuffled = DataLoader(torch.randn(2, 4), shuffle=True, generator=torch.Generator())
    net, optimizer, *loaders = accelerator.prepare(
        net, torch.optim.SGD(net.parameters()), own, shuffled
    )
    criterion, seen = Mortal(accelerator, die_at), []
    for loader in loaders * 3:
        for inputs in loader:
            optimizer.zero_grad()
            accelerator.backward(criterion(net(inputs), torch.ones(1, 1)))
            optimizer.step()
            seen += inputs[:, 0].tolist() if loader is loaders[0] else []
    accelerator.end_training()
    return {"weights": net.state_dict(), "seen": seen}


def mistaken_script(job, mistake):
    accelerator = new_accelerator(job)
    net, loader, _ = regression()
    first, second = (torch.optim.SGD(net[at].parameters(), lr=0.1) for at in (0, 3))
    net, first, second, loader = accelerator.prepare(net, first, second, loader)
    inputs = next(iter(loader))[0]
    accelerator.backward(net(inputs).sum())
    if mistake == "reads the norm early":
        accelerator.clip_grad_norm_(net.parameters(), 1).item()
    elif mistake == "clips a part":
        accelerator.clip_grad_norm_(net[0].parameters(), 1)
    elif mistake == "takes turns":
        first.step()
        accelerator.backward(net(inputs).sum())
