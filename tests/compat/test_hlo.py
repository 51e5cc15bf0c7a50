"""Canaries for how XLA describes a compiled program."""

import jax
import jax.numpy as jnp
import numpy as np

from remat.compat.hlo import collectives, phase_of, program_of

X = jax.ShapeDtypeStruct((64, 32), "float32")


def gram(x):
    return x.T[:4] @ (x @ x.T)


def test_a_temporary_has_its_type_extent_and_frames():
    compiled = jax.jit(gram).lower(X).compile()
    outermost, extents = program_of(compiled)
    (maker, index), (_, offset, size) = max(extents.items(), key=lambda item: item[1][2])
    assert (maker.arrays[index], size) == (("float32", (64, 64)), 64 * 64 * 4)
    assert offset + size <= compiled.memory_analysis().temp_size_in_bytes
    assert next(maker.frames()) == (__file__, gram.__code__.co_firstlineno + 1, "gram")
    assert all(outermost.index(maker) < outermost.index(reader) for reader in maker.readers)


def test_dtypes_have_their_names():
    names = ["bool", "int8", "int32", "uint16", "float16", "bfloat16", "float32", "complex64"]
    compiled = jax.jit(lambda x: [x.astype(name) for name in names]).lower(X).compile()
    assert [dtype for dtype, _ in program_of(compiled)[0][-1].arrays.values()] == names


def test_names_tell_the_passes_apart():
    step = jax.value_and_grad(lambda x: jax.checkpoint(lambda x: jnp.sin(x).sum())(x))
    lines = jax.jit(step).lower(X).as_text(debug_info=True).splitlines()
    found = {op: {phase_of(line) for line in lines if f'/{op}"' in line} for op in ("sin", "cos", "mul")}
    assert found == {"sin": {"forward"}, "cos": {"recomputed"}, "mul": {"gradient"}}


def test_collectives_count_for_each_trip_of_a_loop():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("d",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    def spread(x):
        x = jax.lax.scan(lambda x, _: (jnp.sin(x + jax.lax.psum(x, "d")), None), x, length=5)[0]
        return jax.lax.all_gather(x, "d", tiled=True)

    assert collectives(jax.jit(spread).lower(X).compile()) == {"all-reduce": 5, "all-gather": 1}
