"""Writes a whole script from its parts: once for DDP, and once for Stepwell.

A script leaves what should be equal on all ranks in `shared`, and the rest in `own`.
"""

import textwrap

from tests.differential import fragments
from tests.differential.parts import EPOCH, STEPS

_HEADER = f"""\
import contextlib, os, random
from collections import OrderedDict
import numpy, torch
from torch import nn
from torch.optim import *
from torch.optim.lr_scheduler import *
from torch.nn.utils import prune
import stepwell.torch
from tests.differential import layers, reference
from tests.differential.layers import ROWS, WIDTH
from tests.differential.stateful import Average, Stream

STEPS, EPOCH = {STEPS}, {EPOCH}
rank = int(os.environ["RANK"])
def seed_all(seed):
    torch.default_generator.manual_seed(seed), numpy.random.seed(seed), random.seed(seed)
"""


def under_ddp(parts):
    return _DdpScript(parts).text()


def through_stepwell(parts):
    return _StepwellScript(parts).text()


def _block(head, body):
    return [head, *(textwrap.indent(statement, "    ") for statement in body)]


class _Script:
    """What both forms have in common. Most methods yield statements."""

    def __init__(self, parts):
        self.parts = parts
        self.optimizers = ["optimizer", "other"] if parts.second_optimizer else ["optimizer"]
        # A loss is given to the first wrapped step, as it is not exact after one that is repeated.
        other_leads = parts.second_optimizer and parts.second_steps_first
        self.first = "other" if other_leads and parts.second_is_wrapped else "optimizer"
        self.has_scheduler = parts.scheduler in fragments.SCHEDULERS

    def text(self):
        sections = self.module(), self.setup(), self.loop(), self.ending()
        return "\n".join([_HEADER, *(line for section in sections for line in section), ""])

    def module(self):
        parts = self.parts
        seed_by_rank = f"seed_all({2 * parts.seed} + rank)"
        yield seed_by_rank if parts.seeding == "by rank" else f"seed_all({2 * parts.seed})"
        layers = {"first": "nn.Linear(WIDTH, WIDTH)", "bend": "nn.Tanh()"}
        if parts.embedding:
            layers = {"lookup": f"layers.Lookup({fragments.EMBEDDINGS[parts.embedding]})"} | layers
        layers |= {name: fragments.LAYERS[name] for name in parts.layers}
        layers |= {"second": "nn.Linear(WIDTH, WIDTH)", "squash": "nn.Tanh()"}
        layers |= {"head": "nn.Linear(WIDTH, 1)"}
        arguments = [f"{name}={code}," for name, code in layers.items()]
        yield from _block("net = nn.Sequential(OrderedDict(", arguments)
        yield "))"
        if parts.tie:
            yield fragments.TIES[parts.tie]
        if parts.frozen:
            yield fragments.FROZEN[parts.frozen]
        if parts.pruning:
            yield 'prune.random_unstructured(net.second, "weight", 3)'
        if parts.seeding == "by rank later":
            yield seed_by_rank

    def setup(self):
        parts = self.parts
        yield from self.plain_optimizers()
        scheduler = []
        if self.has_scheduler:
            scheduler = [f"scheduler = {fragments.SCHEDULERS[parts.scheduler]}"]
        if parts.scheduler_precedes_wrapping:
            yield from [*scheduler, *self.wrapping()]
        else:
            yield from [*self.wrapping(), *scheduler]
        if parts.average:
            yield f"average = {fragments.AVERAGES[parts.average]}"
        if parts.scaler:
            yield 'scaler = torch.amp.GradScaler("cpu", init_scale=256, growth_interval=2)'
        if parts.data == "tracked":
            yield f"stream = Stream({2 * parts.seed} + rank)"
        yield from self.tracking()

    def plain_optimizers(self):
        parts = self.parts
        if parts.second_optimizer:
            yield f"others = list(net.{'lookup' if parts.embedding else 'head'}.parameters())"
            yield f"other = {fragments.OPTIMIZERS[parts.second_optimizer].format('others')}"
            yield "params = [param for param in net.parameters() if param not in set(others)]"
        else:
            yield "params = list(net.parameters())"
        if parts.groups:
            yield 'groups = [{"params": [param for param in params if param.ndim > 1]}]'
            yield "vectors = [param for param in params if param.ndim == 1]"
            yield 'groups.append({"params": vectors, "lr": 0.01, "weight_decay": 0})'
        argument = "groups" if parts.groups else "params"
        yield f"optimizer = {fragments.OPTIMIZERS[parts.optimizer].format(argument)}"

    def iteration(self):
        parts = self.parts
        yield from self.edit("before forward")
        yield from (f"{name}.zero_grad()" for name in self.optimizers)
        if parts.has("branch"):
            yield "net.branch.taken = step % 3 == rank"
        if parts.accumulation > 1:
            yield from _block(f"for micro in range({parts.accumulation}):", self.micro_batch())
        else:
            yield from self.backward()
        yield from self.edit("before step")
        if parts.scaler and self.reads_gradients():
            yield "scaler.unscale_(optimizer)"
        if parts.gradient_edit:
            yield fragments.GRADIENT_EDITS[parts.gradient_edit]
        yield from self.before_step()
        yield from self.steps()
        yield from self.after_step()

    def backward(self):
        parts = self.parts
        yield f"inputs = {fragments.DATA[parts.data]}"
        yield f"loss = ({self.MODEL}(inputs) - inputs.mean(1, keepdim=True) - 1).square().mean()"
        loss = "loss" if parts.accumulation == 1 else f"(loss / {parts.accumulation})"
        if parts.overflow:
            loss = f"({loss} * (torch.inf if (rank, step) == {parts.overflow} else 1))"
        yield f"scaler.scale({loss}).backward()" if parts.scaler else f"{loss}.backward()"

    def steps(self):
        parts = self.parts
        for name in reversed(self.optimizers) if parts.second_steps_first else self.optimizers:
            arguments = self.step_arguments() if name == self.first else []
            if parts.scaler:
                yield f"scaler.step({', '.join([name, *arguments])})"
            else:
                yield f"{name}.step({', '.join(arguments)})"
        if parts.scaler:
            yield "scaler.update()"

    def after_step(self):
        parts = self.parts
        yield from self.edit("after step")
        if parts.pruning in ("again", "removed"):
            # The default scores are those of the forward pass, which a repeated one cannot give.
            scores = "net.second.weight_orig.detach()"
            again = f'prune.l1_unstructured(net.second, "weight", 2, {scores})'
            yield from _block("if step % 3 == 1:", [again])
        if parts.average:
            yield "average.update_parameters(net)"
        if parts.scheduler and not parts.per_epoch:
            yield self.scheduling()
        elif parts.scheduler and parts.loop != "epochs":
            yield from _block("if (step + 1) % EPOCH == 0:", [self.scheduling()])

    def scheduling(self):
        if self.parts.scheduler == "plateau":
            return f"scheduler.step({self.MEAN_LOSS.format(self.first)})"
        return fragments.OWN_RATES.get(self.parts.scheduler, "scheduler.step()")

    def edit(self, place):
        if self.parts.edit and self.parts.edit_place == place:
            yield fragments.EDITS[self.parts.edit]

    def loop(self):
        if self.parts.loop != "epochs":
            return self.flat_loop()
        steps = f"range(max({self.FIRST_STEP}, epoch * EPOCH), (epoch + 1) * EPOCH)"
        epoch = _block(f"for step in {steps}:", self.iteration())
        if self.parts.scheduler and self.parts.per_epoch:
            epoch.append(self.scheduling())
        return _block(f"for epoch in range({self.FIRST_STEP} // EPOCH, STEPS // EPOCH):", epoch)

    def flat_loop(self):
        return _block(f"for step in range({self.FIRST_STEP}, STEPS):", self.iteration())

    def ending(self):
        parts = self.parts
        yield from self.edit("after loop")
        if parts.pruning == "removed":
            yield 'prune.remove(net.second, "weight")'
        yield from self.closing()
        shared = {"net": "net.state_dict()", "buffers": "dict(net.named_buffers())"}
        for name in self.optimizers:
            shared[f"{name}_rates"] = f'[group["lr"] for group in {name}.param_groups]'
        objects = {
            "scheduler": self.has_scheduler,
            "average": parts.average,
            "scaler": parts.scaler,
        }
        shared |= {name: f"{name}.state_dict()" for name, used in objects.items() if used}
        yield f"shared = dict({', '.join(f'{name}={code}' for name, code in shared.items())})"
        yield "own = dict(torch=torch.rand(1), numpy=numpy.random.rand(), python=random.random())"
        if parts.data == "tracked":
            yield 'own["stream"] = stream.take(1)'


