"""`remat.auto` against every stock `jax.checkpoint` policy, at that policy's own memory.

python benchmarks/planner.py [--plot docs/planner.png] [--rounds 0]

The name-based policies are left out: on a model without names, each equals one of those here.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import jax
from meters import MIB, compiled_step, matmul_flops, temp_bytes, time_ratios
from models import EncoderDecoder, Gpt, UNet

import remat

MODELS = {"GPT": Gpt(), "U-Net": UNet(), "encoder-decoder": EncoderDecoder()}
POLICIES = ("nothing_saveable", "dots_with_no_batch_dims_saveable", "dots_saveable", "everything_saveable")
COVERAGES = {
    "all": lambda index, count: True,
    "all but one": lambda index, count: index < count - 1,
    "half": lambda index, count: index < count // 2,
}


@dataclass(frozen=True)
class Result:
    policy: str
    coverage: str
    their_mib: float
    their_extra: float
    our_mib: float
    our_extra: float
    time_ratio: float


def stock(model, policy: str, coverage: str):
    def wrap(index, block):
        chosen = COVERAGES[coverage](index, model.blocks)
        return jax.checkpoint(block, policy=getattr(jax.checkpoint_policies, policy)) if chosen else block

    return model.loss(wrap)


def compare(model, rounds: int, cache_dir: str | None) -> Iterator[Result]:
    args = model.args()
    plain_flops = matmul_flops(compiled_step(model.loss(), *args))

    @functools.cache
    def planned(budget: int):
        return compiled_step(remat.auto(model.loss(), budget=budget, cache_dir=cache_dir), *args)

    def figures(step) -> tuple[float, float]:
        return temp_bytes(step) / MIB, 100 * (matmul_flops(step) / plain_flops - 1)

    for policy in POLICIES:
        for coverage in COVERAGES:
            theirs = compiled_step(stock(model, policy, coverage), *args)
            ours = planned(temp_bytes(theirs))
            ratio = time_ratios({0: theirs, 1: ours}, 0, args, rounds)[1] if rounds else float("nan")
            yield Result(policy, coverage, *figures(theirs), *figures(ours), ratio)


def plot(results: dict[str, list[Result]], path: str) -> None:
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, len(results), figsize=(11, 3.4), layout="constrained", squeeze=False)
    for panel, (name, rows) in zip(panels[0], results.items(), strict=True):
        panel.plot([r.their_mib for r in rows], [r.their_extra for r in rows], "s", label="jax.checkpoint")
        panel.plot(
            *zip(*sorted((r.our_mib, r.our_extra) for r in rows), strict=True), "o-", label="remat.auto"
        )
        panel.set(title=name, xlabel="compiled peak (MiB)", ylabel="extra matmul FLOPs (%)")
        panel.grid(alpha=0.3)
    panels[0, 0].legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5, help="interleaved timing rounds; 0 only compiles")
    parser.add_argument("--plot", help="a PNG file to write")
    parser.add_argument("--cache-dir", help="a folder that keeps the plans between runs")
    options = parser.parse_args()

    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Model | Policy | Blocks | MiB | Extra FLOPs | remat MiB | remat extra FLOPs | remat time |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    results: dict[str, list[Result]] = {name: [] for name in options.models}
    for name, rows in results.items():
        for r in compare(MODELS[name], options.rounds, options.cache_dir):
            rows.append(r)
            print(
                f"| {name} | `{r.policy}` | {r.coverage} | {r.their_mib:.1f} | {r.their_extra:.1f}% "
                f"| {r.our_mib:.1f} | {r.our_extra:.1f}% | {r.time_ratio:.2f} |",
                flush=True,
            )
    every = [r for rows in results.values() for r in rows]
    worse = sum(r.our_extra > r.their_extra + 1e-6 for r in every)
    theirs, ours = sum(r.their_extra for r in every), sum(r.our_extra for r in every)
    print(f"\nremat recomputes more in {worse} of {len(every)} settings.")
    if theirs > 0:
        print(f"Over the set, it recomputes {ours / theirs:.2f} as much.")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
