"""A stand-in for the TPU compiler: the CPU's, made to refuse what does not fit a small device."""

import contextlib
from unittest import mock

import jax

TPU = "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm."
AUTOTUNER = "INTERNAL: Failed to profile configs:\nOut of memory while trying to allocate 8.00GiB."


def held_bytes(compiled):
    m = compiled.memory_analysis()
    return m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes + m.temp_size_in_bytes


@contextlib.contextmanager
def device_of(size_bytes, message=TPU):
    """Yields a list of the sizes that it has refused."""
    refused, compile_anything = [], jax.stages.Lowered.compile

    def compile_what_fits(*args, **kwargs):
        if (size := held_bytes(compiled := compile_anything(*args, **kwargs))) > size_bytes:
            refused.append(size)
            raise jax.errors.JaxRuntimeError(message)
        return compiled

    with mock.patch.object(jax.stages.Lowered, "compile", compile_what_fits):
        yield refused
