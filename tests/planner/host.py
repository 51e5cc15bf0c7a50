"""One of two processes that plan the same loss. It prints what it compiled and decided each time."""

import itertools
import json
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np

import remat
from remat.planner.search import tuning
from tests.pipeline.host import join
from tests.planner.toys import chain, structs, work


def tuned(process, args):
    """One process's clock slows down, and the other's speeds up, so alone they would choose differently."""
    ticks = (1 - 0.9**n if process else 1.1**n for n in itertools.count())
    with mock.patch.object(tuning, "time", SimpleNamespace(perf_counter=lambda: next(ticks))):
        plan = remat.plan(chain, *args, budget=0.8, tune=True)
    assert len(plan.tuned_seconds) > 1
    return plan.apply(chain)


def main(process, port, folder):
    join(process, 2, port, devices=1)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    ws, x = structs(([np.ones((8, 8), "f")] * 6, np.ones((256, 8), "f")))
    everywhere = (
        [w.update(sharding=jax.NamedSharding(mesh, jax.P())) for w in ws],
        x.update(sharding=jax.NamedSharding(mesh, jax.P("data"))),
    )

    def attempt(name, wrap, args):
        with work() as done:
            planned = wrap(args)
            program = jax.jit(jax.grad(planned)).lower(*args).as_text()
        print(json.dumps([name, done()[1], zlib.crc32(program.encode())]), flush=True)

    def cached(args, cache_dir=folder):
        planned = remat.auto(chain, budget=0.8, tile=False, cache_dir=cache_dir)
        planned.plan_for(*args).save(folder.with_suffix(".json"))
        return planned

    attempt("cold", cached, everywhere)
    for file in folder.iterdir() if process == 1 else ():
        file.unlink()
    attempt("warm in one", cached, everywhere)
    own = folder if process == 0 else None
    attempt("a folder in one", lambda args: cached(args, own), everywhere)
    attempt("saved", lambda _: remat.Plan.load(folder.with_suffix(".json")).apply(chain), everywhere)
    attempt("tuned", lambda args: tuned(process, args), everywhere)
    if process == 0:  # which must not wait for the other
        remat.auto(chain, budget="1GiB", cache_dir=folder).plan_for(*everywhere)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
