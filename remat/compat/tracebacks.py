"""The tracebacks and name stacks that JAX records with each equation."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from jax.extend.core import JaxprEqn

_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|jit)\(([^()]*)\)")
_NOT_SCOPES = frozenset({"", "checkpoint", "rematted_computation"})


def frames_of(eqn: JaxprEqn) -> Iterator[tuple[CodeType, int]]:
    """The code and the instruction of each frame of the trace that made the equation, innermost first."""
    if eqn.source_info.traceback is None:
        return
    for code, instruction in zip(*eqn.source_info.traceback.raw_frames(), strict=True):
        if code.co_name.startswith("trace_to_jaxpr"):
            return  # traces are cached, so the frames beyond may belong to an earlier caller
        yield code, instruction


def line_of(code: CodeType, instruction: int) -> int:
    return next((line or 0 for start, stop, line in code.co_lines() if start <= instruction < stop), 0)


def is_inside_jax(file: str) -> bool:
    return {"jax", "_src"}.issubset(Path(file).parts)


def is_under_eval_shape() -> bool:
    """Only the stack tells, since `jax.eval_shape` traces just as `jax.jit` does."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any(code.co_name.endswith("eval_shape") and is_inside_jax(code.co_filename) for code in codes)


def named_scopes(eqn: JaxprEqn) -> list[str]:
    """The `jax.named_scope`s of an equation, without the transformations that JAX lists among them."""
    path = str(eqn.source_info.name_stack)
    while (plainer := _TRANSFORM.sub(r"\1", path)) != path:
        path = plainer
    return [part for part in path.split("/") if part not in _NOT_SCOPES]
