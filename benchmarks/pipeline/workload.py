"""The model that both frameworks run, and how their processes take orders."""

import json
import os
import socket
import sys
import time

import numpy as np

BLOCKS, WIDTH, HIDDEN = 8, 256, 1024
MICROBATCHES = 8
ROWS = int(os.environ.get("ROWS", "512"))  # Per microbatch.


def arrays():
    """The weights of residual GELU blocks, the inputs and the targets."""
    rng = np.random.default_rng(0)

    def normal(rows, columns, scale):
        return (scale * rng.normal(size=(rows, columns))).astype(np.float32)

    blocks = [(normal(WIDTH, HIDDEN, WIDTH**-0.5), normal(HIDDEN, WIDTH, 0.01)) for _ in range(BLOCKS)]
    return blocks, normal(MICROBATCHES * ROWS, WIDTH, 1), normal(MICROBATCHES * ROWS, WIDTH, 1)


def split(blocks, stages):
    each = len(blocks) // stages
    return [blocks[start : start + each] for start in range(0, len(blocks), each)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def pinned():
    """This process's rank and its peer's port. Call it before the framework starts its threads."""
    rank, port = map(int, sys.argv[1:])
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    return rank, port


def serve(steps, barrier, ideals=None):
    """Time the step that each line of input names. A step waits for its results, and returns its loss."""
    print("reply", json.dumps({name: (ideals or {}).get(name) for name in steps}), flush=True)
    for line in sys.stdin:
        barrier()
        start, busy = time.perf_counter(), time.process_time()
        result = steps[line.strip()]()
        seconds = [time.perf_counter() - start, time.process_time() - busy]
        print("reply", json.dumps([*seconds, result]), flush=True)
