import jax
import jax.numpy as jnp
import pytest

import remat
from remat.trees.ties import hollowed, tied
from tests.helpers import assert_trees_close
from tests.libraries import optional

nnx = optional("flax.nnx")

MESH = remat.ProcessMesh([0, 1], ["x"])
COPIES = {
    "clone": remat.clone,
    "clone_and_clear_dataptr": remat.clone_and_clear_dataptr,
    "detach": remat.detach,
    "frozen": lambda tree: remat.thaw(remat.frozen(tree)),
    "name": lambda tree: remat.name(tree, "model"),
    "shard_tensor": lambda tree: remat.shard_tensor(tree, MESH, [remat.Shard(0)]),
    "a map over the hollow form": lambda tree: tied([jax.tree.map(jnp.copy, hollowed(tree))])[0],
}


class Block(nnx.Module):
    def __init__(self, weight):
        self.first = self.second = weight
        self.table = jnp.arange(2.0)


def models():
    weight, plain = nnx.Param(jnp.eye(2)), jnp.ones(2)
    block = Block(weight)
    return {"a": block, "b": [block, Block(weight)], "plain": [plain, plain]}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_what_was_shared_stays_shared(copy):
    new = copy(old := models())
    assert_trees_close(new, old)
    assert new["a"] is new["b"][0] is not new["b"][1]
    assert new["a"].first is new["a"].second is new["b"][1].first is new["b"][1].second
    assert new["a"].first is not old["a"].first


def test_a_hollow_tree_has_each_variable_once_and_each_plain_array_as_given():
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(hollowed(models()))]
    assert paths == ["['a'].first.value", "['a'].table", "['b'][1].table", "['plain'][0]", "['plain'][1]"]


def test_a_copy_of_a_hollow_tree_is_hollow():
    hollow = hollowed(models())
    assert_trees_close(remat.clone(hollow), hollow)


def test_a_tie_that_leads_out_of_the_tree_is_named_when_it_is_used():
    part = tied(hollowed(models())["b"][1])
    with pytest.raises(TypeError, match=r"shared with \['a'\]\.first"):
        part.first[...] @ jnp.ones(2)
