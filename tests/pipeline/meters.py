"""What a pipeline really holds while it runs."""

import gc
from collections import Counter

import jax

from remat.pipeline.compile.executables import MeshProgram


def live_bytes():
    """Per device id. Arrays that share a buffer count once."""
    buffers = {
        (shard.device.id, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        if not array.is_deleted() and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        for shard in array.addressable_shards
    }
    totals = Counter()
    for (device, _), size in buffers.items():
        totals[device] += size
    return totals


def peak_bytes(step, monkeypatch):
    """Per device id, the most that `step()` adds: live arrays after a program, plus its temporaries."""
    step()
    gc.collect()
    before, peaks, run = live_bytes(), Counter(), MeshProgram.__call__

    def measured(self, env, totals):
        nonlocal peaks
        sent, done = run(self, env, totals)
        if done is not None:
            temp = self.compiled.memory_analysis().temp_size_in_bytes
            peaks |= live_bytes() - before + Counter({device.id: temp for device in done.devices()})
        return sent, done

    with monkeypatch.context() as patch:
        patch.setattr(MeshProgram, "__call__", measured)
        step()
    return peaks
