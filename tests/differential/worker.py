"""One process of a Stepwell job: it runs a script, and may die at a chosen line of it."""

import dataclasses
import linecache
import logging
import os
import signal
import sys
import traceback
import warnings

from tests.differential import results

_FILE = "script.py"


@dataclasses.dataclass
class Finished:
    results: dict
    #: The lines that it ran at the script's top level, in order.
    trace: list[str]


@dataclasses.dataclass
class Raised:
    kind: str
    message: str
    traceback: str


@dataclasses.dataclass
class Dying:
    """The last words of a process that has come to its `Kill`."""


def main(pipe, source, environment, kill, fault):
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    logging.getLogger("stepwell").setLevel(logging.ERROR)
    if fault:
        fault()
    lines = source.splitlines(keepends=True)
    linecache.cache[_FILE] = (len(source), None, lines, _FILE)
    code, names, trace = compile(source, _FILE, "exec"), {"__name__": "__main__"}, []

    def on_line(frame, event, _):
        if event == "line":
            trace.append(line := lines[frame.f_lineno - 1].strip())
            if kill and kill == (line, trace.count(line)):
                pipe.send(Dying())
                os.kill(os.getpid(), signal.SIGKILL)
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code is code else None)
    try:
        exec(code, names)
        pipe.send(Finished(results.of_script(names), trace))
    except Exception as error:
        kind = f"{type(error).__module__.partition('.')[0]}.{type(error).__name__}"
        pipe.send(Raised(kind, str(error), traceback.format_exc()))
