"""The Python examples of each page run, in order, as one program."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "docs/adding-a-mixer.md",
    "docs/adopting.md",
    "docs/context-parallelism.md",
    "docs/contract.md",
    "docs/planner.md",
    "docs/sparse.md",
    "docs/transfer.md",
    "docs/writing-a-driver.md",
    pytest.param("docs/generate.md", marks=pytest.mark.hub),
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages():
    return [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page):
    blocks, scope = examples(ROOT / page), {"__name__": "example"}
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), scope)


def test_every_page_with_an_example_is_run():
    listed = {ROOT / (page if isinstance(page, str) else page.values[0]) for page in PAGES}
    assert {page for page in pages() if examples(page)} == listed


def test_links_between_pages_lead_somewhere():
    links = [
        page.parent / target
        for page in pages()
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
