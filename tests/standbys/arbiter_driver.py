"""The server's arbiters and HTTP client, through the program in tests/server/arbiter."""

import contextlib
import json
import os
import subprocess
import time
from collections import namedtuple
from pathlib import Path

import pytest

from tests.python.waiting import PATIENCE

Record = namedtuple("Record", "text version")
NO_RECORD = Record("", "")


class Failure(Exception):
    """A status that is not OK."""

    def __init__(self, code, message):
        super().__init__(f"{code}: {message}")
        self.code = code


def fails(code, text=""):
    """Expects a Failure with that code, whose message matches `text`."""
    return pytest.raises(Failure, match=f"^{code}: .*{text}")


def once_available(call):
    """Repeats a call for as long as it is unavailable."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return call()
        except Failure as failure:
            if failure.code != "UNAVAILABLE" or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


class Driver:
    """It has only the variables in `env`, so that it never finds a cluster that the tests run in.

    `under` is a command to run it with.
    """

    def __init__(self, env=None, under=()):
        program = Path(os.environ["STEPWELL_SERVER"]).with_name("arbiter-driver")
        self._process = subprocess.Popen(
            [*under, program],
            env={"PATH": os.environ["PATH"], **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            encoding="utf-8",
        )

    def _call(self, call, **arguments):
        print(json.dumps({"call": call, **arguments}, default=str), file=self._process.stdin)
        self._process.stdin.flush()
        answer = json.loads(self._process.stdout.readline())
        if answer["code"] != "OK":
            raise Failure(answer["code"], answer["message"])
        return answer["result"]

    def open(self, url, **options):
        """`options` are the server's flags for an arbiter, and `patience` in seconds."""
        self._call("open", url=url, **options)
        return self

    def describe(self, shard=0):
        return self._call("describe", shard=shard)

    def read(self, shard=0):
        return Record(*self._call("read", shard=shard))

    def swap(self, version, text, shard=0, holder="127.0.0.1:7450"):
        self._call("swap", shard=shard, version=version, text=text, holder=holder)

    def race(self, version, texts, shard=0):
        """The codes of one swap for each text, which are all made at once."""
        return self._call("race", shard=shard, version=version, texts=texts)

    def send(self, url, **request):
        """The code, the headers and the body of the answer to an HTTP request."""
        return tuple(self._call("send", url=url, **request))

    def close(self):
        with self._process:
            self._process.kill()


@pytest.fixture
def new_driver():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **more: stack.enter_context(contextlib.closing(Driver(*args, **more)))
