"""Links to the first release's pages and sections still lead somewhere."""

import pytest

from tests.docs.markdown import ROOT, anchors, heading_anchors

pytestmark = pytest.mark.slow  # It needs git's history, which scripts/test does not.


def test_every_released_section_still_has_its_anchor(release):
    pages = [
        page.relative_to(release) for page in [release / "README.md", *release.glob("docs/*.md")]
    ]
    lost = [
        f"{page}#{anchor}"
        for page in pages
        for anchor in heading_anchors(release / page, "##") - anchors(ROOT / page)
    ]
    assert sorted(lost) == []
