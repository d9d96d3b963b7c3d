"""The links between pages lead somewhere."""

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


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in relative_links(ROOT / "README.md")}
    assert {page_id(page) for page in PAGES} - linked == {"README.md"}