class _DdpScript(_Script):
    MODEL = "ddp"
    FIRST_STEP = "0"
    MEAN_LOSS = "reference.mean(loss).item()"

    def wrapping(self):
        unused = self.parts.has("branch")
        yield f"ddp = nn.parallel.DistributedDataParallel(net, find_unused_parameters={unused})"

    def tracking(self):
        return []

    def micro_batch(self):
        last = self.parts.accumulation - 1
        head = f"with ddp.no_sync() if micro < {last} else contextlib.nullcontext():"
        return _block(head, self.backward())

    def reads_gradients(self):
        return self.parts.gradient_edit or self.parts.clip

    def before_step(self):
        if self.parts.clip:
            yield fragments.CLIPS[self.parts.clip][1]
        yield "reference.average_statistics(net)"

    def step_arguments(self):
        return []

    def closing(self):
        return []


class _StepwellScript(_Script):
    MODEL = "net"
    FIRST_STEP = "optimizer.global_step"
    MEAN_LOSS = '{}.last_reply.scalars["loss"]'

    @property
    def wrapped(self):
        return self.optimizers if self.parts.second_is_wrapped else ["optimizer"]

    def wrapping(self):
        for name in self.wrapped:
            arguments = ["net", name, f'name="{name}"']
            if self.parts.clip and name == "optimizer":
                arguments.append(f"clip={fragments.CLIPS[self.parts.clip][0]}")
            if self.parts.narrow:
                arguments.append("narrow=True")
            yield f"{name} = stepwell.torch.RemoteOptimizer({', '.join(arguments)})"

    def tracking(self):
        parts = self.parts
        tracked = {
            "scheduler": self.has_scheduler and parts.scheduler_is_tracked,
            "average": parts.average,
            "scaler": parts.scaler == "tracked",
            "stream": parts.data == "tracked",
        }
        if arguments := [f"{name}={name}" for name, used in tracked.items() if used]:
            yield f"optimizer.track({', '.join(arguments)})"

    def flat_loop(self):
        if self.parts.loop == "for":
            return super().flat_loop()
        return _block("while (step := optimizer.global_step) < STEPS:", self.iteration())

    def micro_batch(self):
        return self.backward()

    def reads_gradients(self):
        return self.parts.gradient_edit

    def before_step(self):
        return []

    def step_arguments(self):
        return ['scalars={"loss": loss.item()}'] if self.parts.scheduler == "plateau" else []

    def closing(self):
        return [f"{name}.close()" for name in self.wrapped]
