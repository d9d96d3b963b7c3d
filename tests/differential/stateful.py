"""Objects of a script's own that it may track."""

import torch


class Average:
    """A moving average of a module's parameters."""

    def __init__(self, module):
        self._means = [param.detach().clone() for param in module.parameters()]

    def update_parameters(self, module):
        for mean, param in zip(self._means, module.parameters(), strict=True):
            mean.lerp_(param.detach(), 0.25)

    def state_dict(self):
        return {"means": self._means}

    def load_state_dict(self, state):
        self._means = state["means"]


class Stream:
    """Data with a position, and a generator of its own."""

    def __init__(self, seed):
        self._generator = torch.Generator().manual_seed(seed)

    def take(self, *shape):
        return torch.rand(shape, generator=self._generator)

    def state_dict(self):
        return {"generator": self._generator.get_state()}

    def load_state_dict(self, state):
        self._generator.set_state(state["generator"])
