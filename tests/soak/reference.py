"""A seeded job, and a model of it in NumPy that a server must match bit for bit.

Gradients are multiples of 6, so the mean of up to three is exact in any order. The momentum is a
power of two, so a fused multiply-add changes nothing, while a lost or swapped step still does.
"""

import numpy as np

import stepwell

MOMENTUM = 0.5
WIDE = 3 * 65_536  # A chunk for each of three shards, and enough to go to a journal segment.
DIM = 128
BATCH = 48
TABLES = ("cpu", "disk")  # Each is named after its device.
_CACHE = 256 << 10  # One page, which holds about 250 rows.
_NOISE = 6 * np.random.default_rng(0).integers(-50, 50, 2 * WIDE).astype("f")


class Workload:
    """The model's declarations, and the gradients of each numbered push."""

    optimizer = stepwell.SGD(lr=1, momentum=MOMENTUM)

    def __init__(self, seed, rows=1000):
        self._seed = seed
        self.ids = np.random.default_rng(seed).integers(-(2**63), 2**63, rows)

    def params(self):
        return {"narrow": np.zeros(DIM, "f"), "wide": np.zeros(WIDE, "f")}

    def tables(self):
        return {
            "cpu": stepwell.Table(DIM, init=None, device="cpu"),
            "disk": stepwell.Table(DIM, init=None, device="disk", cache_bytes=_CACHE),
        }

    def open(self, client, name, **options):
        options = {"optimizer": self.optimizer, "tables": self.tables(), **options}
        return client.open(name, self.params(), **options)

    def draw(self, push):
        """Dense gradients by name, and by table the places in `ids` with their gradients."""
        dice = np.random.default_rng([self._seed, push])

        def noise(size):
            return _NOISE[dice.integers(WIDE) :][:size]

        dense = {"narrow": noise(DIM)}
        if dice.random() < 0.2:
            dense["wide"] = noise(WIDE)
        rows = {
            table: (dice.integers(len(self.ids), size=BATCH), noise(BATCH * DIM).reshape(-1, DIM))
            for table in TABLES
        }
        return dense, rows

    def gradients(self, push):
        dense, rows = self.draw(push)
        return dense | {t: stepwell.Rows(self.ids[at], grads) for t, (at, grads) in rows.items()}


class Reference:
    """What the model holds after the steps that it has been given."""

    def __init__(self, workload):
        self.steps = 0
        self._workload = workload
        rows = {table: np.zeros((len(workload.ids), DIM), "f") for table in TABLES}
        self.values = workload.params() | rows
        self._momenta = {name: np.zeros_like(values) for name, values in self.values.items()}

    def step(self, *pushes):
        drawn = [self._workload.draw(push) for push in pushes]
        for name in {name for dense, _ in drawn for name in dense}:
            total = sum(dense[name] for dense, _ in drawn if name in dense)
            self._move(name, ..., total / len(pushes))
        for table in TABLES:
            named = np.concatenate([rows[table][0] for _, rows in drawn])
            places, inverse = np.unique(named, return_inverse=True)
            total = np.zeros((len(places), DIM), "f")
            np.add.at(total, inverse, np.concatenate([rows[table][1] for _, rows in drawn]))
            self._move(table, places, total / len(pushes))
        self.steps += 1

    def check_params(self, view):
        assert view.global_step == self.steps, f"at step {view.global_step}, not {self.steps}"
        for name in self.values.keys() - TABLES:
            assert np.array_equal(view.params[name], self.values[name]), f"{name} is wrong"

    def check_rows(self, view, places=...):
        """Compares those rows, or all, and their optimizer state."""
        for table in TABLES:
            records = view.get_rows(table, self._workload.ids[places])
            assert np.array_equal(records.values, self.values[table][places]), f"{table} is wrong"
            momenta = records.state["momentum_buffer"]
            assert np.array_equal(momenta, self._momenta[table][places]), f"{table} has wrong state"

    def check(self, view):
        self.check_params(view)
        self.check_rows(view)

    def check_state(self, model):
        """Compares the dense tensors' optimizer state, which only a worker can read."""
        state = model.optimizer_state()
        for name in self.values.keys() - TABLES:
            unstepped = {"momentum_buffer": np.zeros_like(self.values[name])}
            momenta = state.get(name, unstepped)["momentum_buffer"]
            assert np.array_equal(momenta, self._momenta[name]), f"{name} has wrong state"

    def _move(self, name, where, mean):
        momentum = MOMENTUM * self._momenta[name][where] + mean
        self._momenta[name][where] = momentum
        self.values[name][where] -= momentum


def train(model, workload, reference, steps):
    """Takes that many steps as the only worker, on the server and in the reference."""
    for _ in range(steps):
        push = reference.steps
        model.step(workload.gradients(push), cursor=b"%d" % push)
        reference.step(push)
