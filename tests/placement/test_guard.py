import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import remat
from remat import DistAttr, ProcessMesh, Shard, dist_attr, shard_tensor
from remat.testing import assert_compiles

DATA = np.arange(16, dtype=np.float32).reshape(4, 4)
SQUARE = [[0, 1], [2, 3]]


def on(ids, names, placements=(), axis_types=None):
    return shard_tensor(DATA, ProcessMesh(ids, names, axis_types=axis_types), placements)


def pointers(x):
    return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]


def names_of(x):
    return jax.typeof(x).sharding.mesh.axis_names


@pytest.fixture
def backend_compiles():
    with assert_compiles(at_most=2) as names:
        yield names


@pytest.mark.parametrize("axis_types", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("placements", [[], [Shard(1)]])
def test_one_compile_per_physical_layout(axis_types, placements, backend_compiles):
    double = remat.jit(lambda x: {"y": 2 * x})
    for ids, name, compiles in [
        ([0, 1], "x", 1),
        ([0, 1], 'dätä "y"', 1),
        ([0, 2], "x", 2),
        ([0, 1], "x", 2),
    ]:
        x = on(ids, [name], placements, axis_types)
        for _ in range(10):
            y = double(x)["y"]
        assert double.cache_info().compiles == len(backend_compiles) == compiles
        assert dist_attr(y) == dist_attr(x)
        np.testing.assert_array_equal(y, 2 * DATA)


@pytest.mark.parametrize("order", [1, -1], ids=["free first", "committed first"])
def test_numpy_free_and_committed_arrays_share_one_executable(order):
    def body(x, unused):
        return x + 1, jax.random.key(x.size), jnp.asarray(1.0), np.zeros(1, jax.dtypes.float0)

    first, second = jax.devices()[:2]
    guarded = remat.jit(body, donate_argnums=0)
    inputs = [
        (jnp.array(DATA), DATA),
        (DATA, jax.device_put(DATA, second)),
        jax.device_put((DATA, DATA), first),
    ]
    with assert_compiles(at_most=1 if order == 1 else 2) as compiled:  # The second only frees the results.
        results = [guarded(*args) for args in inputs[::order]][::order]
    assert sum("body" in name for name in compiled) == 1
    for (y, key, one, _), committed in zip(results, [False, False, True], strict=True):
        assert (y.committed, key.committed, one.weak_type) == (committed, committed, True)
        assert (y.tolist(), jax.random.key_data(key).tolist()) == ((DATA + 1).tolist(), [0, 16])
    assert guarded(jax.device_put(DATA, second), DATA)[0].devices() == {second}
    assert guarded.cache_info().compiles == 2


def on_second(x, unused):
    return jax.device_put(x, jax.sharding.NamedSharding(jax.sharding.Mesh(jax.devices()[1], ()), P())) + 1


@pytest.mark.parametrize("order", [1, -1], ids=["free first", "committed first"])
@pytest.mark.parametrize("options", [{}, {"keep_unused": True}], ids=["pruned", "kept"])
@pytest.mark.parametrize(
    "body",
    [lambda x, unused: (x + 1, x), lambda x, unused: jax.device_put(x, jax.devices()[1]) + 1, on_second],
    ids=["plain", "to a device", "to a sharding"],
)
def test_results_are_placed_and_committed_as_jax_has_them(body, options, order):
    first, second = (jax.device_put(DATA, device) for device in jax.devices()[:2])
    calls = [(DATA, DATA), (DATA, second), (second, DATA), (second, second)]
    calls += [] if body is on_second else [(first, DATA), (DATA, first)]
    ours, theirs = remat.jit(body, **options), jax.jit(lambda *args: body(*args), **options)
    for args in calls[::order]:
        for a, b in zip(*(jax.tree.leaves(f(*args)) for f in (ours, theirs)), strict=True):
            assert (a.devices(), a.committed, a.tolist()) == (b.devices(), b.committed, b.tolist())
    assert options or ours.cache_info().compiles <= 2


def test_a_batch_from_anywhere_shares_the_executable_of_its_in_sharding():
    x = on([0, 1], ["x"], [Shard(0)])
    double = remat.jit(lambda x: 2 * x, in_shardings=x.sharding)
    for batch in (DATA, jnp.array(DATA), x):
        assert (dist_attr(y := double(batch)), y.tolist()) == (dist_attr(x), (2 * DATA).tolist())
    assert double.cache_info().compiles == 1


def test_a_renamed_call_donates_and_copies_nothing():
    step = remat.jit(lambda x: x + 1, donate_argnums=0)
    step(on([0, 1], ["x"], [Shard(0)]))
    x = on([0, 1], ["y"], [Shard(0)]) * 1
    before = pointers(x)
    y = step(x)
    assert (x.is_deleted(), pointers(y), step.cache_info().compiles) == (True, before, 1)


def sum_over_a(x):
    sharding = jax.typeof(x).sharding
    spec = P(*sharding.mesh.axis_names)
    return jax.shard_map(lambda x: jax.lax.psum(x, "a"), mesh=sharding.mesh, in_specs=spec, out_specs=spec)(x)


def constrain_to_a(x):
    return jax.lax.with_sharding_constraint(x, NamedSharding(jax.typeof(x).sharding.mesh, P("a")))


def call_back_with_names(x):
    shift = ord(names_of(x)[0])
    return jax.pure_callback(lambda x: x + shift, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y: sum_over_a(x),
        lambda x, y: constrain_to_a(x),
        lambda x, y: x + ord(names_of(x)[0]),
        lambda x, y: x + DATA * ord(names_of(x)[0]),
        lambda x, y: 2 * (x if names_of(x)[0] == "a" else y),
        lambda x, y: (x, jnp.asarray(1.0) if names_of(x)[0] == "a" else jnp.float32(1)),
        lambda x, y: call_back_with_names(x),
    ],
    ids=["collective", "constraint", "scalar", "constant", "argument", "weak type", "callback"],
)
def test_a_body_that_depends_on_names_gets_its_own_program(body):
    guarded = remat.jit(body)
    for names in ["a", "b"], ["b", "a"]:
        x = on(SQUARE, names, [Shard(0), Shard(1)])
        results = map(jax.tree.leaves, (guarded(x, -x), jax.jit(body)(x, -x)))
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_array_equal(ours, theirs)
            assert (ours.sharding, ours.weak_type) == (theirs.sharding, theirs.weak_type)
    assert guarded.cache_info().compiles == 2


