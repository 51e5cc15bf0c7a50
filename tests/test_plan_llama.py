import re
import runpy
from pathlib import Path

import jax
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "plan_llama.py"))


def figures(output):
    """Each row's size, in its own unit, and how it was found."""
    rows = re.findall(r"^(unplanned|jax.checkpoint|remat) +([\d,.]+) .iB +\S+% +(\w+)", output, re.MULTILINE)
    return {name: (float(size.replace(",", "")), how) for name, size, how in rows}


def test_the_model_has_the_size_of_llama_3_8b():
    _, weights = jax.eval_shape(EXAMPLE["Llama"]().init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == 8_030_261_248


@pytest.mark.slow
def test_the_small_model_saves_memory_and_keeps_its_gradients(tmp_path, capsys):
    EXAMPLE["main"](["--small", "--tokens=128", "--budget=2MiB", f"--output={tmp_path / 'plan.json'}"])
    output = capsys.readouterr().out
    found = figures(output)
    assert found["remat"][0] <= 2 < found["jax.checkpoint"][0] < found["unplanned"][0]
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-5


def test_an_unknown_device_gets_a_message():
    with pytest.raises(SystemExit, match=r"Unknown device 'h1'.*'h100'"):
        EXAMPLE["main"](["--device=h1"])


@pytest.mark.slow
def test_the_pipeline_example_has_the_size_of_llama_3_70b_and_plans_its_small_model(monkeypatch, capsys):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[1] / "examples")
    example = runpy.run_path(str(folder / "plan_llama_pipeline.py"))
    _, weights = jax.eval_shape(example["LARGE"].init, jax.random.key(0))
    assert sum(leaf.size for leaf in jax.tree.leaves(weights)) == 70_553_706_496
    example["main"](["--small"])
    totals = re.findall(r"^cpu:.* ([\d.]+) MiB$", capsys.readouterr().out, re.MULTILINE)
    assert [float(total) < 8 for total in totals] == [True, True]


@pytest.mark.slow
def test_the_whole_step_trains_every_weight(monkeypatch):
    folder = Path(__file__).parents[1] / "examples"
    monkeypatch.syspath_prepend(folder)
    example = runpy.run_path(str(folder / "fit_llama.py"))
    model = example["Llama"](layers=1, width=16, mlp_width=32, query_heads=2, key_heads=1, vocabulary=64)
    step, shapes = example["fitted"](model, 16, memory="1GiB")
    spent = step.plan_for(*shapes).bytes_by_purpose
    assert spent["optimizer state"] == 4 * spent["parameters"] + 4  # two float32 moments, and a count
