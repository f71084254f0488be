"""Mixing snapshots from a folder into the weights of another average."""

import pathlib
import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from ema_jax._base import PyTree, is_narrow, storage_dtype
from ema_jax._storage import Mix, PathLike, to_tree
from ema_jax.posthoc import _fit, _folder
from ema_jax.schedules import Decay, Schedule, resolve

_NEGLIGIBLE = 1e-7


class Rebuilt(NamedTuple):
    """What `rebuild` returns.

    Attributes:
        params: The averaged weights.
        error: As for `Fit`. It leaves out the rounding of 16-bit snapshots.
    """

    params: PyTree
    error: float


def rebuild(
    directory: PathLike, target: Decay, step: int | None = None, like: PyTree = None
) -> Rebuilt:
    """The average that `target` would have held. Warns if it is out of the snapshots' reach.

    Memory does not grow with the number of snapshots.

    Args:
        directory: A `Tracker`'s folder.
        target: A schedule, or a number as `ema` takes it.
        step: A snapshot's step. The default is the last.
        like: Weights whose structure, dtypes and sharding the result takes, and which give the
            masked leaves. Without them, the result is nested dicts of NumPy arrays.
    """
    run = open_run(directory, step)
    (fit,) = run.fits([resolve(target)])
    return Rebuilt(next(run.trees([fit], like)), fit.error)


class Run(NamedTuple):
    """A folder's snapshots, up to one step."""

    folder: pathlib.Path
    manifest: _folder.Manifest
    steps: list[int]

    def fits(self, targets: Iterable[Schedule]) -> list[_fit.Fit]:
        """Each target's fit, with one warning for all that are out of reach."""
        snapshots = [(each, step) for step in self.steps for each in self.manifest.schedules]
        narrow = [dtype for _, dtype in self.manifest.leaves.values() if is_narrow(dtype)]
        noise = max([_fit.FLOAT32_NOISE, *(float(jnp.finfo(dtype).eps) / 4 for dtype in narrow)])
        fits, problems = [], []
        for target in targets:
            fits.append(_fit.solve(snapshots, (target, self.steps[-1]), noise))
            if fits[-1].error > _fit.REACH:
                problems += [_fit.out_of_reach(snapshots, (target, self.steps[-1]), fits[-1].error)]
        if problems:
            warnings.warn(" ".join(problems), stacklevel=3)
        return fits

    def trees(self, fits: list[_fit.Fit], like: PyTree) -> Iterator[PyTree]:
        """Each fit's weights, from one reading of the snapshots."""
        count = len(self.manifest.schedules)
        rows = np.array([fit.coefficients for fit in fits])
        rows[abs(rows) < _NEGLIGIBLE] = 0
        # A snapshot of the last step takes up what was dropped, and gives the integer leaves.
        anchor = rows.shape[1] - count + int(abs(rows[:, -count:]).sum(0).argmax())
        rows[:, anchor] += 1 - rows.sum(1)
        needed = [*(i for i in np.flatnonzero(rows.any(0)) if i != anchor), anchor]
        places = [(self.steps[i // count], i % count) for i in needed]
        sources = [_folder.read_snapshot(self.folder, self.manifest, *at) for at in places]
        mix = Mix(sources, rows[:, needed], storage_dtype)
        paths = tqdm(mix.last.leaves, "Reading", unit="leaf", disable=None, leave=False)
        results = {path: mix.read(path) for path in paths}
        for _ in fits:
            yield to_tree({path: each.pop(0) for path, each in results.items()}, mix.last, like)


def open_run(directory: PathLike, step: int | None) -> Run:
    folder = _folder.located(directory)
    manifest, steps = _folder.read_manifest(folder), _folder.saved_steps(folder)
    if not steps:
        raise ValueError(f"{folder} holds no whole snapshot. Call tracker.save during training.")
    if step is not None and step not in steps:
        nearest = sorted(sorted(steps, key=lambda each: abs(each - step))[:4])
        raise ValueError(f"{folder} has no snapshot at step {step}. The nearest are {nearest}.")
    return Run(folder, manifest, [each for each in steps if step is None or each <= step])
