"""Telling a wrong result from rounding.

A leaf passes if it is within a few roundings of the plain function's. If it is not, it may still be badly
conditioned, as a gradient whose terms cancel is. So the plain function's own noise is measured, and allowed
for: how far it moves when its inputs move by a rounding, and in half precision, how far it is from float32.
"""

import jax
import jax.numpy as jnp
import numpy as np

from tests.fuzz.programs import Program, scaled_gradient

_CLOSE = {"float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-8}  # of a leaf's norm
_NOISES = 3
_NUDGE, _NUDGES = 2**-21, 3


def differences(program: Program, actual) -> list[str]:
    """A line for each leaf of `((value, aux), gradients)` that is not what the plain function gives."""
    plain = jax.jit(scaled_gradient(program.functions()["loss"], program.scale))
    expected = plain(*program.arguments())
    if jax.tree.structure(actual) != jax.tree.structure(expected):
        return [f"The result is a {jax.tree.structure(actual)}, not a {jax.tree.structure(expected)}."]
    found, others = [], []
    leaves = zip(_names(expected), jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    for index, (name, ours, theirs) in enumerate(leaves):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            found.append(f"{name} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}.")
        elif not jnp.issubdtype(theirs.dtype, jnp.floating):
            found += [f"{name} is {ours}, not {theirs}."] * (not np.array_equal(ours, theirs))
        elif not np.isfinite(size := _distance(theirs, 0)):
            found.append(f"{name} is not finite in the plain function, so the generator is at fault.")
        elif not (error := _distance(ours, theirs)) <= (allowed := _CLOSE[program.dtype] * size):
            others = others or [jax.tree.leaves(each) for each in _other_roundings(program, plain)]
            allowed += _NOISES * max(_distance(other[index], theirs) for other in others)
            allowed += _unscaling_error(program, theirs)
            if not error <= allowed:
                found.append(f"{name} has norm {size:.3g} and is {error:.3g} off; rounding is {allowed:.3g}.")
    return found


def _unscaling_error(program: Program, leaf: np.ndarray) -> float:
    """A pipeline returns unscaled gradients in their own dtype, where they may be subnormal."""
    step = float(jnp.finfo(leaf.dtype).smallest_subnormal) * program.scale
    return step / 2 * leaf.size**0.5 if "pipeline" in program.way.lower() and program.scale != 1 else 0


def _other_roundings(program: Program, plain):
    rng, (params, batch) = np.random.default_rng(0), program.arguments()

    def nudged(x):
        return (x * (1 + _NUDGE * rng.normal(size=x.shape))).astype(x.dtype)

    for _ in range(_NUDGES):
        yield plain(jax.tree.map(nudged, params), batch | {"x": nudged(batch["x"])})
    if program.dtype != "float32":
        wide = jax.jit(scaled_gradient(program.functions("float32")["loss"], program.scale))
        yield wide(jax.tree.map(lambda x: x.astype("float32"), params), batch)


def _distance(a, b) -> float:
    return float(np.linalg.norm(np.ravel(np.asarray(a, "float64") - np.asarray(b, "float64"))))


def _names(result) -> list[str]:
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(result[1])]
    return ["The loss", "The aux", *(f"grads{path}" for path in paths)]
