"""Small messages between the processes of one job. Every process must make these calls, in one order."""

from __future__ import annotations

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from remat._types import Shape


def several() -> bool:
    return bool(jax.process_count() > 1)


def all_gathered(row: np.ndarray) -> np.ndarray:
    """The bytes `row` of every process, stacked. Steps wait for these, so they are compiled ahead."""
    shape, gather = _gatherer(row.shape)
    shard = jax.device_put(row[None], jax.local_devices()[0])
    rows = gather(jax.make_array_from_single_device_arrays(shape.shape, shape.sharding, [shard]))
    return np.asarray(rows.addressable_data(0))


@functools.lru_cache(maxsize=64)
def _gatherer(row_shape: Shape) -> tuple[jax.ShapeDtypeStruct, jax.stages.Compiled]:
    firsts = [jax.local_devices(process)[0] for process in range(jax.process_count())]
    mesh = Mesh(np.array(firsts), ("processes",))
    shape = jax.ShapeDtypeStruct(
        (len(firsts), *row_shape), np.uint8, sharding=NamedSharding(mesh, jax.P("processes"))
    )
    with jax.set_mesh(mesh):
        gather = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, jax.P()))
        return shape, gather.lower(shape).compile()
