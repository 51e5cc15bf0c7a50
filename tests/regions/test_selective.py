import jax
import jax.numpy as jnp
import pytest

import remat
from remat import CheckpointPolicy, SelectiveCheckpointContext
from remat.graph.ir import flatten
from remat.policies import offload_names, save_dots, selective
from remat.regions import dissolving
from tests.helpers import assert_trees_close
from tests.regions.meters import kept, runs

W, X = jnp.linspace(-1, 1, 15).reshape(3, 5), jnp.linspace(0.1, 1, 6).reshape(2, 3)


def block(w, x):
    return jnp.tanh(jnp.exp(x @ w) + 1).sum()


def answering(answer, name="dot_general"):
    return selective(lambda ctx, op, *args, **params: op.name == name and answer)


@pytest.mark.parametrize("answer", [*CheckpointPolicy, True, False])
def test_every_answer_is_honoured(answer):
    ours = remat.checkpoint(block, policy=answering(answer))
    replays = answer is False or "RECOMPUTE" in str(answer)
    assert runs(ours, W, X)["dot_general"] == 2 + replays
    assert runs(ours, W, X)["device_put"] == 2 * ("OFFLOAD" in str(answer))
    assert_trees_close(jax.grad(ours)(W, X), jax.grad(block)(W, X))


@pytest.mark.parametrize("stage", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_it_is_asked_about_each_op_and_again_about_each_replay(stage):
    asked = []

    def policy_fn(ctx, op, *args, **params):
        assert all(isinstance(x, jax.Array) for x in (ctx.op_output, *args))
        asked.append((ctx.is_recompute, op.name, ctx.op_output.shape))
        return op is jax.lax.dot_general_p and "dimension_numbers" in params

    ours = stage(remat.checkpoint(block, policy=selective(policy_fn)))
    forward = [(False, name, (2, 5)) for name in ("dot_general", "exp", "add", "tanh")] + [
        (False, "reduce_sum", ())
    ]
    jax.eval_shape(lambda *args: ours(*args), W, X)
    assert asked == forward
    jax.eval_shape(jax.grad(ours), W, X)
    assert asked[-8:] == forward + [(True, name, (2, 5)) for name in ("exp", "add", "tanh")]


def test_it_can_decide_from_the_output():
    by_size = selective(lambda ctx, op, *args, **params: op.name == "exp" and ctx.op_output.nbytes == 40)
    assert kept(remat.checkpoint(block, policy=by_size), W, X) == [(2, 5)]


def test_an_answer_that_changes_is_an_error_every_time():
    ours = jax.jit(
        remat.checkpoint(lambda x: jnp.sin(x), policy=selective(lambda ctx, *_, **__: ctx.is_recompute))
    )
    ours(1.0)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"changed its answer about sin at .*test_selective.py"):
            jax.grad(ours)(1.0)


def test_a_wrong_answer_names_the_op():
    with pytest.raises(TypeError, match="returned 'yes' for dot_general"):
        remat.checkpoint(block, policy=answering("yes"))(W, X)
    with pytest.raises(TypeError, match=r"Wrap a function .* in policies\.selective"):
        remat.checkpoint(block, policy=lambda *_, **__: CheckpointPolicy.MUST_SAVE)(W, X)


def test_the_context_can_be_built_directly():
    context = SelectiveCheckpointContext(is_recompute=False, op_output=X)
    assert (context.is_recompute, context.op_output is X) == (False, True)
    assert SelectiveCheckpointContext(is_recompute=True).op_output is None


@pytest.mark.parametrize(
    ("policy", "labels"),
    [
        (None, []),
        (save_dots | answering(True), []),
        (answering(CheckpointPolicy.MUST_SAVE) | save_dots, [dissolving.MUST_SAVE_LABEL]),
        (answering(CheckpointPolicy.MUST_RECOMPUTE), [dissolving.MUST_RECOMPUTE_LABEL]),
        (offload_names("mine"), [dissolving.MUST_OFFLOAD_LABEL]),
    ],
)
def test_a_dissolved_region_is_inline_and_marks_only_musts(policy, labels):
    @jax.jit
    @remat.checkpoint(policy=policy)
    def f(w, x):
        assert remat.is_in_recompute()
        return remat.name(x @ w, "mine")

    jax.eval_shape(f, W, X)
    with dissolving.dissolved():
        ops = flatten(jax.make_jaxpr(f)(W, X)).ops
    assert [op.params.get("name", op.name) for op in ops] == ["dot_general", *labels, "mine"]
