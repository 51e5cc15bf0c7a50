"""Which line of the user's own code an equation came from.

JAX records a traceback with each equation. Its frames are the user's, a library's, or the machinery of JAX
and remat, and the innermost of the best kind is the one to name. For a Flax layer, that is the line that
calls it.
"""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

from jax.extend.core import JaxprEqn

from remat._errors import RematWarning
from remat.compat.tracebacks import frames_of, is_inside_jax, line_of, named_scopes

_USER, _LIBRARY, _MACHINERY = range(3)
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
    return eqns[0] if len(eqns) == 1 else min(reversed(eqns), key=lambda eqn: _best_frame(eqn)[0])


def source_of(eqns: Sequence[JaxprEqn]) -> Source:
    """The innermost line of user code behind nested equations, or failing that, of a library."""
    _, code, instruction = _best_frame(origin(eqns))
    return UNKNOWN if code is None else Source(code.co_filename, line_of(code, instruction), code.co_name)


def scope_of(eqns: Sequence[JaxprEqn]) -> str:
    """The `jax.named_scope` path of nested equations, without the transformations applied to it."""
    return "/".join(scope for eqn in eqns for scope in named_scopes(eqn))


def modules_of(eqns: Sequence[JaxprEqn]) -> str:
    """The classes whose `__call__` led to nested equations, as in `Model/Block/Linear`."""
    codes = [code for eqn in eqns for code, _ in reversed(list(frames_of(eqn))) if _is_module_call(code)]
    # An equation that was applied again has the frames of its callers too.
    return "/".join(dict.fromkeys(code.co_qualname.split(".")[-2] for code in codes))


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


def _is_module_call(code: CodeType) -> bool:
    ours_or_a_layer = _rank(code.co_filename) == _USER or not {"nn", "linen"}.isdisjoint(
        Path(code.co_filename).parts
    )
    return code.co_qualname.endswith(".__call__") and ours_or_a_layer


def _best_frame(eqn: JaxprEqn) -> tuple[int, CodeType | None, int]:
    best: tuple[int, CodeType | None, int] = (_MACHINERY, None, 0)
    for code, instruction in frames_of(eqn):
        if (rank := _rank(code.co_filename)) < best[0]:
            best = rank, code, instruction
        if rank == _USER:
            break
    return best


@functools.cache
def _rank(file: str) -> int:
    parts = Path(file).parts
    if file.startswith((_OUR_FOLDER, "<frozen", "<string>")) or is_inside_jax(file):
        return _LIBRARY if file == "<string>" else _MACHINERY
    if "site-packages" in parts or "dist-packages" in parts:
        return _LIBRARY
    return _MACHINERY if file.startswith(_STANDARD_LIBRARY) else _USER


def short_name(file: str) -> str:
    """A notebook's cell, a path within the working folder, or else a bare name: never an absolute path."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is not None and (cell := shell.compile.format_code_name(file)):
        return " ".join(cell)
    path, here = Path(file), Path.cwd()
    if not path.is_absolute():
        return file
    return str(path.relative_to(here)) if path.is_relative_to(here) and here != here.parent else path.name
