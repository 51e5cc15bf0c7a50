"""A user's loop, whose function, carry and inputs may be models, as a `LoopBody` and its arrays.

A step is traced once with all its state as inputs, and what it returns unchanged becomes a constant. For a
model with a `BatchNorm` that the function closes over:

    consts   the weights             init   the user's carry, and the running mean and variance
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
from jax.extend.core import mapped_aval

from remat._types import Array, Aval, Function, PyTree
from remat.compat.flax_state import linen_draws
from remat.graph.ir import Env, Graph, Value, run
from remat.graph.toolkit import makers, reached
from remat.loops.body import Arrays, LoopBody, trace
from remat.loops.carries import Output, as_arrays, matched
from remat.trees import linen, nnx
from remat.trees.callables import as_tree
from remat.trees.calls import tracing_models
from remat.trees.containers import same_structure
from remat.trees.partition import partition, unwrapped


@dataclass(frozen=True)
class _StepTrace:
    """What one trace of the user's function showed. Its graph returns the arrays of `after`."""

    graph: Graph
    closed: Env
    after: PyTree  # (state, x, y, Linen variables it created), with graph values in place of arrays
    created: list[linen.Path]
    mutated: list[int]  # NNX entries changed in place
    same_objects: list[bool]  # for each NNX object, whether the step left that very object in its place


