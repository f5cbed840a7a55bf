import re

import pytest

from tests.support import python, thorough


@pytest.mark.parametrize(
    "page", ["README.md", *thorough("docs/dynamic-shapes.md", "docs/torch-compile.md", "docs/profiling.md")]
)
def test_the_python_example_runs(page, pytestconfig):
    (example,) = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / page).read_text(), re.DOTALL)
    assert python(example + "print('done')").endswith("done")


def test_every_link_leads_to_a_page_and_a_heading(pytestconfig):
    root = pytestconfig.rootpath
    for page in (root / "README.md", *root.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            content = (page.parent / target if target else page).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", content, re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)], page
