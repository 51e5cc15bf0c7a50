"""Two pinned processes against serial on one core, for remat and for torch.distributed.pipelining.

Usage: [ROWS=512] python benchmarks/pipeline/speedup.py [--torch-python PYTHON] [--rounds N]

Each framework is compared with the faster of its own two serial steps, and all steps take turns within each
round. A ratio is taken within a round, and shown as the median of the rounds, with the least and the most.
It needs Linux and two idle cores, and on GPU two devices. torch==2.13.0 may be in another environment.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import workload

# Of a serial step's time. With less of it on the CPU, another process had the core.
QUIET = 0.97


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float
    result: float


class Pair:
    """A framework's two processes."""

    def __init__(self, stack, python, script):
        store = Path(stack.enter_context(tempfile.TemporaryDirectory()), "store")
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        options["env"] = os.environ | {"TORCH_STORE": str(store)}
        path, port = Path(__file__).with_name(script), workload.free_port()
        self._children = [
            subprocess.Popen([python, path, str(rank), str(port)], **options) for rank in (0, 1)
        ]
        for child in self._children:
            stack.callback(child.wait)
        for child in self._children:
            stack.callback(child.stdin.close)
        self.ideals = self._replies()[0]

    def run(self, name):
        """The slower process's times, and the result of whichever process has one."""
        for child in self._children:
            print(name, file=child.stdin)
        return Timing(*map(max, zip(*self._replies(), strict=True)))

    def _replies(self):
        lines = [next((line for line in c.stdout if line.startswith("reply ")), None) for c in self._children]
        if None in lines:
            for child in self._children:
                child.kill()
            sys.exit("A worker stopped. Its error is above.")
        return [json.loads(line.removeprefix("reply ")) for line in lines]


def spread(values, digits=2):
    values = sorted(values)
    return f"{statistics.median(values):.{digits}f} ({values[0]:.{digits}f} to {values[-1]:.{digits}f})"


def report(rounds, ideals):
    """The table of docs/pipelines.md."""

    def median(step, field="seconds"):
        return statistics.median(getattr(each[step], field) for each in rounds)

    def ratios(step, other):
        return [each[step].seconds / each[other].seconds for each in rounds]

    steps = [step for step in rounds[0] if not step[1].startswith("simulate")]
    serials = [step for step in steps if step[1].startswith("serial")]
    serial = {owner: min((s for s in serials if s[0] == owner), key=median) for owner, _ in serials}
    pipelined = [step for step in steps if step not in serials]

    print("| Schedule | Ideal | Speed-up | Of ideal | Over simulated | torch's speed-up | Of torch's time |")
    print("|---" * 7 + "|")
    for name in dict.fromkeys(name for _, name in pipelined):
        ours, theirs, cells = ("remat", name), ("torch", name), [""] * 6
        if ours in steps:
            gains = ratios(serial["remat"], ours)
            over = median(ours) / median(("remat", f"simulate {name}"), "result") - 1
            share = spread(gain / ideals[name] for gain in gains)
            cells[:4] = f"{ideals[name]:.2f}", spread(gains), share, f"{over:+.0%}"
        if theirs in steps:
            cells[4:] = (
                spread(ratios(serial["torch"], theirs)),
                spread(ratios(ours, theirs)) if ours in steps else "",
            )
        print(f"| `{name}` | {' | '.join(cells)} |")

    print(f"\n{len(rounds)} rounds. {'':20} {'step, ms':20} {'CPU ms':>6}  loss")
    for step in steps:
        times = spread((1000 * each[step].seconds for each in rounds), 0)
        busy, loss = 1000 * median(step, "cpu_seconds"), median(step, "result")
        print(f"{' '.join(step):30} {times:20} {busy:6.0f}  {loss:.5f}")
    if len(serial) > 1:
        best = [min((step for step in pipelined if step[0] == owner), key=median) for owner in serial]
        print(f"remat's {best[0][1]} takes {spread(ratios(*best))} of torch's fastest, {best[1][1]}.")
    if (share := min(median(step, "cpu_seconds") / median(step) for step in serial.values())) < QUIET:
        print(
            f"A serial step had its core for {share:.0%} of the time. On CPU, run again on an idle machine."
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torch")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    has_torch = not subprocess.call([options.torch_python, "-c", "import torch"], stderr=subprocess.DEVNULL)
    if not has_torch:
        print("No torch, so no comparison. Install torch==2.13.0, or pass --torch-python.")
    with contextlib.ExitStack() as stack:
        pairs = {"remat": Pair(stack, sys.executable, "with_remat.py")}
        if has_torch:
            pairs["torch"] = Pair(stack, options.torch_python, "with_torch.py")
        steps = [(framework, name) for framework, pair in pairs.items() for name in pair.ideals]
        # Back and forth, so that a drift in the machine's speed favours no step.
        orders = (steps if number % 2 else steps[::-1] for number in range(options.rounds + 1))
        _warm_up, *rounds = ({step: pairs[step[0]].run(step[1]) for step in order} for order in orders)
    report(rounds, pairs["remat"].ideals)


if __name__ == "__main__":
    main()
