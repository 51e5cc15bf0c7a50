"""A jaxpr flattened into numbered values and ops, and its re-evaluation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from remat.compat.jaxprs import op_name, op_params, open_jaxpr
from remat.compat.rules import with_fresh_forward_rule
from remat.graph.editing import with_edited_bodies
from remat.graph.sources import Source, origin, scope_of, source_of

Value: TypeAlias = int
Env: TypeAlias = dict[Value, Any]

# The identity on its first operand, which `respelling` puts after a matmul.
PRODUCT_MARK = "remat_product"

_NOT_SIDE_EFFECTS = frozenset({"NamedAxisEffect", "InternalMutableArrayEffect"})


@dataclass(frozen=True, eq=False)
class Op:
    """One equation, with the inlined calls that led to it, outermost first."""

    eqn: JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    callers: tuple[JaxprEqn, ...] = ()

    @property
    def name(self) -> str:
        return op_name(self.eqn)

    @property
    def params(self) -> dict[str, Any]:
        return op_params(self.eqn)

    @property
    def source(self) -> Source:
        return source_of((*self.callers, self.eqn))

    @property
    def scope(self) -> str:
        return scope_of((*self.callers, self.eqn))

    @functools.cached_property
    def has_side_effects(self) -> bool:
        return not effect_names(self.eqn) <= _NOT_SIDE_EFFECTS

    def located(self) -> AbstractContextManager[Any]:
        """A context in which new equations get this op's source line and name scope."""
        eqns = (*self.callers, self.eqn)
        scope = source_info_util.current_name_stack()
        for eqn in eqns:
            scope += eqn.source_info.name_stack
        return source_info_util.user_context(origin(eqns).source_info.traceback, name_stack=scope)

    @contextmanager
    def context(self) -> Iterator[None]:
        """`located`, and the settings that the op was traced under."""
        with self.located(), self.eqn.ctx.manager:
            yield

    def bind(self, *operands: Any, **changed_params: Any) -> list[Any]:
        """Apply the op again, in its original context."""
        eqn = with_fresh_forward_rule(with_edited_bodies(self.eqn, with_fresh_forward_rule))
        with self.context():
            return bind(eqn, *operands, **changed_params)


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in execution order. A value is an index into `avals`; `constants` holds literals and consts."""

    avals: Sequence[Any]
    constants: Mapping[Value, Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    ops: tuple[Op, ...]

    def size_bytes(self, value: Value) -> int:
        return aval_bytes(self.avals[value])

    def environment(self, args: Sequence[Any]) -> Env:
        return {**self.constants, **dict(zip(self.inputs, args, strict=True))}

    def __call__(self, *args: Any) -> list[Any]:
        return self.evaluate(self.environment(args))

    def evaluate(self, env: Env) -> list[Any]:
        run(self.ops, env)
        return [env[value] for value in self.outputs]


def bind(eqn: JaxprEqn, /, *operands: Any, **changed_params: Any) -> list[Any]:
    primitive = eqn.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params | changed_params))
    return list(results) if primitive.multiple_results else [results]


def is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether the equation only calls a jaxpr or marks a value, so that inlining it changes no result."""
    if eqn.primitive.name in ("closed_call", "core_call", "eval_jaxpr", PRODUCT_MARK):
        return True
    if op_name(eqn) == "custom_jvp_call":
        return bool(open_jaxpr(body_of(eqn))[0].debug_info.func_name == remat_plan_mark.__name__)
    if eqn.primitive.name != "jit":
        return False
    placed = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in placed)


def remat_plan_mark(x: Any, *_: Any) -> Any:
    """The function of a `custom_jvp` whose rule guards a budget and changes no value. Graphs drop it."""
    return x


def is_call_or_checkpoint(eqn: JaxprEqn) -> bool:
    return is_plain_call(eqn) or op_name(eqn) == "checkpoint"


def body_of(eqn: JaxprEqn) -> Any:
    """The one jaxpr that a call, checkpoint, scan, shard_map or custom derivative rule evaluates."""
    params = op_params(eqn)
    if "traced" in params:
        return params["traced"].jaxpr
    return params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]


