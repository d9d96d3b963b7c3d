"""Reads what a worker committed before it stopped."""

import functools
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

import stepwell
from stepwell.torch._group_options import Options
from stepwell.torch._record import CURSOR, Record
from stepwell.torch._tracking import Origin

#: The names of a record's sections, or how they begin. A neighbour's have `NEIGHBOUR` before that.
LOOP = "loop"
OBJECT = "object/"
GENERATOR = "generator/"
AT_TOP = "generator at top/"
UNSENT = "unsent"
EXTRA_STATE = "extra state"
GRADIENTS = "gradients"
PREVIOUS = "previous"
PASSES = "passes"
NEIGHBOUR = "beside/"

_FORMAT_1_CURSOR = b"stepwell.torch 1\n"


@dataclass(slots=True)
class Loop:
    """Where an optimizer stood in its training loop."""

    in_step: bool = True  #: The script had yet to run the code that follows `step()`.
    overflowed: bool = False
    edited: bool = False  #: The push set parameters that the script had changed.
    options: Options = field(default_factory=list)
    asked: Options = field(default_factory=list)  #: As in `GroupOptions`.
    origins: dict[str, Origin] = field(default_factory=dict)  #: As in `Tracker`.
    #: The objects that have changed between every two steps, if there have been two.
    restless: list[str] | None = None
    #: A digest of each generator's state at the top of the loop, before the run's first step.
    seeds: dict[str, str] = field(default_factory=dict)
    #: Whether the script edited weights before the model's first step, as by loading some.
    edits_first: bool = False
    closing_edits: str = ""  #: A digest of the names of the parameters that it edited at the end.
    parameters: int = 0  #: How many of the model's parameters the module has.
    #: By neighbour's name: the step of its last push, and how many steps this optimizer has taken
    #: since that push.
    positions: dict[str, int] = field(default_factory=dict)
    since: dict[str, int] = field(default_factory=dict)


class Saved:
    """One optimizer's sections of a record. They are fetched when they are needed."""

    def __init__(self, sections: Mapping[str, Callable[[], Any]]) -> None:
        self._sections = sections
        try:
            self.loop = Loop(**sections[LOOP]())
        except (TypeError, KeyError):
            raise stepwell.InvalidArgument(
                "this worker's state was committed by a later release; upgrade stepwell"
            ) from None

    def __contains__(self, section: str) -> bool:
        return section in self._sections

    def read(self, section: str, default: Any = None) -> Any:
        return self._sections[section]() if section in self._sections else default

    def generators(self) -> dict[str, Any]:
        return self._read_all(GENERATOR)

    def generators_at_top(self) -> dict[str, Any]:
        """The generators as they were at the top of the iteration that was committed."""
        return self.generators() | self._read_all(AT_TOP)

    def of_neighbour(self, name: str) -> "Saved | None":
        """What the record has of another optimizer, read now."""
        sections = self._read_all(f"{NEIGHBOUR}{name}/")
        return _of_values(sections) if LOOP in sections else None

    def loop_of_neighbour(self, name: str) -> Loop:
        return Loop(**self.read(f"{NEIGHBOUR}{name}/{LOOP}", {}))

    def _read_all(self, prefix: str) -> dict[str, Any]:
        names = (name for name in self._sections if name.startswith(prefix))
        return {name.removeprefix(prefix): self.read(name) for name in names}


def load(model: stepwell.Model, record: Record) -> Saved | None:
    """The worker's record, or None if it has none or its cursor is some other program's."""
    if model.cursor == CURSOR:
        return Saved(
            {name: functools.partial(record.read, model, name) for name in record.sections()}
        )
    if model.cursor and model.cursor.startswith(_FORMAT_1_CURSOR):
        return _of_values(_migrate(model.cursor.removeprefix(_FORMAT_1_CURSOR)))
    return None


def _of_values(sections: Mapping[str, Any]) -> Saved:
    return Saved({name: functools.partial(sections.__getitem__, name) for name in sections})


def _migrate(pickled: bytes) -> dict[str, Any]:
    """The sections for a cursor of storage format 1, which `torch.save` wrote."""
    if torch.__version__ < "2.10":  # Until then, a crafted file could make the loader run code.
        raise stepwell.InvalidArgument(
            "this worker's state is from Stepwell 0.1, and cannot be loaded safely before PyTorch "
            "2.10; resume it once with a later PyTorch"
        )
    try:
        old = _with_arrays(torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=True))
        rng, (version, words, gauss) = old["rng"], old["rng"]["python"]
        key = rng["numpy"]["state"]["key"]
        rng["numpy"]["state"]["key"] = (key.dtype.str, key.tobytes())
        generators = {"numpy": rng["numpy"], "python": (version, tuple(words.tolist()), gauss)}
        for name, state in (("torch", rng["torch"]), ("cuda 0", rng["cuda"])):
            if state is not None:
                generators[name] = state.numpy().tobytes()
        for state in old["objects"].values():
            if "_growth_tracker" in state:  # A GradScaler was saved as update() would leave it.
                state["_growth_tracker"] -= 1
        return {
            LOOP: {"options": old["groups"]},
            **{OBJECT + name: state for name, state in old["objects"].items()},
            **{GENERATOR + name: state for name, state in generators.items()},
        }
    except Exception as error:
        raise stepwell.InvalidArgument("this worker's cursor cannot be loaded safely") from error


def _with_arrays(value: Any) -> Any:
    if type(value) is dict:
        if value.keys() == {"numpy.ndarray"}:
            return np.asarray(value["numpy.ndarray"])
        return {key: _with_arrays(item) for key, item in value.items()}
    return type(value)(map(_with_arrays, value)) if type(value) in (list, tuple) else value
