import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from remat.compat.jaxprs import all_eqns
from tests.helpers import assert_trees_close
from tests.planner.tiling.harness import compiled, normal, tiled

ROWS, WIDTH, VOCAB = 30, 4, 64
PARAMS = {"x": normal(ROWS, WIDTH), "embed": normal(VOCAB, WIDTH), "weight": np.float32(0.3)}
LABELS = np.arange(ROWS) * 7 % VOCAB
LARGE = ROWS * VOCAB * 2


def head(params, labels=LABELS):
    logits = params["x"] @ params["embed"].T
    nll = -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1)[:, 0]
    mask = labels % 3 > 0
    z = jax.nn.logsumexp(logits, -1) ** 2
    loss = (jnp.sum(nll * mask) + params["weight"] * z.sum()) / mask.sum() + jnp.sum(params["embed"] ** 2)
    # The last has an infinite derivative, which must not reach the loss's gradient.
    steep = jnp.sqrt(logits - logits.max(-1, keepdims=True)).max(-1)
    return loss, {"accuracy": (logits.argmax(-1) == labels).mean(), "nll": nll, "steep": steep}


def loss_of(function):
    return lambda *args: function(*args)[0]


def assert_same(transform, ours, theirs, *args, **options):
    assert_trees_close(*(compiled(transform(f), *args)(*args) for f in (ours, theirs)), **options)


def matmuls(function, *args):
    """How many dots are left in the compiled program."""
    return compiled(function, *args).as_text().count(" dot(")


