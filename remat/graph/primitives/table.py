"""What each primitive is. A name stands in exactly one entry, and one that is in none is `Traits()`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jax.extend.core import JaxprEqn

from remat.compat import bodies
from remat.compat.effects import Effect, declared_effects
from remat.compat.jaxprs import inner_eqns, op_name
from remat.compat.kernels import CUDNN_COTANGENT
from remat.graph.primitives import axis_maps as axes
from remat.graph.primitives import folds, linear
from remat.graph.primitives.axis_maps import SUMMED
from remat.graph.primitives.linear import groups, in_all
from remat.graph.primitives.prices import attention, linalg, pallas, products, simple
from remat.graph.primitives.traits import Derivative, Kind, Traits

_ALIAS = Traits(Kind.ALIAS | Kind.VIEW, simple.free, linear=in_all)
_COPY = replace(_ALIAS, kind=_ALIAS.kind | Kind.ELEMENTWISE | Kind.REARRANGING, axes=axes.elementwise)
_RESHAPE = replace(_ALIAS, kind=_ALIAS.kind | Kind.REARRANGING | Kind.LAYOUT)
_MOVE = Traits(Kind.MOVE, simple.free, linear=in_all)
_CAST = replace(_MOVE, kind=Kind.MOVE | Kind.ELEMENTWISE, axes=axes.elementwise)
_ARITHMETIC = Traits(Kind.ARITHMETIC | Kind.ELEMENTWISE, simple.per_result(1), axes=axes.elementwise)
_TRANSCENDENTAL = replace(_ARITHMETIC, kind=Kind.TRANSCENDENTAL | Kind.ELEMENTWISE)
_REDUCTION = Traits(Kind.REDUCTION, simple.per_operand, axes=axes.dropping("axes"))
_CUMULATIVE = replace(_REDUCTION, axes=axes.along("axis"))
_POOL = replace(_REDUCTION, axes=axes.untouched(axes.pooled))
_SCATTER = Traits(Kind.SCATTER, simple.per_result(1), axes=axes.scatter, split="scatter")
_MATMUL = Traits(Kind.MATMUL, linear=groups([0], [1]))
_KEYS = Traits(_ALIAS.kind | Kind.RANDOM, simple.free, axes=axes.per_key(-1), split="keys")
_BITS = Traits(Kind.RANDOM | Kind.RANDOM_BITS, simple.random_words)
_COLLECTIVE = Traits(Kind.COLLECTIVE, simple.collective)
_CUDNN = Traits(axes=axes.cudnn_attention, split="kernel")
_CALL = Traits(Kind.CALL, bodies=bodies.of_call)
_ALL_AXES = axes.untouched(lambda params, shapes: ())
_MATRICES = axes.batched(2)

_ENTRIES: dict[str, Traits] = {
    # ---- Aliases
    "copy name": _COPY,
    "pvary": replace(_COPY, fold=folds.same),
    "stop_gradient": replace(_COPY, derivative=Derivative.ZERO),
    "reduce_precision": replace(
        _ALIAS, kind=_ALIAS.kind | Kind.ELEMENTWISE, linear=linear.reduced_precision, axes=axes.elementwise
    ),
    "layout_constraint": replace(_ALIAS, axes=axes.elementwise),
    "optimization_barrier": replace(_ALIAS, axes=axes.one_by_one),
    "bitcast_convert_type": replace(
        _ALIAS, linear=linear.never, axes=lambda params, shapes: axes.leading(shapes, min(map(len, shapes)))
    ),
    "reshape": replace(_RESHAPE, split="reshape", fold=folds.reshape),
    "squeeze": replace(
        _RESHAPE, axes=axes.dropping("dimensions"), fold=lambda p, x: x.squeeze(p["dimensions"])
    ),
    "pbroadcast mesh_cast tie": _ALIAS,
    # ---- Our own. Each only steers a transformation.
    """remat_budget remat_equal remat_evaluate_only remat_fail remat_gate remat_graft remat_product
    remat_transpose_only""": _ALIAS,
    "remat_fork remat_join remat_pick remat_read remat_readable remat_witness remat_witness_dot": Traits(
        cost=simple.free
    ),
    "remat_store": Traits(cost=simple.per_update),
    # ---- Equinox's, on which the loops and checks of diffrax and optimistix are built.
    "unvmap_all unvmap_any unvmap_max": Traits(Kind.VOTE, simple.per_operand),
    # ---- Moves
    "complex conj imag real": _CAST,
    "convert_element_type": replace(_CAST, linear=linear.cast, fold=folds.same),
    "reshard sharding_constraint": replace(_CAST, kind=_CAST.kind | Kind.REARRANGING),
    "device_put": replace(_MOVE, axes=axes.one_by_one, fixed_size=True),
    "broadcast_in_dim": replace(
        _MOVE, kind=Kind.MOVE | Kind.LAYOUT, axes=axes.broadcast, shape_param="shape", fold=folds.broadcast
    ),
    "transpose": replace(
        _MOVE,
        kind=Kind.MOVE | Kind.VIEW | Kind.REARRANGING | Kind.LAYOUT,
        axes=axes.transpose,
        fold=lambda p, x: x.transpose(p["permutation"]),
    ),
    "tile": replace(_MOVE, kind=Kind.MOVE | Kind.LAYOUT, axes=_ALL_AXES, split="tile"),
    "rev": replace(
        _MOVE, kind=Kind.MOVE | Kind.REARRANGING, axes=axes.untouched(lambda p, _: p["dimensions"])
    ),
    "concatenate": replace(
        _MOVE, axes=axes.concatenate, fold=lambda p, *xs: np.concatenate(xs, p["dimension"])
    ),
    "stack": replace(_MOVE, axes=axes.stack, fold=lambda p, *xs: np.stack(xs, p["axis"])),
    "unstack": replace(_MOVE, axes=axes.dropping("axis"), fold=lambda p, x: np.moveaxis(x, p["axis"], 0)),
    "split": replace(_MOVE, axes=axes.along("axis")),
    "pad": replace(_MOVE, axes=axes.untouched(axes.padded), split="pad"),
    "slice": replace(_MOVE, split="slice", fold=folds.sliced),
    "iota": Traits(Kind.MOVE, simple.free, split="iota", fold=folds.iota),
    "axis_index empty": Traits(Kind.MOVE, simple.free),
    # ---- Indexing. A start index is clamped to 0 on an axis that the window fills.
    "dynamic_slice": replace(_MOVE, linear=groups([0]), axes=_ALL_AXES, shape_param="slice_sizes"),
    "dynamic_update_slice": Traits(cost=simple.per_update, linear=groups([0, 1]), axes=_ALL_AXES),
    "gather": Traits(Kind.GATHER, simple.per_result(1), linear=linear.gather, split="gather"),
    "scatter": replace(_SCATTER, linear=linear.scatter),
    "scatter-add scatter-sub": replace(_SCATTER, linear=groups([0, 2])),
    "scatter-max scatter-min scatter-mul": _SCATTER,
    # ---- Elementwise
    "add": replace(_ARITHMETIC, linear=in_all, fold=folds.of(np.add)),
    "sub": replace(_ARITHMETIC, linear=in_all, fold=folds.of(np.subtract)),
    "add_any neg": replace(_ARITHMETIC, linear=in_all),
    "mul": replace(_ARITHMETIC, linear=groups([0], [1])),
    "select_n": replace(_ARITHMETIC, linear=linear.select, fold=folds.select),
    "lt": replace(_ARITHMETIC, fold=folds.of(np.less)),
    "ceil floor round sign": replace(_ARITHMETIC, derivative=Derivative.ZERO),
    "integer_pow square": replace(_ARITHMETIC, derivative=Derivative.READS_OPERANDS),
    "max min": replace(_ARITHMETIC, derivative=Derivative.COMPARES_RESULT),
    """abs and clamp clz eq eq_to fma fmuladd ge gt is_finite le le_to lt_to mulhi ne nextafter not
    one_minus_square or population_count shift_left shift_right_arithmetic shift_right_logical
    xor""": _ARITHMETIC,
    "div": replace(_TRANSCENDENTAL, linear=groups([0])),
    "cos erf log log1p sin": replace(_TRANSCENDENTAL, derivative=Derivative.READS_OPERANDS),
    """acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt cosh
    cospi digamma erf_inv erfc exp exp2 exp2m1 expm1 igamma igammac lgamma log2 log2p1 logistic polygamma
    polynomial pow regularized_incomplete_beta rem rsqrt sinh sinpi sqrt tan tanh tanpi
    zeta""": _TRANSCENDENTAL,
    "igamma_grad_a random_gamma_grad": Traits(
        Kind.SAMPLER | Kind.ELEMENTWISE, simple.iterated, axes=axes.elementwise
    ),
    "Frexp Ldexp": Traits(cost=simple.one_pass, axes=axes.elementwise, split="exponents", fixed_size=True),
    # ---- Reductions
    "reduce_sum": replace(_REDUCTION, linear=in_all, axes=axes.dropping("axes", SUMMED)),
    "reduce_max": replace(_REDUCTION, derivative=Derivative.COMPARES_RESULT, merge="max"),
    "reduce_min": replace(_REDUCTION, derivative=Derivative.COMPARES_RESULT, merge="min"),
    **{f"reduce_{merge}": replace(_REDUCTION, merge=merge) for merge in ("and", "or", "prod", "xor")},
    "argmax argmin": _REDUCTION,
    "reduce": replace(_REDUCTION, axes=axes.reduce),
    "cumsum": replace(_CUMULATIVE, linear=in_all),
    "cumlogsumexp cummax cummin cumprod": _CUMULATIVE,
    "reduce_window_sum": replace(_POOL, linear=in_all),
    "reduce_window reduce_window_max reduce_window_min": _POOL,
    "select_and_gather_add select_and_scatter_add": replace(_POOL, linear=groups([0])),
    "select_and_scatter": Traits(cost=simple.one_pass, axes=_POOL.axes),
    # ---- Sorting and searching
    "sort": Traits(cost=simple.sort, axes=axes.along("dimension")),
    "top_k": Traits(cost=simple.sort, axes=axes.along("axis")),
    "approx_top_k": Traits(cost=simple.sort, axes=axes.along("reduction_dimension")),
    "SearchSorted": Traits(cost=simple.search, axes=axes.search, split="expansion", fixed_size=True),
    "Nonzero": Traits(
        cost=simple.one_pass,
        axes=lambda params, shapes: axes.leading(shapes, min(params["axes"], default=0)),
        fixed_size=True,
    ),
    # ---- Products
    "dot_general": replace(_MATMUL, cost=products.dot, axes=axes.dot),
    "conv_general_dilated": replace(
        _MATMUL, cost=products.convolution, axes=axes.convolution, split="convolution"
    ),
    "ragged_dot_general": replace(_MATMUL, cost=products.ragged_dot, axes=axes.none),
    "dot_general_ext scaled_dot": Traits(cost=products.dot),
    "scaled_matmul scaled_matmul_wrapper": Traits(cost=products.scaled_matmul),
    # ---- Linear algebra
    **{name: Traits(cost=cost, axes=_MATRICES) for name, cost in linalg.DECOMPOSITIONS.items()},
    "lu_pivots_to_permutation": Traits(cost=simple.one_pass, axes=axes.batched(1)),
    "triangular_solve": Traits(cost=linalg.triangular_solve, linear=groups([1]), axes=axes.triangular_solve),
    "tridiagonal_solve": Traits(cost=simple.per_result(8), linear=groups([3]), axes=axes.tridiagonal_solve),
    "fft": Traits(
        cost=linalg.fft, linear=in_all, axes=axes.untouched(lambda p, _: range(-len(p["fft_lengths"]), 0))
    ),
    # ---- Random numbers
    "random_clone random_wrap": _KEYS,
    "random_unwrap": replace(_KEYS, axes=axes.per_key(0)),
    "random_bits": replace(_BITS, axes=axes.per_key(0), split="bits"),
    "random_split": replace(_BITS, axes=axes.per_key(0), split="keys"),
    "remat_threefry": Traits(Kind.RANDOM_BITS | Kind.ELEMENTWISE, simple.random_words, axes=axes.elementwise),
    "random_fold_in random_seed threefry2x32": replace(_BITS, axes=axes.per_key(-1), split="keys"),
    "philox2x32 philox4x32 raw_bits rng_bit_generator threefry4x32": _BITS,
    "random_gamma random_poisson": Traits(
        Kind.RANDOM | Kind.SAMPLER, simple.iterated, axes=axes.per_key(0), split="keys"
    ),
    # It declares no effect, but draws anew on each run.
    "rng_uniform": Traits(Kind.RANDOM, simple.one_pass, effect=Effect.CALLBACK),
    # ---- Collectives. An asynchronous one is charged where it ends.
    """all_gather all_gather_invariant all_to_all ppermute psum psum2 psum_invariant psum_scatter
    reduce_scatter""": replace(_COLLECTIVE, linear=in_all),
    "ragged_all_to_all": replace(_COLLECTIVE, linear=groups([0, 1]), axes=axes.none),
    "pmax pmin": _COLLECTIVE,
    """all_gather_done all_gather_reduced all_to_all_done pbroadcast_done pbroadcast_dynamic pmax_scatter
    pmin_scatter ppermute_done precv psum_done pxor reduce_scatter_done unreduced_pmax unreduced_pmin
    unreduced_psum unreduced_reduce_scatter""": Traits(cost=simple.collective),
    # ---- Kernels
    "dot_product_attention_fwd_wrapper": replace(_CUDNN, cost=attention.forward),
    "dot_product_attention_bwd_wrapper": replace(
        _CUDNN, cost=attention.backward, linear=groups([CUDNN_COTANGENT])
    ),
    """dot_product_attention_fwd dot_product_attention_fp8_fwd
    dot_product_attention_fp8_fwd_wrapper""": Traits(cost=attention.forward),
    """dot_product_attention_bwd dot_product_attention_fp8_bwd
    dot_product_attention_fp8_bwd_wrapper""": Traits(cost=attention.backward),
    "pallas_call": Traits(
        Kind.PALLAS,
        cost_of_bodies=pallas.kernel,
        linear=linear.pallas,
        axes=axes.pallas,
        split="kernel",
        fixed_size=True,
    ),
    "core_map mpmd_map": Traits(Kind.PALLAS, cost_of_bodies=pallas.kernel),
    # ---- Ops with bodies
    "closed_call composite core_call custom_partitioning custom_vmap_call eval_jaxpr jit shard_map": _CALL,
    "checkpoint": replace(_CALL, split="checkpoint"),
    "custom_jvp_call": replace(_CALL, kind=Kind.CALL | Kind.CUSTOM_RULE, split="custom_jvp"),
    "custom_vjp_call": replace(_CALL, kind=Kind.CALL | Kind.CUSTOM_RULE, split="custom_vjp"),
    "cond": Traits(Kind.CALL, cost_of_bodies=simple.dearest_branch, split="cond", bodies=bodies.of_cond),
    "scan": Traits(Kind.LOOP, cost_of_bodies=simple.every_trip, split="scan", bodies=bodies.of_scan),
    "while": Traits(Kind.LOOP, cost_of_bodies=simple.one_trip, split="while", bodies=bodies.of_while),
    "custom_linear_solve": Traits(
        cost_of_bodies=simple.solver, split="linear_solve", bodies=bodies.of_linear_solve
    ),
    "CustomRoot": Traits(split="custom_jvp"),
    "_RootLinearMap": Traits(split="expansion"),
    # ---- Effects
    "debug_callback debug_print remat_print": Traits(effect=Effect.PRINT),
    "accum_grad_in_ref addupdate reciprocal": Traits(cost=simple.one_pass),
    # ---- No arithmetic, but no plain moves either: tokens, references, casts of types, and annotations.
    """CheckpointNameFwd PrimalLeftTangentRight after_all all_gather_reduced_start all_gather_start
    all_to_all_start broadcast_to check create_linear create_token dce_sink dim_as_value dimension_size
    dynamic_update_slice_async_done dynamic_update_slice_async_start empty2 empty_ref free_ref freeze
    from_edtype get inspect_sharding iota_2x32_shape multiple_of new_ref num_programs pbroadcast_start pin
    platform_index ppermute_start preduced program_id psend psum_invariant_start psum_start
    reduce_scatter_start reduced_vary_cast reduced_vary_cast_p relayout shape_assertion stage swap to_edtype
    unpin unreduced_psum_start unreduced_reduce_scatter_start vary_unreduced_cast vary_unreduced_cast_p
    with_memory_space_constraint xla_metadata_value zeros_like""": Traits(cost=simple.free),
}

TABLE = {name: traits for names, traits in _ENTRIES.items() for name in names.split()}
assert len(TABLE) == sum(len(names.split()) for names in _ENTRIES), "a primitive has one entry"

_UNKNOWN = Traits()


def traits_of(eqn: JaxprEqn) -> Traits:
    return TABLE.get(op_name(eqn), _UNKNOWN)


def is_a(eqn: JaxprEqn, kinds: Kind) -> bool:
    """Whether it is of any of these kinds."""
    return bool(traits_of(eqn).kind & kinds)


def names_of(kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, traits in TABLE.items() if traits.kind & kinds)


def effects_of(eqn: JaxprEqn) -> Effect:
    """Those that JAX declares, and those that the table knows of, at any depth."""
    found = declared_effects(eqn) | traits_of(eqn).effect
    for inner in inner_eqns(eqn):
        found |= traits_of(inner).effect
    return found
