"""What sort of work each primitive does. A name in no set may still have a formula in `prices`."""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


MATMULS = _names("dot_general conv_general_dilated ragged_dot_general")

# The result is the operand's own buffer.
ALIASES = _names("""
    name stop_gradient reshape squeeze expand_dims copy copy_p optimization_barrier reduce_precision pvary
    pbroadcast mesh_cast layout_constraint random_wrap random_unwrap random_clone bitcast_convert_type tie
    remat_budget remat_graft remat_product remat_gate remat_evaluate_only remat_transpose_only remat_fail
    remat_equal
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

RANDOM = _names("""
    random_bits raw_bits random_split random_fold_in random_seed threefry2x32 threefry4x32 philox2x32
    philox4x32 rng_bit_generator
    """)

# Elementwise, with a loop for each element: rejection sampling or a series.
ITERATED = _names("random_gamma random_gamma_grad random_poisson igamma_grad_a")

# They pass once over their operands, and promise nothing about how.
SINGLE_PASSES = _names("""
    select_and_scatter lu_pivots_to_permutation rng_uniform reciprocal addupdate accum_grad_in_ref
    Nonzero Frexp Ldexp
    """)

# No arithmetic, but no plain moves either: tokens, references, casts of types, and annotations.
BOOKKEEPING = _names("""
    platform_index create_token after_all dce_sink check shape_assertion dim_as_value dimension_size stage
    new_ref empty_ref free_ref freeze get swap pin unpin program_id num_programs multiple_of
    to_edtype from_edtype preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast
    vary_unreduced_cast_p relayout with_memory_space_constraint xla_metadata_value inspect_sharding
    zeros_like empty2 create_linear broadcast_to iota_2x32_shape CheckpointNameFwd PrimalLeftTangentRight
    psend psum_start psum_invariant_start unreduced_psum_start all_gather_start all_gather_reduced_start
    all_to_all_start pbroadcast_start ppermute_start reduce_scatter_start unreduced_reduce_scatter_start
    dynamic_update_slice_async_start dynamic_update_slice_async_done
    """)

SORTS = _names("sort top_k approx_top_k")

PALLAS_CALLS = _names("pallas_call core_map mpmd_map")

COLLECTIVES = _names("""
    psum psum2 psum_invariant pmax pmin all_gather all_gather_invariant all_to_all ppermute reduce_scatter
    psum_scatter ragged_all_to_all
    """)

# Priced like those, but not assumed to be linear. An asynchronous one is charged where it ends.
OTHER_COLLECTIVES = _names("""
    all_gather_reduced unreduced_psum unreduced_pmax unreduced_pmin unreduced_reduce_scatter pmax_scatter
    pmin_scatter pxor pbroadcast_dynamic precv psum_done all_gather_done all_to_all_done pbroadcast_done
    ppermute_done reduce_scatter_done
    """)

CUSTOM_RULES = _names("custom_jvp_call custom_vjp_call")

# A transpose usually folds into the matmul that reads it.
VIEWS = ALIASES | {"transpose"}
FUSIBLE = ALIASES | MOVES | ARITHMETIC | TRANSCENDENTALS
