"""Child processes that have PyTorch imported from the start."""

import multiprocessing
from multiprocessing import connection

#: In seconds. No script takes one, so this is reached only by a hang.
PATIENCE = 60

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.differential.preload"])


class Child:
    """Runs `main(pipe, *arguments)`."""

    def __init__(self, main, *arguments):
        self.pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=main, args=(theirs, *arguments), daemon=True)
        with theirs:
            self._process.start()

    def exit_code(self):
        self._process.join(PATIENCE)
        return self._process.exitcode

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()


def next_to_speak(children):
    """The first child that has sent something or ended, or None if they hang."""
    ready = connection.wait([child.pipe for child in children], PATIENCE)
    return next((child for child in children if child.pipe in ready), None)
