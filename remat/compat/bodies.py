"""Where each primitive keeps its bodies, and which of its operands and results they take and give."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from jax.extend.core import Jaxpr, JaxprEqn

from remat.compat.jaxprs import inner_jaxprs


@dataclass(frozen=True, eq=False)
class Body:
    """A jaxpr inside an op, and the op's port that each of its inputs and outputs stands for.

    Ports number an op's operands, and then its results. For `carry, ys = scan(f, init, xs)`:

        ports      0 init   1 xs   2 carry   3 ys
        inputs     (0, 1)            outputs    (2, 3)
        carries    {2: 0}            stacked    {1, 3}

    Attributes:
        carries: For each result that is an operand's last value, or has its form, that operand.
        stacked: The ports that have one more axis outside the body, in front.
    """

    jaxpr: Jaxpr
    inputs: Sequence[int]
    outputs: Sequence[int]
    carries: Mapping[int, int] = field(default_factory=dict)
    stacked: Collection[int] = ()


def ports_of(eqn: JaxprEqn) -> tuple[range, range]:
    return range(len(eqn.invars)), range(len(eqn.invars), len(eqn.invars) + len(eqn.outvars))


def body_of(eqn: JaxprEqn) -> Jaxpr:
    """The one jaxpr that a call, checkpoint, scan, shard_map or custom derivative rule evaluates."""
    return next(inner_jaxprs(eqn))


def scan_arity(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries.

    0.12 replaces `num_consts` and `num_carry` with `ft_in`. Goes when 0.12 is the oldest version.
    """
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def of_call(eqn: JaxprEqn) -> list[Body]:
    return [Body(body_of(eqn), *ports_of(eqn))]


def of_cond(eqn: JaxprEqn) -> list[Body]:
    inputs, outputs = ports_of(eqn)
    return [Body(branch, inputs[1:], outputs) for branch in eqn.params["branches"]]


def of_scan(eqn: JaxprEqn) -> list[Body]:
    (inputs, outputs), (consts, carries) = ports_of(eqn), scan_arity(eqn)
    carried = dict(zip(outputs[:carries], inputs[consts:], strict=False))
    return [Body(body_of(eqn), inputs, outputs, carried, {*inputs[consts + carries :], *outputs[carries:]})]


def of_while(eqn: JaxprEqn) -> list[Body]:
    """The test, whose result has the port after the last, and then the step."""
    (inputs, outputs), tests = ports_of(eqn), eqn.params["cond_nconsts"]
    carried = dict(zip(outputs, inputs[tests + eqn.params["body_nconsts"] :], strict=True))
    return [
        Body(eqn.params["cond_jaxpr"], [*inputs[:tests], *carried.values()], [outputs.stop], carried),
        Body(eqn.params["body_jaxpr"], inputs[tests:], outputs, carried),
    ]


def of_linear_solve(eqn: JaxprEqn) -> list[Body]:
    return list(named_solve_bodies(eqn).values())


def named_solve_bodies(eqn: JaxprEqn) -> dict[str, Body]:
    """A solve's "matvec" and "solve", and if it has them, "vecmat" and "transpose_solve"."""
    (inputs, outputs), jaxprs = ports_of(eqn), eqn.params["jaxprs"]
    starts = [0, *itertools.accumulate(eqn.params["const_lengths"])]
    sides = inputs[starts[-1] :]
    solved = dict(zip(outputs, sides, strict=False))  # A solver may return more than the solution.
    return {
        name: Body(jaxpr, [*inputs[start:stop], *sides], outputs[: len(jaxpr.out_avals)], solved)
        for name, jaxpr, (start, stop) in zip(jaxprs._fields, jaxprs, itertools.pairwise(starts), strict=True)
        if jaxpr is not None
    }
