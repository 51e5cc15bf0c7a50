"""Saved plans."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import remat
from remat.planner.storage import files
from remat.targets.measuring import Measurement
from tests.planner.toys import assert_promises_kept, chain, chain_args, head, head_args, work

ARGS = WS, X = chain_args()


@pytest.fixture(scope="module")
def plan():
    return remat.plan(chain, *ARGS, budget=0.7, tile=False)


@pytest.fixture
def path(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


def edited(path, *pairs):
    text = path.read_text()
    for old, new in pairs:
        text, count = re.subn(old, new, text)
        assert count
    path.write_text(text)
    return remat.Plan.load(path)


def test_a_loaded_plan_is_the_same_and_solves_nothing(plan, path):
    with work() as done:
        loaded = remat.Plan.load(str(path))
        assert_promises_kept(loaded.apply(chain), chain, *ARGS, budget=plan.budget_bytes)
    assert done() == (0, 0)
    assert (loaded, str(loaded)) == (plan, str(plan))


def test_a_file_names_no_folder_of_its_machine(plan, tmp_path, monkeypatch):
    for folder in (tmp_path, "/", Path(__file__).parents[2]):
        monkeypatch.chdir(folder)
        remat.plan(head, *head_args(), budget=0.5).save(tmp_path / "plan.json")
        assert str(Path(__file__).parents[2]).strip("/") not in (tmp_path / "plan.json").read_text()
    assert {row.file for row in plan.rows} <= {"tests/planner/toys.py", "toys.py"}


def with_tanh(ws, x):
    for w in ws:
        x = jnp.tanh(x @ w)
    return jnp.mean(x**2)


@pytest.mark.parametrize(
    ("loss", "args", "words"),
    [
        (chain, (WS, X[:64]), r"args\[1\] is float32\[64,8\], but the plan is for float32\[128,8\]"),
        (chain, (WS, X.astype(jnp.bfloat16)), r"args\[1\] is bfloat16"),
        (chain, (WS[:-1], X), r"args\[0\]\[7\] is missing"),
        (chain, ([*WS, WS[0]], X), r"args\[0\]\[8\] is an array"),
        (with_tanh, ARGS, r"different function.*test_plan_file\.py:\d+ is `tanh.*has `sin"),
        (lambda ws, x: -chain(ws, x), ARGS, r"it has \d+ ops"),
        (lambda ws, x: chain(ws[::-1], x), ARGS, "differ in their operands"),
    ],
)
def test_another_function_or_shape_is_refused(path, loss, args, words):
    with pytest.raises(ValueError, match=words):
        remat.Plan.load(path).apply(loss)(*args)


@pytest.fixture
def other_compiler():
    with mock.patch.dict(os.environ, LIBTPU_INIT_ARGS="--another_flag"):
        yield


@pytest.mark.usefixtures("other_compiler")
def test_under_another_compiler_it_is_measured_again_once(path):
    planned = remat.Plan.load(path).apply(chain)
    with work() as done:
        jax.make_jaxpr(planned)(*ARGS)
        jax.make_jaxpr(jax.grad(planned))(*ARGS)
    assert done() == (0, 1)


@pytest.mark.usefixtures("other_compiler")
def test_a_budget_that_can_no_longer_be_kept_says_why(path):
    planned = edited(path, (re.escape(jax.__version__), "0.9.0")).apply(chain)
    with (
        mock.patch("remat.planner.verify.measuring.GradientStep.measure", return_value=Measurement(2**30)),
        pytest.raises(remat.BudgetError, match=rf"0\.9\.0.*{jax.__version__}.*needs 1\.00 GiB"),
    ):
        jax.grad(planned)(*ARGS)


def test_a_graph_that_changed_with_jax_names_both_versions(path):
    loaded = edited(path, (re.escape(jax.__version__), "0.9.0"), ('{"digest": "', '{"digest": "0'))
    with pytest.raises(ValueError, match=rf"0\.9\.0.*{jax.__version__}.*Plan again"):
        loaded.apply(chain)(*ARGS)


def test_a_changed_derivative_rule_is_measured_again():
    def loss_with(keeps_more):
        sin = jax.custom_vjp(jnp.sin)
        if keeps_more:
            sin.defvjp(
                lambda x: (jnp.sin(x), jnp.tile(x, (1, 8)) @ jnp.ones((64, 64))), lambda r, g: (r[:, :8] * g,)
            )
        else:
            sin.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (jnp.cos(x) * g,))
        return lambda w, x: sin(sin(x @ w) @ w).sum()

    plan = remat.plan(loss_with(False), WS[0], X, budget=1.0, tile=False)
    with pytest.raises(remat.BudgetError, match="derivative rule"):
        jax.grad(plan.apply(loss_with(True)))(WS[0], X)


RESAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "sorted and indented": lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
    "with a note": lambda text: json.dumps({**json.loads(text), "note": "for the v2 run"}).encode(),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_file_saved_by_another_program_reads_the_same(plan, path, how):
    path.write_bytes(RESAVED[how](path.read_text()))
    assert remat.Plan.load(path) == plan


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:8], "truncated"),
        (lambda text: text[:-40], "truncated"),
        (lambda text: "a,b\n1,2\n", "not a remat plan"),
        (lambda text: "[" * 100_000, "not a remat plan"),
        (lambda text: '{"format": "remat-schedule"}', "not a remat plan"),
        (lambda text: "[1]", "not a remat plan"),
        (lambda text: text.replace('"version": 4', '"version": 5'), "version 5.*newer"),
        (lambda text: text.replace('"version": 4', '"version": "4"'), "positive integer"),
        (lambda text: text.replace('"fence"', '"fenced"'), "hint.fence is missing"),
        (
            lambda text: text.replace('"offload": false', '"offload": []'),
            "request.options.offload has the wrong type",
        ),
        (lambda text: text.replace('"budget_bytes": ', '"budget_bytes": 1'), "checksum"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(path, damage, words):
    path.write_text(damage(path.read_text()))
    with pytest.raises(ValueError, match=rf"plan\.json .*{words}"):
        remat.Plan.load(path)


def test_a_file_past_the_limit_is_refused(path):
    os.truncate(path, files.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="over 64 MiB"):
        remat.Plan.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(plan, path):
    path.write_text("old")
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        plan.save(path)
    assert {file: file.read_text() for file in path.parent.iterdir()} == {path: "old"}


def test_saving_keeps_a_link_and_the_permissions(plan, path):
    path.chmod(0o640)
    (link := path.with_name("link.json")).symlink_to(path)
    plan.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o640


def test_saving_to_a_missing_folder_or_onto_one_says_so(plan, tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        plan.save(tmp_path / "missing" / "plan.json")
    with pytest.raises(IsADirectoryError, match="is a folder"):
        plan.save(tmp_path)
