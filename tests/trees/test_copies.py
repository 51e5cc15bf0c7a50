import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import remat
from remat import clone, clone_and_clear_dataptr, detach, frozen, requires_grad, thaw
from tests.helpers import assert_trees_close

Pair = collections.namedtuple("Pair", "first second")
KEEPERS = [detach, clone, clone_and_clear_dataptr, lambda x: thaw(frozen(x)), lambda x: frozen(x) * 1]


@pytest.mark.parametrize("cut", [detach, remat.detach_and_requires_grad, remat.detach_variable])
def test_detach_cuts_the_gradient(cut):
    assert jax.grad(lambda x: x * cut(({"a": [2 * x]},))[0]["a"][0])(3.0) == 6


@pytest.mark.parametrize("copy", [detach, clone])
def test_containers_marks_and_other_leaves_stay(copy):
    thing = object()
    tree = {"z": Pair(jnp.ones(2), frozen(jnp.ones(2))), "a": [None, "text", 2.5, thing]}
    result = copy(tree)
    assert (list(result), type(result["z"])) == (["z", "a"], Pair)
    assert all(a is b for a, b in zip(result["a"], tree["a"], strict=True))
    assert requires_grad(result["z"]) == (True, False)
    assert_trees_close(result["z"], tree["z"])


def test_detach_variable_takes_only_a_tuple():
    with pytest.raises(RuntimeError, match=r"^Only tuple"):
        remat.detach_variable([jnp.ones(2)])


@pytest.mark.parametrize("copy", [clone, jax.jit(clone)], ids=["eager", "jit"])
def test_a_clone_survives_donation_and_deletion(copy):
    originals = [jnp.ones(2), jnp.ones(3), jax.random.key(0)]
    clones = copy(originals)
    jax.jit(lambda x: x + 1, donate_argnums=0)(originals[0])
    originals[1].delete()
    originals[2].delete()
    assert all(x.is_deleted() for x in originals)
    assert (clones[0].sum(), clones[1].sum(), clones[2] == jax.random.key(0)) == (2, 3, True)


def test_a_clone_of_a_numpy_array_is_its_own():
    original = np.ones(2)
    copy = clone(original)
    original[0] = 5
    assert copy.tolist() == [1, 1]


def test_gradients_flow_through_a_clone():
    assert jax.grad(lambda x: x * clone([x])[0])(3.0) == 6


def test_entries_that_are_not_arrays_are_dropped():
    a = jnp.ones(2)
    assert_trees_close(clone_and_clear_dataptr([a, None, "s", frozen(a), 123]), [a, frozen(a)])
    tree = {"a": (a, 1), "b": None, "c": Pair(a, "s")}
    assert_trees_close(clone_and_clear_dataptr(tree), {"a": (a,), "c": Pair(a, None)})


def test_cleared_leaves_hold_no_memory():
    original = jax.device_put(jnp.ones((2, 3), "bfloat16"), jax.devices()[3])
    cleared, from_numpy = clone_and_clear_dataptr([original, np.ones(2, "int32")], clear_dataptr=True)
    assert (cleared.is_deleted(), from_numpy.is_deleted(), original.sum()) == (True, True, 6)
    assert (cleared.shape, cleared.dtype, cleared.sharding) == ((2, 3), original.dtype, original.sharding)


def test_cleared_tracers_are_structs():
    seen = []
    jax.jit(lambda x: seen.append(clone_and_clear_dataptr(x, clear_dataptr=True)))(jnp.ones(2))
    assert seen == [jax.ShapeDtypeStruct((2,), "float32")]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_helpers_keep_shardings(kind):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,), devices=jax.devices()[2:4])
    x = jax.device_put(jnp.arange(4.0), NamedSharding(mesh, P("x")))

    def every(x):
        return [keep(x) for keep in KEEPERS]

    results = [*every(x), *jax.jit(every)(x), clone_and_clear_dataptr(x, clear_dataptr=True)]
    with jax.set_mesh(mesh):
        results += every(x) + jax.jit(jax.shard_map(every, in_specs=P("x"), out_specs=P("x")))(x)
    assert all(result.sharding.is_equivalent_to(x.sharding, 1) for result in results)
