"""The README and the manual: their examples run, and their links and names exist."""

import doctest
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# The manual shows its imports once. The README's example has to stand alone.
IMPORTS = BLOCK.search((ROOT / "docs" / "guide" / "first-steps.md").read_text("utf-8"))[1]


def each(pages, needs_gpu=None):
    cases = [
        pytest.param(
            page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.gpu] * (page == needs_gpu)
        )
        for page in pages
    ]
    return pytest.mark.parametrize("page", cases)


def links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    return [link for link in re.findall(r"\]\((.+?)\)", prose) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each(
    [page for page in [README, *MANUAL] if BLOCK.search(page.read_text("utf-8"))],
    needs_gpu=ROOT / "docs" / "reference" / "gpu.md",
)
def test_examples_run_and_print_what_they_show(page, monkeypatch):
    """A page's blocks share their variables. One that starts with `>>>` is a doctest."""
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    variables = vars(module)
    if page != README:
        exec(IMPORTS, variables)

    text = page.read_text("utf-8")
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(1))
        if block[1].startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block[1], {}, page.name, str(page), line)
            test.globs = variables  # It would otherwise work on a copy.
            report = []
            assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(
                report
            )
        else:
            exec(compile("\n" * line + block[1], page, "exec"), variables)


@each([README, *MANUAL])
def test_links_lead_somewhere(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert {ROOT / link for link in links(README)} >= set(MANUAL)


def test_the_vocabulary_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "vocabulary.py"))["page"]()
    page = ROOT / "docs" / "reference" / "vocabulary.md"
    assert page.read_text("utf-8") == written, "Run `make docs`."
    assert {"jit", "matmul", "float32", "norm", "scan", "mT"} < set(re.findall(r"\w+", written))
