"""A stack of layers whose activations, at 128 MiB each per device, are too large for on-chip memory."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from tests.helpers import MIB, compiled_gradient

LAYERS, WIDTH, ROWS = 8, 128, 2**18
ACTIVATION = 128 * MIB


def block(p, x):
    return x + jnp.tanh(x @ p["in"]) @ p["out"]


def stack(block):
    def loss(layers, x):
        for p in layers:
            x = block(p, x)
        return jnp.mean(x**2)

    return loss


def scan(block):
    def loss(layers, x):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        return jnp.mean(jax.lax.scan(lambda x, p: (block(p, x), None), x, stacked)[0] ** 2)

    return loss


loss, scanned = stack(block), scan(block)


def placed(devices, shape, spec=(), dtype=jnp.float32, axis_type=AxisType.Auto):
    mesh = Mesh(np.array(devices), ("data",), (axis_type,))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, jax.P(*spec)))


def arguments(devices, axis_type=AxisType.Auto):
    """Whole weights on each device, and a batch that is split over them."""
    shapes = {"in": (WIDTH, 4 * WIDTH), "out": (4 * WIDTH, WIDTH)}
    layer = {name: placed(devices, shape, axis_type=axis_type) for name, shape in shapes.items()}
    return [layer] * LAYERS, placed(devices, (ROWS * len(devices), WIDTH), ["data"], axis_type=axis_type)


def memory(loss, *args):
    return compiled_gradient(loss, *args).memory_analysis()
