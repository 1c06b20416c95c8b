"""Consistency of the documentation with the code."""

import re
import runpy

import pytest
from helpers import REPOSITORY_ROOT

from rail.afterburner.flags import Flag


@pytest.mark.parametrize("name", ["reference", "api"])
def test_generated_page_when_regenerated_is_unchanged(name):
    expected = runpy.run_path(str(REPOSITORY_ROOT / f"docs/make_{name}.py"))[f"render_{name}"]()
    assert expected == (REPOSITORY_ROOT / f"docs/{name}.md").read_text("utf-8"), f"Run python docs/make_{name}.py"


def test_formats_page_for_each_flag_lists_value_and_name():
    text = (REPOSITORY_ROOT / "docs/formats.md").read_text("utf-8")
    assert all(f"| {flag.value} | `{flag.name}` |" in text for flag in Flag)


@pytest.mark.parametrize(
    "page",
    [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))],
    ids=lambda path: path.name,
)
def test_page_links_when_relative_resolve_to_existing_paths_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings], name
