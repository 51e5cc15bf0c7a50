import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from remat import DistAttr, ProcessMesh, Replicate, Shard, dist_attr, frozen, requires_grad, shard_tensor
from tests.helpers import aligned_zeros

IDS = [[2, 4, 5], [0, 1, 3]]
MESH = ProcessMesh(IDS, ["x", "y"])
DATA = np.arange(36, dtype=np.float32).reshape(6, 6)
AXIS_TYPES = pytest.mark.parametrize(
    "types", [AxisType.Auto, AxisType.Explicit, (AxisType.Explicit, AxisType.Auto)], ids=str
)


def piece(x, device):
    return next(np.asarray(shard.data) for shard in x.addressable_shards if shard.device.id == device)


@pytest.mark.parametrize("mesh", [MESH, MESH.jax_mesh])
@pytest.mark.parametrize(
    ("placements", "on_device_1"),
    [
        ([Shard(0), Shard(-1)], DATA[3:, 2:4]),
        ([Shard(0), Shard(0)], DATA[4:5]),
        ([Shard(1)], DATA[:, 3:]),
        ([], DATA),
    ],
)
def test_each_device_gets_its_piece(mesh, placements, on_device_1):
    x = shard_tensor(DATA, mesh, placements)
    assert isinstance(x, jax.Array)
    np.testing.assert_array_equal(piece(x, 1), on_device_1)


@pytest.mark.parametrize("data", [DATA.tolist(), tuple(DATA.tolist()), jnp.asarray(DATA)])
def test_lists_and_jax_arrays(data):
    np.testing.assert_array_equal(shard_tensor(data, MESH, [Shard(0)]), DATA, strict=True)


def test_a_pytree_takes_one_list_or_a_function_and_keeps_other_leaves():
    params = {"w": DATA, "b": [1.0] * 6, "rate": 0.1, "act": jnp.tanh, "key": jax.random.key(0)}
    placed = shard_tensor(
        params, MESH, lambda path, leaf: [Shard(-1)] if path[0].key != "key" else [], dtype="bfloat16"
    )
    assert list(placed) == list(params)
    assert (placed["rate"], placed["act"], placed["key"].dtype) == (0.1, jnp.tanh, params["key"].dtype)
    assert (dist_attr(placed["w"]).dims_mapping, dist_attr(placed["b"]).dims_mapping) == ([-1, 0], [0])
    assert [x.sharding.shard_shape(x.shape) for x in shard_tensor([DATA, DATA[0]], MESH, [Shard(0)])] == [
        (3, 6),
        (3,),
    ]


@AXIS_TYPES
def test_moving_to_other_devices_is_differentiable(types):
    mesh, other = ProcessMesh(IDS, ["x", "y"], axis_types=types), ProcessMesh([[7, 6]], axis_types=types)
    x = shard_tensor(DATA, mesh, [Shard(0)])
    assert dist_attr(shard_tensor(x, other, [Shard(1)])) == DistAttr(other, [None, "d0"])
    moved, pull_back = jax.vjp(lambda x: shard_tensor(x, other, [Shard(1), Shard(0)]), x)
    np.testing.assert_array_equal(pull_back(moved)[0], DATA)


@AXIS_TYPES
@pytest.mark.parametrize("source", ["argument", "sharded argument", "constant"])
def test_inside_jit_the_placement_shows_in_the_compiled_output(types, source):
    def place(x):
        mesh = ProcessMesh(IDS, ["x", "y"], axis_types=types)
        return shard_tensor(DATA if source == "constant" else x, mesh, [Shard(1), Shard(0)])

    mesh = ProcessMesh(IDS, ["x", "y"], axis_types=types)
    x = shard_tensor(DATA, mesh, [Shard(0)]) if source == "sharded argument" else DATA
    compiled = jax.jit(place).lower(x).compile()
    assert dist_attr(compiled.output_shardings) == DistAttr(mesh, ["y", "x"])
    np.testing.assert_array_equal(compiled(x), DATA)


def test_gradients_and_vmap_inside_jit():
    def loss(row):
        return jnp.sum(shard_tensor(row, MESH, [Shard(0)]) ** 2)

    np.testing.assert_array_equal(jax.jit(jax.vmap(jax.grad(loss)))(DATA), 2 * DATA)


def test_a_struct_gains_a_sharding():
    struct = shard_tensor(jax.ShapeDtypeStruct((6, 6), "float32"), MESH, [Shard(1)], dtype=jnp.bfloat16)
    assert struct == jax.ShapeDtypeStruct((6, 6), "bfloat16", sharding=DistAttr(MESH, [None, "x"]).sharding)


def test_float64_needs_x64():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        shard_tensor(DATA, MESH, [], dtype="float64")
    with jax.enable_x64():
        assert shard_tensor([0.1], MESH, [], dtype="float64").item() == 0.1


def test_place_picks_the_platform():
    assert dist_attr(shard_tensor(DATA, MESH, [], place="cpu:0")).process_mesh == MESH
    for place, message in [("tpu", "no tpu devices"), ("cpu:9", "only 8"), ("gpu:x", "names no platform")]:
        with pytest.raises(ValueError, match=message):
            shard_tensor(DATA, MESH, [], place=place)


@pytest.mark.parametrize(
    ("mark", "stop_gradient", "wants_gradient"),
    [(frozen, None, False), (frozen, False, True), (jnp.asarray, None, True), (jnp.asarray, True, False)],
)
def test_stop_gradient_sets_clears_or_inherits_the_mark(mark, stop_gradient, wants_gradient):
    x = shard_tensor(mark(DATA), MESH, [Shard(0)], stop_gradient=stop_gradient)
    assert requires_grad(x) is wants_gradient
    assert dist_attr(x).placements == [Shard(0), Replicate()]
    np.testing.assert_array_equal(jax.grad(lambda x: jnp.sum(x * 1))(x), np.full((6, 6), wants_gradient))


@pytest.mark.parametrize(
    ("data", "placements", "error", "message"),
    [
        ({"w": DATA[:, :4]}, [Shard(0), Shard(1)], ValueError, r"data\['w'\].*dimension 1.*mesh axis 'y'"),
        (DATA[:3], [Shard(0), Shard(0)], ValueError, "by 6, the size of mesh axis 'x' times 'y'"),
        ({"b": DATA[0]}, [Shard(1)], ValueError, r"data\['b'\].*no dimension 1"),
        (DATA, [Replicate()] * 3, ValueError, "3 placements"),
        (DATA, ["x", None], TypeError, r"Shard\(dim\) or Replicate\(\)"),
        (DATA, Shard(0), TypeError, "must be a list"),
        ([[1, 2], [3]], [], ValueError, "ragged"),
        ("text", [], TypeError, "takes arrays"),
    ],
)
def test_bad_requests(data, placements, error, message):
    with pytest.raises(error, match=message):
        shard_tensor(data, MESH, placements)


def test_integers_are_never_wrapped_round():
    mesh = ProcessMesh([3, 1])
    assert 3 in mesh
    assert 0 not in mesh
    with pytest.raises(ValueError, match=r"data\['ids'\] has integers that do not fit in int32"):
        shard_tensor({"ids": [2**40, 1]}, mesh, [])
    assert shard_tensor([2**40, 1], mesh, [], dtype="float32").tolist() == [2**40, 1]


def test_refilling_a_numpy_buffer_does_not_change_the_result():
    buffer = aligned_zeros(32)
    placed = shard_tensor(buffer, ProcessMesh([0, 1]), [Shard(0)]).block_until_ready()
    buffer[:] = 1
    assert not np.asarray(placed).any()
