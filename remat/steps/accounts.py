"""What a whole step's bytes are spent on, and what would save some."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import jax

from remat._errors import BudgetError
from remat._units import show_bytes
from remat.display.tables import Column, Displayed, Table, shortened, to_text
from remat.planner.emit.explain import decision_table
from remat.planner.explaining import explained
from remat.steps.shardings import as_asked
from remat.steps.whole import Limits, Remedies, WholeStep
from remat.targets.buffers import HeldArray, Role, compiled_arrays, estimated_arrays
from remat.targets.measuring import device_bytes

Purpose: TypeAlias = Literal[
    "parameters", "optimizer state", "other arguments", "results", "gradients", "activations", "overhead"
]

_ROWS_PER_PURPOSE = 8
_NEGLIGIBLE = 0.005  # of the total
_OVERHEAD = (Role.GATHERED, Role.EXCHANGED, Role.COPY, Role.WORKSPACE)


class Expense(NamedTuple):
    """Bytes on each device. `where` is an argument's name or a source line."""

    purpose: Purpose
    size_bytes: int
    where: str = ""
    arrays: str = ""
    code: str = ""


@dataclass(frozen=True, repr=False)
class StepPlan(Displayed):
    """How one function, at one set of shapes, fits a device. Made by `fit(...).plan_for`, and printable.

    Attributes:
        total_bytes: Arguments, results that reuse none of them, and temporaries, per device, as compiled.
        memory_bytes: The limit that it was made for.
        temp_bytes: The temporaries alone.
        host_bytes: What it holds in the host's memory, for each device.
        expenses: What `total_bytes` is spent on. Their `size_bytes` add up to it.
        on_host: The paths of the arguments that live on the host.
        is_unchanged: Whether the function fits as it is.
    """

    name: str
    total_bytes: int
    memory_bytes: int
    temp_bytes: int
    host_bytes: int
    expenses: tuple[Expense, ...]
    on_host: tuple[str, ...]
    is_unchanged: bool
    notes: tuple[str, ...]
    decisions: tuple[Table, ...]

    @classmethod
    def of(cls, step: WholeStep, remedies: Remedies, limits: Limits) -> StepPlan:
        held = step.holdings(remedies)
        return cls(
            name=step.name,
            total_bytes=held.total_bytes,
            memory_bytes=limits.memory_bytes,
            temp_bytes=held.temp_bytes,
            host_bytes=held.host_bytes,
            expenses=tuple(_expenses(step, remedies)),
            on_host=tuple(step.argument_paths[n] for n in remedies.on_host),
            is_unchanged=remedies == Remedies(),
            notes=tuple(_notes(step, remedies)),
            decisions=tuple(_decisions(step, remedies)),
        )

    @property
    def bytes_by_purpose(self) -> dict[Purpose, int]:
        """`total_bytes` as parameters, optimizer state, gradients, activations and the rest."""
        return _by_purpose(self.expenses)

    def tables(self) -> list[Table]:
        title = (
            f"{self.name} needs {show_bytes(self.total_bytes)} of {show_bytes(self.memory_bytes)} per device"
        )
        return [_table(title, self.expenses, self.notes), *self.decisions]


def refusal(step: WholeStep, least: Remedies, limits: Limits) -> BudgetError:
    """The error for limits that not even the remedies `least` meet."""
    held, expenses = step.holdings(least), tuple(_expenses(step, least))
    needs = show_bytes(held.total_bytes, estimated=bool(held.refusal))
    problem = (
        f"{step.name} does not fit in {show_bytes(limits.memory_bytes)} per device: at the least it needs "
    )
    problem += f"{needs} ({held.total_bytes} bytes). {held.refusal}"
    if limits.host_memory_bytes is not None and held.host_bytes > limits.host_memory_bytes:
        problem = (
            f"{step.name} is given {show_bytes(held.host_bytes)} of state on the host, but host_memory is "
            f"{show_bytes(limits.host_memory_bytes)}. Raise that, or keep some on the device."
        )
        return BudgetError(problem, held.total_bytes, minimum_is_estimate=True)
    advice = [f"- {line}" for line in _advice(step, least, limits, _by_purpose(expenses))]
    table = _table("", expenses, ["What would help:", *advice])
    return BudgetError(f"{problem.strip()}\n{to_text(table)}", held.total_bytes, bool(held.refusal))


