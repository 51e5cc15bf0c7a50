"""What sort of work each primitive does. A name in no set is an unknown primitive."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = _names("dot_general conv_general_dilated ragged_dot_general")

# The result is the operand's own buffer.
ALIASES = _names("""
    name stop_gradient reshape squeeze expand_dims copy copy_p optimization_barrier reduce_precision pvary
    pbroadcast mesh_cast layout_constraint random_wrap random_unwrap random_clone bitcast_convert_type tie
    remat_graft remat_product remat_gate remat_evaluate_only remat_transpose_only remat_fail
    """)

# They route the rows of a loop's carried arrays, and compile to nothing.
ROUTES = _names("remat_fork remat_join remat_pick remat_read remat_readable remat_witness remat_witness_dot")

# They move or generate elements without arithmetic, and fuse into their readers.
MOVES = _names("""
    broadcast_in_dim transpose slice split concatenate stack unstack pad rev iota dynamic_slice tile empty
    convert_element_type real imag complex conj axis_index sharding_constraint reshard device_put
    """)

ARITHMETIC = _names("""
    add add_any sub mul neg abs sign max min clamp select_n eq ne lt le gt ge and or xor not floor ceil round
    square integer_pow is_finite shift_left shift_right_logical shift_right_arithmetic nextafter clz
    population_count fma fmuladd one_minus_square eq_to lt_to le_to mulhi
    """)

# Elementwise, but too costly for the compiler to repeat in each reader.
TRANSCENDENTALS = _names("""
    div rem exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic tanh sin cos tan sinh cosh asin acos atan
    atan2 asinh acosh atanh sqrt rsqrt cbrt pow erf erfc erf_inv lgamma digamma polygamma igamma igammac
    regularized_incomplete_beta bessel_i0e bessel_i1e zeta sinpi cospi tanpi asinpi acospi atanpi atan2pi
    polynomial
    """)

REDUCTIONS = _names("""
    reduce reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor argmax argmin cumsum
    cumprod cummax cummin cumlogsumexp reduce_window reduce_window_sum reduce_window_max reduce_window_min
    select_and_scatter_add select_and_gather_add
    """)

INDEXING = _names("""
    gather scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max dynamic_update_slice
    """)

RANDOM = _names("random_bits random_split random_fold_in random_seed threefry2x32 rng_bit_generator")

SORTS = _names("sort top_k approx_top_k fft")

FACTORISATIONS = _names("cholesky lu qr eigh eig svd triangular_solve geqrf householder_product")

COLLECTIVES = _names("""
    psum psum2 psum_invariant pmax pmin all_gather all_gather_invariant all_to_all ppermute reduce_scatter
    psum_scatter ragged_all_to_all
    """)

CUSTOM_RULES = _names("custom_jvp_call custom_vjp_call")

# A transpose usually folds into the matmul that reads it.
VIEWS = ALIASES | {"transpose"}
FUSIBLE = ALIASES | MOVES | ARITHMETIC | TRANSCENDENTALS