def test_a_body_that_names_the_same_physical_axis_shares_its_program():
    @remat.jit
    def total(x, mesh):
        name = mesh.dim_names[0]
        summed = jax.shard_map(
            lambda x: jax.lax.psum(x, name), mesh=mesh.jax_mesh, in_specs=P(name), out_specs=P()
        )
        return summed(x), mesh

    for names in ["a", "b"], ["b", "a"]:
        y, mesh = total(on(SQUARE, names, [Shard(0)]), ProcessMesh(SQUARE, names))
        np.testing.assert_array_equal(y, DATA[:2] + DATA[2:])
        assert mesh == dist_attr(y).process_mesh == ProcessMesh(SQUARE, names)
    assert total.cache_info().compiles == 1


def test_devices_chosen_by_the_body_or_the_context_are_part_of_the_layout():
    place = remat.jit(lambda x, mesh: shard_tensor(x, mesh, [Shard(0)]), static_argnums=1)
    ones = remat.jit(lambda: jnp.ones(2))
    for ids, name, compiles in [([0, 1], "x", 1), ([0, 1], "y", 1), ([2, 3], "x", 2)]:
        mesh = ProcessMesh(ids, [name])
        assert dist_attr(place(DATA, mesh)) == DistAttr(mesh, [name])
        with jax.set_mesh(mesh.jax_mesh):
            assert dist_attr(ones()).process_mesh == mesh
        assert place.cache_info().compiles == ones.cache_info().compiles == compiles
    for device in jax.devices()[:2]:
        with jax.default_device(device):
            assert ones().devices() == {device}


