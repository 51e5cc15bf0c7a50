"""The shape of the package. Import-linter holds the order of its layers."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MOST_FILES = 8


@pytest.fixture(scope="module")
def modules():
    def name(path):
        return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    return {name(path): ast.parse(path.read_bytes()) for path in (ROOT / "remat").rglob("*.py")}


def imports(node, known):
    """The modules of `known` that are imported outside any function, for type checkers too."""
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names} & known
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        members = (f"{node.module}.{alias.name}" for alias in node.names)
        return {member if member in known else node.module for member in members} & known
    children = () if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node)
    return {name for child in children for name in imports(child, known)}


def cycle_in(modules):
    try:
        graphlib.TopologicalSorter(
            {name: imports(tree, set(modules)) for name, tree in modules.items()}
        ).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_no_two_classes_share_a_name(modules):
    nodes = (node for tree in modules.values() for node in ast.walk(tree))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert counts["Plan"] == 1
    assert [name for name, count in counts.items() if count > 1] == []


def test_there_is_no_import_cycle(modules):
    assert cycle_in(modules) == []


def test_an_import_for_type_checkers_can_close_a_cycle(modules):
    typed = ast.parse("if TYPE_CHECKING:\n    from remat.planner import plans")
    assert "remat._units" in cycle_in(modules | {"remat._units": typed})


@pytest.mark.parametrize("package", ["planner", "pipeline"])
def test_folders_are_small(package):
    counts = Counter(path.parent for path in (ROOT / "remat" / package).rglob("*.py"))
    assert len(counts) > 1
    assert {folder.name for folder, count in counts.items() if count > MOST_FILES} <= {"schedules", "tiling"}
