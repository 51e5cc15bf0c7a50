"""`report`: where a step's memory goes, by source line."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import jax

from remat._types import Function, PyTree
from remat._units import show_bytes, show_flops
from remat.display.progress import progress
from remat.display.tables import Column, Displayed, Table, shortened
from remat.graph.sources import Source, modules_in, scope_of, source_in, stack_of
from remat.planner.emit.explain import guesses, sharding_notes
from remat.planner.trace.program import Argnums, Program
from remat.planner.verify.measuring import GradientStep
from remat.reports.advice import advice
from remat.reports.residuals import Residual, residuals
from remat.targets.target import CompilerOption, parse_compiler_options

_ROWS_SHOWN = 20
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Row:
    """The values that one source line keeps for the backward pass, over all the layers that run it.

    Attributes:
        size_bytes: Their total size per device.
        count: How many there are.
        shapes: Their types, such as `float32[8,64]`, with the most bytes first.
        scope: The `jax.named_scope` path, with `*` for a number that varies between layers.
        module: The classes whose `__call__` led to the line, outermost first.
    """

    size_bytes: int
    count: int
    shapes: tuple[str, ...]
    file: str
    line: int
    code: str
    scope: str
    module: str


@dataclass(frozen=True, repr=False)
class Report(Displayed):
    """Where the memory of one gradient step goes. Made by `remat.report`, and printable.

    Attributes:
        peak_bytes: The compiled temp memory of `jit(value_and_grad(fun))`, per device.
        peak_is_estimate: Whether the step does not fit the device, so that its peak could only be estimated.
        saved_bytes: What the forward pass keeps for the backward pass, apart from the arguments. This is an
            estimate: the compiler fuses some of it away, so it can exceed the peak.
        flops: The FLOPs of the forward and backward passes per device, with loops counted per trip.
        rows: `saved_bytes` by source line, the largest first.
        notes: Checkpoints that save nothing or are overridden, costs that are guesses, and collectives.
    """

    name: str
    peak_bytes: int
    saved_bytes: int
    flops: int
    rows: tuple[Row, ...]
    notes: tuple[str, ...]
    peak_is_estimate: bool = False

    def tables(self) -> list[Table]:
        how = "estimated" if self.peak_is_estimate else "compiled"
        title = (
            f"{self.name}: {how} peak {show_bytes(self.peak_bytes)}, {show_flops(self.flops)}, "
            f"an estimated {show_bytes(self.saved_bytes)} kept for the backward pass"
        )
        shown, rest = self.rows[:_ROWS_SHOWN], self.rows[_ROWS_SHOWN:]
        columns: list[str | Column] = [Column(heading, "right") for heading in ("Kept", "Share", "Values")]
        columns += ["Line", "Shapes", "Module", "Scope", Column("Code", is_code=True)]
        rows = [
            [
                *(show_bytes(row.size_bytes), f"{row.size_bytes / self.saved_bytes:.0%}", str(row.count)),
                str(Source(row.file, row.line)),
                row.shapes[0] + (f" +{len(row.shapes) - 1}" if row.shapes[1:] else ""),
                *(row.module, row.scope, shortened(row.code)),
            ]
            for row in shown
        ]
        rest_bytes = show_bytes(sum(row.size_bytes for row in rest))
        more = [f"{len(rest)} more rows keep {rest_bytes}."] if rest else []
        return [Table(title, columns, rows, [*more, *self.notes]).without_empty_columns()]


def report(
    fun: Function,
    *args: PyTree,
    argnums: Argnums = 0,
    has_aux: bool = False,
    kwargs: Mapping[str, PyTree] | None = None,
    device: str | jax.Device | None = None,
    compiler_options: Mapping[str, CompilerOption] | None = None,
) -> Report:
    """Where the memory of the gradient of `fun(*args, **kwargs)` goes.

    It compiles the gradient once, or twice if `fun` has checkpoints, and never runs it. The arguments may be
    `ShapeDtypeStruct`s. `argnums` and `has_aux` are as for `jax.grad`, and the other options as for `plan`.

    >>> import jax.numpy as jnp
    >>> found = report(lambda w, x: jnp.exp(x @ w).sum(), jnp.ones((8, 64)), jnp.ones((128, 8)))
    >>> found.saved_bytes, found.rows[0].shapes
    (32768, ('float32[128,64]',))
    """
    program = Program(fun, args, kwargs, device=device)
    step = GradientStep.checked(program, argnums, has_aux, parse_compiler_options(compiler_options))
    with progress(f"Measuring {program.name}"):
        peak = step.measure(program.unplanned)
        rows = _rows(residuals(step))
        saved = sum(row.size_bytes for row in rows)
        notes = (*advice(step, peak, saved), *guesses(program.normal_form[0]))
        notes += sharding_notes(len(step.target.devices), None if peak.refusal else peak.collectives)
        if peak.refusal:
            notes = (f"The step does not fit the device, so it was not measured. {peak.refusal}", *notes)
        flops = step.flops(program.unplanned)
        return Report(program.name, peak.temp_bytes, saved, flops, rows, notes, bool(peak.refusal))


def _rows(kept: Iterable[Residual]) -> tuple[Row, ...]:
    groups: dict[tuple[Source, str, str], list[Residual]] = {}
    for each in (residual for residual in kept if residual.size_bytes):
        stack = stack_of(each.eqns)
        key = source_in(stack), _NUMBER.sub("*", scope_of(each.eqns)), modules_in(stack)
        groups.setdefault(key, []).append(each)
    rows = (_row(source, module, group) for (source, _, module), group in groups.items())
    return tuple(sorted(rows, key=lambda row: -row.size_bytes))


def _row(source: Source, module: str, group: Sequence[Residual]) -> Row:
    sizes: Counter[str] = Counter()
    for residual in group:
        sizes[residual.type] += residual.size_bytes
    shapes = tuple(shape for shape, _ in sizes.most_common())
    scope = _common_scope([scope_of(residual.eqns) for residual in group])
    return Row(sizes.total(), len(group), shapes, source.file, source.line, source.code, scope, module)


def _common_scope(scopes: Sequence[str]) -> str:
    """Scopes that differ only in their numbers, as one.

    >>> _common_scope(["layer_0/fc1", "layer_1/fc1"])
    'layer_*/fc1'
    """
    numbers = iter(zip(*map(_NUMBER.findall, scopes), strict=False))
    return _NUMBER.sub(lambda match: match[0] if len(set(next(numbers, ()))) == 1 else "*", scopes[0])
