"""Builds the Rust programs, each when it is first needed."""

import functools
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / ".cache" / "cargo"


def run(command, *arguments, crate="client/burn", **variables):
    # `scripts/setup --extras` puts a toolchain there on a machine that has none.
    path = os.pathsep.join([str(ROOT / ".cache" / "rust" / "bin"), os.environ["PATH"]])
    words = ["cargo", command, "--quiet", "--locked", "--target-dir", TARGET, *arguments]
    subprocess.run(words, cwd=ROOT / crate, env=os.environ | variables | {"PATH": path}, check=True)


@functools.cache
def program(name):
    if name == "judge-v0_16":
        run("build", crate=f"tests/burn/{name}")
        return TARGET / "debug" / name
    run("build", "--example", name)
    return TARGET / "debug" / "examples" / name
