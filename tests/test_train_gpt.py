import re
import runpy
from pathlib import Path

import pytest

DEMO = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train_gpt.py"))
SHORT = ["--steps=20", "--layers=2", "--width=32", "--context=64", "--batch=8"]


@pytest.mark.slow
def test_the_demo_saves_memory_keeps_gradients_and_learns(capsys):
    DEMO["main"]([*SHORT, "--memory=0.8"])
    output = capsys.readouterr().out
    rows = re.findall(r"([a-z.]+) +\S +([\d.]+) MiB \S +[\d.]+ ms \S +(\S+)", output)
    memory = {name: float(size) for name, size, _ in rows}
    assert list(memory) == ["jax.jit", "jax.checkpoint", "remat.fit"]
    assert memory["remat.fit"] <= 0.8 * memory["jax.jit"] + 0.01  # The table rounds.
    assert all(float(difference) < 1e-5 for *_, difference in rows)
    first, last = map(float, re.search(r"loss went from ([\d.]+) to ([\d.]+)", output).groups())
    assert last < first - 0.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_text("café\nau lait", encoding=encoding, newline="\r\n")
    assert DEMO["text_file"](tmp_path / "text") == "café\nau lait".encode()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--text={folder}/absent", "cannot read"),
        ("--text={folder}/empty", "the text has 0 bytes"),
        ("--memory=2 parsecs", "unknown unit"),
        ("--steps=0", "from 1 up"),
    ],
)
def test_bad_options_get_a_message(tmp_path, capsys, argument, message):
    (tmp_path / "empty").touch()
    with pytest.raises(SystemExit):
        DEMO["main"]([argument.format(folder=tmp_path)])
    assert message in capsys.readouterr().err
