"""Meters and comparisons that the tests share."""

import jax
import numpy as np

MIB = 2**20


def compiled_gradient(loss, *args, **options):
    return jax.jit(jax.value_and_grad(loss, **options)).lower(*args).compile()


def temp_bytes(loss, *args, **options):
    """Compiled temp memory of `jit(value_and_grad(loss))`, per device."""
    return compiled_gradient(loss, *args, **options).memory_analysis().temp_size_in_bytes


def assert_trees_close(actual, expected, rtol=1e-5):
    """Leaves agree to `rtol` of each leaf's largest magnitude, since reordered sums move small entries."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        where = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), where
        if a.dtype != jax.dtypes.float0:
            a, b = a.astype(np.complex128), b.astype(np.complex128)
            scale = np.abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * scale, err_msg=where)


def aligned_zeros(size):
    """A float32 NumPy buffer that JAX would use in place rather than copy."""
    room = np.zeros(size + 16, "float32")
    return room[-room.ctypes.data % 64 // 4 :][:size]
