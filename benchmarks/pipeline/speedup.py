"""Two pinned processes against serial on one core, for remat and for torch.distributed.pipelining.

Usage: [ROWS=512] python benchmarks/pipeline/speedup.py [--torch-python PYTHON] [--rounds N]

Each framework is compared with the faster of its own two serial steps, and all steps take turns within each
round. It needs Linux and two cores, and on GPU two devices. torch==2.13.0 may be in another environment.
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

import workload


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
        self.names = self._replies()[0]

    def run(self, name):
        """The slower process's time, and the result of whichever process has one."""
        for child in self._children:
            print(name, file=child.stdin)
        return tuple(map(max, zip(*self._replies(), strict=True)))

    def _replies(self):
        lines = [next((line for line in c.stdout if line.startswith("reply ")), None) for c in self._children]
        if None in lines:
            for child in self._children:
                child.kill()
            sys.exit("A worker stopped. Its error is above.")
        return [json.loads(line.removeprefix("reply ")) for line in lines]


def report(framework, rounds):
    def median(name, column=0):
        return statistics.median(each[framework, name][column] for each in rounds)

    names = [name for owner, name in rounds[0] if owner == framework]
    serial = min((name for name in names if name.startswith("serial")), key=median)
    for name in (name for name in names if not name.startswith("simulate")):
        ratios = sorted(each[framework, serial][0] / each[framework, name][0] for each in rounds)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        gap = (
            f"{median(name) / median(f'simulate {name}', 1) - 1:+.1%}" if f"simulate {name}" in names else ""
        )
        milliseconds, loss = 1000 * median(name), median(name, 1)
        print(f"{framework:6} {name:21} {milliseconds:8.0f}  {spread:20} {gap:>14}  {loss:.5f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter that has torch")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    has_torch = not subprocess.call([options.torch_python, "-c", "import torch"], stderr=subprocess.DEVNULL)
    if not has_torch:
        print("No torch, so no comparison. Install torch==2.13.0, or pass --torch-python.")
    with contextlib.ExitStack() as stack:
        pairs = {"remat": Pair(stack, sys.executable, "with_remat.py")}
        if has_torch:
            pairs["torch"] = Pair(stack, options.torch_python, "with_torch.py")
        _warm_up, *rounds = (
            {(framework, name): pair.run(name) for framework, pair in pairs.items() for name in pair.names}
            for _ in range(options.rounds + 1)
        )
    print(f"{'':28} {'step, ms':>8}  {'speed-up (range)':20} {'over simulated':>14}  loss")
    for framework in pairs:
        report(framework, rounds)


if __name__ == "__main__":
    main()
