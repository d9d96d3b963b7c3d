"""A seeded job whose bits depend on every shard, and the means to watch it."""

import contextlib
import functools
import hashlib
import threading

import numpy as np

import stepwell
from tests.conformance.drivers import BIN
from tests.python.waiting import PATIENCE, despite_silence, eventually, in_background, run_command

CHUNK = 65_536
#: The size of a tensor that has a part on each of three shards.
SPREAD = 2 * CHUNK + 100
SHAPES = {"wide": (4, CHUNK + 3), "bias": (7,), "empty": (0,), "spread": (SPREAD,), "gain": ()}


def connect(cluster, timeout=PATIENCE, **options):
    return stepwell.connect(cluster.address, timeout=timeout, connect_timeout=PATIENCE, **options)


def noise(*seed):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def join(client, name, rank=0, workers=1):
    buffers = {"mean": np.zeros(SPREAD, np.float32), "count": np.arange(CHUNK + 1)}
    return client.open(
        name,
        noise(0),
        buffers=buffers,
        optimizer=stepwell.AdamW(lr=0.01),
        clip=stepwell.ClipNorm(1),
        mode=stepwell.Sync(workers),
        worker=str(rank),
    )


def advance(model, until):
    """Steps up to step `until`, on the batches that follow its cursor. Returns the norms."""
    norms = []
    while model.global_step < until:
        batch, rank = int(model.cursor or 0) + 1, int(model.worker)
        grads = {name: g + model.params[name] for name, g in noise(batch, rank).items()}
        buffers = {"mean": grads["spread"], "count": model.buffers["count"] + rank + 1}
        reply = model.step(grads, buffers=buffers, weight=rank + 1, cursor=b"%d" % batch)
        norms.append(reply.grad_norm)
    return norms


def train_pair(client, name, until):
    """Runs the job with two workers, who keep their seats. Returns the norms."""

    def work(rank):
        return advance(join(client, name, rank, workers=2), until)

    first, second = [run.result() for run in [in_background(work, rank) for rank in range(2)]]
    assert first == second
    return first


def digest(view):
    """Of a model's or a reader's tensors."""
    tensors = sorted({**view.params, **view.buffers}.items())
    return hashlib.sha256(b"".join(values.tobytes() for _, values in tensors)).hexdigest()


@functools.cache
def expected(step):
    """The digest at that step of one worker's job, on a server that is alone."""
    with stepwell.serve() as server:
        model = join(stepwell.connect(server.address, connect_timeout=PATIENCE), "reference")
        advance(model, step)
        return digest(model)


@contextlib.contextmanager
def counting(client, name):
    """Keeps stepping a new model, in which every element of "w" is the number of the step."""
    down = {"w": np.full(SPREAD, -1, np.float32)}
    model = client.open(name, {"w": np.zeros(SPREAD)}, optimizer=stepwell.SGD(lr=1))
    done = threading.Event()

    def count():
        while not done.is_set():
            model.step(down)

    running = in_background(count)
    try:
        yield
    finally:
        done.set()
        running.result()


def assert_one_step(view):
    assert np.unique(view.params["w"]).tolist() == [view.global_step]


def await_health(cluster):
    client = connect(cluster)
    eventually(lambda: not any(shard.problem for shard in client.status().shards))


def cli(address, *arguments, succeeds=True):
    """What the `stepwell` command prints: its output, or its error."""
    command = [BIN / "stepwell", "--address", address, "--timeout", str(PATIENCE), *arguments]
    run = despite_silence(run_command) if "status" in arguments else run_command
    done = run(command, capture_output=True, text=True)
    assert done.returncode == (0 if succeeds else 1), done.stderr
    return done.stdout if succeeds else done.stderr
