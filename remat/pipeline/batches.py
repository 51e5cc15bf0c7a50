"""Dividing a batch into microbatches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import jax
from jax import ShapeDtypeStruct, lax
from jax.sharding import NamedSharding
from jax.tree_util import keystr

from remat._types import Array, Function, PyTree
from remat.pipeline.devices import ways
from remat.trees.partition import by_path


def microbatch_sizes(rows: int, microbatches: int, unit: int = 1) -> tuple[int, ...]:
    """Sizes in multiples of `unit`, as even as can be. Too few rows give fewer microbatches.

    >>> microbatch_sizes(10, 4), microbatch_sizes(10, 4, unit=2), microbatch_sizes(3, 4)
    ((3, 3, 2, 2), (4, 2, 2, 2), (1, 1, 1))
    """
    each, larger = divmod(rows // unit, microbatches)
    return tuple(unit * size for index in range(microbatches) if (size := each + (index < larger)))


def named_arrays(batches: Sequence[Mapping[str, PyTree]]) -> dict[str, Array]:
    """The arrays of all stages' batches, by the names that their caller knows them by."""
    return {f"{p[0].key}{keystr(p[1:])}": array for batch in batches for p, array in by_path(batch).items()}


def count_rows(batches: Sequence[Mapping[str, PyTree]]) -> int:
    """The length of the leading axis, which every array with an axis must share."""
    lengths = {name: array.shape[0] for name, array in named_arrays(batches).items() if array.shape}
    if not lengths:
        raise ValueError("The batch has no array with a leading axis to divide into microbatches.")
    first, expected = next(iter(lengths.items()))
    if name := next((name for name, rows in lengths.items() if rows != expected), None):
        raise ValueError(
            f"{name} has {lengths[name]} rows, but {first} has {expected}. Every array is divided along its "
            "leading axis, so close over one that all microbatches share."
        )
    if not expected:
        raise ValueError(f"The batch is empty: {first} has no rows.")
    return int(expected)


def row_unit(shapes: Sequence[ShapeDtypeStruct]) -> int:
    """The fewest rows that divide evenly over the devices that these arrays' rows are split over."""
    return math.lcm(*(ways(shape.sharding.mesh, tuple(shape.sharding.spec)[:1]) for shape in shapes))


def with_rows(shapes: Sequence[ShapeDtypeStruct], rows: int) -> tuple[ShapeDtypeStruct, ...]:
    return tuple(each.update(shape=(rows, *each.shape[1:])) if each.shape else each for each in shapes)


def with_whole_rows(shape: ShapeDtypeStruct) -> ShapeDtypeStruct:
    """The type with its leading axis not split, so that any device can read any microbatch."""
    mesh, spec = shape.sharding.mesh, shape.sharding.spec
    return shape.update(sharding=NamedSharding(mesh, jax.P(None, *spec[1:]))) if any(spec[:1]) else shape


def rows_of(array: Array, start: Array | int, rows: int, sharding: NamedSharding) -> Array:
    """One microbatch of `array`, split over devices as the caller's batch was."""
    if not array.shape:
        return array
    part = lax.dynamic_slice_in_dim(array, start, rows, allow_negative_indices=False)
    if not any(sharding.spec[:1]):
        return part
    is_explicit = set(jax.tree.leaves(sharding.spec[0])) <= set(sharding.mesh.explicit_axes)
    place: Function = jax.sharding.reshard if is_explicit else lax.with_sharding_constraint
    placed: Array = place(part, sharding)
    return placed
