"""Jobs that give the dashboards something to show."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import stepwell

# Names that would do harm if they were taken for markup, or broke out of a label.
MARKUP_MODEL = '<img src=x onerror="document.title=1">\\'
MARKUP_WORKER = "</td><script>document.title=2</script>"
MARKUP_TABLE = '<b onclick="document.title=3">ads</b>\\'


def open_all(client, name, workers, params=None, tables=None):
    """Seats every worker in a new model."""
    options = {"optimizer": stepwell.SGD(lr=0.01), "mode": stepwell.Sync(len(workers))}
    options["tables"] = tables or {"rows": stepwell.Table(2)}
    params = params or {"w": np.ones(4)}
    with ThreadPoolExecutor(len(workers)) as pool:
        return list(pool.map(lambda w: client.open(name, params, worker=w, **options), workers))


@contextlib.contextmanager
def training(client, name, pauses):
    """Keeps a model training. `pauses` has each worker's name, and its seconds for a gradient."""
    stop = threading.Event()

    def work(model, pause):
        with model:
            while not stop.is_set():
                time.sleep(pause)
                w = model.params["w"]
                ids = 100 * model.global_step + np.arange(200)  # Half are new, so others must go.
                rows = stepwell.Rows(ids, model.lookup(MARKUP_TABLE, ids))
                scalars = {"loss": np.mean(w**2), "accuracy": 0.5}
                model.step({"w": w, MARKUP_TABLE: rows}, scalars=scalars)

    tables = {MARKUP_TABLE: stepwell.Table(2, device="disk", dtype="f16", max_rows=500)}
    models = open_all(client, name, list(pauses), {"w": np.ones(200_000, np.float32)}, tables)
    with ThreadPoolExecutor(len(pauses)) as pool:
        workers = [pool.submit(work, *pair) for pair in zip(models, pauses.values(), strict=True)]
        try:
            yield
        finally:
            stop.set()
    for worker in workers:
        worker.result()


@contextlib.contextmanager
def stuck(client, name, silent):
    """A model whose round waits for the worker named `silent`."""
    eager, idle = open_all(client, name, ["0", silent])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(eager.step, {"w": np.ones(4)})
        try:
            yield
        finally:
            idle.close()
    eager.close()


@contextlib.contextmanager
def forming(client, name):
    """A model of two workers, of which only "0" has come."""
    options = {"optimizer": stepwell.SGD(), "mode": stepwell.Sync(2)}
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(client.open, name, {"w": np.ones(4)}, worker="0", **options)
        try:
            yield
        finally:
            client.open(name, {"w": np.ones(4)}, worker="1", **options).close()
            first.result().close()
