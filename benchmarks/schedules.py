"""Simulated bubbles and peaks for 8 to 64 ranks, and how long a large schedule takes to build and simulate.

    python benchmarks/schedules.py

Every schedule runs the same model: a rank's layers cost the same in all, however many stages they form.
"""

import time

from remat import Schedule

KINDS = (
    "gpipe",
    "1f1b",
    "zb-h1",
    "zb-h2",
    "looped-bfs",
    "interleaved",
    "interleaved-zb",
    "zb-v",
    "dualpipe-v",
)
RANKS = (8, 16, 32, 64)
MICROBATCHES_PER_RANK = 4
TRANSFER = 0.05


def costs(chunks):
    """Per stage. Attention has no weights, so a transformer's input gradient is the dearer half."""
    work = {"forward": 1.0, "backward_input": 1.2, "backward_weight": 0.8}
    return {name: cost / chunks for name, cost in work.items()} | {"transfer": TRANSFER}


def built(kind):
    return lambda ranks: Schedule.build(kind, ranks=ranks, microbatches=MICROBATCHES_PER_RANK * ranks)


def searched(share):
    """Two stages per rank, within `share` of the memory that 1F1B needs."""
    return lambda ranks: Schedule.search(
        ranks=ranks,
        microbatches=MICROBATCHES_PER_RANK * ranks,
        chunks=2,
        memory_limit=2 * ranks * share,
        **costs(2),
    )


def cell(schedule):
    chunks = schedule.stages // schedule.ranks
    step = schedule.simulate(**costs(chunks))
    return f"{step.bubble:.1%}, {max(step.peak_live) / chunks:g}"


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def main():
    makers = {f"`{kind}`": built(kind) for kind in KINDS}
    makers |= {"search, 1F1B's memory": searched(1), "search, 3/4 of it": searched(0.75)}
    print("Simulated bubble, and peak activations in microbatches of a whole rank's layers:\n")
    print("| Schedule |", " | ".join(f"{ranks} ranks" for ranks in RANKS), "|")
    print("|---" * (1 + len(RANKS)) + "|")
    for name, make in makers.items():
        print(f"| {name} |", " | ".join(cell(make(ranks)) for ranks in RANKS), "|")

    print("\nCPU seconds to build and simulate 64 ranks with 512 microbatches:")
    large = {"ranks": 64, "microbatches": 512}
    for kind in KINDS:
        print(f"  {kind:16} {cpu_seconds(lambda kind=kind: Schedule.build(kind, **large).simulate()):.2f}")
    for chunks in (1, 2):
        options = large | costs(chunks) | {"chunks": chunks}
        seconds = cpu_seconds(lambda options=options: Schedule.search(**options).simulate())
        print(f"  search, chunks={chunks} {seconds:.2f}")


if __name__ == "__main__":
    main()
