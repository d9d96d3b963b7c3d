"""As much of Markdown as the tests of the docs need."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^ *```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```", re.MULTILINE | re.DOTALL)


def page_id(page):
    return str(page.relative_to(ROOT))


def python_source(page):
    """A page's Python blocks as one program, in which each line has its number in the page."""
    text = page.read_text("utf-8")
    source = ""
    for block in _FENCE.finditer(text):
        if block["language"] == "python":
            gap = text.count("\n", 0, block.start("code")) - source.count("\n")
            source += "\n" * gap + textwrap.dedent(block["code"])
    return source


def relative_links(page):
    """The targets of a page's links and images, other than those with a scheme."""
    prose = re.sub(r"`[^`\n]*`", "", _without_blocks(page))
    return [target for target in re.findall(r"\]\(([^)\s]+)", prose) if ":" not in target]


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ +(.+)", _without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def _without_blocks(page):
    return _FENCE.sub("", page.read_text("utf-8"))
