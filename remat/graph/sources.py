"""Which line of the user's own code an equation came from.

JAX records a traceback with each equation. Its frames are a model's, a library's, or the machinery of JAX
and remat, and the innermost of the best kind is the one to name. A model is the user's own code, or an
installed package that defines modules. Flax and Equinox are libraries, since every layer shares their lines:

    train.py     loss               the same line for the whole model
    zoo/vit.py   Block.__call__
    zoo/vit.py   attend             <- the line to name, in the module Block/Linear
    flax/...     Linear.__call__    the same line for every layer
"""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from jax.extend.core import JaxprEqn

from remat._errors import RematWarning
from remat.compat.tracebacks import frames_of, is_inside_jax, line_of, named_scopes

_USER, _PACKAGE, _FRAMEWORK, _MACHINERY = range(4)
_FRAMEWORKS = ("flax", "equinox", "haiku", "keras", "optax", "jax", "jaxtyping", "einops")
_OUR_FOLDER = str(Path(__file__).parent.parent) + os.sep
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"] + os.sep


@dataclass(frozen=True, order=True)
class Source:
    file: str
    line: int
    function: str = ""

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{short_name(self.file)}:{self.line}" if self.line else "unknown line"


UNKNOWN = Source("", 0)


def origin(eqns: Sequence[JaxprEqn]) -> JaxprEqn:
    """Of nested equations, outermost first, the one whose traceback best locates the innermost."""

    def rank(eqn: JaxprEqn) -> int:
        best = _MACHINERY
        for code, _ in frames_of(eqn):
            if (best := min(best, _standing(code.co_filename, code.co_qualname))) == _USER:
                break
        return best

    return eqns[0] if len(eqns) == 1 else min(reversed(eqns), key=rank)


def stack_of(eqns: Sequence[JaxprEqn]) -> list[Source]:
    """The frames behind nested equations, innermost first, without the machinery."""
    frames = (frame for eqn in reversed(eqns) for frame in frames_of(eqn))
    return [
        _source(code.co_filename, code, at) for code, at in frames if _rank(code.co_filename) != _MACHINERY
    ]


def source_of(eqns: Sequence[JaxprEqn]) -> Source:
    return source_in(stack_of(eqns))


def source_in(stack: Sequence[Source]) -> Source:
    """The innermost line of a model's code, or failing that, of a library."""
    best = min(stack, key=lambda frame: _standing(frame.file, frame.function), default=UNKNOWN)
    if _rank(best.file) == _PACKAGE:  # a module may leave the work to its package's functions
        return next(frame for frame in stack if _package(frame.file) == _package(best.file))
    return best


def scope_of(eqns: Sequence[JaxprEqn]) -> str:
    """The `jax.named_scope` path of nested equations, without the transformations applied to it."""
    return "/".join(scope for eqn in eqns for scope in named_scopes(eqn))


def modules_in(stack: Sequence[Source]) -> str:
    """The classes whose `__call__` is on a stack, as in `Model/Block/Linear`."""
    # An equation that was applied again has the frames of its callers too.
    return "/".join(dict.fromkeys(f.function.split(".")[-2] for f in reversed(stack) if _is_module_call(f)))


def traced_part(stack: Iterable[Source]) -> list[Source]:
    """Of a whole stack, the frames that are no machinery, and do not lead to the present call as well."""
    frames = traceback.walk_stack(sys._getframe())
    running = {Source(f.f_code.co_filename, line, f.f_code.co_qualname) for f, line in frames}
    return [frame for frame in stack if frame not in running and _rank(frame.file) != _MACHINERY]


def warn(message: str) -> None:
    """A `RematWarning` that points at the user's own line, however many transformations lie between."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), start=1)
    level = next((n for n, (frame, _) in frames if _rank(frame.f_code.co_filename) == _USER), 2)
    warnings.warn(message, RematWarning, stacklevel=level)


def caller() -> Source:
    """The innermost line of the user's own code that is running."""
    frames = traceback.walk_stack(sys._getframe())
    own = (Source(f.f_code.co_filename, line) for f, line in frames if _rank(f.f_code.co_filename) == _USER)
    return next(own, UNKNOWN)


def _is_module_call(frame: Source) -> bool:
    is_layer = _rank(frame.file) < _FRAMEWORK or not {"nn", "linen"}.isdisjoint(Path(frame.file).parts)
    return frame.function.endswith(".__call__") and is_layer


@functools.lru_cache(maxsize=4096)
def _source(file: str, code: CodeType, instruction: int) -> Source:
    """`file` is a key too, because code objects from different files can be equal."""
    return Source(file, line_of(code, instruction), code.co_qualname)


def _standing(file: str, function: str) -> int:
    rank = _rank(file)
    return _USER if rank == _PACKAGE and function.endswith(".__call__") else rank


@functools.cache
def _rank(file: str) -> int:
    if file.startswith((_OUR_FOLDER, "<frozen")) or is_inside_jax(file):
        return _MACHINERY
    folders = (folder for name in _FRAMEWORKS for folder in getattr(sys.modules.get(name), "__path__", ()))
    if file == "<string>" or any(file.startswith(folder + os.sep) for folder in folders):
        return _FRAMEWORK
    return _PACKAGE if _package(file) else _MACHINERY if file.startswith(_STANDARD_LIBRARY) else _USER


def _package(file: str) -> str:
    """The name of the installed package that holds a file, if one does."""
    return _installed_name(file).partition("/")[0]


def _installed_name(file: str) -> str:
    found = re.search(r".*/(?:site|dist)-packages/(.+)", Path(file).as_posix())
    return found[1] if found else ""


def short_name(file: str) -> str:
    """A notebook's cell, a path within a package or the working folder, or else a bare name."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and (cell := shell.compile.format_code_name(file)):
        return " ".join(cell)
    path, here = Path(file), Path.cwd()
    if _package(file) or not path.is_absolute():
        return _installed_name(file) or file
    return str(path.relative_to(here)) if path.is_relative_to(here) and here != here.parent else path.name
