"""The table against the installed JAX."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from remat.graph.ir import flatten
from remat.graph.linearity import is_linear_op
from remat.graph.primitives import TABLE, Derivative, Kind

# The primitives that the table lacks by decision. Each is priced by a guess or by its bodies, is never tiled,
# and is refused in microbatches unless the user vouches for it.
UNKNOWN = {
    "Nothing can be known of what they run": "call_exported cudnn_fusion ffi_call io_callback pure_callback",
    "Their operands are the parts of a sparse matrix": """
        bcoo_dot_general bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices
        bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general bcsr_extract
        bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_spmm coo_spmv coo_todense
        csr_fromdense csr_matmat csr_matvec csr_spmm csr_spmv csr_todense spsolve todense""",
    "They occur only inside a kernel": """
        delay get_global jaxpr_call masked_load masked_swap run_scoped run_state semaphore_read
        semaphore_signal semaphore_wait""",
    "They occur only while JAX transforms a program": """
        call call_hi_primitive_linearized custom_jvp_call_jaxpr custom_lin remat_opt unreachable""",
    "We do not follow their rules or orderings": "linear_call program_order xla_metadata_call",
    "They hold Python state": "box_get box_set log_extend log_read new_box new_log",
    "`op_name` gives them other names": "call_hi_primitive remat2",
}

# Primitives register nowhere, and other tests make their own, so a new process looks for them.
LIST_PRIMITIVES = """
import gc, jax.scipy.linalg, jax.scipy.special
from jax.experimental import checkify, custom_partitioning, pallas, sparse
from jax.extend.core import Primitive
print(*{each.name for each in gc.get_objects() if isinstance(each, Primitive)})
"""


def test_each_primitive_is_in_the_table_or_unknown_by_decision():
    installed = set(subprocess.check_output([sys.executable, "-c", LIST_PRIMITIVES], text=True).split())
    unknown = {name for names in UNKNOWN.values() for name in names.split()}
    assert len(installed) > 250
    assert sorted(installed - set(TABLE) - unknown) == []
    assert sorted(unknown.intersection(TABLE)) == []


X, IDS = np.arange(1.0, 17.0, dtype=np.float32).reshape(4, 4) ** 0.5, np.array([2, 0, 2, 9])


def everyday(x):
    moved = [x.T, x[::-1], x[1:], x.reshape(-1), jnp.tile(x, 2), jnp.pad(x, 1), *jnp.split(x, 2), x[None][0]]
    indexed = [x[IDS], x.at[IDS].add(x), x.at[IDS].set(x), x.at[IDS].get(mode="fill", fill_value=1.0)]
    windows = [lax.dynamic_slice(x, (1, 1), (2, 2)), lax.dynamic_update_slice(x, x[:2], (1, 0))]
    summed = [
        x.sum(0),
        x.cumsum(1),
        jnp.fft.fft(x).real,
        lax.reduce_window(x, 0.0, lax.add, (2, 1), (2, 1), "VALID"),
    ]
    rounded = [x.astype(int), lax.reduce_precision(x, 5, 2), lax.reduce_precision(x, 8, 23), jnp.floor(x)]
    products = [x @ x, x * x, x / x.T, x - x.T, -x, jnp.where(x > 2, x, x.T), jnp.stack([x, x])]
    solved = lax.linalg.triangular_solve(x, x.T, left_side=True)
    return moved, indexed, windows, summed, rounded, products, solved, jnp.maximum(x, 2.0), jnp.sign(x)


def test_what_the_table_calls_linear_is_so():
    graph, seen = flatten(jax.make_jaxpr(everyday)(X)), set()

    def apply(op, operands):
        for group in op.traits.linear(op.eqn):
            if all(jnp.issubdtype(op.avals[port].dtype, jnp.inexact) for port in group):
                scaled = op.bind(*(-1.7 * x if port in group else x for port, x in enumerate(operands)))
                for got, plain in zip(scaled, op.bind(*operands), strict=True):
                    np.testing.assert_allclose(got, -1.7 * plain, rtol=1e-4, atol=1e-4, err_msg=op.name)
                seen.add(op.name)
        return op.bind(*operands)

    graph(X, apply=apply)
    assert len(seen) > 20


@pytest.mark.parametrize("name", [n for n, traits in TABLE.items() if traits.derivative is Derivative.ZERO])
def test_what_the_table_calls_flat_is_so(name):
    assert jax.grad(getattr(lax, name))(1.3) == 0


def test_an_unknown_primitive_gets_the_safe_answers():
    (op,) = flatten(jax.make_jaxpr(lambda x: jax.pure_callback(abs, x, x))(X)).ops
    assert (op.traits.kind, op.traits.axes, op.traits.split, is_linear_op(op)) == (
        Kind.OPAQUE,
        None,
        None,
        False,
    )
