"""MkDocs hooks. Pages link to each other as files of the repository, and the site has them in one folder."""

import re
from pathlib import Path

from markdown import Extension
from markdown.preprocessors import Preprocessor
from mkdocs.plugins import event_priority
from mkdocs.structure.files import File

import remat

ROOT = Path(__file__).parent.parent
OUTSIDE = {"README.md": "index.md", "CONTRIBUTING.md": "CONTRIBUTING.md", "CHANGELOG.md": "CHANGELOG.md"}


class Doctests(Extension, Preprocessor):
    """Fences the doctests of a docstring, which Markdown would take for quotations."""

    def extendMarkdown(self, md):
        md.preprocessors.register(self, "doctests", priority=100)

    def run(self, lines):
        return re.sub(r"(?m)^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", "\n".join(lines)).split("\n")


@event_priority(100)  # before mkdocstrings copies the extensions
def on_config(config):
    config.markdown_extensions.append(Doctests())


def on_files(files, config):
    examples = {f"examples/{path.name}": f"examples/{path.name}" for path in ROOT.glob("examples/*.*")}
    for source, page in (OUTSIDE | examples).items():
        files.append(File.generated(config, page, abs_src_path=str(ROOT / source)))
    files.append(File.generated(config, "docstrings.md", content=docstrings()))


def on_page_markdown(markdown, **_):
    return re.sub(
        r"\]\((?:\.\./|docs/)?([^)#]+)", lambda link: "](" + OUTSIDE.get(link[1], link[1]), markdown
    )


def docstrings():
    modules = [remat.policies, remat.testing]
    names = [
        f"remat.{name}"
        for name in sorted(remat.__all__, key=str.lower)
        if getattr(remat, name) not in modules
    ]
    names.insert(names.index("remat.fit") + 1, "remat.steps.fitting.Fitted")
    names += [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    return "# Docstrings\n\n" + "\n\n".join(f"::: {name}" for name in names)
