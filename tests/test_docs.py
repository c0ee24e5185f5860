import re

from scripts import reference
from tests.support.fixtures import ROOT


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "Run `make docs`."


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = list((ROOT / "docs").glob("*.md"))

    for page in [ROOT / "README.md", *pages]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    assert all(f"docs/{page.name}" in (ROOT / "README.md").read_text() for page in pages)
