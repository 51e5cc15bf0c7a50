import functools
import inspect
import re

import jax
import jax.numpy as jnp
import pytest

import remat
from benchmarks.models import Gpt
from tests.helpers import temp_bytes
from tests.planner.toys import chain, chain_args, structs

ARGS = WS, X = chain_args(4)
LAYER_BYTES, MATMUL_FLOPS = X.nbytes, 2 * 128 * 8 * 8


def layer(x, w):
    with jax.named_scope("squash"):
        return jnp.exp(x @ w)


def unrolled(ws, x, layer=layer):
    for number, w in enumerate(ws):
        with jax.named_scope(f"layer_{number}"):
            x = layer(x, w)
    return x.sum()


def scanned(ws, x, layer=layer):
    return jax.lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0].sum()


def branched(ws, x):
    return unrolled(ws, x, lambda x, w: jax.lax.cond(x[0, 0] > 0, layer, lambda x, w: x, x, w))


LINE = inspect.getsourcelines(layer)[1] + 2


def test_repeated_layers_make_one_row():
    report = remat.report(unrolled, *structs(ARGS))
    (row,) = report.rows
    assert (row.file, row.line, row.code) == (__file__, LINE, "return jnp.exp(x @ w)")
    assert (row.count, row.shapes, row.scope) == (4, ("float32[128,8]",), "layer_*/squash")
    assert report.saved_bytes == row.size_bytes == 4 * LAYER_BYTES
    assert report.peak_bytes == temp_bytes(unrolled, *ARGS)
    assert report.flops == pytest.approx(11 * MATMUL_FLOPS, rel=0.1)  # the input needs no gradient
    assert report.notes == ()


@pytest.mark.parametrize(
    ("loss", "ws"),
    [
        (jax.jit(functools.partial(unrolled, layer=jax.jit(layer))), WS),
        (scanned, jnp.stack(WS)),
        (functools.partial(scanned, layer=jax.jit(layer)), jnp.stack(WS)),
        (branched, WS),
    ],
    ids=["jit", "scan", "jit in scan", "cond"],
)
def test_it_sees_through(loss, ws):
    report = remat.report(loss, ws, X)
    # On jax 0.10 a cond also keeps copies of its operands, which belong to its own line.
    (row,) = (row for row in report.rows if row.line == LINE)
    assert row.size_bytes >= 4 * X.size * 4
    assert {row.file for row in report.rows} == {__file__}
    assert "squash" in row.scope
    assert report.flops == pytest.approx(12 * MATMUL_FLOPS, rel=0.15)


def test_a_transformers_bytes_land_on_its_own_lines():
    model = Gpt(blocks=2, width=16, vocab=32, batch=1, tokens=16)
    report = remat.report(model.loss(), *jax.eval_shape(model.args))
    assert {row.file for row in report.rows} == {inspect.getfile(Gpt)}


def test_argnums_aux_and_keywords():
    def loss(w, x, *, shift):
        return jnp.exp(x + shift).sum() + jnp.exp(w).sum(), x

    def saved(argnums):
        return remat.report(loss, WS[0], X, argnums=argnums, has_aux=True, kwargs={"shift": 1}).saved_bytes

    assert [saved(0), saved(1), saved((0, 1))] == [WS[0].nbytes, X.nbytes, WS[0].nbytes + X.nbytes]


def test_a_loss_that_keeps_nothing_still_prints():
    report = remat.report(jnp.sum, X)
    assert (report.rows, report.saved_bytes) == ((), 0)
    assert "0 B kept" in str(report)


@pytest.mark.parametrize("checkpoint", [jax.checkpoint, remat.checkpoint])
def test_one_region_round_the_whole_loss_saves_nothing(checkpoint):
    (note,) = remat.report(checkpoint(chain), *ARGS).notes
    assert re.search(r"\.py:\d+ saves nothing.*whole loss", note)


def block(x, w):
    return jnp.sin(jnp.sin(jnp.sin(x @ w) @ w) @ w)


@pytest.mark.parametrize("form", [unrolled, scanned])
def test_useful_regions_get_no_note_and_their_replay_counts(form):
    ws = jnp.stack(WS * 2)
    plain, ours = (
        remat.report(functools.partial(form, layer=f), ws, X) for f in (block, remat.checkpoint(block))
    )
    assert ours.notes == ()
    assert ours.saved_bytes < plain.saved_bytes / 4
    assert ours.flops > 1.25 * plain.flops


@pytest.mark.parametrize(
    ("checkpoint", "dots"),
    [(jax.checkpoint, jax.checkpoint_policies.dots_saveable), (remat.checkpoint, remat.policies.save_dots)],
)
def test_an_outer_region_that_overrides_an_inner_policy_is_named(checkpoint, dots):
    def overrides(outer_policy):
        inner = checkpoint(block, policy=dots)
        outer = checkpoint(lambda x, w: inner(x, w) + x, policy=outer_policy)
        notes = remat.report(functools.partial(unrolled, layer=outer), WS[:2], X).notes
        return [note for note in notes if "overrides" in note]

    (note,) = overrides(None)
    assert note.count("test_reporting.py:") == 2
    assert overrides(dots) == []


def test_a_planned_function_is_reported_as_planned():
    args = chain_args()
    planned = remat.auto(chain, budget=0.7, tile=False)
    report = remat.report(planned, *args)
    assert report.peak_bytes == planned.plan_for(*args).peak_bytes
    assert {row.file for row in report.rows} == {inspect.getfile(chain)}
    assert report.notes == ()


def test_an_unknown_cost_shows():
    def loss(w, x):
        return (w * jax.pure_callback(abs, structs(w), jax.lax.stop_gradient(w))).sum()

    assert "pure_callback is unknown" in str(remat.report(loss, WS[0], X))


def test_labels_and_paths_are_escaped_and_nothing_is_printed(capsys):
    source = "def loss(w):\n    with jax.named_scope('<b>&\\x1b[31m'):\n        return jax.numpy.exp(w).sum()"
    scope = {"jax": jax}
    exec(compile(source, "<img src=x>.py", "exec"), scope)
    loss = scope["loss"]
    loss.__name__ = "<script>"
    report = remat.report(loss, X)
    assert "<img src=x>.py:3" in str(report)
    assert "&lt;b&gt;&amp;" in report._repr_html_()
    for shown in (report, remat.plan(loss, X, budget=1.0), remat.frontier(loss, X, points=2, tile=False)):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert not re.search("<(script|img|b)[ >]|\x1b", shown._repr_html_())
        assert "\x1b" not in repr(shown)
    assert capsys.readouterr() == ("", "")


def test_an_array_that_a_loop_carries_in_place_costs_only_its_rows():
    def loss(w, xs, rows):
        ys = remat.scan(lambda h, x: (jnp.tanh(h @ w + x), (h * x)[:rows]), xs[0], xs)
        return ys[0].sum() + ys[1].sum()

    args = jnp.ones((32, 32)), jnp.ones((64, 8, 32))
    without, carried = (remat.report(functools.partial(loss, rows=rows), *args).flops for rows in (0, 8))
    assert carried < 1.1 * without
