"""As much of Markdown as the tests of the docs need."""

import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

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


def shell_blocks(page):
    """The commands in each of a page's `sh` blocks."""
    blocks = _FENCE.finditer(page.read_text("utf-8"))
    return [textwrap.dedent(block["code"]) for block in blocks if block["language"] == "sh"]


def relative_links(page):
    """The targets of a page's links and images, other than those with a scheme."""
    return [target for target in re.findall(r"\]\(([^)\s]+)", _prose(page)) if ":" not in target]


def heading_anchors(page, marks="#+"):
    """The anchors that GitHub gives to a page's headings, or to those with the given marks."""
    headings = re.findall(rf"^{marks} +(.+)", _without_blocks(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def anchors(page):
    """Those of a page's headings, and those that it declares with `<a id>`."""
    return heading_anchors(page) | set(re.findall(r'<a id="([^"]+)"', _prose(page)))


def _prose(page):
    return re.sub(r"`[^`\n]*`", "", _without_blocks(page))


def _without_blocks(page):
    return _FENCE.sub("", page.read_text("utf-8"))