TRANSFORMS = {
    "value": lambda f: lambda p: f(p)[1]["nll"],
    "aux": lambda f: lambda p: jax.tree.map(jnp.nan_to_num, jax.value_and_grad(f, has_aux=True)(p)),
    "scaled": lambda f: jax.grad(lambda p: jnp.sin(jax.jit(loss_of(f))(p) / 100)),
    "through aux": lambda f: jax.grad(lambda p: (lambda loss, aux: loss * jnp.sin(aux["nll"]).sum())(*f(p))),
    "jvp": lambda f: lambda p: jax.jvp(lambda p: (f(p)[0], f(p)[1]["nll"]), (p,), (p,)),
    "reverse over reverse": lambda f: jax.grad(lambda p: jnp.sum(jax.grad(loss_of(f))(p)["x"] ** 2)),
    "vmap of grad": lambda f: (
        lambda p: jax.vmap(lambda x: jax.grad(loss_of(f))(p | {"x": x}))(jnp.stack([p["x"], -p["x"]]))
    ),
    "grad of vmap": lambda f: jax.grad(
        lambda p: jax.vmap(lambda x: f(p | {"x": x})[0])(jnp.stack([p["x"], -p["x"]])).prod()
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_loss_made_in_the_loop_survives_transformation(name):
    ours = tiled(head, PARAMS, min_bytes=LARGE)
    assert [group.ends_in_loss for group in ours.tilings.groups] == [True]
    assert_same(TRANSFORMS[name], ours, head, PARAMS)


def test_an_unread_output_of_an_ordinary_group_adds_no_nan():
    ours = tiled(head, PARAMS, min_bytes=LARGE, is_loss=False)
    assert_same(lambda f: jax.grad(loss_of(f)), ours, head, PARAMS)


def test_extremes_of_the_logits_leave_the_head_tiled_and_share_ties_as_before():
    def loss(p):
        logits = p["x"] @ p["embed"].T
        # Rows tie at the cap a different number of times each.
        capped = logits - jax.lax.stop_gradient(logits) + jax.lax.stop_gradient(jnp.minimum(logits, 2))
        return jnp.tanh(logits).mean(), (capped.max(), logits.min(), jnp.isfinite(logits).all())

    def with_extremes(f):
        return jax.value_and_grad(lambda p: (lambda a, b: (a + b[0] * b[1], b))(*f(p)), has_aux=True)

    ours = tiled(loss, PARAMS, min_bytes=LARGE)
    assert [group.ends_in_loss for group in ours.tilings.groups] == [True]
    assert_same(with_extremes, ours, loss, PARAMS)


def test_a_loss_of_complex_inputs_is_made_in_the_loop():
    def loss(z):
        return jnp.tanh(abs(z @ PARAMS["embed"].T)).sum()

    z = PARAMS["x"] + 1j * PARAMS["x"][::-1]
    ours = tiled(loss, z, min_bytes=LARGE)
    assert [group.ends_in_loss for group in ours.tilings.groups] == [True]
    assert_same(lambda f: lambda z: (jax.grad(f)(z), jax.jvp(f, (z,), (z * z,))), ours, loss, z)


@pytest.mark.parametrize("is_loss", [True, False])
def test_doubles_need_no_implicit_promotion(is_loss):
    def loss(x):
        return jnp.tanh(x @ x.T).sum()

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        x = normal(VOCAB, WIDTH).astype(np.float64)
        ours = tiled(loss, x, min_bytes=LARGE, tiles=5, is_loss=is_loss)
        assert len(ours.tilings.groups) == 1
        assert_same(jax.value_and_grad, ours, loss, x, rtol=1e-12)


def test_it_runs_without_jit():
    def loss(x):
        return jnp.tanh(x @ PARAMS["embed"].T).sum()

    assert_trees_close(
        jax.grad(tiled(loss, PARAMS["x"], min_bytes=LARGE))(PARAMS["x"]), jax.grad(loss)(PARAMS["x"])
    )


def test_the_loss_recomputes_nothing_and_frozen_inputs_cost_no_gradient():
    ours = tiled(head, PARAMS, LABELS, min_bytes=LARGE)
    assert matmuls(jax.value_and_grad(ours, has_aux=True), PARAMS, LABELS) == 3
    assert matmuls(jax.value_and_grad(lambda x, p: ours(p | {"x": x}, LABELS)[0]), PARAMS["x"], PARAMS) == 2


@pytest.mark.parametrize("tail", [jnp.log, lambda total: total * total], ids=["log", "square"])
def test_a_tail_that_is_not_affine_gives_an_ordinary_group(tail):
    def loss(p):
        return tail(jnp.exp(p["x"] @ p["embed"].T / 4).sum())

    ours = tiled(loss, PARAMS, min_bytes=LARGE)
    assert [group.ends_in_loss for group in ours.tilings.groups] == [False]
    assert_same(jax.grad, ours, loss, PARAMS)


@pytest.mark.parametrize("logits_type", [jnp.float16, jnp.float32])
def test_float16_keeps_its_loss_scaling(logits_type):
    def loss(p):
        logits = jnp.einsum("td,vd->tv", p["x"], p["embed"], preferred_element_type=logits_type)
        return jnp.tanh(logits).astype(jnp.float32).sum() * 1e-8

    params = jax.tree.map(lambda x: x.astype(np.float16), PARAMS)
    ours = tiled(loss, params, min_bytes=LARGE)
    assert_same(lambda f: jax.grad(lambda p: f(p) * 1e8), ours, loss, params, rtol=1e-2)


def mlp(p):
    return jnp.tanh(p["x"] @ p["embed"].T) @ p["embed"]


def test_a_checkpoint_that_saves_the_output_does_not_rerun_the_loop():
    ours = tiled(mlp, PARAMS, min_bytes=LARGE, is_loss=False)
    policy = jax.checkpoint_policies.save_only_these_names("out")
    region = jax.checkpoint(lambda p: jnp.sin(checkpoint_name(ours(p), "out")).sum(), policy=policy)
    # Two forward, one recomputed per tile, and four backward.
    assert matmuls(jax.value_and_grad(region), PARAMS) == 7


@pytest.mark.parametrize("is_loss", [True, False])
def test_narrow_sums_and_gradients_are_added_in_f32(is_loss):
    def loss(embed, x):
        return (x @ embed.T).astype(jnp.float32).sum()

    # In bfloat16, a running total of these 1,024 ones would stop at 256.
    embed, x = jnp.ones((VOCAB, WIDTH), jnp.bfloat16), jnp.ones((1024, WIDTH), jnp.bfloat16)
    ours = tiled(loss, embed, x, min_bytes=1024 * VOCAB, tiles=1024, is_loss=is_loss)
    gradient = compiled(jax.grad(ours), embed, x)(embed, x)
    assert gradient.dtype == jnp.bfloat16
    assert (np.asarray(gradient, np.float32) == 1024).all()


def test_a_tied_embedding_is_not_copied():
    ours = tiled(loss_of(head), PARAMS, min_bytes=LARGE)
    outside = jax.make_jaxpr(jax.grad(ours))(PARAMS).jaxpr
    assert any(eqn.primitive.name == "transpose" for eqn in all_eqns(outside))
    assert not any(eqn.primitive.name == "transpose" for eqn in outside.eqns)


def batched_head(params, labels):
    log_probs = jax.nn.log_softmax(mlp(params) @ params["embed"].T)
    return -(jax.nn.one_hot(labels, VOCAB) * log_probs).sum(-1).mean()


BATCHED = {"x": normal(2, ROWS, WIDTH), "embed": PARAMS["embed"]}, np.stack([LABELS, LABELS[::-1]])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_batch_stays_sharded(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    specs = {"x": P("data"), "embed": P()}, P("data")
    args = jax.device_put(BATCHED, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    with jax.set_mesh(mesh):
        ours = tiled(batched_head, *args, min_bytes=LARGE)
        assert len(ours.tilings.groups) == 2
        assert_same(jax.value_and_grad, ours, batched_head, *args)
        assert "all-gather" not in compiled(jax.grad(ours), *args).as_text()


def test_a_replicated_weight_is_sliced_on_explicit_axes_without_set_mesh():
    def mlp(w, x):
        return jnp.sum((jnp.tanh(x @ w) @ w.T) ** 2)

    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    w = jax.device_put(normal(4, 256) / 16, NamedSharding(mesh, P()))
    x = jax.device_put(normal(64, 4), NamedSharding(mesh, P("data")))
    ours = tiled(mlp, w, x, min_bytes=2**15, is_sharded=lambda value, axis: (value, axis) == (1, 0))
    assert [max(way.length for way in group.ways) for group in ours.tilings.groups] == [256]
    assert_same(jax.value_and_grad, ours, mlp, w, x)


def test_inside_shard_map():
    def on_mesh(loss):
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
        specs = {"x": P("data"), "embed": P()}, P("data")
        mean = jax.shard_map(
            lambda *a: jax.lax.pmean(loss(*a), "data"), mesh=mesh, in_specs=specs, out_specs=P()
        )
        return jax.value_and_grad(mean)

    def ours(*args):
        function = tiled(batched_head, *args, min_bytes=LARGE)
        assert len(function.tilings.groups) == 2
        return function(*args)

    assert_same(on_mesh, ours, batched_head, *BATCHED)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda xs, dxs: (straight_through(*xs), dxs[0]))


@pytest.mark.parametrize("is_loss", [True, False])
def test_a_custom_rule_holds_in_second_derivatives(is_loss):
    def loss(x):
        total = jnp.sin(straight_through(x @ PARAMS["embed"].T)).sum()
        return total if is_loss else total**2

    def second(f):
        def first(x):
            value, gradient = jax.value_and_grad(jax.jit(f))(x)
            return value + jnp.sum(gradient**2)

        return jax.grad(first)

    ours = tiled(loss, PARAMS["x"], min_bytes=LARGE)
    assert [group.ends_in_loss for group in ours.tilings.groups] == [is_loss]
    assert_same(second, ours, loss, PARAMS["x"])
