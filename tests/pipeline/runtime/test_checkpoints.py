import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding

import remat
from tests.libraries import optional
from tests.pipeline.models import WIDTH, batch, layer, layer_params, normal, squared_error

optional("flax.nnx")  # The example needs it.
pytestmark = pytest.mark.slow


def test_a_stack_and_its_moments_restore_for_other_cuts(tmp_path):
    def loss(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params["layers"])[0].mean()

    def start(stages, seed):
        pipe = remat.auto_pipeline(loss, devices=jax.devices()[:stages], microbatches=1)
        params = pipe.place({"layers": normal(seed, 5, WIDTH, WIDTH)}, batch()[0])
        tx = pipe.optimizer(optax.masked(optax.trace(0.5), {"layers": True}))
        return pipe, {"params": params, "state": tx.update(params, tx.init(params))[1], "step": seed}

    (pipe, saved), (other, like) = start(2, seed=7), start(3, seed=0)
    pipe.save(tmp_path / "run", saved)
    restored = other.restore(tmp_path / "run", like)
    assert jax.tree.all(jax.tree.map(np.array_equal, other.gather(restored), pipe.gather(saved)))
    assert [own["layers"].devices() for own in restored["params"]] == [{d} for d in jax.devices()[:3]]
    assert type(restored["step"]) is int


def test_the_example_killed_and_resumed_gives_the_losses_of_an_unbroken_run(tmp_path, capsys):
    def losses(output):
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    def run(folder, stages, steps):
        main([str(tmp_path / folder), f"--stages={stages}", "--layers=2", f"--steps={steps}"])
        return losses(capsys.readouterr().out)

    script = str(Path(__file__).parents[3] / "examples" / "resume_training.py")
    main = runpy.run_path(script)["main"]
    command = [sys.executable, script, tmp_path / "killed", "--layers=2", "--save-every=2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:  # It starts its second save right after this line.
            next(line for line in child.stdout if line.startswith("step 4:"))
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    saved = int(max((tmp_path / "killed").glob("step-*")).name.removeprefix("step-"))
    unbroken, resumed = run("unbroken", 2, saved + 3), run("killed", 1, saved + 3)
    assert resumed == pytest.approx({step: unbroken[step] for step in range(saved + 1, saved + 4)}, rel=1e-4)


def test_sharded_frozen_and_odd_arrays_restore_onto_other_devices(tmp_path):
    def on(devices, spec):
        mesh = Mesh(np.array(devices), ("model",))
        pipe = remat.Pipeline([layer], squared_error, microbatches=1, devices=[mesh])
        return pipe, lambda x: pipe.place([jax.device_put(x, NamedSharding(mesh, spec))])

    def tree(place, seed):
        half = place(normal(seed, 4, 6).astype(jnp.bfloat16))
        return {
            "w": half,
            "f": remat.frozen(half),
            "host": np.arange(3) + seed,
            "none": jnp.ones(0),
            "lr": seed / 2,
        }

    pipe, place = on(jax.devices()[:4], jax.P("model"))
    pipe.save(tmp_path / "deep" / "run", saved := tree(place, 1))
    other, place = on(jax.devices()[5:], jax.P(None, "model"))
    restored = other.restore(tmp_path / "deep" / "run", like := tree(place, 2))
    assert jax.tree.all(jax.tree.map(np.array_equal, restored, saved))
    assert restored["w"][0].sharding == like["w"][0].sharding


def test_nothing_is_overwritten_or_half_written_and_a_mismatch_is_named(tmp_path, monkeypatch):
    pipe = remat.Pipeline([layer] * 2, squared_error, microbatches=2)
    params, path = pipe.place(layer_params(2)), tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr("remat.pipeline.runtime.checkpoints.json.dumps", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            pipe.save(path, params)
    assert not path.exists()
    with pytest.raises(FileNotFoundError, match="not a checkpoint"):
        pipe.restore(path, params)
    pipe.save(path, params)
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(FileExistsError, match="new name"):
        pipe.save(path, params)
    with pytest.raises(ValueError, match=r"like\[0\]\['b'\] is float32\[3\], but .* has float32\[6\]"):
        pipe.restore(path, layer_params(2, 3))
    with pytest.raises(ValueError, match=r"like\[1\]\['b'\] is nothing"):
        pipe.restore(path, params[:1])
    with pytest.raises(ValueError, match="is a URL"):
        pipe.save("file://" + str(tmp_path / "other"), params)


def test_numbers_and_weak_types_come_back_as_a_step_would_use_them(tmp_path):
    pipe = remat.Pipeline([layer], squared_error, microbatches=1)
    pipe.save(tmp_path / "run", (pipe.place([jnp.full(2, 0.5)]), jnp.float32(0.25), 0.125))
    like = pipe.place([jnp.full(2, 0.0)]), float("inf"), jnp.float32(0)
    (gain,), best, rate = pipe.restore(tmp_path / "run", like)
    assert (gain * jnp.ones(2, jnp.bfloat16)).dtype == jnp.bfloat16
    assert (gain.tolist(), best, rate) == ([0.5, 0.5], 0.25, 0.125)
    with pytest.raises(ValueError, match="is int64"):
        pipe.restore(tmp_path / "run", (like[0], 0, 0.0))
