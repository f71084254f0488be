"""The tests that depend on the device, then the main timings, on JAX's default device."""

import argparse
import os
import subprocess
import sys

import jax

from benchmarks import speed, steps
from benchmarks.timing import print_machine


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    # First, since only one process at a time can hold an accelerator.
    tests = [sys.executable, "-m", "pytest", "-q", "-n0", "-m", "device and not slow"]
    failed = subprocess.run(tests, cwd=os.path.dirname(os.path.dirname(__file__))).returncode
    print_machine()
    if jax.default_backend() == "cpu":
        scale, batch, dtype = 1, (1, 16), "float32"
    else:  # Large enough that launching the kernels takes less time than running them.
        scale, batch, dtype = 10, (64, 1024), "bfloat16"
    speed.time_updates("transformer", scale, 10)
    speed.time_options(scale, 30)
    speed.time_training(steps.Transformer(8, 1024, dtype), batch, 30)
    sys.exit(failed)


if __name__ == "__main__":
    main()
