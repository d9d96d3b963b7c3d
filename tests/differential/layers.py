"""The layers that scripts use beside PyTorch's own. Each maps a batch to one of the same shape.

Whatever a layer keeps also steers its output, so that a wrong value spreads to the weights.
"""

import torch
from torch import nn

WIDTH = 4
ROWS = 24


class Lookup(nn.Module):
    """Adds rows of an embedding. Its inputs are in [0, 1), and choose the rows."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        rows = self.table((x[:, :2] * ROWS).long())
        return x + (rows if isinstance(self.table, nn.EmbeddingBag) else rows.mean(1))


class Queue(nn.Module):
    """Remembers its latest inputs in a ring, as MoCo does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(3, WIDTH))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        y = x + 0.3 * self.keys.mean(0)
        self.keys[self.position] = x.detach()[0]
        self.position.add_(1).remainder_(len(self.keys))
        return y


class Shuffle(nn.Module):
    """Has a random permutation and a random mask, which never change."""

    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.randperm(WIDTH))
        self.register_buffer("flipped", torch.rand(WIDTH) < 0.5)

    def forward(self, x):
        return torch.where(self.flipped, -x, x)[:, self.order]


class Records(nn.Module):
    """Keeps tallies of its inputs in buffers of several types, one of which holds -inf."""

    def __init__(self):
        super().__init__()
        self.register_buffer("peaks", torch.full((16,), -torch.inf))
        self.register_buffer("calls", torch.tensor(0, dtype=torch.uint8))
        self.register_buffer("total", torch.zeros(WIDTH, dtype=torch.float64))
        self.register_buffer("phase", torch.ones(1, dtype=torch.complex64))
        self.register_buffer("gain", torch.ones(1, dtype=torch.bfloat16))

    def forward(self, x):
        self.peaks[int(self.calls) % len(self.peaks)] = x.detach().max()
        self.calls += 1
        self.total += x.detach().mean(0)
        self.phase *= 0.6 + 0.8j
        self.gain *= 0.96875
        shift = self.peaks.max() + self.total.float().tanh() + self.phase.real
        return x * self.gain.float() + 0.1 * shift


class Centre(nn.Module):
    """Subtracts a moving mean, and binds a new tensor to the buffer each time."""

    def __init__(self, persistent=True):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH), persistent=persistent)

    def forward(self, x):
        self.centre = self.centre.lerp(x.detach().mean(0), 0.3)
        return x - self.centre


class Offset(nn.Module):
    """Adds a constant that is not in the state_dict."""

    def __init__(self, values):
        super().__init__()
        self.register_buffer("values", values, persistent=False)

    def forward(self, x):
        return x + 0.3 * self.values


class Anchor(nn.Module):
    """Has a buffer that appears in the third forward pass."""

    def __init__(self, declared):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        if declared:
            self.register_buffer("anchor", None)

    def forward(self, x):
        self.calls += 1
        if self.calls == 3:
            self.register_buffer("anchor", x.detach().mean(0))
        return x - self.anchor if self.calls >= 3 else x


class History(nn.Module):
    """Has a buffer that grows in every forward pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(1, WIDTH))

    def forward(self, x):
        self.means = torch.cat([self.means, x.detach().mean(0, keepdim=True)])
        return x - 0.5 * self.means.mean(0)


class Annealed(nn.Module):
    """Has extra state: a dict with a number and a tensor."""

    def __init__(self):
        super().__init__()
        self.calls, self.shift = 0, torch.ones(WIDTH)

    def forward(self, x):
        self.calls, self.shift = self.calls + 1, self.shift * 0.8
        return x * (1 + 1 / self.calls) + self.shift

    def get_extra_state(self):
        return {"calls": self.calls, "shift": self.shift}

    def set_extra_state(self, state):
        self.calls, self.shift = state["calls"], state["shift"]


class Gain(nn.Module):
    """Has one parameter, of any type. If that is complex, both of its parts count."""

    def __init__(self, dtype, trainable=True):
        super().__init__()
        self.gain = nn.Parameter(1 + 0.3 * torch.randn(WIDTH, dtype=dtype), trainable)

    def forward(self, x):
        if self.gain.is_complex():
            return x * self.gain.real + self.gain.imag
        return x * self.gain.float()


class Shrinking(nn.Linear):
    """Edits its own weight in every forward pass."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        self.weight.data.mul_(0.95)
        return x + super().forward(x)


class Branch(nn.Linear):
    """Is left out of a forward pass unless the script says otherwise."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.taken = False

    def forward(self, x):
        return x + super().forward(x) if self.taken else x