def test_trace_contexts_are_never_served_stale():
    setting = jax.make_user_context(1.0)
    scale = remat.jit(lambda x: x * setting.value)
    x = jnp.ones(())
    with setting(3.0):
        assert scale(x) == 3
    assert scale(x) == 1
    with jax.enable_x64():
        assert scale(1.0).dtype == "float64"
    assert scale(1.0).dtype == "float32"


def test_static_arguments_by_position_or_name():
    @remat.jit(static_argnames="power")
    def raised(x, power, *, shift=0):
        return x**power + shift

    x = jnp.array(3)
    assert [raised(x, 2), raised(x, power=3), raised(x, 2, shift=1)] == [9, 27, 10]
    assert raised(x, 2.0).dtype == "float32"
    with pytest.raises(ValueError, match="Non-hashable static"):
        raised(x, [2])
    with pytest.raises(TypeError, match="abstract array"):
        raised("text", 2)


def test_outer_transformations():
    cube = remat.jit(lambda x: jnp.sum(x**3))
    x = on([0, 1], ["x"], [Shard(0)])
    np.testing.assert_allclose(jax.grad(cube)(x), 3 * DATA**2)
    np.testing.assert_allclose(jax.jit(jax.vmap(cube))(x), (DATA**3).sum(1))
    assert jax.grad(lambda w: remat.jit(lambda x: w * x)(3.0))(1.0) == 3
    assert cube.lower(x).compile()(x) == cube(x)


def test_methods_keys_and_disable_jit():
    class Sampler:
        @remat.jit(static_argnums=0)
        def split(self, key):
            return jax.random.split(key)

    sampler = Sampler()
    for name in "xy":
        mesh = ProcessMesh([0, 1], [name])
        assert dist_attr(sampler.split(shard_tensor(jax.random.key(0), mesh, []))).process_mesh == mesh
    assert Sampler.split.cache_info().compiles == 1
    with jax.disable_jit():
        assert remat.jit(float)(jnp.ones(())) == 1


def test_a_repeated_call_skips_the_python_look_up(monkeypatch):
    double, x = remat.jit(lambda x: 2 * x), on([0, 1], ["x"])
    for _ in range(8):
        double(x)
    with monkeypatch.context() as patch:
        patch.delattr("remat.placement.guard.Leaves")
        np.testing.assert_array_equal(double(x), 2 * DATA)
    assert dist_attr(double(on([0, 1], ["y"]))).process_mesh.dim_names == ["y"]
    assert double.cache_info()[:3] == (8, 2, 1)


def test_new_devices_do_not_trace_again():
    traces = []
    negate = remat.jit(lambda x: traces.append(1) or -x)
    negate(on([0, 1], ["x"])), negate(on([2, 3], ["x"]))
    assert (len(traces), negate.cache_info().compiles) == (1, 2)


def test_a_callback_may_trace():
    shift = remat.jit(lambda x: jax.pure_callback(lambda x: jax.eval_shape(lambda: x + 1).size + x, x, x))
    assert [shift(jnp.ones(())) for _ in range(10)] == [2] * 10


def test_threads_share_one_compile():
    double, start = remat.jit(lambda x: 2 * x), threading.Barrier(6)

    def work(x):
        start.wait()
        return [dist_attr(double(x)) for _ in range(10)]

    inputs = [on([0, 1], [name], [Shard(0)]) for name in "aabbcc"]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, inputs)) == [[dist_attr(x)] * 10 for x in inputs]
    assert double.cache_info().compiles == 1


def test_the_cache_drops_the_least_recently_used():
    double = remat.jit(lambda x: 2 * x, max_size=2)
    for length, compiles in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        double(np.ones(length))
        assert double.cache_info().compiles == compiles
    assert double.cache_info() == (2, 4, 4, 2, 2)
    double.clear_cache()
    assert double.cache_info() == (0, 0, 0, 0, 2)


def test_a_packed_result_comes_back_free_after_a_committed_one():
    quantize, x = remat.jit(lambda x: x.astype(jnp.int4)), jnp.ones((8, 8))
    assert quantize(jax.device_put(x, jax.devices()[0])).committed
    assert not quantize(x).committed
