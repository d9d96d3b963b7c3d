"""What a script is made of, and how a seed chooses it."""

import dataclasses
import random

from tests.differential import fragments

EPOCH = 2  # In steps.
STEPS = 6
QUICK_SEEDS = range(20)
SLOW_SEEDS = range(20, 120)


@dataclasses.dataclass(frozen=True)
class Parts:
    """The defaults make the plainest script. Most names are keys of a table in `fragments`."""

    seed: int = 0
    #: "alike", "by rank", or "by rank later", which is once the module is built.
    seeding: str = "alike"
    data: str = "by step"
    embedding: str | None = None
    layers: tuple[str, ...] = ()
    narrow: bool = False
    tie: str | None = None
    frozen: str | None = None
    #: "at first", "again" (also in mid-run), or "removed" (again, and made permanent at the end).
    pruning: str | None = None
    edit: str | None = None
    #: "after step", "before forward", "before step" or "after loop".
    edit_place: str = "after step"
    optimizer: str = "SGD"
    groups: bool = False
    #: It has the embedding, or if there is none, the head.
    second_optimizer: str | None = None
    second_is_wrapped: bool = True
    second_steps_first: bool = False
    gradient_edit: str | None = None
    clip: str | None = None
    scheduler: str | None = None
    scheduler_is_tracked: bool = True
    scheduler_precedes_wrapping: bool = False
    per_epoch: bool = False
    average: str | None = None
    #: "tracked" or "untracked".
    scaler: str | None = None
    #: The rank and the step.
    overflow: tuple[int, int] | None = None
    accumulation: int = 1
    #: "while", "for", or "epochs", which is two nested loops.
    loop: str = "while"

    def __repr__(self):
        chosen = (f"{name}={getattr(self, name)!r}" for name in self.chosen())
        return f"Parts({', '.join(chosen)})"

    def chosen(self):
        """The names of the fields that do not have their defaults."""
        fields = dataclasses.fields(self)
        return [field.name for field in fields if getattr(self, field.name) != field.default]

    @property
    def sparse(self):
        return self.embedding in ("sparse", "sparse bag")

    def has(self, *layers):
        return any(layer in self.layers for layer in layers)

    def run_in_pytorch(self):
        """Whether PyTorch itself runs these parts to one result. Stepwell has no say in this."""
        of_embedding = self.second_optimizer or self.optimizer
        clips_itself = self.gradient_edit not in (None, "halve")
        reshapes = self.has("history", "declared_anchor", "undeclared_anchor")
        return not any(
            (
                self.sparse and of_embedding not in _SPARSE_OPTIMIZERS,
                self.sparse and clips_itself and not self.second_optimizer,
                self.second_optimizer == "SparseAdam" and not self.sparse,
                self.has("complex") and (self.scaler or "value" in (self.gradient_edit or "")),
                self.scheduler == "one cycle" and self.optimizer == "Adagrad",
                self.average == "AveragedModel" and (self.pruning or reshapes),
                self.overflow and not self.scaler,
                # Each rank of DDP would end with weights of its own.
                (self.edit, self.edit_place) == ("noise", "after loop") and self.seeding != "alike",
            )
        )


_SPARSE_OPTIMIZERS = ("SGD", "SGD with momentum", "Adagrad", "SparseAdam")


def draw(seed):
    """A conflict is settled by drawing the lesser parts again, so that no layer becomes rare."""
    rng = random.Random(f"parts {seed}")
    module = _draw_module(rng)
    while not (parts := Parts(seed, **module, **_draw_training(rng))).run_in_pytorch():
        pass
    return parts


def _maybe(rng, chance, options):
    return rng.choice(list(options)) if rng.random() < chance else None


def _draw_module(rng):
    layers = rng.sample(list(fragments.LAYERS), rng.randint(1, 4))
    layers += [common for common in ("dropout", "batch_norm") if rng.random() < 0.2]
    return {
        "seeding": rng.choice(["alike", "by rank", "by rank", "by rank later"]),
        "data": rng.choice(list(fragments.DATA)),
        "embedding": _maybe(rng, 0.35, ["sparse", "sparse", "dense", *fragments.EMBEDDINGS]),
        "layers": tuple(dict.fromkeys(layers)),
        "narrow": "float64" in layers and rng.random() < 0.8,
        "tie": _maybe(rng, 0.25, fragments.TIES),
        "frozen": _maybe(rng, 0.35, fragments.FROZEN),
        "pruning": _maybe(rng, 0.2, ["at first", "again", "removed"]),
    }


def _draw_training(rng):
    parts = {
        "optimizer": rng.choice([name for name in fragments.OPTIMIZERS if name != "SparseAdam"]),
        "groups": rng.random() < 0.4,
        "gradient_edit": _maybe(rng, 0.15, fragments.GRADIENT_EDITS),
        "clip": _maybe(rng, 0.25, fragments.CLIPS),
        "average": _maybe(rng, 0.3, fragments.AVERAGES),
        "accumulation": rng.choice([1, 1, 2, 3]),
        "loop": rng.choice(["while", "for", "epochs"]),
    }
    if edit := _maybe(rng, 0.5, fragments.EDITS):
        places = ["after step"] * 4 + ["before forward", "before step", "after loop"]
        parts |= {"edit": edit, "edit_place": rng.choice(places)}
    if second := _maybe(rng, 0.3, fragments.OPTIMIZERS):
        parts |= {
            "second_optimizer": second,
            "second_is_wrapped": rng.random() < 0.9,
            "second_steps_first": rng.random() < 0.3,
        }
    if scheduler := _maybe(rng, 0.65, fragments.SCHEDULERS | fragments.OWN_RATES):
        parts |= {
            "scheduler": scheduler,
            "scheduler_is_tracked": rng.random() < 0.5,
            "scheduler_precedes_wrapping": rng.random() < 0.3,
            "per_epoch": rng.random() < 0.4,
        }
    if scaler := _maybe(rng, 0.3, ["tracked", "untracked"]):
        overflow = rng.randrange(2), rng.randrange(STEPS)
        parts |= {"scaler": scaler, "overflow": _maybe(rng, 0.75, [overflow])}
    return parts
