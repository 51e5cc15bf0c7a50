"""What `--skip-unimportable` skips, shown with a library that is broken on purpose."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = {
    "optax.py": "from math import gone",
    "test_whole.py": "import optax\ndef test_needs_it(): pass",
    "test_part.py": '''
import pytest
from tests.libraries import optional
optax = optional("optax")
class Model(optax.Module): pass
def test_calls_it(): optax.sgd(0.1)
def test_subclasses_it(): Model()
def test_imports_it(): import optax
def example(): """>>> import optax"""
def test_does_not_need_it(): pass
def test_has_a_fault_of_its_own(): from remat import gone
''',
}


def run(folder, *options):
    for name, source in FILES.items():
        (folder / name).write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-rsfE", "-p", "conftest", "--doctest-modules"]
    command += ["test_whole.py", "test_part.py", *options]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_only_what_needs_the_library_is_skipped_and_by_name(tmp_path):
    output = run(tmp_path, "--skip-unimportable")
    assert "1 failed, 1 passed, 6 skipped" in output
    assert "FAILED test_part.py::test_has_a_fault_of_its_own" in output
    assert re.search(r"SKIPPED .* optax cannot be imported: .*gone", output)


@pytest.mark.slow
def test_without_the_option_nothing_is_skipped(tmp_path):
    output = run(tmp_path)
    assert "skipped" not in output
    assert set(re.findall(r"^ERROR (\S+)", output, re.MULTILINE)) == {"test_whole.py", "test_part.py"}
