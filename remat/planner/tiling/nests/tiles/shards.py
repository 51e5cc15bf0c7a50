"""Working on one shard of the rows, under a `vmap` over all the shards."""

from __future__ import annotations

import functools
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import AbstractMesh

from remat._types import Array
from remat.compat.jaxprs import with_params
from remat.graph.editing import with_edited_rules
from remat.graph.ir import Op
from remat.graph.replays import edited_op


def in_one_shard(op: Op, names: Collection[str]) -> Op:
    """`op`, with no word of these axes in its parameters, since the `vmap` takes them."""
    return edited_op(op, functools.partial(_edit, names))


def placed(x: Array, sharding: jax.NamedSharding) -> Array:
    return (
        x
        if not sharding.mesh.explicit_axes or jax.typeof(x).sharding == sharding
        else jax.reshard(x, sharding)
    )


@dataclass(frozen=True)
class Shards:
    """The `count` shards of some mesh axes, of which these `names` are Explicit."""

    mesh: AbstractMesh
    names: tuple[str, ...]
    count: int

    def entered(self) -> AbstractContextManager[object]:
        """JAX cannot map a loop over Explicit axes if one of its carries was made on no mesh."""
        return jax.sharding.use_abstract_mesh(self.mesh) if self.names else nullcontext()

    def whole(self, x: Array) -> Array:
        return (
            placed(x, jax.NamedSharding(self.mesh, self._others(x)))
            if self.names and isinstance(x, jax.core.Tracer)
            else x
        )

    def stacked(self, x: Array) -> Array:
        """`x`, whose first axis runs over the shards."""
        return placed(x, self._first(*self._others(x).partitions[1:])) if self.names else x

    def copied(self, x: Array) -> Array:
        """A copy for each shard, which takes no more memory on any device."""
        x = self.whole(jnp.asarray(x))
        return lax.broadcast(
            x, (self.count,), out_sharding=self._first(*self._others(x).partitions) if self.names else None
        )

    def _others(self, x: Array) -> jax.P:
        return _without(jax.typeof(x).sharding.spec, self.names)

    def _first(self, *rest: object) -> jax.NamedSharding:
        return jax.NamedSharding(self.mesh, jax.P(self.names, *rest))


def _edit(names: Collection[str], eqn: JaxprEqn) -> JaxprEqn:
    named = {key: param for key, param in eqn.params.items() if isinstance(param, jax.NamedSharding)}
    changed = {key: param.update(spec=_without(param.spec, names)) for key, param in named.items()}
    return with_edited_rules(with_params(eqn, **changed) if changed else eqn, functools.partial(_edit, names))


def _without(spec: jax.P, names: Collection[str]) -> jax.P:
    def rest(entry: object) -> object:
        kept = tuple(name for name in (entry if isinstance(entry, tuple) else (entry,)) if name not in names)
        return kept if len(kept) > 1 else next(iter(kept), None)

    without: jax.P = spec.update(partitions=tuple(map(rest, spec.partitions)))
    return without
