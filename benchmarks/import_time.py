"""What `import remat` adds to `import jax`, each time in a new process."""

import statistics
import subprocess
import sys

ROUNDS = 9
PROBE = """
import time
start = time.perf_counter()
import jax
middle = time.perf_counter()
import remat
print(middle - start, time.perf_counter() - middle)
"""


def seconds() -> tuple[float, float]:
    for_jax, for_remat = map(float, subprocess.check_output([sys.executable, "-c", PROBE]).split())
    return for_jax, for_remat


def main() -> None:
    seconds()  # to warm up
    for_jax, for_remat = map(statistics.median, zip(*(seconds() for _ in range(ROUNDS)), strict=True))
    print(f"import jax    {1000 * for_jax:4.0f} ms")
    print(f"import remat  {1000 * for_remat:4.0f} ms more, or {for_remat / for_jax:.0%}")


if __name__ == "__main__":
    main()
