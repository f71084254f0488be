"""What a probe hands to the test.

A probe runs in a trainer's environment, after the example, and imports the example's functions. It
reads what the example stored, trains the runs to compare with, and judges nothing.
"""

import pathlib
import subprocess
import sys

import jax
import numpy as np

FOLDER = pathlib.Path(sys.argv[1]).resolve()


def vector(tree):
    """All of a model's arrays, in a row. An Equinox model's leaves also hold its settings."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array | np.ndarray)]
    return np.concatenate([np.ravel(array) for array in arrays])


def command(line):
    subprocess.run(line.split(), cwd=FOLDER, check=True)


def report(**readings):
    np.savez(FOLDER / "readings.npz", **readings)
