import jax
import jax.numpy as jnp
import pytest

from remat.compat.hlo import program_of
from remat.graph.peaks import estimated_temp_bytes
from remat.graph.sources import Source
from remat.targets import buffers
from remat.targets.breakdowns import breakdown
from remat.targets.buffers import HeldArray, Role, compiled_arrays, estimated_arrays

ARGS = jax.ShapeDtypeStruct((32, 32), "f"), jax.ShapeDtypeStruct((512, 32), "f")


def cell(w, h):
    return jnp.exp(h @ w)


def rollout(w, x):
    return jax.lax.scan(lambda h, _: (cell(w, h), None), x, length=20)[0].sum()


def total(arrays):
    return sum(array.size_bytes for array in arrays if array.is_counted)


@pytest.fixture(scope="module")
def traced():
    return jax.jit(jax.grad(rollout)).trace(*ARGS)


@pytest.mark.parametrize("has_offsets", [True, False])
def test_arrays_add_up_to_the_compilers_figure_and_a_stack_names_what_fills_it(
    traced, has_offsets, monkeypatch
):
    if not has_offsets:
        monkeypatch.setattr(buffers, "program_of", lambda compiled: (program_of(compiled)[0], {}))
    arrays = compiled_arrays(compiled := traced.lower().compile())
    assert (
        0.9 <= total(arrays) / compiled.memory_analysis().temp_size_in_bytes <= (1 if has_offsets else 1.02)
    )
    stacks = [array for array in arrays if array.shape == (20, 512, 32)]
    assert [array.role for array in stacks] == [Role.STACKED] * 2
    assert Source(__file__, cell.__code__.co_firstlineno + 1, "cell") in [array.source for array in stacks]


def test_the_fullest_moment_is_one_at_which_an_array_is_made():
    def life(number, size, start, end):
        return buffers._Life(None, (number, 0, size), start, end, False, None)

    assert buffers._fullest([life(0, 8, 0, 5), life(0, 8, 1, 5), life(1, 8, 5, 9)]) == 5


def test_estimated_arrays_add_up_to_the_estimate(traced):
    arrays = estimated_arrays(traced, ARGS)
    assert total(arrays) == estimated_temp_bytes(traced.jaxpr, [((), ())] * 2)
    assert [array.role for array in arrays if array.shape == (20, 512, 32)] == [Role.KEPT] * 2


def test_a_table_states_the_share_of_its_rows_and_scales_nothing():
    def array(size, line):
        return HeldArray(size, "int8", (size,), Role.KEPT, [Source("model.py", line)])

    table = breakdown(
        [array(200, 1), array(300, 2), array(200, 1)], 1000, lambda each: f"Of {each.size_bytes}."
    )
    assert "700 B per device, 70% of that" in table.title
    assert table.rows == [
        ["400 B", "40%", "model.py:1", "2 x int8[200]", "kept (1,2)"],
        ["300 B", "30%", "model.py:2", "int8[300]", "kept (1,3)"],
    ]
    assert table.notes[1:] == ["2. Of 200.", "3. Of 300."]
    many = breakdown([array(10, line) for line in range(100)], 1000)
    assert (len(many.rows), "85% of that" in many.title) == (85, True)
