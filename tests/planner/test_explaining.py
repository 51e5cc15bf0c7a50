"""What plans and refusals say."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import remat
from remat.planner.emit.explain import Decision, decision_table
from remat.planner.planning import measured_again
from remat.planner.trace.program import Program
from remat.planner.verify.measuring import GradientStep
from tests.planner.toys import chain, chain_args, head, head_args
from tests.targets.standin import device_of


def on_mesh(shape, dtype="f", spec=("d",)):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), ("d",))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def refusal(loss, *args, **options):
    """The message on one line, and the share of the floor that its rows add up to."""
    with pytest.raises(remat.BudgetError) as caught:
        remat.plan(loss, *args, budget=2, **options)
    assert max(map(len, str(caught.value).splitlines()[1:])) <= 80
    rows = re.findall(r"^ *([\d.]+) (\w*B) +\d+%", str(caught.value), re.MULTILINE)
    share = (
        sum(float(size) * 1024 ** "BKM".index(unit[0]) for size, unit in rows) / caught.value.minimum_bytes
    )
    text = " ".join(str(caught.value).split())
    assert int(re.search(r"(\d+)% of that", text)[1]) == pytest.approx(100 * share, abs=1)
    return text, share


def both_ways(w, x):
    scores = x @ w @ x.T
    return jnp.sin(jnp.fft.fft2(scores).real).sum()


def test_a_refusal_accounts_for_the_floor_and_says_why_it_is_not_tiled():
    text, share = refusal(both_ways, jnp.eye(4), jnp.ones((256, 4)))
    assert 0.8 <= share <= 1.01
    assert re.search(r"test_explaining\.py:\d+ (\d x )?(float32|complex64)\[256,256\]", text)
    assert re.search(r"It is not tiled. .* fft at \S+ mixes positions", text)
    assert "estimate" not in text


def test_a_refusal_says_when_tiling_is_off():
    text, share = refusal(head, *head_args(), tile=False)
    assert 0.8 <= share <= 1.01
    assert "Tiling is turned off" in text


def test_a_refusal_names_a_gathered_weight():
    def loss(scale, x, table):
        logits = jax.lax.with_sharding_constraint(x * scale @ table, x_type.sharding)
        return jnp.sin(logits).sum()

    x_type = on_mesh((8, 512))
    text, share = refusal(loss, on_mesh((512,), spec=()), x_type, on_mesh((512, 1024), spec=(None, "d")))
    assert 0.8 <= share <= 1.01
    assert re.search(r"float32\[512,1024\] (Why: )?gathered", text)


def test_a_program_that_the_compiler_refuses_gets_an_estimate():
    with device_of(1024):
        text, share = refusal(head, *head_args(), tile=False)
    assert 0.8 <= share <= 1.01
    assert re.search(r"These figures are estimates.*toys\.py:\d+ (\d x )?float32\[256,256\]", text)


def test_the_largest_untiled_value_may_lie_inside_an_op():
    @jax.custom_jvp
    def energy(x):
        return jnp.sort(x @ x.T, axis=None)[: x.size].reshape(x.shape)

    energy.defjvp(lambda xs, ts: (energy(*xs), ts[0]))
    ws, x = chain_args(layers=12, rows=24)
    plan = remat.plan(lambda ws, x: chain(ws, energy(x @ ws[0])), ws, x, budget=0.9, tile=False)
    assert re.search(r"largest untiled value is float32\[(24,24|576)\].*inside a custom_jvp", plan.notes[0])


def test_a_small_value_is_not_called_the_largest_untiled():
    plan = remat.plan(
        lambda w, x: head(w, x - x.mean(0)), jnp.ones((2, 1024)), jnp.ones((512, 2)), budget=0.5
    )
    assert "tile" in {row.action for row in plan.rows}
    assert plan.notes == ()


def test_held_offloaded_and_avoided_bytes_have_a_column_each():
    rows = [Decision(action, "a.py", 1, "", "", 8, 0) for action in ("tile", "keep", "offload")]
    table = decision_table("", rows, ())
    assert [column.heading for column in table.columns[2:]] == ["Held", "On host", "Avoided"]
    assert [row[2:] for row in table.rows] == [["", "", "8 B"], ["8 B", "", ""], ["", "8 B", ""]]


@pytest.mark.slow
def test_a_sharded_plan_counts_its_collectives_and_logs_its_progress(tmp_path, caplog):
    args = [on_mesh((8, 8), spec=())] * 8, on_mesh((1024, 8))
    with caplog.at_level("INFO", logger="remat"):
        plan = remat.plan(chain, *args, budget=0.8, tile=False)
    assert any("Planning chain: compiling candidate 1" in message for message in caplog.messages)
    text = jax.jit(jax.value_and_grad(plan.apply(chain))).lower(*args).compile().as_text()
    assert plan.collectives == (("all-reduce", count := text.count(" all-reduce(")),)
    plan.save(tmp_path / "plan.json")
    for shown in (plan, remat.Plan.load(tmp_path / "plan.json")):
        assert "per device, of 4" in str(shown)
        assert f"as compiled: {count} all-reduce." in str(shown)
    assert "all-reduce" in str(remat.report(chain, *args))


def test_measuring_again_counts_the_collectives_again():
    args = [on_mesh((8, 8), spec=())], on_mesh((64, 8))
    plan = remat.plan(chain, *args, budget="1GiB")
    stale = dataclasses.replace(plan, digest="", collectives=(("all-gather", 9),))
    renewed = measured_again(stale, GradientStep.of(Program(chain, args, None), 0))
    assert (renewed, dict(renewed.collectives).keys()) == (plan, {"all-reduce"})
