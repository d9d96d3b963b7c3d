"""The global random number generators of PyTorch, NumPy and Python."""

import contextlib
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from stepwell.torch._host import as_bytes, byte_tensor


def capture(devices: Iterable[torch.device]) -> dict[str, Any]:
    """The state of each, by name, as plain values. `devices` are the accelerators in use."""
    numpy_state: Any = np.random.get_state(legacy=False)
    numpy_state["state"] = {
        key: (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else value
        for key, value in numpy_state["state"].items()
    }
    states = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": numpy_state,
        "python": random.getstate(),
    }
    for name, device in _named(devices).items():
        states[name] = as_bytes(torch.get_device_module(device).get_rng_state(device)).tobytes()
    return states


def restore(states: Mapping[str, Any], devices: Iterable[torch.device]) -> None:
    """Loads states from `capture`. Ignores other names, and devices that this worker lacks."""
    named = _named(devices)
    for name, state in states.items():
        if name == "torch":
            torch.set_rng_state(byte_tensor(state))
        elif name == "numpy":
            inner = {
                key: np.frombuffer(value[1], value[0]) if isinstance(value, tuple) else value
                for key, value in state["state"].items()
            }
            np.random.set_state({**state, "state": inner})
        elif name == "python":
            random.setstate(state)
        elif device := named.get(name):
            torch.get_device_module(device).set_rng_state(byte_tensor(state), device)


@contextlib.contextmanager
def preserved(devices: Sequence[torch.device]) -> Iterator[None]:
    """Undoes whatever the block does to the generators."""
    states = capture(devices)
    try:
        yield
    finally:
        restore(states, devices)


def accelerators(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """The devices of `tensors` other than the CPU, or else the current GPU if it is in use."""
    devices = list(dict.fromkeys(tensor.device for tensor in tensors if not tensor.is_cpu))
    if not devices and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        devices.append(torch.device("cuda", torch.cuda.current_device()))
    return devices


def _named(devices: Iterable[torch.device]) -> dict[str, torch.device]:
    """By position, as a restarted worker may be given other devices."""
    return {f"{device.type} {at}": device for at, device in enumerate(devices)}
