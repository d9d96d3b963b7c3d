"""Runs a script's workers as torchrun does, in processes that are forked to spare the imports."""

import faulthandler
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import tempfile
import traceback
from pathlib import Path

import torch

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft", "torch._dynamo"]
)
_PATIENCE = 300  # In seconds.


class Killed(Exception):
    """A worker has called `die`."""


class Failed(Exception):
    """A worker has raised an exception, whose traceback is the message."""


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run(script, workers=1, **arguments):
    """Returns what `script` does in each worker. They begin in an empty folder."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            _context.Process(target=_work, args=(script, arguments, rank, workers, port, folder))
            for rank in range(workers)
        ]
        for process in processes:
            process.start()
        try:
            while not any(codes := [p.exitcode for p in processes]) and None in codes:
                running = [p.sentinel for p, c in zip(processes, codes, strict=True) if c is None]
                multiprocessing.connection.wait(running)
        finally:
            for process in processes:
                process.kill()
                process.join()
        if -signal.SIGKILL in codes:
            raise Killed
        if any(codes):
            raise Failed("\n".join(path.read_text() for path in Path(folder).glob("*.error")))
        return [pickle.loads(Path(folder, f"{rank}.out").read_bytes()) for rank in range(workers)]


def assert_weights_follow(result, reference):
    torch.testing.assert_close(result["weights"], reference["weights"], rtol=1e-5, atol=1e-6)


def assert_same_bits(result, reference):
    torch.testing.assert_close(result["weights"], reference["weights"], rtol=0, atol=0)


def _work(script, arguments, rank, workers, port, folder):
    gc.freeze()
    faulthandler.dump_traceback_later(_PATIENCE, exit=True)  # Says where a worker hangs.
    os.chdir(folder)
    torch.set_num_threads(1)
    if workers > 1:
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(workers),
            LOCAL_WORLD_SIZE=str(workers),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
        )
    try:
        Path(f"{rank}.out").write_bytes(pickle.dumps(script(**arguments)))
    except BaseException:
        Path(f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
