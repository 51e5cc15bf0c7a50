"""The two ways to say where an array lives: per mesh axis (placements) and per array axis (`DistAttr`)."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec, Sharding

from remat._types import PyTree
from remat.placement.mesh import AnyMesh, ProcessMesh, as_process_mesh
from remat.trees.marks import thaw


@dataclass(frozen=True)
class Shard:
    """Split the array's dimension `dim` along a mesh axis. Negative dimensions count from the end."""

    dim: int

    def __post_init__(self) -> None:
        if isinstance(self.dim, bool) or not isinstance(self.dim, numbers.Integral):
            raise TypeError(f"Shard takes the array dimension to split, an integer; got {self.dim!r}.")


@dataclass(frozen=True)
class Replicate:
    """Keep a whole copy at every position along a mesh axis."""


Placement: TypeAlias = Shard | Replicate
Spec: TypeAlias = str | tuple[str, ...] | None


@dataclass(init=False, repr=False, unsafe_hash=True, slots=True)
class DistAttr:
    """A mesh, and for each array dimension the mesh axis that splits it, or None.

    A dimension that several mesh axes split has a tuple of their names, slowest first.

    >>> attr = DistAttr(ProcessMesh([[0, 1], [2, 3]], ["x", "y"]), ["y", None])
    >>> attr.placements, attr.dims_mapping
    ([Replicate(), Shard(dim=0)], [1, -1])
    """

    _mesh: ProcessMesh
    _axes: tuple[tuple[str, ...], ...] = field(compare=False)
    # Trailing Nones say nothing, and a bare sharding does not know how many its array has.
    _split: tuple[tuple[int, tuple[str, ...]], ...]

    def __init__(self, mesh: AnyMesh, sharding_specs: Sequence[Spec]) -> None:
        self._mesh = as_process_mesh(mesh)
        self._axes = _checked_specs(sharding_specs, self._mesh.dim_names)
        self._split = tuple((dim, names) for dim, names in enumerate(self._axes) if names)

    @property
    def process_mesh(self) -> ProcessMesh:
        return self._mesh

    @property
    def sharding_specs(self) -> list[Spec]:
        return [names[0] if len(names) == 1 else names or None for names in self._axes]

    @property
    def dims_mapping(self) -> list[int | tuple[int, ...]]:
        """`sharding_specs` with mesh axes as positions, and -1 for None."""
        positions = (tuple(map(self._mesh.dim_names.index, names)) for names in self._axes)
        return [axes[0] if len(axes) == 1 else axes or -1 for axes in positions]

    @property
    def placements(self) -> list[Placement]:
        """One placement for each mesh axis."""
        shards = {name: Shard(dim) for dim, names in self._split for name in names}
        return [shards.get(name, Replicate()) for name in self._mesh.dim_names]

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self._mesh.jax_mesh, PartitionSpec(*self.sharding_specs))

    def __repr__(self) -> str:
        return f"DistAttr({self._mesh!r}, {self.sharding_specs})"


def dist_attr(x: PyTree) -> DistAttr | None:
    """Where an array, a `ShapeDtypeStruct` or a sharding is placed; None if it is not on a mesh.

    While tracing, only a placement over Explicit axes can be seen, and without its device ids.

    >>> mesh = ProcessMesh([3, 1], ["x"])
    >>> dist_attr(2 * jax.device_put(np.ones((4, 4)), DistAttr(mesh, [None, "x"]).sharding))
    DistAttr(ProcessMesh([3, 1], ['x']), [None, 'x'])
    """
    sharding = _sharding_of(x := thaw(x))
    if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
        return None
    specs = [None if spec is PartitionSpec.UNCONSTRAINED else spec for spec in sharding.spec]
    return DistAttr(sharding.mesh, specs + [None] * (len(getattr(x, "shape", ())) - len(specs)))


def _sharding_of(x: PyTree) -> Sharding | None:
    if isinstance(x, jax.core.Tracer):
        if (value := x.to_concrete_value()) is not None:
            return _sharding_of(value)
        sharding: NamedSharding = jax.typeof(x).sharding
        if set(sharding.mesh.axis_types) != {AxisType.Explicit}:
            raise ValueError(
                f"The placement of the tracer {jax.typeof(x).str_short()} cannot be seen: while tracing, JAX "
                "shows it only on a mesh whose axes are all Explicit. Call dist_attr outside jit, or on "
                "the compiled function's output_shardings, or give the mesh axis_types=AxisType.Explicit."
            )
        return sharding
    if isinstance(x, Sharding):
        return x
    if hasattr(x, "sharding") or isinstance(x, np.ndarray | np.generic | numbers.Number):
        return getattr(x, "sharding", None)
    raise TypeError(
        f"dist_attr takes one array, ShapeDtypeStruct or sharding, but got a {type(x).__name__}. "
        "For a pytree, use jax.tree.map(remat.dist_attr, tree)."
    )


def _checked_specs(specs: Sequence[Spec], known: list[str]) -> tuple[tuple[str, ...], ...]:
    if not isinstance(specs, list | tuple | PartitionSpec):
        raise ValueError(
            "The sharding_specs must be an instance of list, with a mesh axis name or None for each "
            f"array dimension, but it is a {type(specs).__name__}."
        )
    axes = tuple(tuple(s) if isinstance(s, list | tuple) else () if s is None else (s,) for s in specs)
    used = [name for names in axes for name in names]
    for name in used:
        if name not in known:
            raise ValueError(f"sharding_specs has the unknown name {name!r}; the mesh's axes are {known}.")
        if used.count(name) > 1:
            raise ValueError(
                f"sharding_specs has {name!r} repeated, but a mesh axis splits one dimension only."
            )
    return axes
