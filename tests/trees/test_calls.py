import equinox as eqx
import jax
import jax.numpy as jnp

from remat import frozen
from remat.trees.calls import lift
from remat.trees.partition import partition
from tests.libraries import optional

nnx = optional("flax.nnx")

X = jnp.ones((3, 2))


def test_static_parts_compare_by_type_and_value_or_else_identity():
    def static(leaf):
        return partition({"x": X, "leaf": leaf})[1]

    unhashable = {1}
    leaves = [1, 1.0, True, 0.0, -0.0, float("nan"), "1", None, unhashable, {1}, X, frozen(X)]
    assert len({static(leaf) for leaf in leaves * 2}) == len(leaves)
    assert static(X) == static(jnp.zeros(5))


def test_each_array_has_an_owner_a_path_and_a_mark():
    linear = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    call = lift(linear, ["text", {"w": frozen(X)}], {"scale": jax.ShapeDtypeStruct((), "float32")})
    assert call.paths == ["fun.weight", "args[1]['w']", "kwargs['scale']"]
    assert (call.owners, call.frozen) == ([None, 1, None], [False, True, False])


def test_state_is_written_only_by_finish():
    norm = nnx.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))
    call = lift(norm, [X])
    jax.eval_shape(call.pure, *call.arrays)
    outputs = jax.jit(call.pure)(*call.arrays)
    assert (call.mutates_state, call.result_count, len(outputs)) == (True, 1, 3)
    assert (call.result(outputs).shape, norm.mean[0]) == (X.shape, 0)
    assert (call.finish(outputs).shape, norm.mean[0]) == (X.shape, 0.5)
    assert call.static == lift(norm, [X]).static != lift(norm, [X], {"use_running_average": True}).static
