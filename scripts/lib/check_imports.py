"""Checks that the given C++ files include other folders only in the allowed directions."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# What each folder may include, besides itself and whatever those may include.
USES: dict[str, list[str]] = {
    "base": [],
    "tensor": ["base"],
    "proto": ["tensor"],
    "storage": ["proto"],
    "storage/log": ["storage"],
    "storage/volume": ["storage/log"],
    "storage/rocksdb": ["storage"],
    "storage/migrate": ["storage/volume", "storage/rocksdb"],
    "formats": ["storage"],
    "formats/models": ["storage"],
    "server/net": ["base"],
    "server/http": ["base"],
    "server/arbiter": ["server/http", "server/net", "proto"],
    "server/optim": ["proto"],
    "server/tables": ["server/optim", "storage"],
    "server/partition": ["server/tables", "server/net"],
    "server/rounds": ["proto"],
    "server/replica": ["server/partition", "server/rounds", "storage/volume"],
    "server/commit": ["server/replica"],
    "server/job": ["server/commit"],
    "server/catalog": ["server/job"],
    "server/standby": ["server/commit", "server/arbiter"],
    "server/backup": ["server/catalog", "server/http"],
    "server/memlog": ["formats"],
    "server/rpc": ["server/backup", "server/standby", "server/memlog"],
    "server/telemetry": ["server/replica", "formats"],
    "server/app": ["server/rpc", "server/telemetry", "storage/migrate"],
    "client/cpp": ["proto"],
    "client/cli": ["client/cpp", "formats", "formats/models"],
}
# These may include anything, and no folder above may include them.
OUTSIDERS = ["tests", "bench", "examples"]
# Libraries that only some folders may include.
CONFINED = {"rocksdb": ["storage/rocksdb", "storage/migrate"], "curl": ["server/http"]}

INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def folder_of(path: str) -> str | None:
    """The innermost of our folders that holds a file."""
    parents = map(str, PurePosixPath(path).parents)
    return next((parent for parent in parents if parent in USES or parent in OUTSIDERS), None)


def provider_of(header: str) -> str | None:
    """The folder that an included header comes from, or None if it is a library's."""
    if header.startswith(("stepwell/", "tensorflow/")):  # Generated, or the client's public ones.
        return "proto" if header.endswith(".pb.h") else "client/cpp"
    return folder_of(header)


def reachable_from(folder: str) -> set[str]:
    return {folder}.union(*map(reachable_from, USES[folder]))


def objection(folder: str, header: str) -> str | None:
    """Why a file in `folder` may not include `header`, if it may not."""
    if ".." in PurePosixPath(header).parts:
        return "include it by its path from the repository's root"
    homes = CONFINED.get(header.split("/")[0], [folder])
    if folder not in homes:
        return f"only {' and '.join(homes)} may include this library"
    provider = provider_of(header)
    if provider is not None and provider not in reachable_from(folder):
        return f"{folder} may not depend on {provider}"
    return None


def problems_in(path: str) -> Iterator[str]:
    folder = folder_of(path)
    if folder is None:
        yield f"{path}: its folder has no entry in scripts/lib/check_imports.py"
    elif folder not in OUTSIDERS:
        for number, line in enumerate(Path(path).read_text("utf-8").splitlines(), start=1):
            if (include := INCLUDE.match(line)) and (reason := objection(folder, include[1])):
                yield f"{path}:{number}: {include[1]}: {reason}"


def main() -> int:
    problems = [problem for path in sys.argv[1:] for problem in problems_in(path)]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