def _advice(step: WholeStep, least: Remedies, limits: Limits, spent: dict[Purpose, int]) -> Iterator[str]:
    held = step.holdings(least)

    def described(arguments: list[int]) -> tuple[str, str]:
        names = dict.fromkeys(_argument_name(step.argument_paths[n]) for n in arguments)
        return " and ".join(names), show_bytes(sum(device_bytes(step.structs[n]) for n in arguments))

    if renewed := [n for n in step.successors if not step.donated[n] and n not in least.on_host]:
        names, size = described(renewed)
        yield f"Donating {names} (donate_argnums) would save up to {size}, since results could reuse them."
    if (movable := [n for n in step.movable if n not in least.on_host]) and step.read_early:
        names, size = described(movable)
        way = "More host_memory" if limits.offload and step.has_host else "On a GPU or TPU, offload=True"
        yield f"{way} would keep {names} on the host, and save up to {size}."
    activations = spent.get("activations", 0)
    if step.read_early and not step.losses and activations:
        yield (
            "Marking the loss, as in jax.grad(remat.auto(loss)), lets activations be recomputed, and would "
            f"save up to {show_bytes(activations)}."
        )
    over = held.total_bytes - limits.memory_bytes
    if 0 < over < (scaling := activations + spent.get("other arguments", 0)):
        share = max(over / scaling, 0.01)
        yield f"A batch or a length about {share:.0%} smaller may fit. .largest(make_args) finds the size."
    elif over > 0:
        yield f"A smaller batch would save at most {show_bytes(scaling)}. So shard over more devices."
    if not held.refusal:
        yield f"It fits in memory={held.total_bytes}, which is {show_bytes(max(over, 0))} more."


def _expenses(step: WholeStep, remedies: Remedies) -> Iterator[Expense]:
    held, compiled = step.holdings(remedies), step.compiled(remedies)
    arguments = Counter[tuple[Purpose, str]]()
    for n, size in enumerate(_argument_sizes(step, compiled)):
        if n not in remedies.on_host:
            arguments[_purpose_of_argument(step, n), _argument_name(step.argument_paths[n])] += size
    if padding := held.argument_bytes - arguments.total():
        arguments["overhead", "constants and padding"] = padding
    yield from (Expense(purpose, size, name) for (purpose, name), size in arguments.most_common() if size)
    if held.result_bytes:
        yield Expense("results", held.result_bytes)

    traced = step.built(remedies).traced
    arrays = compiled_arrays(compiled) or estimated_arrays(traced, step.structs)
    weights = {_sizes(x) for n, x in enumerate(step.structs) if _purpose_of_argument(step, n) == "parameters"}
    lines: dict[tuple[Purpose, str], list[HeldArray]] = {}
    for array in (each for each in arrays if each.is_counted):
        is_gradient = array.role not in (Role.KEPT, Role.RECOMPUTED) and tuple(sorted(array.shape)) in weights
        own: Purpose = (
            "overhead" if array.role in _OVERHEAD else "gradients" if is_gradient else "activations"
        )
        lines.setdefault((own, str(array.source)), []).append(array)
    left = held.temp_bytes
    for (purpose, line), same in sorted(lines.items(), key=lambda each: -sum(a.size_bytes for a in each[1])):
        # The compiler lets some temporaries borrow the memory of results, which is counted already.
        if size := min(left, sum(array.size_bytes for array in same)):
            left -= size
            largest = max(same, key=lambda array: array.size_bytes)
            kinds = largest.type + f" and {len(same) - 1} more" * (len(same) > 1)
            yield Expense(purpose, size, line, kinds, largest.source.code)
    if left:
        yield Expense("overhead", left, "gaps between arrays")


