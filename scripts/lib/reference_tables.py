"""Writes the manual's tables of flags and metrics, from the server's source.

A page has `<!-- generated: NAME -->` before each table, and `<!-- end -->` after it. Reading the
source needs no build, and the server's own tests check that the tables leave nothing out.
"""

import argparse
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# A metric goes in the first table that matches the start of its name.
METRIC_TABLES = {
    "traffic": r"ready|received_|sent_|pushes_refused_|snapshot",
    "server": r"server_|memory_|delta_|disk_|storage_|rocksdb_|models_omitted",
    "tables": r"table_",
    "clusters": r"shard_|part_",
    "copies": r"copy_|copies_|min_copies|term|standby_|hash_|backup_",
    "models": r"",
}

STRING = r'(?:"(?:[^"\\]|\\.)*"\s*)+'  # Adjacent C++ literals are one string.
FLAG = re.compile(
    rf'(?:Setting\{{"(?P<name>[\w-]+)"|add_flag\(kConfigSetting),\s*'
    rf"(?P<value>{STRING}|nullptr),\s*(?P<help>{STRING})"
)
METRIC = re.compile(
    rf'out\.(?P<type>Gauge|Counter|Histogram)\(\s*"(?P<name>\w+)",\s*(?P<help>{STRING}),\s*'
    r"(?P<labels>labels|\{\}|\{\{.*?\}\})",
    re.DOTALL,
)
GENERATED = re.compile(r"(<!-- generated: (?P<name>\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)

Row = Sequence[str]


def read(path: str) -> str:
    return (ROOT / path).read_text("utf-8")


def unquote(literals: str) -> str:
    return re.sub(r"\\(.)", r"\1", "".join(re.findall(r'"((?:[^"\\]|\\.)*)"', literals)))


def as_markdown(help_text: str) -> str:
    """Marks the flags, addresses and paths in a help text as code."""
    code = r"--[\w-]+|\w+://\S+|(?<= )[/.][a-z]+|\b[A-Z]+:[A-Z]+\b|TOKEN ROLE \S+"
    return re.sub(code, r"`\g<0>`", help_text)


def table(heading: Row, rows: Iterable[Row]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "".join(
        "| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines
    )


def flag_rows() -> Iterator[Row]:
    for flag in FLAG.finditer(read("server/app/settings.cc") + read("server/app/load_config.cc")):
        usage = f"--{flag['name'] or 'config'} {unquote(flag['value'])}".strip()
        # A help text ends with its default, in parentheses.
        meaning, _, default = unquote(flag["help"]).partition(" (")
        default = default.removesuffix(")")
        default = f"`{default}`" if re.fullmatch(r"\S+", default) else as_markdown(default)
        yield f"`{usage}`", as_markdown(meaning), default


def metric_rows() -> Iterator[tuple[str, Row]]:
    """Yields each metric's row, with the name of its table."""
    source = read("server/telemetry/scrape.cc")
    for metric in METRIC.finditer(source):
        labels = metric["labels"]
        if labels == "labels":  # A variable, whose nearest declaration above has them.
            labels = re.findall(r"Labels labels = (.*?);", source[: metric.start()], re.DOTALL)[-1]
        names = ", ".join(f"`{label}`" for label in re.findall(r'\{"(\w+)",', labels))
        name = metric["name"]
        place = next(key for key, start in METRIC_TABLES.items() if re.match(start, name))
        yield place, (f"`stepwell_{name}`", metric["type"].lower(), names, unquote(metric["help"]))


def tables_by_page() -> dict[str, dict[str, str]]:
    metrics = sorted(metric_rows())
    heading = ["Name", "Type", "Labels", "Meaning"]
    return {
        "docs/configuration.md": {"flags": table(["Flag", "Meaning", "Default"], flag_rows())},
        "docs/metrics.md": {
            name: table(heading, (row for place, row in metrics if place == name))
            for name in METRIC_TABLES
        },
    }


def filled_in(page: str, tables: dict[str, str]) -> str:
    text = read(page)
    if {match["name"] for match in GENERATED.finditer(text)} != tables.keys():
        sys.exit(f"{page} needs a generated section for each of: {', '.join(tables)}")
    return GENERATED.sub(lambda match: f"{match[1]}\n{tables[match['name']]}\n", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a table is out of date")
    only_check = parser.parse_args().check
    for page, tables in tables_by_page().items():
        text = filled_in(page, tables)
        if text == read(page):
            continue
        if only_check:
            sys.exit(f"{page} no longer matches the source; run scripts/docs --update")
        (ROOT / page).write_text(text, "utf-8")


if __name__ == "__main__":
    main()