class LiftedLoop:
    """`fun(carry, x) -> (carry, y)` over `xs`, split into `body`, `consts`, `init` and `xs`.

    The state is everything a step may change: the arrays of `fun`, the user's carry, and mutable Linen
    variables. Only what a step really changes is carried. What it changes in `x` is stacked, like `y`.
    """

    def __init__(self, fun: Function, init: PyTree, xs: PyTree, length: int) -> None:
        (own, init, xs), self._objects = nnx.take_apart((as_tree(fun), as_arrays(init), as_arrays(xs)))
        self._variables = linen.Variables.of(map(unwrapped, jax.tree.leaves((own, init))))
        self.xs, self._xs_static = partition(xs)
        self._state = own, init, list(self._variables.before.values())
        x_avals: list[PyTree] = [mapped_aval(length, 0, jax.typeof(x)) for x in self.xs]
        for attempts_left in (2, 1, 0):  # trace again if the state must change type to match the step's
            self._step = self._traced(x_avals)
            state = matched(self._state, self._step.after[0], may_promote=attempts_left > 0)
            if state is None:
                break
            self._state = state
        self._split()

    def _traced(self, x_avals: Sequence[Aval]) -> _StepTrace:
        arrays, static = partition(self._state)
        seen: list[PyTree] = []

        def pure(*inputs: Array) -> Arrays:
            own, carry, held = static.fill(inputs[: len(arrays)])
            operands = own, carry, self._xs_static.fill(inputs[len(arrays) :])
            (fun, carry, x), before = nnx.put_together(operands, self._objects)
            self._variables.write(list(zip(self._variables.before, held, strict=True)))
            draws = linen_draws(self._variables.roots)
            with tracing_models(self._variables) as written:
                carry, y = _pair(fun(carry, x))
            if linen_draws(self._variables.roots) != draws:
                raise ValueError(
                    "The loop's body draws from a Linen random stream, which would give every step the same "
                    "numbers. Put keys in `xs` or the carry, and pass them on: nn.Dropout(...)(x, rng=key)."
                )
            held = [written.pop(path, value) for path, value in self._variables.before.items()]
            (own, carry, x), after = nnx.take_apart((fun, as_arrays(carry), x))
            outputs, after_static = partition(((own, carry, held), x, as_arrays(y), list(written.values())))
            same = [a is b for a, b in zip(before.roots, after.roots, strict=False)]
            seen.extend([after_static, list(written), [index for index, _ in before.changes()], same])
            return outputs

        graph, closed = trace(pure, [*map(jax.typeof, arrays), *x_avals])
        after = seen[0].fill(Output(value, graph.avals[value]) for value in graph.outputs)
        return _StepTrace(graph, closed, after, *seen[1:])

    def _split(self) -> None:
        step, arrays = self._step, partition(self._state)[0]
        state_out, x_out, y_out, _ = map(_values, step.after)
        state_in, x_in = step.graph.inputs[: len(arrays)], step.graph.inputs[len(arrays) :]
        if len(x_out) != len(x_in) or not same_structure(step.after[1], self._xs_static.fill(self.xs)):
            x_out = x_in  # the step rearranged its own copy of a container
        self._moving = [i for i, value in enumerate(state_in) if state_out[i] != value]
        self._rewritten = [i for i, value in enumerate(x_in) if x_out[i] != value]
        fixed = {v: array for v, array, out in zip(state_in, arrays, state_out, strict=True) if v == out}
        self._fixed = step.closed | fixed
        self.consts = list(self._fixed.values())
        self.init = [arrays[i] for i in self._moving]
        outputs = (*(state_out[i] for i in self._moving), *(x_out[i] for i in self._rewritten), *y_out)
        carry = [state_in[i] for i in self._moving]
        self.body = LoopBody.of(replace(step.graph, outputs=outputs), self._fixed, carry, x_in)

    def finish(self, carry: Arrays, ys: Arrays) -> tuple[PyTree, PyTree]:
        """Write new module state to the caller's modules, and return the user's carry and ys."""
        (arrays, static), step = partition(self._state), self._step
        own, final, held = static.fill(_replaced(arrays, self._moving, carry))
        xs = self._xs_static.fill(_replaced(self.xs, self._rewritten, ys))
        self._variables.write([*zip(self._variables.before, held, strict=True), *self._created()])
        (_, final, _), rebuilt = nnx.put_together((own, final, xs), self._objects)
        self._objects.write([(index, _content(rebuilt.entries[index])) for index in step.mutated])
        roots = zip(rebuilt.roots, self._objects.roots, step.same_objects, strict=True)
        originals = {id(new): old for new, old, same in roots if same}
        final = jax.tree.map(lambda leaf: originals.get(id(leaf), leaf), final, is_leaf=nnx.is_object)
        return final, _filled(step.after[2], ys[len(self._rewritten) :])

    def _created(self) -> linen.Changes:
        """New Linen variables, such as parameters during `init`, evaluated outside the loop."""
        step, changes = self._step, []
        for path, variable in zip(step.created, step.after[3], strict=True):
            wanted = _values(variable)
            ops = makers([op for op in step.graph.ops if not op.has_side_effects], wanted)
            env = {**step.graph.constants, **self._fixed}
            if not reached(ops, env, alone=True).issuperset(wanted):
                raise ValueError(
                    f"The loop's body creates the Linen variable {'/'.join(path[1:])} from values that "
                    "change at each step, so it cannot be carried. Return it as part of `y`, or create "
                    "the variable before the loop."
                )
            run(ops, env)
            changes.append((path, _filled(variable, [env[value] for value in wanted])))
        return changes


def _pair(result: PyTree) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"scan's function must return a pair (carry, y), but it returned {result!r:.200}.")
    return result[0], result[1]


def _values(tree: PyTree) -> tuple[Value, ...]:
    return tuple(leaf.value for leaf in jax.tree.leaves(tree) if isinstance(leaf, Output))


def _filled(tree: PyTree, arrays: Arrays) -> PyTree:
    remaining = iter(arrays)
    return jax.tree.map(lambda leaf: next(remaining) if isinstance(leaf, Output) else leaf, tree)


def _replaced(arrays: Arrays, positions: Sequence[int], new: Arrays) -> Arrays:
    changes = dict(zip(positions, new, strict=False))
    return [changes.get(position, array) for position, array in enumerate(arrays)]


def _content(entry: PyTree) -> PyTree:
    return entry.get_raw_value() if nnx.is_object(entry) else entry
