"""Evaluating a group, under a derivative rule that recomputes tile by tile or not at all."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import jax
from jax.custom_derivatives import SymbolicZero

from remat._types import Array, PyTree
from remat.compat.rules import sealed
from remat.compat.traces import zeros_like
from remat.compat.versions import names_in_rules_are_saved, rules_skip_unread_results
from remat.graph.cpu import Workarounds
from remat.graph.derivatives import active_values
from remat.graph.ir import Env, Graph, Op, Value, is_inexact, run
from remat.graph.toolkit import free_values, needed_ops
from remat.planner.tiling.draft import meshes_of
from remat.planner.tiling.groups import Group, Way
from remat.planner.tiling.loop import TileLoop, inner_product, wide_type


def run_group(graph: Graph, group: Group, way: Way, tiles: int, env: Env, cpu: Workarounds) -> None:
    """Evaluate a group in `tiles` trips, and add the values that are read after it to `env`.

    The backward pass keeps the group's inputs and recomputes one tile at a time. A group that ends in the
    loss recomputes nothing, and keeps the gradients of its inputs instead.
    """
    run(way.hoisted, env)
    # Inside `auto_axes`, the loop's own ops need that mesh too.
    mesh, own = jax.sharding.get_abstract_mesh(), meshes_of(graph, group.outputs)
    with jax.sharding.use_abstract_mesh(own.pop() if own and not mesh.empty else mesh):
        _run_loop(graph, group, way, tiles, env, cpu)


def _run_loop(graph: Graph, group: Group, way: Way, tiles: int, env: Env, cpu: Workarounds) -> None:
    ops = [op for op in graph.ops[group.start : group.tail] if op not in way.hoisted]
    loop, tail = TileLoop(graph, ops, way, tiles, cpu), graph.ops[group.tail : group.stop]
    made = {*loop.results, *(value for op in tail for value in op.outputs)}
    free = {value: env[value] for value in (*loop.inputs, *free_values(tail)) if value not in made}
    arrays = {value: x for value, x in free.items() if isinstance(x, jax.Array)}
    literals = {value: x for value, x in free.items() if value not in arrays}
    outputs = [value for value in group.outputs if value in made]
    others = [value for value in outputs if value != group.loss and is_inexact(graph.avals[value])]
    # Where unread results would be pulled back too, each of the others gets a rule of its own.
    apart = [] if rules_skip_unread_results() and names_in_rules_are_saved() else others[group.loss is None :]
    whole = _GroupCall(loop, tail, group.loss, outputs, others, literals)
    call = whole.only(group.loss, [value for value in others if value not in apart]) if apart else whole
    floats = [value for value in loop.results if is_inexact(graph.avals[value])]
    if group.loss is None and not names_in_rules_are_saved() and len(floats) <= 1:
        # A checkpoint would keep whatever the rule reads, so it gets the bare loop. With several results
        # that is unsafe: an unread one would be pulled back too, and its 0 * inf would spoil the gradient.
        env.update(loop.values(loop.widened(free)))
        return
    # The jit holds the loop's constants. If a custom_jvp has any, grad(checkify(f)) mixes up f's errors.
    function = jax.custom_jvp(jax.jit(call.values))
    function.defjvp(call.jvp, symbolic_zeros=True)
    env.update(function(arrays))
    for value in apart:
        env[value] = whole.only(None, [value]).attached(arrays, env[value])


@dataclass(frozen=True, eq=False)
class _GroupCall:
    """A loop and the tail after it, as a function from the arrays that they read to `outputs`.

    Of those, the `loss` and the `others` get tangents.
    """

    loop: TileLoop
    tail: Sequence[Op]
    loss: Value | None
    outputs: Sequence[Value]
    others: Sequence[Value]
    literals: Env

    def values(self, arrays: Env) -> Env:
        return self._finish(arrays | self.loop.values(self._loop_inputs(arrays)))

    def jvp(self, primals: tuple[Env], tangents: tuple[PyTree]) -> tuple[Env, PyTree]:
        (arrays,), inputs = primals, self._loop_inputs(primals[0])
        perturbed = {value: dot for value, dot in tangents[0].items() if type(dot) is not SymbolicZero}

        # Outputs other than the loss get their tangents from a loop that is dead unless someone reads them.
        active = self._active(perturbed, self.others)
        dots = {value: dot for value, dot in perturbed.items() if value in active}
        if moved := [value for value in self.loop.results if value in active]:
            dots |= self.loop.tangents(inputs, {v: dots[v] for v in inputs if v in dots}, moved)

        out_dots = {}
        if self.loss is not None and self.loss in self._active(perturbed, [self.loss]):
            results, out_dots[self.loss] = self._with_slope(self.loss, arrays, perturbed)
        else:
            results = sealed(self.loop.values, inputs)
        outs, tail_dots = self._push(arrays | results, dots)
        out_dots |= {value: tail_dots[value] for value in self.others if value in active}
        still = {value: SymbolicZero(jax.typeof(out).to_tangent_aval()) for value, out in outs.items()}
        return outs, still | out_dots

    def only(self, loss: Value | None, others: Sequence[Value]) -> _GroupCall:
        """The same values, of which only these have derivatives, of any order."""
        wanted = [*others] if loss is None else [loss, *others]
        still = set(self.loop.results).difference(wanted, free_values(needed_ops(self.tail, wanted)))
        return replace(self, loop=replace(self.loop, still=still), loss=loss, others=others)

    def attached(self, arrays: Env, known: Array) -> Array:
        """The one of the `others`, whose value is `known`, with its derivative."""

        def rule(primals: tuple[Env, Array], tangents: PyTree) -> tuple[Array, Array]:
            return attach(*primals), self.jvp(primals[:1], tangents[:1])[1][self.others[0]]

        attach: jax.custom_jvp[Array] = jax.custom_jvp(lambda arrays, known: known)
        attach.defjvp(rule, symbolic_zeros=True)
        return attach(arrays, known)

    def _with_slope(self, loss: Value, arrays: Env, perturbed: Env) -> tuple[Env, Array]:
        """The loop's results and the loss's tangent, as an inner product with a gradient made in the loop."""
        avals, active = self.loop.graph.avals, self._active(perturbed, [loss])
        dots = {value: dot for value, dot in perturbed.items() if value in active}
        # The tail is affine in the loop's results, so their cotangents are known before the loop runs.
        blank = {value: zeros_like(avals[value]) for value in self.loop.results}
        cotangents = jax.grad(lambda moved: self._finish(arrays | blank | moved)[loss])(
            {value: zeros for value, zeros in blank.items() if value in active}
        )
        inputs = self._loop_inputs(arrays)
        moving = [value for value in inputs if value in dots]
        results, grads = sealed(functools.partial(self.loop.with_gradient, moving), inputs, cotangents)
        slope = self._push(arrays | results, dots)[1][loss].astype(wide_type(avals[loss].dtype))
        slope += sum(inner_product(grad, dots[value]).astype(slope.dtype) for value, grad in grads.items())
        return results, slope.astype(avals[loss].dtype)

    def _push(self, known: Env, dots: Env) -> tuple[Env, Env]:
        """The outputs, and their tangents by way of the tail alone."""
        moving = {value: known[value] for value in dots}
        outs, out_dots = jax.jvp(lambda moving: self._finish(known | moving), (moving,), (dots,))
        return outs, out_dots

    def _finish(self, known: Env) -> Env:
        run(self.tail, env := self.literals | known)
        return {value: env[value] for value in self.outputs}

    def _loop_inputs(self, arrays: Env) -> Env:
        known = self.literals | arrays
        return {value: known[value] for value in self.loop.inputs}

    def _active(self, sources: Collection[Value], targets: Collection[Value]) -> frozenset[Value]:
        return active_values(replace(self.loop.graph, ops=(*self.loop.ops, *self.tail)), sources, targets)
