import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from remat import DistAttr, ProcessMesh, Replicate, Shard, dist_attr, frozen, shard_tensor

MESH = ProcessMesh([[2, 4, 5], [0, 1, 3]], ["x", "y"])
DATA = np.ones((6, 6), np.float32)


@pytest.mark.parametrize("mesh", [MESH, MESH.jax_mesh])
def test_specs_are_per_array_axis_and_placements_per_mesh_axis(mesh):
    attr = DistAttr(mesh, [None, "y", "x"])
    assert (attr.process_mesh, attr.placements, attr.dims_mapping) == (MESH, [Shard(2), Shard(1)], [-1, 1, 0])
    assert attr.sharding == NamedSharding(MESH.jax_mesh, P(None, "y", "x"))


@pytest.mark.parametrize(
    ("mesh", "specs", "message"),
    [
        ([[0, 1]], ["x"], "The mesh must be an instance of"),
        (MESH, {"x": 0}, "The sharding_specs must be an instance of list"),
        (MESH, "x", "The sharding_specs must be an instance of list"),
        (MESH, ["z"], "unknown name 'z'"),
        (MESH, ["x", "x"], "'x' repeated"),
    ],
)
def test_bad_attributes(mesh, specs, message):
    with pytest.raises(ValueError, match=message):
        DistAttr(mesh, specs)


def test_shard_wants_an_integer():
    with pytest.raises(TypeError, match="an integer; got 'x'"):
        Shard("x")


def test_placement_reads_back_from_results_structs_and_compiled_shardings():
    x = shard_tensor(DATA, MESH, [Shard(1)])
    compiled = jax.jit(jnp.transpose).lower(x).compile()
    struct = jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
    assert dist_attr(x + 1) == dist_attr(struct) == dist_attr(frozen(x)) == DistAttr(MESH, [None, "x"])
    assert dist_attr(compiled.output_shardings).placements == [Shard(0), Replicate()]
    assert dist_attr(x.T).dims_mapping == [0, -1]


def test_two_axes_on_one_dimension_keep_their_order():
    sharding = NamedSharding(MESH.jax_mesh, P(("y", "x"), None))
    attr = dist_attr(jax.device_put(DATA, sharding))
    assert (attr.placements, attr.dims_mapping, attr.sharding) == ([Shard(0)] * 2, [(1, 0), -1], sharding)


def test_arrays_off_a_mesh_have_no_attribute():
    assert [dist_attr(x) for x in (DATA, jnp.ones(2), jax.ShapeDtypeStruct((2,), "float32"))] == [None] * 3
    with pytest.raises(TypeError, match=r"jax\.tree\.map"):
        dist_attr({"w": DATA})


def test_a_tracer_hides_auto_axes():
    with pytest.raises(ValueError, match="cannot be seen"):
        jax.jit(dist_attr)(shard_tensor(DATA, MESH, [Shard(0)]))


def test_a_tracer_shows_explicit_axes_but_not_devices():
    mesh = ProcessMesh(MESH.mesh, MESH.dim_names, axis_types=AxisType.Explicit)

    @jax.jit
    def placed_like(x, y):
        attr = dist_attr(y)
        with pytest.raises(ValueError, match="hides its devices"):
            _ = attr.process_mesh.process_ids
        return shard_tensor(x, attr.process_mesh, attr.placements)

    result = placed_like(shard_tensor(DATA, mesh, []), shard_tensor(DATA, mesh, [Shard(1)]))
    assert dist_attr(result) == DistAttr(mesh, [None, "x"])
