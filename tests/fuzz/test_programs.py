"""A quick slice of the random programs, and proof that their checks can fail."""

import dataclasses

import jax
import numpy as np
import pytest

import remat
from tests.fuzz.checking import Outcome, check
from tests.fuzz.comparing import differences
from tests.fuzz.programs import generate, scaled_gradient
from tests.fuzz.runner import summary


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(14, 22))
def test_a_random_program_gives_what_the_plain_function_does(seed):
    program = generate(seed)
    faults = check(program).faults
    assert not faults, "\n".join([*faults, str(program)])


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-4), ("bfloat16", 0.2), ("float32", np.nan)])
def test_a_small_error_in_one_gradient_is_told_from_rounding(dtype, error):
    program = generate(20, dtype=dtype, steps=1)
    result, grads = jax.jit(scaled_gradient(program.functions()["loss"], program.scale))(*program.arguments())
    right = np.asarray(grads[1]["up"])
    grads[1]["up"] = (right * (1 + error)).astype(right.dtype)
    (found,) = differences(program, (result, grads))
    assert found.startswith("grads[1]['up'] has norm")


def test_a_refusal_is_a_fault_only_where_the_examples_are_kept_apart():
    program = generate(3, dtype="float32", steps=1)
    source = program.source.replace("    return h\n", "    return h - h.mean(0)\n")
    assert check(dataclasses.replace(program, source=source, apart=False)) == Outcome(
        {"pipelined", "refused"}
    )
    (fault,) = check(dataclasses.replace(program, source=source, apart=True)).faults
    assert "but was refused" in fault


def test_an_accidental_value_error_is_no_refusal(monkeypatch):
    monkeypatch.setattr(remat, "Pipeline", lambda *args, **options: int("stages"))
    (fault,) = check(dataclasses.replace(generate(3), apart=False)).faults
    assert fault.startswith("It crashed")


def test_the_summary_counts_events_and_names_the_failures():
    over = Outcome({"planned"})
    over.hold(101, budget_bytes=100)
    outcomes = {0: Outcome({"planned", "tiled", "tempted"}), 1: Outcome({"pipelined", "refused"}), 2: over}
    assert summary(outcomes) == (
        "3 programs: 2 planned, of which 1 were tiled and 50% tempted the tiler; "
        "1 pipelined and 0 chunked, of which 1 were refused.\n1 failed: seeds 2."
    )
