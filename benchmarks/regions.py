"""Memory and time of a GPT with one region per block. Usage: python benchmarks/regions.py"""

import time

import jax
from meters import MIB, compiled_step, temp_bytes, time_ratios
from models import Gpt

import remat
from remat import policies

PEER = "jax.checkpoint"
WRAPPERS = {
    "unannotated": lambda block: block,
    PEER: jax.checkpoint,
    "remat.checkpoint": remat.checkpoint,
    "  with save_dots": remat.checkpoint(policy=policies.save_dots),
}


def lowering_seconds(loss, args):
    start = time.process_time()
    jax.jit(jax.value_and_grad(lambda *args: loss(*args))).lower(*args)
    return time.process_time() - start


def main():
    model = Gpt()
    args = model.args()
    losses = {name: model.loss(lambda _, block, wrap=wrap: wrap(block)) for name, wrap in WRAPPERS.items()}
    steps = {name: compiled_step(loss, *args) for name, loss in losses.items()}
    ratios = time_ratios(steps, PEER, args)
    rounds = [{name: lowering_seconds(loss, args) for name, loss in losses.items()} for _ in range(3)]
    lowering = {name: min(times[name] for times in rounds) for name in losses}
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}; times are relative to {PEER}")
    print(f"{'':18}{'temp MiB':>10}{'step':>8}{'tracing':>9}")
    for name, step in steps.items():
        tracing = lowering[name] / lowering[PEER]
        print(f"{name:18}{temp_bytes(step) / MIB:>10.0f}{ratios[name]:>8.2f}{tracing:>9.2f}")


if __name__ == "__main__":
    main()
