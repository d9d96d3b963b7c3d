"""The links between pages lead somewhere."""

import re

import pytest

from tests.docs.markdown import PAGES, ROOT, anchors, page_id, relative_links


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors(target)


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("examples/*/*.md"))], ids=page_id)
def test_relative_links_resolve(page):
    assert [link for link in relative_links(page) if not resolves(page, link)] == []


def test_the_navigation_and_the_index_have_every_page_in_the_same_order():
    navigation = re.findall(r": (\S+\.md)$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)
    index = [link.removeprefix("../") for link in relative_links(ROOT / "docs/index.md")]
    pages = [page.name for page in ROOT.glob("docs/*.md")]

    assert sorted(navigation) == sorted([*pages, "CHANGELOG.md", "CONTRIBUTING.md"])
    assert ["index.md", *index] == navigation