def _argument_sizes(step: WholeStep, compiled: jax.stages.Compiled | None) -> list[int]:
    """The compiler places the arguments that have no sharding, and drops those that are never read."""
    shardings = None
    if compiled is not None:
        with contextlib.suppress(ValueError):  # JAX cannot list them if the function closes over a `Ref`.
            shardings = cast(Any, compiled.in_tree).flatten_up_to(compiled.input_shardings)
    if shardings is None:
        return list(map(device_bytes, step.structs))
    placed = zip(step.structs, shardings, strict=True)
    return [0 if sharding is None else device_bytes(as_asked(x, sharding)) for x, sharding in placed]


def _purpose_of_argument(step: WholeStep, n: int) -> Purpose:
    if n not in step.successors or not step.read_early:
        return "other arguments"
    return "parameters" if n in step.read_early else "optimizer state"


def _sizes(struct: jax.ShapeDtypeStruct) -> tuple[int, ...]:
    """A shard's shape, in whatever order the compiler lays it out."""
    return tuple(
        sorted(struct.shape if struct.sharding is None else struct.sharding.shard_shape(struct.shape))
    )


def _argument_name(path: str) -> str:
    return re.split(r"[.\[]", path)[0]


def _by_purpose(expenses: tuple[Expense, ...]) -> dict[Purpose, int]:
    sizes = Counter[Purpose]()
    for expense in expenses:
        sizes[expense.purpose] += expense.size_bytes
    return dict(sizes.most_common())


def _table(title: str, expenses: tuple[Expense, ...], notes: tuple[str, ...] | list[str]) -> Table:
    total, rows = max(1, sum(each.size_bytes for each in expenses)), []
    for purpose in _by_purpose(expenses):
        same = [each for each in expenses if each.purpose == purpose]
        count = sum(each.size_bytes >= _NEGLIGIBLE * total for each in same[:_ROWS_PER_PURPOSE])
        if len(rest := same[count:]) > 1:
            same[count:] = [Expense(purpose, sum(each.size_bytes for each in rest), f"{len(rest)} more")]
        for _, size, where, arrays, code in same:
            rows.append([show_bytes(size), f"{size / total:.0%}", purpose, where, arrays, shortened(code)])
    columns: list[str | Column] = [
        Column("Bytes", "right"),
        Column("Share", "right"),
        "For",
        "Where",
        "Arrays",
    ]
    return Table(title, [*columns, Column("Code", is_code=True)], rows, notes).without_empty_columns()


def _notes(step: WholeStep, remedies: Remedies) -> Iterator[str]:
    yield f"The total was measured by compiling for {step.target.kind}."
    if remedies == Remedies():
        yield "The function fits as it is, so nothing is changed."
    if remedies.on_host:
        names = " and ".join(dict.fromkeys(_argument_name(step.argument_paths[n]) for n in remedies.on_host))
        size = show_bytes(sum(device_bytes(step.structs[n]) for n in remedies.on_host))
        yield f"{size} of {names} stays on the host, and passes through the device in slices."
    if host_bytes := step.holdings(remedies).host_bytes:
        yield f"The host holds {show_bytes(host_bytes)} in all, as compiled."
    if limit := remedies.largest_value_bytes:
        yield f"Values over {show_bytes(limit)} are made tile by tile, wherever that is provable."


def _decisions(step: WholeStep, remedies: Remedies) -> Iterator[Table]:
    for key, layout in remedies.layouts:
        loss = step.losses[key]
        bare = replace(loss.record(layout), peak_bytes=step.holdings(remedies).temp_bytes)
        record = explained(bare, loss.step)
        yield decision_table(f"Plan for {loss.step.program.name}, in estimates", record.rows, record.notes)
