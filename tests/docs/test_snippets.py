"""The Python in the docs runs as it is written."""

import pytest

from tests.docs.markdown import PAGES, ROOT, page_id, python_source
from tests.docs.running import run_page

NEED_EXTRAS = {"huggingface.md", "jax.md", "lightning.md"}
WITH_PYTHON = [
    pytest.param(page, marks=[pytest.mark.slow] if page.name in NEED_EXTRAS else [])
    for page in PAGES
    if python_source(page)
]


@pytest.mark.parametrize("page", WITH_PYTHON, ids=page_id)
def test_a_pages_blocks_run_in_order(page, tmp_path):
    run_page(page, tmp_path)


def test_the_burn_guide_starts_with_the_example_that_is_built_and_run():
    example = (ROOT / "client/burn/examples/regression.rs").read_text("utf-8")
    program = example.partition("\n\n")[2]  # Without its opening comment.
    assert f"```rust\n{program}```" in (ROOT / "docs/burn.md").read_text("utf-8")


def test_the_cpp_guide_starts_with_the_example_that_is_built():
    example = (ROOT / "examples/linear/main.cc").read_text("utf-8")
    program = example.partition("\n\n")[2]  # Without its opening comment.
    assert f"```cpp\n{program}```" in (ROOT / "docs/cpp-client.md").read_text("utf-8")


def test_the_readme_shows_the_change_to_a_pytorch_script():
    assert "RemoteOptimizer(" in python_source(ROOT / "README.md")
