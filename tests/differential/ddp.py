"""Two processes in a gloo group, which run one script after another."""

import gc
import os
import traceback
import warnings

from torch import distributed

from tests.differential import results
from tests.differential.processes import Child, next_to_speak


class Ddp:
    def __init__(self, folder):
        self._folder = folder
        self._groups = 0
        self._ranks = []

    def run(self, source):
        """Returns each rank's results. A script that fails here is a mistake in its parts."""
        if not self._ranks:
            self._groups += 1
            store = (self._folder / f"gloo-{self._groups}").as_uri()
            self._ranks = [Child(_serve, store, rank) for rank in range(2)]
        try:
            for child in self._ranks:
                child.pipe.send(source)
            return self._answers(source)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        while self._ranks:
            self._ranks.pop().stop()

    def _answers(self, source):
        answers = {}
        while waiting := [child for child in self._ranks if child not in answers]:
            child = next_to_speak(waiting)
            answers[child] = child.pipe.recv() if child else "It hangs."
            if isinstance(answers[child], str):
                raise RuntimeError(f"DDP cannot run this script:\n{source}\n{answers[child]}")
        return [answers[child] for child in self._ranks]


def _serve(pipe, store, rank):
    os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    warnings.simplefilter("ignore")
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    while True:
        source, names = pipe.recv(), {}
        try:
            exec(compile(source, "<script>", "exec"), names)
            pipe.send(results.of_script(names))
        except Exception:
            pipe.send(traceback.format_exc())
        gc.collect()
