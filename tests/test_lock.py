"""pip takes the newest version of whatever the lock leaves out, and says nothing."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent


def names(lines):
    return {canonicalize_name(Requirement(line).name) for line in lines if not line.startswith("#")}


def test_every_requirement_is_locked():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    groups = [settings["build-system"]["requires"], project["dependencies"]]
    required = set().union(*map(names, [*groups, *project["optional-dependencies"].values()]))
    assert required - names((ROOT / "constraints.txt").read_text().splitlines()) == set(), "Run `make lock`."
