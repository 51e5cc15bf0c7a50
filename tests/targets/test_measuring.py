import os
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import remat
from remat.compat.compiler import without_complaints
from remat.targets.measuring import digest_of, measure
from remat.targets.target import Target
from tests.targets.standin import AUTOTUNER, TPU, device_of

X = jax.ShapeDtypeStruct((256, 256), "float32")
PRODUCT_BYTES = 256 * 256 * 4


def traced(scale=1.0):
    return jax.jit(lambda x: scale * jnp.sin(x @ x) @ x).trace(X)


def cpu(**options):
    return Target.of(jax.devices()[:1], tuple(options.items()))


def with_memory(size_bytes):
    return mock.patch.object(Target, "memory_bytes", size_bytes)


def test_a_measurement_is_the_compilers():
    found = measure(traced(), [X], cpu())
    assert found.temp_bytes == traced().lower().compile().memory_analysis().temp_size_in_bytes
    assert found.digest == digest_of(traced(), cpu())
    assert (found.fits(found.temp_bytes), found.fits(found.temp_bytes - 1)) == (True, False)


@pytest.mark.parametrize(("message", "words"), [(TPU, "memory space hbm"), (AUTOTUNER, "allocate 8.00GiB")])
def test_not_fitting_is_an_answer_with_an_estimate(message, words):
    with device_of(1024, message):
        found = measure(traced(), [X], cpu())
    assert words in found.refusal
    assert (found.temp_bytes, found.fits(2**40)) == (PRODUCT_BYTES, False)


def test_any_other_failure_is_raised():
    with (
        device_of(1024, "INTERNAL: no such kernel"),
        pytest.raises(jax.errors.JaxRuntimeError, match="kernel"),
    ):
        measure(traced(), [X], cpu())


def test_a_program_far_beyond_the_device_is_not_compiled():
    with with_memory(PRODUCT_BYTES // 4), remat.testing.assert_compiles(at_most=0):
        assert "far beyond" in measure(traced(), [X], cpu()).refusal
    with with_memory(PRODUCT_BYTES // 2):
        assert not measure(traced(), [X], cpu()).refusal


def test_a_digest_covers_constants_options_flags_and_memory():
    digests = [digest_of(traced(), cpu()), digest_of(traced(2.0), cpu())]
    digests.append(digest_of(traced(), cpu(xla_disable_hlo_passes="fusion")))
    for context in (with_memory(2**30), mock.patch.dict(os.environ, LIBTPU_INIT_ARGS="--some_flag")):
        with context:
            digests.append(digest_of(traced(), cpu()))
    assert len(set(digests)) == 5


def test_xla_flags_count_as_xla_read_them(monkeypatch):
    before = cpu().digest
    monkeypatch.setenv("XLA_FLAGS", "--xla_disable_hlo_passes=fusion")  # too late to have any effect
    assert cpu().digest == before


COMPLAINT = b"E0102 15:04:05.678901     123 gpu_hlo_schedule.cc:1069] Too large:\n  by far\n"


def test_only_xlas_complaints_are_held_back(capfd):
    with without_complaints():
        os.write(2, b"before\n" + COMPLAINT + b"after\n")
    assert capfd.readouterr().err == "before\nafter\n"


def test_an_unexpected_failure_keeps_its_logs(capfd):
    def fail():
        os.write(2, COMPLAINT)
        raise KeyError

    with pytest.raises(KeyError), without_complaints():
        fail()
    assert capfd.readouterr().err == COMPLAINT.decode()