def flatten(jaxpr: Any, opens: Callable[[JaxprEqn], bool] = is_plain_call) -> Graph:
    """The graph of a closed or open jaxpr, with the body of each equation that `opens` accepts inlined."""
    avals: list[Any] = []
    constants: Env = {}
    ops: list[Op] = []

    def fresh(aval: Any) -> Value:
        avals.append(aval)
        return len(avals) - 1

    def constant(aval: Any, content: Any) -> Value:
        constants[value := fresh(aval)] = content
        return value

    def inline(closed: Any, args: Sequence[Value], callers: tuple[JaxprEqn, ...]) -> tuple[Value, ...]:
        body, constvars, consts = open_jaxpr(closed)
        known = {var: constant(var.aval, const) for var, const in zip(constvars, consts, strict=True)}
        known.update(zip(body.invars, args, strict=True))

        def read(atoms: Iterable[Any]) -> tuple[Value, ...]:
            return tuple(constant(a.aval, a.val) if isinstance(a, Literal) else known[a] for a in atoms)

        for eqn in body.eqns:
            if eqn.primitive.name == PRODUCT_MARK and opens(eqn):
                results = read(eqn.invars[:1])
            elif opens(eqn):
                results = inline(body_of(eqn), read(eqn.invars), (*callers, eqn))
            else:
                operands = read(eqn.invars)
                results = tuple(fresh(var.aval) for var in eqn.outvars)
                ops.append(Op(eqn, operands, results, callers))
            known.update(zip(eqn.outvars, results, strict=True))
        return read(body.outvars)

    inputs = tuple(fresh(var.aval) for var in open_jaxpr(jaxpr)[0].invars)
    outputs = inline(jaxpr, inputs, ())
    return Graph(tuple(avals), constants, inputs, outputs, tuple(ops))


def run(ops: Iterable[Op], env: Env) -> None:
    """Evaluate `ops` in order, adding their results to `env`."""
    for op in ops:
        env.update(zip(op.outputs, op.bind(*(env[value] for value in op.inputs)), strict=True))


def needed_ops(ops: Sequence[Op], wanted: Iterable[Value]) -> tuple[Op, ...]:
    """The ops that `wanted` or a side effect depends on."""
    live = set(wanted)
    kept = []
    for op in reversed(ops):
        if op.has_side_effects or not live.isdisjoint(op.outputs):
            kept.append(op)
            live.update(op.inputs)
    return tuple(reversed(kept))


def free_values(ops: Iterable[Op]) -> tuple[Value, ...]:
    """What `ops` read but do not make, in order of first use."""
    made: set[Value] = set()
    free: dict[Value, None] = {}
    for op in ops:
        free.update((value, None) for value in op.inputs if value not in made)
        made.update(op.outputs)
    return tuple(free)


def inner_jaxprs(eqn: JaxprEqn) -> Iterator[Any]:
    """Every jaxpr among an equation's parameters."""
    for key, param in op_params(eqn).items():
        if key == "traced":
            yield param.jaxpr
        else:
            yield from (p for p in (param if isinstance(param, tuple) else (param,)) if hasattr(p, "eqns"))


def all_eqns(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation of a jaxpr, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        yield from inner_eqns(eqn)


def inner_eqns(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """Every equation within an equation's bodies, at any depth."""
    for body in inner_jaxprs(eqn):
        yield from all_eqns(body)


def effect_names(eqn: JaxprEqn) -> set[str]:
    """The kinds of effect of an equation. `lax.rng_uniform` declares none, but draws anew on each run."""
    draws = any(each.primitive.name == "rng_uniform" for each in (eqn, *inner_eqns(eqn)))
    return {type(effect).__name__ for effect in eqn.effects} | ({"IOEffect"} if draws else set())


def aval_bytes(aval: Any) -> int:
    """The size of a whole array of this type; 0 for a token."""
    return int(math.prod(aval.shape) * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0
