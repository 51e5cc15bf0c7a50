"""A jaxpr flattened into numbered values and ops, and its evaluation.

A jaxpr nests a call for every `jax.numpy` function and names its values by objects. A graph inlines the calls
and numbers the values, so that sets of them are cheap and a plan can name an op by its position.

>>> graph = flatten(jax.make_jaxpr(lambda x: jax.numpy.cumsum(x) * 2)(jax.numpy.ones(3)))
>>> [(op.name, op.inputs, op.outputs) for op in graph.ops]
[('cumsum', (0,), (1,)), ('mul', (1, 2), (3,))]
>>> graph(jax.numpy.ones(3))
[Array([2., 4., 6.], dtype=float32)]
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike

from remat._types import Array, Aval, Params, Shape
from remat.compat.bodies import body_of
from remat.compat.jaxprs import Atom, aval_of, bind, op_name, op_params, open_jaxpr
from remat.compat.rules import with_fresh_forward_rule
from remat.graph.editing import with_edited_bodies
from remat.graph.primitives import Effect, Kind, Traits, effects_of, traits_of
from remat.graph.sources import Source, origin, scope_of, source_of

Value: TypeAlias = int
Env: TypeAlias = dict[Value, Array]
# A way to apply an op to its operands.
Apply: TypeAlias = Callable[["Op", list[Array]], Sequence[Array]]

# The identity on its first operand, which `respelling` puts after a matmul.
PRODUCT_MARK = "remat_product"


@dataclass(frozen=True, eq=False)
class Op:
    """One equation, with the inlined calls that led to it, outermost first.

    Its *ports* number its inputs, and then its outputs.
    """

    eqn: JaxprEqn
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    callers: tuple[JaxprEqn, ...] = ()

    @functools.cached_property
    def name(self) -> str:
        return op_name(self.eqn)

    @property
    def params(self) -> Params:
        return op_params(self.eqn)

    @property
    def ports(self) -> tuple[Value, ...]:
        return self.inputs + self.outputs

    @property
    def avals(self) -> list[Aval]:
        """For each port."""
        return [aval_of(atom) for atom in (*self.eqn.invars, *self.eqn.outvars)]

    @property
    def shapes(self) -> list[Shape]:
        """For each port. A token has that of a scalar."""
        return [tuple(getattr(aval, "shape", ())) for aval in self.avals]

    @functools.cached_property
    def traits(self) -> Traits:
        return traits_of(self.eqn)

    def is_a(self, kinds: Kind) -> bool:
        """Whether it is of any of these kinds."""
        return bool(self.traits.kind & kinds)

    @property
    def source(self) -> Source:
        return source_of((*self.callers, self.eqn))

    @property
    def scope(self) -> str:
        return scope_of((*self.callers, self.eqn))

    @functools.cached_property
    def has_side_effects(self) -> bool:
        return bool(effects_of(self.eqn) & Effect.SIDE_EFFECT)

    @functools.cached_property
    def mesh(self) -> AbstractMesh:
        """The one that was current when it was traced, which `auto_axes` changes for a part of a program."""
        with self.eqn.ctx.manager:
            return jax.sharding.get_abstract_mesh()

    def located(self) -> AbstractContextManager[None]:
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

    def bind(self, *operands: ArrayLike, **changed_params: object) -> list[Array]:
        """Apply the op again, in its original context."""
        eqn = with_fresh_forward_rule(with_edited_bodies(self.eqn, with_fresh_forward_rule))
        with self.context():
            return bind(eqn, *operands, **changed_params)


@dataclass(frozen=True, eq=False)
class Graph:
    """Ops in execution order. A value is an index into `avals`; `constants` holds literals and consts."""

    avals: Sequence[Aval]
    constants: Mapping[Value, Array]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    ops: tuple[Op, ...]

    def size_bytes(self, value: Value) -> int:
        return aval_bytes(self.avals[value])

    @functools.cached_property
    def producers(self) -> dict[Value, Op]:
        return {value: op for op in self.ops for value in op.outputs}

    def environment(self, args: Sequence[Array]) -> Env:
        return {**self.constants, **dict(zip(self.inputs, args, strict=True))}

    def __call__(self, *args: Array, apply: Apply | None = None) -> list[Array]:
        return self.evaluate(self.environment(args), apply)

    def evaluate(self, env: Env, apply: Apply | None = None) -> list[Array]:
        run(self.ops, env, apply)
        return [env[value] for value in self.outputs]


def run(ops: Iterable[Op], env: Env, apply: Apply | None = None) -> None:
    """Evaluate `ops` in order, adding their results to `env`. `apply` takes the place of `Op.bind`."""
    for op in ops:
        operands = [env[value] for value in op.inputs]
        env.update(zip(op.outputs, apply(op, operands) if apply else op.bind(*operands), strict=True))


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


def remat_plan_mark(x: Array, *_: object) -> Array:
    """The function of a `custom_jvp` whose rule guards a budget and changes no value. Graphs drop it."""
    return x


def is_call_or_checkpoint(eqn: JaxprEqn) -> bool:
    return is_plain_call(eqn) or op_name(eqn) == "checkpoint"


def flatten(jaxpr: Jaxpr, opens: Callable[[JaxprEqn], bool] = is_plain_call) -> Graph:
    """The graph of a closed or open jaxpr, with the body of each equation that `opens` accepts inlined."""
    avals: list[Aval] = []
    constants: Env = {}
    ops: list[Op] = []

    def fresh(aval: Aval) -> Value:
        avals.append(aval)
        return len(avals) - 1

    def constant(aval: Aval, content: Array) -> Value:
        constants[value := fresh(aval)] = content
        return value

    def inline(closed: Jaxpr, args: Sequence[Value], callers: tuple[JaxprEqn, ...]) -> tuple[Value, ...]:
        body, constvars, consts = open_jaxpr(closed)
        known = {var: constant(aval_of(var), const) for var, const in zip(constvars, consts, strict=True)}
        known.update(zip(body.invars, args, strict=True))

        def read(atoms: Iterable[Atom]) -> tuple[Value, ...]:
            return tuple(constant(aval_of(a), a.val) if isinstance(a, Literal) else known[a] for a in atoms)

        for eqn in body.eqns:
            if eqn.primitive.name == PRODUCT_MARK and opens(eqn):
                results = read(eqn.invars[:1])
            elif opens(eqn):
                results = inline(body_of(eqn), read(eqn.invars), (*callers, eqn))
            else:
                operands = read(eqn.invars)
                results = tuple(fresh(aval_of(var)) for var in eqn.outvars)
                ops.append(Op(eqn, operands, results, callers))
            known.update(zip(eqn.outvars, results, strict=True))
        return read(body.outvars)

    inputs = tuple(fresh(aval_of(var)) for var in open_jaxpr(jaxpr)[0].invars)
    outputs = inline(jaxpr, inputs, ())
    return Graph(tuple(avals), constants, inputs, outputs, tuple(ops))


def is_inexact(aval: Aval | Array | jax.ShapeDtypeStruct) -> bool:
    return hasattr(aval, "dtype") and bool(jnp.issubdtype(aval.dtype, jnp.inexact))


def aval_bytes(aval: Aval) -> int:
    """The size of a whole array of this type; 0 for a token."""
    return int(math.prod(aval.shape) * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0
