"""Has a resumed loop draw the random numbers that the stopped one did."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell.torch import _codec, _saved
from stepwell.torch._loop_state import LoopState
from stepwell.torch._saved import Saved
from stepwell.torch._tracking import is_generator, load_state, state_of


class Draws:
    """Commits and restores the global generators and the tracked ones.

    It commits them as they are in `step()`, and as they were at the top of that iteration. A
    repeated iteration then draws the same batch, which matters if the batch is used after `step()`.

    A tracked generator is therefore in a record twice. As an object, it is restored by `track` and
    by the repeated step. The copy here is for the top of the loop, and undoes whatever the script
    has drawn between `track` and the loop.
    """

    def __init__(self, state: LoopState) -> None:
        self._state = state
        # The generators at the top of this iteration or, if that was not seen, at the last commit.
        self._top: dict[str, Any] = {}
        self._has_seen_top = False
        self._restored: set[str] = set()

    def digests(self) -> dict[str, str]:
        """A digest of each global generator's state."""
        return {name: _codec.fingerprint(each) for name, each in self._state.generators().items()}

    def restore_seeded(self, saved: Saved | None, states: Mapping[str, Any]) -> None:
        """Gives `states` to the generators that stand where they did before the first run's loop.

        Restoring one any earlier would change what the script draws as it sets up, such as data.
        """
        for name, digest in self.digests().items():
            if saved is not None and digest == saved.loop.seeds.get(name) and name in states:
                self.restore({name: states[name]})
                self._restored.add(name)
            elif name in self._restored:
                continue
            self._state.seeds[name] = digest

    def restore(self, states: Mapping[str, Any]) -> None:
        """Loads `states`, which are some or all of `Saved.generators_at_top`."""
        self._state.restore_generators(states)
        for name, generator in self._tracked().items():
            if name in states:
                load_state(generator, _codec.unpack(np.frombuffer(states[name], np.uint8)))

    def note_top(self) -> None:
        """The loop is at its top. Only the first time since the last commit counts."""
        if not self._has_seen_top:
            self._top, self._has_seen_top = self.capture(), True

    def capture(self) -> dict[str, Any]:
        states = self._state.generators()
        for name, generator in self._tracked().items():
            states[name] = _codec.pack(state_of(generator)).tobytes()
        return states

    def sections(self, now: Mapping[str, Any], in_step: bool) -> dict[str, Any]:
        """The sections of a record that hold the generators. `now` is from `capture`."""
        sections = {_saved.GENERATOR + name: each for name, each in now.items()}
        for name, each in self._top.items() if in_step else ():
            if each != now.get(name):
                sections[_saved.AT_TOP + name] = each
        return sections

    def note_commit(self, committed: dict[str, Any]) -> None:
        self._top, self._has_seen_top = committed, False

    def _tracked(self) -> dict[str, Any]:
        named = self._state.tracker.named.items()
        return {_saved.OBJECT + name: each for name, each in named if is_generator(each)}
