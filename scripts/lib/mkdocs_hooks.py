"""Adapts Markdown that is written to be read in the repository, so that MkDocs can build it."""

import ast
import logging
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
ROOT_PAGES = [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]

# Code is matched too, so that what looks like a link inside it is passed over.
CODE_OR_LINK = re.compile(
    r"^ *```.*?^ *```|`[^`\n]*`"
    r"|\[(?P<text>(?:`[^`\n]*`|[^\[\]`])*)\]\((?P<path>[^)\s:#]+)(?P<anchor>#[^)\s]*)?\)",
    re.MULTILINE | re.DOTALL,
)
TABLE_ROW = re.compile(r"^ *\|.*", re.MULTILINE)
PUBLIC_NAMES = re.compile(r"<!-- public names of (?P<package>[\w.]+) -->")

log = logging.getLogger("mkdocs.hooks")  # In strict mode, a warning here fails the build.


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages that the repository keeps outside docs/."""
    for page in ROOT_PAGES:
        files.append(File.generated(config, page.name, abs_src_path=str(page)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    source = Path(page.file.abs_src_path)
    markdown = CODE_OR_LINK.sub(lambda match: adapt_link(match, source), markdown)
    markdown = TABLE_ROW.sub(lambda row: unescape_pipes(row[0]), markdown)
    return PUBLIC_NAMES.sub(lambda match: document_package(match["package"]), markdown)


def adapt_link(match: re.Match[str], source: Path) -> str:
    """Points a link at its page in the site. A link to any other file becomes that file's path."""
    if match["path"] is None:
        return match[0]
    text, anchor = match["text"], match["anchor"] or ""
    target = (source.parent / match["path"]).resolve()
    if target in ROOT_PAGES:
        return f"[{text}]({target.name}{anchor})"
    if target.is_relative_to(DOCS):
        return f"[{text}]({target.relative_to(DOCS)}{anchor})"
    if not target.is_relative_to(ROOT) or not target.exists():
        log.warning("%s links to %s, which is not in the repository", source.name, match["path"])
        return text
    path = str(target.relative_to(ROOT))
    return f"`{path}`" if path.endswith(text.strip("`/")) else f"{text} (`{path}`)"


def unescape_pipes(row: str) -> str:
    """GitHub needs a backslash before a pipe in a table's code. Python-Markdown would show it."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row)


def document_package(package: str) -> str:
    """Asks mkdocstrings for each name in the package's `__all__`."""
    source = ROOT.joinpath("client/python", *package.split("."), "__init__.py").read_text("utf-8")
    (names,) = [
        ast.literal_eval(statement.value)
        for statement in ast.parse(source).body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__"
    ]
    return "\n\n".join(f"::: {package}.{name}" for name in sorted(names, key=str.lower))
