"""Skipping, under `--skip-unimportable`, only the tests that need a library that cannot be imported.

An import of such a library then skips whatever asked for it: a test, a doctest, a page or a whole file.
A file that also has tests that do not need it writes `nnx = optional("flax.nnx")` in place of the import.
Without the option, an import that fails is an error either way.
"""

import importlib
import sys
import types
import warnings

import pytest

# The libraries that remat works with but does not require.
LIBRARIES = (
    *("equinox", "flax", "flax.linen", "flax.nnx", "optax"),
    *("IPython", "huggingface_hub", "matplotlib", "safetensors", "tokenizers"),
)


class Unimportable:
    """An import hook that skips in place of importing one module."""

    def __init__(self, name, error):
        self.name, self.reason = name, f"{name} cannot be imported: {error!r}"

    def find_spec(self, name, path, target=None):
        __tracebackhide__ = True
        if name == self.name:
            pytest.skip(self.reason, allow_module_level=True)


def skip_unimportable():
    hooks = []
    for name in LIBRARIES:
        try:
            with warnings.catch_warnings(action="ignore"):
                importlib.import_module(name)
        except Exception as error:
            hooks.append(Unimportable(name, error))
    sys.meta_path[:0] = hooks


def optional(name):
    """The module, or a stand-in whose attributes can be subclassed, and skip the test that calls them."""
    try:
        return importlib.import_module(name)
    except pytest.skip.Exception as skipped:
        reason = skipped.msg

    class Missing:
        def __init_subclass__(cls, **options):
            pass

        def __new__(cls, *args, **kwargs):
            __tracebackhide__ = True
            pytest.skip(reason, allow_module_level=True)

    def attribute(name):
        if name.startswith("_"):  # pytest probes a file's globals for its own marks.
            raise AttributeError(name)
        return Missing

    stand_in = types.ModuleType(name)
    stand_in.__getattr__ = attribute
    return stand_in
