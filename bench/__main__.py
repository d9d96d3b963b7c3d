"""Runs the benchmark and prints its tables. scripts/bench gives it a network of its own."""

import argparse
import dataclasses
import json
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench import deltas, report
from bench.sections import GROUPS, SECTIONS
from bench.summary import Summary
from bench.workloads import Result


def _run(names: Sequence[str], rounds: int) -> Iterator[Result]:
    """Each round goes through the sections, so that drift falls on all of them alike."""
    for turn in range(rounds):
        for name in names:
            section, repeated = SECTIONS[name]
            if repeated or turn == 0:
                yield from section()


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    known = [*SECTIONS, *GROUPS]
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(known)}; default: all")
    parser.add_argument("--quick", action="store_true", help="only the section steps, for tuning")
    parser.add_argument("--rounds", type=int, help="of the shorter sections (3; 2 if quick)")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    parser.add_argument("--download", action="store_true", help="only fetch what the sections need")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(known):
        parser.error(f"there is no section {', '.join(unknown)}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.quick and arguments.sections:
        parser.error("--quick chooses the section; give one or the other")
    chosen = [name for each in arguments.sections for name in GROUPS.get(each, [each])]
    names = ["steps"] if arguments.quick else list(dict.fromkeys(chosen or SECTIONS))
    if arguments.download:
        if "deltas" in names:
            deltas.download()
        return
    # Some peers probe outside addresses, or listen on every interface.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("this needs a network with only loopback; run scripts/bench")

    rounds = arguments.rounds or (2 if arguments.quick else 3)
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = []
    with (arguments.out / "results.jsonl").open("w") as raw:
        for result in _run(names, rounds):
            print(f"{result.system:35}{result.workload:24}{result.ms:9.3f} ms", file=sys.stderr)
            print(json.dumps(dataclasses.asdict(result)), file=raw, flush=True)
            results.append(result)

    summary = Summary(results)
    tables = report.markdown(summary)
    print(tables)
    (arguments.out / "tables.md").write_text(tables, "utf-8")
    if "steps" in names:
        report.chart(summary, arguments.out / "steps.png")


if __name__ == "__main__":
    main()
