"""Checks a range of seeds, prints each failing program, and exits with 1 if there is one."""

import argparse
import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import conftest
from tests.fuzz.checking import Outcome, check
from tests.fuzz.programs import generate

# Compiled code is never unmapped while JAX's caches hold it, and a process may have only so many mappings.
_SEEDS_PER_PROCESS = 50


def main(argv=None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--count", type=_at_least(1), default=500, help="how many seeds (default: 500)")
    parser.add_argument("--start", type=_at_least(0), default=0, help="the first seed (default: 0)")
    parser.add_argument("--jobs", type=_at_least(1), default=1, help="how many processes (default: 1)")
    parser.add_argument("--verbose", action="store_true", help="print a line for each seed that passes too")
    options = parser.parse_args(argv)

    seeds = range(options.start, options.start + options.count)
    size = min(_SEEDS_PER_PROCESS, -(-options.count // options.jobs))
    runs = [seeds[start : start + size] for start in range(0, options.count, size)]
    with ThreadPoolExecutor(options.jobs) as threads:
        found = list(threads.map(lambda run: dict(_checked(run, options.verbose)), runs))
    outcomes = {seed: outcome for run in found for seed, outcome in run.items()}
    print(summary(outcomes))
    return int(any(outcome.faults for outcome in outcomes.values()))


def summary(outcomes: dict[int, Outcome]) -> str:
    counts = Counter(event for outcome in outcomes.values() for event in outcome.events)
    failed = [seed for seed, outcome in outcomes.items() if outcome.faults]
    return (
        f"{len(outcomes)} programs: {counts['planned']} planned, of which {counts['tiled']} were tiled and "
        f"{counts['tempted'] / max(counts['planned'], 1):.0%} tempted the tiler; {counts['pipelined']} "
        f"pipelined and {counts['chunked']} chunked, of which {counts['refused']} were refused.\n"
        + (f"{len(failed)} failed: seeds {', '.join(map(str, failed))}." if failed else "None failed.")
    )


def _checked(seeds: range, verbose: bool):
    """Each seed with its outcome, from a child process, so that a crash of the compiler costs one seed."""
    child = _child()
    for seed in seeds:
        program = generate(seed)
        try:
            outcome, seconds = child.submit(_timed, seed).result()
        except BrokenProcessPool:
            child, outcome, seconds = _child(), Outcome(faults=["Its process died."]), 0
        if outcome.faults:
            print("\n".join([f"\nSeed {seed} failed.", *outcome.faults, str(program)]), flush=True)
        elif verbose:
            events = ", ".join(sorted(outcome.events))
            print(f"Seed {seed}: {program.way}, {program.dtype}; {events}; {seconds:.1f} CPU s", flush=True)
        yield seed, outcome
    child.shutdown()


def _child() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)


def _prepare() -> None:
    """The devices, the compiler's settings and the collector's pace are those of the tests."""
    conftest.pytest_collection_finish()


def _timed(seed: int) -> tuple[Outcome, float]:
    start = time.process_time()
    return check(generate(seed)), time.process_time() - start


def _at_least(least: int):
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return integer
