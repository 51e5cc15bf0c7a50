"""Assertions on what a step costs: its memory, and its compiles."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from remat._errors import BudgetError
from remat._types import Function, PyTree
from remat._units import Size, parse_size, show_bytes
from remat.compat.compiler import compilations
from remat.reports import report
from remat.steps.fitting import Fitted, fit


def assert_memory(
    fun: Function,
    *args: PyTree,
    at_most: Size,
    kwargs: Mapping[str, PyTree] | None = None,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
) -> None:
    """Assert that the gradient of `fun` compiles to `at_most` of temp memory per device.

    Nothing runs, so the arguments may be `ShapeDtypeStruct`s. A failure lists the lines that hold the most.

    >>> import jax
    >>> assert_memory(jax.numpy.sum, jax.ShapeDtypeStruct((1000,), "float32"), at_most="1MiB")
    """
    __tracebackhide__ = True
    limit = parse_size(at_most, what="at_most")
    found = report(fun, *args, kwargs=kwargs, argnums=argnums, has_aux=has_aux)
    if found.peak_is_estimate:
        raise AssertionError(f"The gradient does not fit its device, so no limit can be confirmed.\n{found}")
    if found.peak_bytes > limit:
        raise AssertionError(
            f"The gradient needs {show_bytes(found.peak_bytes)} per device, which is "
            f"{show_bytes(found.peak_bytes - limit)} over the limit of {show_bytes(limit)}.\n{found}"
        )


def assert_fits(
    step: Function,
    *args: PyTree,
    device: str | jax.Device | None = None,
    memory: Size | None = None,
    kwargs: Mapping[str, PyTree] | None = None,
    **jit_options: Any,
) -> None:
    """Assert that a whole step, with its arguments and results, fits a device that need not be present.

    What `remat.fit` returned is held to its own options. Any other function must fit as it is, under
    `jax.jit(step, **jit_options)`. `memory` defaults as for `fit`. A failure accounts for every byte.

    >>> assert_fits(jax.numpy.negative, jax.ShapeDtypeStruct((1000,), "float32"), memory=8000)
    """
    __tracebackhide__ = True
    if isinstance(step, Fitted) and jit_options:
        raise TypeError(f"The step has its options from remat.fit, so give {', '.join(jit_options)} to that.")
    fitted = step if isinstance(step, Fitted) else fit(step, **jit_options)
    try:
        plan = fitted.retargeted(device=device, memory=memory).plan_for(*args, **(kwargs or {}))
    except BudgetError as error:
        raise AssertionError(str(error)) from None
    if fitted is not step and not plan.is_unchanged:
        raise AssertionError(f"{plan.name} does not fit as it is, but would under remat.fit.\n{plan}")


@contextlib.contextmanager
def assert_compiles(at_most: int) -> Iterator[list[str]]:
    """Assert that the block compiles `at_most` programs, on any thread. It yields their names as they come.

    An eager operation compiles too, the first time that it meets a shape, so make inputs before the block.

    >>> import jax
    >>> double, x = jax.jit(lambda x: 2 * x), np.ones(3)
    >>> with assert_compiles(at_most=1):
    ...     _ = double(x), double(x)
    """
    __tracebackhide__ = True
    if isinstance(at_most, bool) or not isinstance(at_most, int | np.integer) or at_most < 0:
        raise ValueError(f"at_most is a number of compiles, 0 or more; got {at_most!r}.")
    with compilations() as names:
        yield names
    if len(names) > at_most:
        counts = ", ".join(f"{count} of {name}" for name, count in Counter(names).most_common(10))
        raise AssertionError(
            f"The block compiled {len(names)} program(s), but at most {at_most} may: {counts}. A new shape, "
            "dtype, sharding, static value or function object recompiles. "
            "jax.explain_cache_misses(True) says which."
        )
