"""Canaries for the operands and parameters of cuDNN's attention and of Pallas calls. Nothing here runs."""

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from remat.compat import kernels
from remat.compat.jaxprs import all_eqns
from remat.graph.ir import flatten
from remat.graph.toolkit import reached

BATCH, TIME, HEADS, WIDTH = 3, 128, 2, 128
X = jax.ShapeDtypeStruct((BATCH, TIME, HEADS, WIDTH), "float16")


@pytest.fixture(autouse=True)
def _no_driver(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_is_flash_attention", lambda *args, **options: None)


def eqn_named(name, fun, *args):
    return next(eqn for eqn in all_eqns(jax.make_jaxpr(fun)(*args)) if eqn.primitive.name == name)


def forward_eqn(fun, *args):
    return eqn_named("dot_product_attention_fwd_wrapper", fun, *args)


def ports_with_cotangents(fun, x, name):
    """For each op of this name in the backward pass, the operands that the cotangent reaches."""
    graph = flatten(jax.make_jaxpr(lambda x, g: jax.vjp(fun, x)[1](g))(x, x))
    linear = reached(graph.ops, graph.inputs[1:])
    ops = [op for op in graph.ops if op.name == name]
    return {op: tuple(port for port, value in enumerate(op.inputs) if value in linear) for op in ops}


def test_where_cudnn_takes_its_bias_and_that_unused_operands_are_empty():
    bias = jax.ShapeDtypeStruct((1, HEADS, TIME, TIME), X.dtype)
    eqn = forward_eqn(lambda x, bias: cudnn.dot_product_attention(x, x, x, bias), X, bias)
    assert eqn.invars[kernels.CUDNN_BIAS].aval.shape == bias.shape
    assert [var.aval.size for var in eqn.invars[kernels.CUDNN_PAGE_TABLES]] == [0, 0]


def test_where_cudnn_takes_its_page_tables():
    query, pages = (jax.ShapeDtypeStruct((*n, HEADS, WIDTH), X.dtype) for n in ((BATCH, 1), (BATCH * 5, 16)))
    lengths, table = (jax.ShapeDtypeStruct(shape, "int32") for shape in ((BATCH,), (BATCH, 1, 5, 1)))
    eqn = forward_eqn(cudnn.paged_attention, query, pages, pages, lengths, lengths, table, table)
    assert [var.aval.shape for var in eqn.invars[kernels.CUDNN_PAGE_TABLES]] == [table.shape] * 2


@pytest.mark.parametrize("layout", ["BNTH", "BTNH"])
def test_how_cudnn_spells_its_layout(layout):
    eqn = forward_eqn(lambda x: cudnn.dot_product_attention(x, x, x, qkv_layout=layout), X)
    assert (eqn.params["layout"] == kernels.CUDNN_HEADS_FIRST) == (layout == "BNTH")


def test_where_cudnn_takes_its_cotangent():
    name = "dot_product_attention_bwd_wrapper"
    found = ports_with_cotangents(lambda x: cudnn.dot_product_attention(x, x, x), X, name)
    assert list(found.values()) == [(kernels.CUDNN_COTANGENT,)]


@pytest.mark.parametrize("shares_keys", [False, True])
def test_how_splash_attention_names_its_kernels_and_where_they_take_cotangents(shares_keys):
    make = splash.make_splash_mqa_single_device if shares_keys else splash.make_splash_mha_single_device
    mask = splash.MultiHeadMask([splash.CausalMask((TIME, TIME))] * HEADS)
    kernel = make(mask, block_sizes=splash.BlockSizes.get_default())
    x = jax.ShapeDtypeStruct((HEADS, TIME, WIDTH), "float32")
    found = ports_with_cotangents(lambda x: kernel(x, *[x[0] if shares_keys else x] * 2), x, "pallas_call")
    assert sorted(map(len, found.values())) == [0, 2, 2]
    for op, ports in found.items():
        assert kernels.is_splash(op.eqn)
        assert kernels.splash_cotangents(op.eqn) == ports


def test_which_axis_of_each_operand_a_vmap_of_a_kernel_picks():
    call = pallas.pallas_call(lambda x, w, out: None, jax.ShapeDtypeStruct((4,), "float32"), interpret=True)
    eqn = eqn_named("pallas_call", jax.vmap(call, (1, None)), jnp.ones((4, 3)), jnp.ones(4))
    grid = eqn.params["grid_mapping"]
    (step,) = grid.vmapped_dims
    picked = [kernels.axis_picked(block.index_map_jaxpr, step) for block in grid.block_mappings]
    assert picked == [eqn.invars[0].aval.shape.index(3), None, 0]
    assert not kernels.is_splash(eqn)
