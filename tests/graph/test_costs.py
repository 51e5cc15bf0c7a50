"""Prices against hand formulas, and against XLA's own count where it has one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.extend.core import Primitive
from jax.lax import linalg

from remat.compat.jaxprs import all_eqns, op_name
from remat.graph.costs import eqn_cost, jaxpr_cost


def array(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def cost(function, *args):
    return jaxpr_cost(jax.make_jaxpr(function)(*args))


def costs_of(prefix, function, *args):
    """The cost of each op whose name starts with `prefix`."""
    eqns = all_eqns(jax.make_jaxpr(function)(*args))
    return [eqn_cost(eqn) for eqn in eqns if op_name(eqn).startswith(prefix)]


def gradient(function):
    return lambda *args: jax.grad(lambda args: function(*args).astype("float32").sum())(args)


# Number formats

PRESET = lax.DotAlgorithmPreset


@pytest.mark.parametrize(
    ("left", "right", "precision", "number_format", "times"),
    [
        ("bfloat16", "bfloat16", None, "half", 1),
        ("float16", "float16", "highest", "half", 1),
        ("float32", "float32", None, "float32", 1),
        ("bfloat16", "float32", "default", "float32", 1),
        ("float32", "float32", "high", "full_float32", 1),
        ("float32", "float32", ("default", "highest"), "full_float32", 1),
        ("float64", "float64", None, "float64", 1),
        ("float8_e4m3fn", "float8_e5m2", None, "float8", 1),
        ("float4_e2m1fn", "float4_e2m1fn", None, "float8", 1),
        ("int8", "int8", None, "int8", 1),
        ("int8", "bfloat16", None, "half", 1),
        ("int32", "int32", None, "full_float32", 1),
        ("complex64", "complex64", None, "float32", 4),
        ("complex128", "complex128", None, "float64", 4),
        ("float32", "float32", PRESET.DEFAULT, "float32", 1),
        ("float32", "float32", PRESET.BF16_BF16_F32, "half", 1),
        ("float32", "float32", PRESET.BF16_BF16_F32_X6, "full_float32", 1),
        ("float32", "float32", PRESET.TF32_TF32_F32, "float32", 1),
        ("float32", "float32", PRESET.F32_F32_F32, "full_float32", 1),
        ("float32", "float32", lax.DotAlgorithm(jnp.float16, jnp.float16, jnp.float32), "half", 1),
        ("float8_e4m3fn", "float8_e4m3fn", PRESET.ANY_F8_ANY_F8_F32_FAST_ACCUM, "float8", 1),
    ],
)
def test_a_matmul_is_counted_under_its_number_format(left, right, precision, number_format, times):
    with jax.enable_x64():
        dot = functools.partial(lax.dot, precision=precision)
        found = cost(dot, array(3, 5, dtype=left), array(5, 7, dtype=right))
    assert found.matmul_flops_by_format == {number_format: times * 2 * 3 * 5 * 7}
    assert found.flops == times * 2 * 3 * 5 * 7


def test_formats_add_up_through_a_loop():
    def step(x, _):
        with jax.default_matmul_precision("highest"):
            x = x @ x
        return jnp.tanh(x @ x @ x), None

    found = cost(lambda x: lax.scan(step, x, length=5), array(4, 4))
    assert found.matmul_flops_by_format == {"full_float32": 5 * 128, "float32": 5 * 256}
    assert (found.matmul_flops, found.flops) == (5 * 384, 5 * (384 + 16))


# Matmuls and convolutions


def test_each_gradient_of_a_ragged_dot_costs_what_it_does():
    grouped = gradient(lambda x, w: lax.ragged_dot(x, w, jnp.array([3, 5, 4])))
    found = costs_of("ragged_dot", grouped, array(12, 5), array(3, 5, 7))
    assert [one.matmul_flops for one in found] == [2 * 12 * 5 * 7] * 3


def test_a_ragged_batch_costs_what_a_plain_one_does():
    numbers = lax.RaggedDotDimensionNumbers((([2], [1]), ([0], [0])), [0], [])
    dot = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    assert cost(dot, array(6, 4, 5), array(6, 5, 7), array(3, dtype="int32")).flops == 2 * 6 * 4 * 5 * 7


def test_scaled_products_run_in_their_operands_format():
    values, scales = (functools.partial(array, dtype=name) for name in ("float8_e4m3fn", "float8_e8m0fnu"))
    expected = {"float8": 2 * 2 * 16 * 128 * 8}

    def dot(a, b, a_scale, b_scale):
        numbers = ((2,), (2,)), ((0,), (0,))
        return lax.scaled_dot(a, b, lhs_scale=a_scale, rhs_scale=b_scale, dimension_numbers=numbers)

    def quantising(a, b):
        configs = [jax.nn.get_scaled_dot_general_config("mxfp8")] * 3
        return jax.nn.scaled_dot_general(a, b, (((2,), (2,)), ((0,), (0,))), configs=configs)

    args = values(2, 16, 128), values(2, 8, 128), scales(2, 16, 4), scales(2, 8, 4)
    for found in (
        cost(dot, *args),
        cost(jax.nn.scaled_matmul, *args),
        cost(quantising, array(2, 16, 128), array(2, 8, 128)),
    ):
        assert (found.matmul_flops_by_format, found.guessed) == (expected, set())


@pytest.mark.parametrize(
    ("strides", "padding", "lhs_dilation", "rhs_dilation", "groups"),
    [
        ((1, 1), [(0, 0), (0, 0)], (1, 1), (1, 1), 1),
        ((2, 1), [(0, 0), (0, 0)], (1, 1), (2, 1), 2),
        ((1, 1), [(2, 2), (1, 2)], (2, 3), (1, 1), 1),
        ((2, 3), [(2, 0), (-1, 4)], (2, 2), (2, 3), 4),
        ((1, 1), [(2, 2), (0, 0)], (4, 1), (1, 1), 2),
    ],
)
def test_convolutions_cost_what_xla_counts(strides, padding, lhs_dilation, rhs_dilation, groups):
    def convolve(x, w):
        layout = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, w, strides, padding, lhs_dilation, rhs_dilation, layout, groups)

    args = array(2, 9, 11, 8), array(3, 4, 8 // groups, 12)
    assert cost(convolve, *args).matmul_flops == jax.jit(convolve).lower(*args).cost_analysis()["flops"]


@pytest.mark.parametrize("groups", [1, 4])
def test_each_gradient_of_a_strided_convolution_costs_what_it_does(groups):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (2, 4), "VALID", feature_group_count=groups)

    found = costs_of("conv_general", gradient(convolve), array(2, 8, 9, 16), array(12, 8 // groups, 3, 4))
    assert [one.flops for one in found] == [2 * (2 * 12 * 4 * 4) * (8 // groups * 3 * 4)] * 3


# Linear algebra

M, N = 30, 6
TALL, WIDE, SQUARE = array(M, N), array(N, M), array(N, N)
QR = 2 * M * N**2 - 2 * N**3 // 3
VALUES_ONLY = {"compute_left_eigenvectors": False, "compute_right_eigenvectors": False}
TEXTBOOK = {
    "cholesky": (linalg.cholesky, [SQUARE], N**3 // 3),
    "batched cholesky": (linalg.cholesky, [array(2, 5, N, N)], 10 * N**3 // 3),
    "complex cholesky": (linalg.cholesky, [array(N, N, dtype="complex64")], 4 * N**3 // 3),
    "square lu": (linalg.lu, [SQUARE], 2 * N**3 // 3),
    "wide lu": (linalg.lu, [WIDE], M * N**2 - N**3 // 3),
    "thin qr": (functools.partial(linalg.qr, full_matrices=False), [TALL], 2 * QR),
    "full qr": (linalg.qr, [TALL], QR + 4 * (M**2 * N - M * N**2 + N**3 // 3)),
    "q from reflectors": (linalg.householder_product, [TALL, array(N)], QR),
    "q times a matrix": (linalg.ormqr, [TALL, array(N), array(M, 5)], 2 * 5 * N * (2 * M - N)),
    "square singular values": (jnp.linalg.svdvals, [SQUARE], 8 * N**3 // 3),
    "wide singular values": (jnp.linalg.svdvals, [WIDE], 2 * M * N**2 + 2 * N**3),
    "square svd": (linalg.svd, [SQUARE], 21 * N**3),
    "thin svd": (functools.partial(linalg.svd, full_matrices=False), [TALL], 6 * M * N**2 + 20 * N**3),
    "full svd": (linalg.svd, [TALL], 4 * M**2 * N + 22 * N**3),
    "eigh": (linalg.eigh, [SQUARE], 9 * N**3),
    "eig": (linalg.eig, [SQUARE], 25 * N**3),
    "eigenvalues": (functools.partial(linalg.eig, **VALUES_ONLY), [SQUARE], 10 * N**3),
    "schur": (linalg.schur, [SQUARE], 25 * N**3),
    "hessenberg": (linalg.hessenberg, [SQUARE], 10 * N**3 // 3),
    "tridiagonal": (linalg.tridiagonal, [SQUARE], 4 * N**3 // 3),
    "solve from the right": (linalg.triangular_solve, [SQUARE, TALL], M * N**2),
    "solve from the left": (
        functools.partial(linalg.triangular_solve, left_side=True),
        [SQUARE, WIDE],
        M * N**2,
    ),
    "a whole solve": (jnp.linalg.solve, [SQUARE, WIDE], 2 * N**3 // 3 + 2 * M * N**2),
}


@pytest.mark.parametrize(("function", "args", "flops"), TEXTBOOK.values(), ids=TEXTBOOK)
def test_decompositions_cost_their_textbook_counts(function, args, flops):
    found = cost(function, *args)
    assert (found.matmul_flops_by_format, found.guessed) == ({"full_float32": flops}, set())


def test_a_fourier_transform_is_priced_by_the_axes_it_transforms():
    signals = array(1000, 4, 16, dtype="complex64")
    assert cost(jnp.fft.fft, signals).flops == 4000 * 5 * 16 * 4
    assert cost(jnp.fft.fft2, signals).flops == 1000 * 5 * 64 * 6
    there_and_back = costs_of("fft", lambda x: jnp.fft.irfft(jnp.fft.rfft(x)), array(1000, 16))
    assert [one.flops for one in there_and_back] == [1000 * 5 * 16 * 4 // 2] * 2


# cuDNN attention

BATCH, TIME, HEADS, WIDTH = 2, 256, 4, 128
ROWS, COLUMNS = np.indices((TIME, TIME))


@pytest.fixture
def _no_driver(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *args, **options: None)


@pytest.mark.usefixtures("_no_driver")
@pytest.mark.parametrize(
    ("options", "key_heads", "mask"),
    [
        ({}, HEADS, np.ones((TIME, 2 * TIME))),
        ({}, 1, np.ones((TIME, TIME))),
        ({"is_causal": True}, 2, COLUMNS <= ROWS),
        ({"is_causal": True, "local_window_size": (31, 0)}, HEADS, (COLUMNS <= ROWS) & (ROWS - COLUMNS < 32)),
    ],
    ids=["cross", "shared keys", "causal", "window"],
)
def test_cudnn_attention_costs_its_unmasked_pairs(options, key_heads, mask):
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn", **options)
    query = array(BATCH, TIME, HEADS, WIDTH, dtype="bfloat16")
    key = array(BATCH, mask.shape[1], key_heads, WIDTH, dtype="bfloat16")
    product = 2 * BATCH * HEADS * int(mask.sum()) * WIDTH
    forward, both = cost(attend, query, key, key), cost(gradient(attend), query, key, key)
    assert forward.matmul_flops_by_format == {"half": 2 * product}
    assert (both.matmul_flops_by_format, both.guessed) == ({"half": 7 * product}, set())


@pytest.mark.usefixtures("_no_driver")
def test_float8_attention_with_heads_first():
    def attend(x):
        scales = dict.fromkeys(cudnn.fp8_params_keys, jnp.ones((1, 1, 1, 1)))
        options = {"mask_type": cudnn.MaskType.CAUSAL, "qkv_layout": "BNTH", "use_fp8": True}
        return cudnn.dot_product_attention(x, x, x, fp8_params=scales, **options)[0]

    found = cost(gradient(attend), array(BATCH, HEADS, TIME, WIDTH, dtype="float8_e4m3fn"))
    assert found.matmul_flops_by_format == {"float8": 7 * BATCH * HEADS * TIME * (TIME + 1) * WIDTH}


@pytest.mark.usefixtures("_no_driver")
def test_paged_attention_reads_every_page_in_its_table():
    query, pages = (
        array(BATCH, 1, HEADS, WIDTH, dtype="float16"),
        array(10, 16, HEADS, WIDTH, dtype="float16"),
    )
    lengths, table = array(BATCH, dtype="int32"), array(BATCH, 1, 5, 1, dtype="int32")
    found = cost(cudnn.paged_attention, query, pages, pages, lengths, lengths, table, table)
    assert found.matmul_flops == 4 * BATCH * HEADS * (5 * 16) * WIDTH


# Pallas


def pallas(body, estimate=None):
    def kernel(x_ref, out_ref):
        out_ref[...] = body(x_ref[...]).astype(out_ref.dtype)

    return lambda x: pl.pallas_call(kernel, array(*x.shape, dtype=x.dtype), cost_estimate=estimate)(x)


def test_a_pallas_call_costs_its_estimate():
    estimate = pl.CostEstimate(flops=9000, transcendentals=70, bytes_accessed=1, remote_bytes_transferred=5)
    square = pallas(lambda x: x.astype("bfloat16") @ x.astype("bfloat16"), estimate)
    found = cost(square, array(8, 8))
    assert (found.flops, found.matmul_flops_by_format) == (9070, {"half": 9000})
    assert (found.collective_bytes, found.guessed) == (5, set())
    assert cost(jax.vmap(square), array(3, 8, 8)).flops == 3 * 9070


@pytest.mark.parametrize(("estimated", "flops"), [(500, 500), (0, 64)])
def test_a_pallas_call_without_a_matmul_is_plain_arithmetic(estimated, flops):
    found = cost(pallas(jnp.tanh, pl.CostEstimate(estimated, 0, 512)), array(8, 8))
    assert (found.flops, found.matmul_flops) == (flops, 0)


@pytest.mark.parametrize(
    ("mask", "blocks_per_row"),
    [(splash.CausalMask((512, 512)), 4), (splash.LocalMask((512, 512), (128, 0), 0), 2)],
    ids=["causal", "window"],
)
def test_splash_attention_costs_the_blocks_of_its_grid(mask, blocks_per_row):
    blocks = splash.BlockSizes.get_default()
    attend = jax.vmap(
        splash.make_splash_mha_single_device(splash.MultiHeadMask([mask] * 2), block_sizes=blocks)
    )
    x = array(3, 2, 512, 128, dtype="bfloat16")
    found = costs_of("pallas_call", gradient(attend), x, x, x)
    product = 2 * 3 * 2 * 512 * (blocks_per_row * 128) * 128
    forward, dkv, dq = 2 * product, 4 * product, 3 * product
    assert [(one.matmul_flops, one.guessed) for one in found] == [(f, set()) for f in (forward, dkv, dq)]


# Guesses

unknown_p = Primitive("unknown")
unknown_p.def_abstract_eval(lambda x, *others: x)


@jax.custom_jvp
def wrapped(x):
    return unknown_p.bind(x)


wrapped.defjvp(lambda primals, tangents: (wrapped(*primals), *tangents))

UNPRICED = {
    "primitive": (unknown_p.bind, "unknown"),
    "in a custom rule": (wrapped, "unknown"),
    "ffi": (lambda x: jax.ffi.ffi_call("kernel", x)(x), "ffi_call"),
    "callback": (lambda x: jax.pure_callback(abs, x, x), "pure_callback"),
    "pallas": (pallas(jnp.tanh), "pallas_call"),
}


@pytest.mark.parametrize(("function", "name"), UNPRICED.values(), ids=UNPRICED)
def test_an_op_with_no_price_is_marked_and_costs_a_matmul(function, name):
    x = array(2048, 2048, dtype="bfloat16")
    found = cost(function, x)
    assert found.guessed == {name}
    assert found.matmul_flops_by_format == cost(jnp.matmul, x, x).matmul_flops_by_format


def test_the_guess_covers_attention():
    x = array(2, 4096, 4, 64)
    assert cost(unknown_p.bind, x, x, x).flops == cost(jax.nn.dot_product_attention, x, x, x).matmul_flops


@pytest.mark.parametrize(("size", "depth"), [(0, 0), (8, 1024), (10**7, 8192)])
def test_the_guess_is_bounded_for_each_element(size, depth):
    assert cost(unknown_p.bind, array(size, dtype="int32")).flops == 2 * size * depth


def test_a_print_is_not_guessed_high():
    assert cost(lambda x: jax.debug.callback(print, x), array(64, 64)).flops == 64 * 64


def test_everyday_functions_are_not_guessed():
    def everyday(x, key):
        ref = jax.new_ref(x)
        ref[0] += 1
        pooled = lax.reduce_window(x, -jnp.inf, lax.max, (2,), (2,), "VALID")
        indexed = jnp.searchsorted(x, x), jnp.nonzero(x, size=2), lax.top_k(x, 2), x.at[x.argmax()].mul(2)
        drawn = [draw(key, x.shape) for draw in (jax.random.normal, jax.random.gumbel, jax.random.bits)]
        drawn += [jax.random.gamma(key, x), jax.random.poisson(key, x), jax.random.permutation(key, x)]
        return ref[...], pooled, indexed, drawn, jnp.frexp(x), jnp.ldexp(x, 2), jax.nn.gelu(x), jnp.empty(3)

    found = cost(everyday, array(8), jax.eval_shape(jax.random.key, 0))
    assert found.guessed <= {"while"}
    assert found.matmul_flops == 0
