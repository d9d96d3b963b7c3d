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
_OURS = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "peft", "stepwell.hf"]
# A process has one fork server, so this list replaces that of tests/differential.
_context.set_forkserver_preload([*_OURS, "tests.differential.preload"])
_PATIENCE = 300  # In seconds.


class Killed(Exception):
    """A worker has called `die`."""


class Failed(Exception):
    """A worker has raised an exception, whose traceback is the message."""


def die():
    # The others fail as a result, and may be seen to end first.
    Path("killed").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def run(script, workers=1, **arguments):
    """Returns what `script` does in each worker. They begin in an empty folder."""
    with socket.socket() as holder, tempfile.TemporaryDirectory() as folder:
        # It keeps the port from other tests, and yet lets the first worker listen there.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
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
        if Path(folder, "killed").exists():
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
    # As under torchrun. A loader would otherwise start a fork server, and import all again.
    multiprocessing.set_start_method("fork", force=True)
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
