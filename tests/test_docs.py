"""The manual's code runs, its links resolve, and its API page matches the package."""

import ast
import inspect
import operator
import re
import runpy
from pathlib import Path

import pytest

import remat

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def text(page):
    return page.read_text(encoding="utf-8")


def script(page):
    """The page's python blocks, each on the lines that it has in the page."""
    source, code = text(page), ""
    for block in FENCE.finditer(source):
        if block[1] == "python":
            code += "\n" * (source.count("\n", 0, block.start(2)) - code.count("\n")) + block[2]
    return code


def links(page):
    """The file and the anchor of each relative link."""
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", text(page)))
    for target in re.findall(r"\]\(([^)\s]+)\)", prose):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", FENCE.sub("", text(page))), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def api_entries():
    """The name, and the signature if one is given, in the first cell of each row."""
    return dict(re.findall(r"^\| `([\w.]+)(\(.*?\))?` \|", text(ROOT / "docs" / "api.md"), re.MULTILINE))


def bare_signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def parsed(signature):
    return ast.unparse(ast.parse(f"def f{signature}: ..."))


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(script, PAGES)), ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A real file, so that plans and reports can quote its lines.
    path = tmp_path / f"{page.stem}.py"
    path.write_text(script(page), encoding="utf-8")
    runpy.run_path(str(path), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    broken = [
        f"{path.name}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_readme_lists_every_page():
    assert set(PAGES) - {README} - {path for path, _ in links(README)} == set()


def test_api_page_has_every_public_name():
    modules = {"": remat, "policies.": remat.policies, "testing.": remat.testing}
    public = {prefix + name for prefix, module in modules.items() for name in module.__all__}
    assert public - api_entries().keys() == set()


def test_api_page_has_the_real_signatures():
    for name, signature in api_entries().items():
        documented = operator.attrgetter(name)(remat)
        if signature:
            assert parsed(signature) == parsed(bare_signature(documented)), name
