"""Runs clang-tidy on the given files, skipping those that have passed before with the same input.

Run it from the repository's root, with build/ configured.
"""

import argparse
import hashlib
import json
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path.cwd()
BUILD = ROOT / "build"
CACHE = ROOT / ".cache" / "clang-tidy"
# The commands were written for the build's compiler, which need not be Clang.
IGNORE_GCC_FLAGS = [
    "-Wno-unknown-warning-option",
    "-Wno-ignored-optimization-argument",
    "-Wno-unused-command-line-argument",
]
EXTRA_FLAGS = ["-Wthread-safety", *IGNORE_GCC_FLAGS]


@dataclass(frozen=True)
class Unit:
    """A translation unit, and how it is compiled."""

    source: Path
    directory: Path
    flags: tuple[str, ...]  # Without the compiler, the input and the output.


def read_units() -> dict[Path, Unit]:
    """For each of the project's source files, the unit that it is compiled in."""
    units = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text("utf-8")):
        source = Path(entry["file"]).resolve()
        words = shlex.split(entry["command"])
        flags = (*words[1 : words.index("-o")], *EXTRA_FLAGS)
        unit = Unit(source, Path(entry["directory"]), flags)
        if source.parent.name == "Unity":  # A batch: CMake's list of files to compile together.
            members = re.findall(r'#include "(.*)"', source.read_text("utf-8"))
            units.update({Path(member).resolve(): unit for member in members})
        elif not source.is_relative_to(BUILD.resolve()):
            units[source] = unit
    return units


def choose_units(files: list[Path]) -> list[Unit]:
    """The units of the source files, and for each header those that name it in an #include."""
    units = read_units()
    sources = {file.resolve() for file in files if file.suffix == ".cc"}
    if unbuilt := sources - units.keys():
        sys.exit(f"no CMake target compiles {', '.join(sorted(map(str, unbuilt)))}")

    for header in (file for file in files if file.suffix == ".h"):
        spelling = f'{header.parent.name}/{header.name}"'
        sources.update(source for source in units if spelling in source.read_text("utf-8"))
    if not sources:
        sys.exit("no source file includes these headers directly; name one that uses them")
    return list(dict.fromkeys(units[source] for source in sorted(sources)))


def output_of(command: list[str], directory: Path = ROOT) -> bytes:
    """Standard output and error together. A failure shows in them, and in clang-tidy's run."""
    return subprocess.run(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    ).stdout


def fingerprint(unit: Unit, suffix: str) -> str:
    """A hash of all that decides clang-tidy's verdict."""
    parts = [
        output_of([f"clang-tidy{suffix}", "--version"]),
        output_of([f"clang-tidy{suffix}", "--dump-config", str(unit.source), "--"]),
        shlex.join(unit.flags).encode(),
        # Unlike plain -E, this keeps the comments and macros, which some checks read.
        output_of(
            [f"clang++{suffix}", *unit.flags, "-E", "-frewrite-includes", str(unit.source)],
            unit.directory,
        ),
    ]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def check(unit: Unit, suffix: str) -> bool:
    """Whether the unit is clean. Prints what is wrong with it."""
    stamp = CACHE / fingerprint(unit, suffix)
    if stamp.exists():
        return True

    start = time.monotonic()
    command = [f"clang-tidy{suffix}", "--quiet", str(unit.source), "--", *unit.flags]
    result = subprocess.run(
        command, cwd=unit.directory, capture_output=True, errors="replace", check=False
    )
    clean = result.returncode == 0
    report = f"{time.monotonic() - start:4.0f} s  {unit.source.relative_to(ROOT)}\n"
    print(report if clean else report + result.stdout + result.stderr, end="", flush=True)
    # A file that was edited meanwhile may not be the one that passed.
    if clean and fingerprint(unit, suffix) == stamp.name:
        stamp.touch()
    return clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suffix", default="", help="of Clang's programs, such as -16")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()

    units = choose_units(arguments.files)
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = sum(pool.map(lambda unit: check(unit, arguments.suffix), units))
    print(f"clang-tidy: {clean} of {len(units)} translation units are clean")
    return 0 if clean == len(units) else 1


if __name__ == "__main__":
    sys.exit(main())
