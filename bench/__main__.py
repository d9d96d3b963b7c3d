"""Runs the benchmark and prints its tables. scripts/bench gives it a network of its own."""

import argparse
import dataclasses
import json
import socket
import sys
from pathlib import Path

from bench.report import Report
from bench.sections import SECTIONS


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--rounds", type=int, default=3, help="of the quicker sections")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"there is no section {', '.join(unknown)}")
    # Some peers probe outside addresses, or listen on every interface.
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        parser.error("this needs a network with only loopback; run scripts/bench")

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = []
    with (arguments.out / "results.jsonl").open("w") as raw:
        for name in arguments.sections or SECTIONS:
            section, repeated = SECTIONS[name]
            for _ in range(arguments.rounds if repeated else 1):
                for result in section():
                    print(
                        f"{result.system:35}{result.workload:18}{result.ms:9.3f} ms",
                        file=sys.stderr,
                    )
                    print(json.dumps(dataclasses.asdict(result)), file=raw, flush=True)
                    results.append(result)

    report = Report(results)
    print(report.markdown())
    (arguments.out / "tables.md").write_text(report.markdown(), "utf-8")
    if "steps" in (arguments.sections or SECTIONS):
        report.chart(arguments.out / "steps.png")


if __name__ == "__main__":
    main()
