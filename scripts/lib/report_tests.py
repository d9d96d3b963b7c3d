"""Prints the slowest tests of a run of .ci/run, and then what failed, in a few screens at most.

Its folder has STAGE.log for each stage, and STAGE-*.xml for each suite of tests, in JUnit's format.
"""

import argparse
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

SLOWEST = 12
# Whoever shows the end of the output may keep no more than 12,000 characters.
FAILURE_CHARACTERS = 8000
MOST_FAILURES = 10
# What the compiler, clang-tidy, ctest and GoogleTest print as they go.
PROGRESS = re.compile(r"^(\[\d+/\d+\] | *\d+ s  | +Start +\d+: |\[[-=]{10}\] ).*\n", re.MULTILINE)


@dataclass(frozen=True)
class Test:
    stage: str
    group: str  # A Python test's file, or a C++ test's suite.
    name: str
    seconds: float
    failure: str | None


def shorten(text: str, size: int) -> str:
    """Keeps both ends: a sanitizer gives the cause first, and a traceback last."""
    text = PROGRESS.sub("", text).strip()
    return text if len(text) <= size else f"{text[: size // 3]}\n[...]\n{text[-size * 2 // 3 :]}"


def read_tests(file: Path) -> Iterator[Test]:
    for case in ElementTree.parse(file).iter("testcase"):
        group, name = case.get("classname", ""), case.get("name", "")
        if group == name:  # As ctest has them.
            group = name.partition(".")[0]
        else:
            name = f"{group}::{name}"
        failure = None
        if problems := [*case.iter("failure"), *case.iter("error")]:
            parts = [*case.iter("system-out"), *case.iter("system-err")]
            # A traceback matters more than what the test printed.
            size = 1000 if problems[0].text else FAILURE_CHARACTERS
            printed = shorten("".join(part.text or "" for part in parts), size)
            causes = (each.text or each.get("message", "") for each in problems)
            failure = "\n".join([printed, *causes])
        yield Test(file.stem.partition("-")[0], group, name, float(case.get("time", 0)), failure)


def print_slowest(title: str, timings: Iterator[tuple[str, float]]) -> None:
    totals = Counter[str]()
    for name, seconds in timings:
        totals[name] += round(1000 * seconds)
    print(f"\nThe slowest {title}:")
    for name, milliseconds in totals.most_common(SLOWEST):
        print(f"{milliseconds / 1000:5.0f} s  {name[:120]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("failed_stages", nargs="*")
    arguments = parser.parse_args()

    tests = [test for file in sorted(arguments.folder.glob("*.xml")) for test in read_tests(file)]
    print_slowest("tests", ((f"{test.stage}: {test.name}", test.seconds) for test in tests))
    print_slowest("groups", ((f"{test.stage}: {test.group}", test.seconds) for test in tests))

    failures: list[tuple[str, str]] = []
    for stage in arguments.failed_stages:
        own = [(f"{stage}: {t.name}", t.failure) for t in tests if t.stage == stage and t.failure]
        log = arguments.folder / f"{stage}.log"
        failures += own or [(stage, log.read_text("utf-8", errors="replace"))]
    shown = failures[:MOST_FAILURES]
    for name, text in shown:
        print(f"\n--- Failure in {name[:200]}\n{shorten(text, FAILURE_CHARACTERS // len(shown))}")
    if len(failures) > len(shown):
        print(f"\n{len(failures) - len(shown)} more failed; see {arguments.folder}.")


if __name__ == "__main__":
    main()
