import gc
import weakref
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import remat
from remat import ProcessMesh, ScheduleChunk, ScheduleNode, Shard, shard_tensor
from tests.helpers import assert_trees_close
from tests.pipeline.models import batch, layer, layer_params, normal, squared_error, whole_batch

X = np.float32([1, 2])


def double(x):
    return 2 * x


def is_reset(node):
    return all(getattr(node, name) is None for name in ("inputs", "outputs", "labels", "scale_loss_factor"))


@pytest.mark.parametrize(
    ("factor", "output_grad", "scaler", "expected"),
    [
        (None, None, None, [2, 2]),
        (4, None, None, [0.5, 0.5]),
        (None, None, 8, [16, 16]),
        (None, None, SimpleNamespace(scale=8.0), [16, 16]),
        (None, None, SimpleNamespace(scale=lambda x: 8 * x), [16, 16]),
        (4, None, 8, [4, 4]),
        (None, np.array([10, 20]), 8, [20, 40]),
        (None, (np.float32([10, 20]),), None, [20, 40]),
        (None, (None,), None, [0, 0]),
    ],
)
def test_factors_scalers_and_cotangents(factor, output_grad, scaler, expected):
    node = ScheduleNode(double, name="double")
    assert (node.name, node.fwd_func, is_reset(node)) == ("double", double, True)
    node.scale_loss_factor = factor
    np.testing.assert_array_equal(node.forward(X), 2 * X / (factor or 1))
    assert node.inputs is X
    assert_trees_close(node.backward(output_grad, scaler), (np.float32(expected),))
    assert is_reset(node)


def test_labels_and_keywords_reach_the_function():
    node = ScheduleNode(lambda x, labels, *, how, shift: getattr(jnp, how)(x * labels + shift))
    node.labels = np.float32([3, 5])
    assert node.forward(X, how="sum", shift=np.float32(1)) == 15
    assert_trees_close(node.backward(), (np.float32([3, 5]),))


def test_there_is_one_gradient_per_leaf_and_nodes_chain():
    def first(inputs):
        x, nothing, ids, fixed, text = inputs
        assert isinstance(fixed, jax.Array)
        return {"a": x * fixed, "b": nothing, "c": ids, "d": (text, remat.frozen(x), jnp.sin(x))}

    a, b = ScheduleNode(first), ScheduleNode(lambda y: y["a"] * y["c"] + y["d"][1])
    b.forward(a.forward([X, None, np.int32([1, 2]), remat.frozen(X + 1), "text"]))
    between = b.backward()
    assert [entry is not None for entry in between] == [True, False, False, False, False, True]
    assert_trees_close(a.backward(between), (np.float32([2, 6]), None, None, None, None))


def test_none_in_a_cotangent_is_zero_for_a_leaf_or_a_subtree():
    node = ScheduleNode(lambda x: {"a": 2 * x, "b": (3 * x, 5 * x)})
    for cotangent in ({"a": X, "b": None}, {"a": X, "b": (None, None)}, (X, None, None)):
        node.forward(X)
        assert_trees_close(node.backward(cotangent), (2 * X,))


def test_a_second_forward_replaces_the_first():
    node = ScheduleNode(jnp.square)
    node.forward(X)
    node.forward(np.float32([5]))
    assert node.backward() == (10,)


def test_refilling_a_numpy_input_does_not_change_the_gradient():
    node, buffer = ScheduleNode(lambda x: x * x), X.copy()
    node.forward(buffer)
    buffer[:] = 0
    assert_trees_close(node.backward(), (2 * X,))


def test_a_node_keeps_neither_its_result_nor_a_copy_of_the_weights():
    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    w, x = jnp.asarray(normal(0, 128, 128)), jnp.asarray(normal(1, 1, 128))
    node = ScheduleNode(lambda w, x: jnp.exp(x @ w.astype(jnp.bfloat16).T), params=w)
    before = live_bytes()
    result = weakref.ref(node.forward(x))
    assert 0 < live_bytes() - before < w.nbytes / 16
    assert result() is None
    assert (node.outputs.shape, node.outputs.dtype) == ((1, 128), jnp.float32)
    node.reset()
    assert live_bytes() == before


