"""Cells run in a real IPython shell. `make test-notebook` runs the tour in a real kernel."""

import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import remat
from tests.helpers import assert_trees_close, temp_bytes

ARGS = [jnp.eye(16) / 2] * 6, jnp.linspace(0, 1, 512 * 16).reshape(512, 16)

LOSS = """\
def loss(ws, x):
    for w in ws:
        x = layer(w, x)
    return x.sum()
"""


def layer_cell(activation):
    return f"def layer(w, x):\n    return jnp.{activation}(jnp.tanh(x @ w))\n"


@pytest.fixture
def shell(tmp_path):
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    shell.push({"jnp": jnp, "remat": remat, "folder": tmp_path})
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def run(shell, *cells):
    for cell in cells:
        shell.run_cell(cell, store_history=True).raise_error()
    return shell.user_ns


def assert_same_gradients(fun, reference):
    assert_trees_close(*jax.jit(lambda *args: [jax.grad(f)(*args) for f in (fun, reference)])(*ARGS))


@pytest.mark.parametrize(
    "wrapper", ["remat.auto(loss, budget=0.8, cache_dir=folder)", "remat.checkpoint(loss)"]
)
@pytest.mark.slow
def test_redefining_a_function_is_never_stale(shell, wrapper):
    names = run(shell, layer_cell("sin"), LOSS, f"wrapped = {wrapper}")
    assert_same_gradients(names["wrapped"], names["loss"])
    run(shell, layer_cell("cos"))
    assert_same_gradients(names["wrapped"], names["loss"])
    run(shell, LOSS.replace("x.sum()", "x.mean()"), f"wrapped = {wrapper}")
    assert_same_gradients(names["wrapped"], names["loss"])


def test_an_old_plan_refuses_a_redefined_function(shell):
    names = run(shell, layer_cell("sin"), LOSS)
    planned = remat.plan(names["loss"], *ARGS, budget=0.8).apply(names["loss"])
    run(shell, layer_cell("cos"))
    with pytest.raises(ValueError, match=r"different function.*Cell In\[3\]:2"):
        planned(*ARGS)


def test_source_lines_point_to_the_latest_cells(shell):
    names = run(shell, layer_cell("sin"), LOSS, "fitted = remat.auto(loss, budget=0.8)")
    for cell in (1, 4):
        for shown in (remat.report(names["loss"], *ARGS), names["fitted"].plan_for(*ARGS)):
            for text in (str(shown), shown._repr_html_()):
                assert f"Cell In[{cell}]:2" in text
                assert "return jnp.sin(jnp.tanh(x @ w))" in text
        run(shell, layer_cell("sin"))


def interrupting(function, count):
    calls = itertools.count(1)

    def interrupted(*args, **kwargs):
        if next(calls) == count:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    return interrupted


@pytest.mark.parametrize(
    ("owner", "name", "count"),
    [(jnp, "tanh", 3), (jax.stages.Lowered, "compile", 2)],
    ids=["while tracing", "while compiling a candidate"],
)
@pytest.mark.slow
def test_interrupted_planning_leaves_things_usable(shell, tmp_path, monkeypatch, owner, name, count):
    names = run(shell, layer_cell("sin"), LOSS, "fitted = remat.auto(loss, budget=0.8, cache_dir=folder)")
    monkeypatch.setattr(owner, name, interrupting(getattr(owner, name), count))
    with pytest.raises(KeyboardInterrupt):
        jax.jit(jax.grad(names["fitted"]))(*ARGS)

    assert not list(tmp_path.glob("*.json*"))
    assert temp_bytes(names["fitted"], *ARGS) <= 0.8 * temp_bytes(names["loss"], *ARGS)
    assert_same_gradients(names["fitted"], names["loss"])


def test_the_tour_is_stored_without_outputs():
    cells = json.loads((Path(__file__).parents[1] / "examples/tour.ipynb").read_text())["cells"]
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    assert code
    assert all((cell["outputs"], cell["execution_count"]) == ([], None) for cell in code)
