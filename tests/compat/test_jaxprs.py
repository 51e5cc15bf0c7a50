"""Canaries for the names, parameters, bodies and effects of JAX's equations."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import checkify, io_callback, pallas
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.scipy.sparse.linalg import cg

import remat
from remat.compat.effects import Effect, declared_effects
from remat.compat.jaxprs import all_eqns, bind, op_name, op_params, open_jaxpr, with_eqns
from remat.compat.traces import lowering_target
from remat.graph.ir import flatten
from remat.graph.microbatches import layouts, twins
from remat.graph.toolkit import bodies_of, links

X, IDS = np.eye(4, dtype=np.float32) + 1, np.array([1, 0])
MESH = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))

backward = jax.custom_vjp(lambda x: jnp.sin(x))
backward.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g,))


def sharded(body):
    return jax.shard_map(body, mesh=MESH, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False)


WITH_BODIES = {
    "checkpoint": jax.checkpoint(jnp.sin),
    "composite": lax.composite(lambda x: x.sum(0), "my.sum"),
    "cond": lambda x: lax.switch(x[0, 0].astype(int), [jnp.sin, jnp.cos, jnp.exp], x),
    "custom_jvp_call": jax.nn.relu,
    "custom_linear_solve": lambda x: cg(lambda v: x @ v, x[0]),
    "custom_vjp_call": backward,
    "custom_vmap_call": jax.custom_batching.sequential_vmap(lambda x: x.sum(0)),
    "jit": jax.jit(lambda x: x.sum(0)),
    "scan": lambda x: lax.scan(lambda c, row: (c + row @ x, row[:2]), x[0], x[:3]),
    "while": lambda x: lax.while_loop(lambda c: c[1] < x[0, 0], lambda c: (c[0] @ x, c[1] + 1), (x[0], 0.0)),
}


def ops_of(fun):
    return flatten(jax.make_jaxpr(fun)(X), opens=lambda _: False).ops


@pytest.mark.parametrize("name", WITH_BODIES)
def test_bodies_take_and_give_the_ports_that_we_say(name):
    op = next(op for op in ops_of(WITH_BODIES[name]) if op.name == name)
    assert bodies_of(op)
    for body in bodies_of(op):
        graph = flatten(body.jaxpr)
        for port, value in links(body, graph):
            outside = op.shapes[port][port in body.stacked :] if port < len(op.ports) else ()
            assert graph.avals[value].shape == outside
        assert all(op.shapes[last] == op.shapes[first] for last, first in body.carries.items())
        assert len(body.carries) == {"scan": 1, "while": 2, "custom_linear_solve": 1}.get(name, 0)


def others(x):
    image = x[None, :, :, None]
    lax.conv_general_dilated(
        image, image[0, :2, :2, :, None], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    lax.reduce_window(x, -np.inf, lax.max, (2, 1), (2, 1), "VALID")
    x[IDS], x.at[IDS].set(0), x.T[1:].reshape(-1), x.sum(0), x.cumsum(0), jnp.tile(x, 2), jnp.pad(x, 1), x @ x
    jnp.sort(x), lax.dynamic_slice(x, (0, 0), (1, 1)), lax.iota(int, 2), lax.reduce_precision(x, 5, 2), x**3
    (
        jnp.fft.fft(x),
        jnp.linalg.svd(x),
        jnp.linalg.eig(x),
        lax.linalg.schur(x),
        lax.linalg.triangular_solve(x, x),
    )
    lax.approx_max_k(x, 1), lax.ragged_dot(x, x[None], np.array([4])), checkpoint_name(x, "x")
    (
        lax.with_sharding_constraint(x, jax.NamedSharding(MESH, jax.P())),
        lax.platform_dependent(x, cpu=jnp.sin, default=abs),
    )
    sharded(
        lambda x: [
            lax.all_to_all(x, "d", 0, 1, tiled=True),
            lax.all_gather(x, "d"),
            lax.psum_scatter(x, "d"),
        ][0]
    )(x)
    checkify.debug_check(x[0, 0] > 0, "positive")
    pallas.pallas_call(lambda x, y: None, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


# Only some versions or platforms have these. The tests of costs and of kernels read most of them.
ELSEWHERE = """_prim batch_dims dropout_rate ft_in layout left mask_type num_carry remat_rules score_mod
    sliding_window_length use_causal_mask variadic_args"""
OURS = "plain"


def test_each_parameter_that_the_source_reads_exists():
    source = "".join(path.read_text() for path in Path(remat.__file__).parent.rglob("*.py"))
    source = re.sub(r"(?m)^ *(>>>|\.\.\.) .*", "", source)
    read = set(re.findall(r'\b(?:params|op_params\(\w+\)|p)(?:\[|\.get\()"(\w+)"', source))
    eqns = [eqn for fun in (*WITH_BODIES.values(), others) for eqn in all_eqns(jax.make_jaxpr(fun)(X))]
    present = {key for eqn in eqns for key in (*eqn.params, *op_params(eqn))}
    if jax.config.values.get("jax_custom_vjp3"):
        present |= {"fwd_jaxpr_thunk", "num_consts"}
    if jax.config.values.get("jax_custom_jvp3"):
        present.add("jvp_jaxpr_fun")
    if jax.config.values.get("jax_remat3"):
        present.add("differentiated")
    assert len(read) > 60
    assert sorted(read - present - {*ELSEWHERE.split(), *OURS.split()}) == []


def test_a_name_is_spelt_the_same_in_every_mode():
    (eqn,) = jax.make_jaxpr(lambda x: checkpoint_name(x, "hidden"))(X).eqns
    assert (op_name(eqn), op_params(eqn)["name"]) == ("name", "hidden")


def test_an_equation_can_be_bound_again_and_put_in_another_jaxpr():
    jaxpr, other = jax.make_jaxpr(lambda x: x * X)(X), jax.make_jaxpr(lax.add)(X, X)
    np.testing.assert_array_equal(bind(jaxpr.eqns[-1], X, 2 * X)[0], 2 * X * X)
    _, constvars, consts = open_jaxpr(jaxpr)
    assert len(constvars) == len(consts)
    edited = with_eqns(
        jaxpr,
        [*jaxpr.eqns[:-1], jaxpr.eqns[-1].replace(primitive=lax.add_p, params=other.eqns[0].params)],
        (),
    )
    np.testing.assert_array_equal(flatten(edited)(2 * X)[0], 3 * X)


@pytest.mark.parametrize(
    ("fun", "effect"),
    [
        (lambda x: jax.debug.print("{}", x), Effect.PRINT),
        (lambda x: jax.debug.print("{}", x, ordered=True), Effect.PRINT),
        (lambda x: io_callback(print, None, x), Effect.CALLBACK),
        (lambda x: io_callback(print, None, x, ordered=True), Effect.CALLBACK),
        (lambda x: jax.new_ref(x)[...], Effect.ACCESS),
        (lambda x: jax.new_ref(x).__setitem__(..., x), Effect.ACCESS),
        (lambda x: jax.new_ref(x).addupdate(x), Effect.ACCESS),
        (lambda x: checkify.check(x[0, 0] > 0, "positive"), Effect.OTHER),
        (lambda x: lax.psum(x, "i"), Effect.COLLECTIVE),
        (jax.jit(lambda x: jax.new_ref(x)[...]), Effect.NONE),
    ],
)
def test_effects_are_known_by_their_class_names(fun, effect):
    assert declared_effects(jax.make_jaxpr(fun, axis_env=[("i", 2)])(X).eqns[-1]) == effect


def test_a_lowering_rule_learns_its_platform_and_devices():
    seen, probe = [], Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    mlir.register_lowering(probe, lambda context, x: seen.append(lowering_target(context)) or [x])
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(MESH, jax.P("d")))
    jax.jit(probe.bind).trace(x).lower(lowering_platforms=("cuda",))
    assert seen == [({"gpu"}, 2)]


def test_each_setting_that_the_proof_of_microbatches_compares_exists():
    """One that JAX renamed would go uncompared."""

    def more(x):
        lax.top_k(x, 1), x.astype(int), sharded(lambda x: lax.ppermute(x, "d", [(0, 1)]))(x)

    eqns = [eqn for fun in (others, more) for eqn in all_eqns(jax.make_jaxpr(fun)(X))]
    present = {key for eqn in eqns for key in op_params(eqn)}
    assert sorted({*twins._SETTINGS, *twins._SETTINGS_BY_AXIS, *layouts._AXES} - present) == []