def test_parameter_gradients_add_up_until_cleared_and_nothing_compiles_twice(compiles):
    params, (x, labels) = layer_params(2), batch()
    nodes = [ScheduleNode(layer, params=own) for own in params]
    loss = ScheduleNode(squared_error)
    chunk = ScheduleChunk([ScheduleChunk(nodes), loss])
    for index, rows in enumerate(np.split(np.arange(8), 2)):
        first = len(compiles)
        loss.labels, loss.scale_loss_factor = labels[rows], 2
        chunk.forward(x[rows])
        chunk.backward(scaler=1.0)
        assert (len(compiles) > first) == (index == 0)
    _, expected = whole_batch([layer] * 2, squared_error, params, x, labels)
    assert_trees_close([node.param_grads for node in nodes], expected)
    nodes[0].clear_grads()
    assert nodes[0].param_grads is None


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shardings_stay_and_new_axis_names_compile_nothing(kind):
    def stage(w, x):
        return jnp.tanh(x @ w)

    node = ScheduleNode(stage)
    for ids, name, count in [([0, 1], "x", 1), ([0, 1], "y", 1), ([0, 2], "x", 2)]:
        mesh = ProcessMesh(ids, [name], axis_types=kind)
        node.params, node.param_grads = shard_tensor(normal(0, 6, 6), mesh, []), None
        x = shard_tensor(batch()[0], mesh, [Shard(0)])
        y = node.forward(x)
        (dx,) = node.backward(y)
        assert remat.dist_attr(y) == remat.dist_attr(dx) == remat.dist_attr(x)
        assert [info.compiles for info in node.cache_info()] == [count, count]


@pytest.mark.parametrize(
    ("cotangent", "message"),
    [
        ({"a": X, "b": X[:1]}, r"'pair'.*output\['b'\] has shape \(2,\).*has shape \(1,\)"),
        ({"a": X, "c": X}, r"'pair'.*nothing for output\['b'\], and output_grad\['c'\]"),
        ((X, X, X), r"'pair'.*flat tuple of 2"),
        (X, r"'pair'.*nothing for output\['a'\]"),
        ((X, "text"), r"'pair'.*output\['b'\].*is 'text'"),
    ],
)
def test_a_wrong_cotangent_is_named_and_loses_nothing(cotangent, message):
    node = ScheduleNode(lambda x: {"a": x, "b": 2 * x}, name="pair")
    node.forward(X)
    with pytest.raises(ValueError, match=message):
        node.backward(cotangent)
    assert_trees_close(node.backward(), (np.float32([3, 3]),))


def test_misuse_is_named():
    node = ScheduleNode(double, name="early")
    with pytest.raises(RuntimeError, match=r"'early'.*Call forward first"):
        node.backward()
    node.forward(X)
    with pytest.raises(TypeError, match="scaler='big' gives no factor"):
        node.backward(scaler="big")
    node.scale_loss_factor = 0
    with pytest.raises(ValueError, match="non-zero number"):
        node.forward(X)
    with pytest.raises(TypeError, match=r"nodes\[1\] is a function"):
        ScheduleChunk([node, double])
    with pytest.raises(ValueError, match="in the chunk twice"):
        ScheduleChunk([node, ScheduleChunk([node])])


def test_an_output_without_a_cotangent_adds_no_nan():
    first = ScheduleNode(lambda x: (2 * x, jnp.linalg.norm(x), jnp.log(x)))
    first.forward(jnp.zeros(2))
    assert first.backward((jnp.ones(2), None, None))[0].tolist() == [2, 2]


def test_dicts_keep_their_order_from_node_to_node():
    nodes = [ScheduleNode(lambda x: {"z": x, "a": 3 * x}), ScheduleNode(lambda d: next(iter(d.values())))]
    chunk = ScheduleChunk(nodes)
    assert (chunk.forward(jnp.ones(())), chunk.backward()) == (1, (1,))


@pytest.mark.parametrize(("dtype", "large"), [("bfloat16", 256), ("float16", 2048)])
def test_narrow_gradients_add_up_in_float32_until_the_user_replaces_them(dtype, large):
    one = jnp.ones((), dtype)
    node = ScheduleNode(lambda p, x: (p["a"] + p["b"]) * x, params={"a": one, "b": one})
    for step, x in enumerate([large, 1, 1, 1, 1]):
        node.forward(x * one)
        node.backward()
        if step == 1:
            node.param_grads["b"] = 0 * one
    assert_trees_close(node.param_grads, {"a": (large + 4) * one, "b": 3 * one}, rtol=0)
