"""Mixing snapshots from a folder into the weights of another average."""

import pathlib
import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from ema_jax._atomic import PathLike
from ema_jax._blend import is_averaged, is_narrow, storage_dtype
from ema_jax._paths import Path, PyTree, name_of
from ema_jax.checkpoint._trees import nested, shaped_like
from ema_jax.posthoc import _fit, _folder
from ema_jax.schedules._schedule import Decay, Schedule
from ema_jax.schedules._wrappers import resolve

_NEGLIGIBLE = 1e-7
_VARIANCE = re.compile(r"(^|[/_.])var(iance)?($|[/_.])")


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
    (arrays,) = run.mix([fit])
    return Rebuilt(run.tree(arrays, like), fit.error)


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

    def mix(self, fits: list[_fit.Fit]) -> list[dict[Path, np.ndarray]]:
        """Each fit's leaves, from one reading of the snapshots.

        Differences from a last snapshot are summed, so frozen leaves stay exact, and so does the
        sum of the coefficients when negligible ones are skipped.
        """
        shape = len(fits), len(self.steps), len(self.manifest.schedules)
        coefficients = np.reshape([fit.coefficients for fit in fits], shape)
        coefficients[abs(coefficients) < _NEGLIGIBLE] = 0
        anchor = int(abs(coefficients[:, -1]).sum(0).argmax())
        coefficients[:, -1, anchor] = 0
        base = self._read(self.steps[-1], anchor)
        totals = [{p: _wide(x) for p, x in base.items() if is_averaged(x.dtype)} for _ in fits]
        lowest = {p: _wide(x) for p, x in totals[0].items() if _VARIANCE.search(name_of(p))}

        needed = np.argwhere(coefficients.any(0))
        for row, schedule in tqdm(needed, "Reading", unit="snapshot", disable=None, leave=False):
            snapshot = self._read(self.steps[row], schedule)
            for path in totals[0]:
                leaf = _wide(snapshot.pop(path))
                if path in lowest:
                    lowest[path] = np.minimum(lowest[path], leaf)
                moved = leaf != base[path]  # A constant infinity must not become NaN.
                change = np.subtract(leaf, base[path], out=np.zeros_like(leaf), where=moved)
                for total, coefficient in zip(totals, coefficients[:, row, schedule], strict=True):
                    if coefficient:
                        total[path] += coefficient * change

        for total in totals:
            # Negative coefficients can push a variance below zero: use the lowest one seen.
            for path, low in lowest.items():
                total[path] = np.where((total[path] < 0) & (low >= 0), low, total[path])
            for path in total:
                total[path] = total[path].astype(storage_dtype(base[path].dtype))
        return [base | total for total in totals]

    def tree(self, arrays: dict[Path, np.ndarray], like: PyTree) -> PyTree:
        if like is None:
            return nested({**dict.fromkeys(self.manifest.left_out), **arrays})
        named = {name_of(path): array for path, array in arrays.items()}
        return shaped_like(named, like, self.folder, set(map(name_of, self.manifest.left_out)))

    def _read(self, step: int, schedule: int) -> dict[Path, np.ndarray]:
        arrays = _folder.read_snapshot(self.folder, step, schedule)
        if [(x.shape, x.dtype) for x in arrays] != list(self.manifest.leaves.values()):
            raise ValueError(
                f"{_folder.snapshot_path(self.folder, step)} does not hold the leaves that "
                f"{_folder.MANIFEST} lists. Move it out of the folder."
            )
        return dict(zip(self.manifest.leaves, arrays, strict=True))


def open_run(directory: PathLike, step: int | None) -> Run:
    folder = _folder.located(directory)
    manifest, steps = _folder.read_manifest(folder), _folder.saved_steps(folder)
    if not steps:
        raise ValueError(f"{folder} holds no whole snapshot. Call tracker.save during training.")
    if step is not None and step not in steps:
        nearest = sorted(sorted(steps, key=lambda each: abs(each - step))[:4])
        raise ValueError(f"{folder} has no snapshot at step {step}. The nearest are {nearest}.")
    return Run(folder, manifest, [each for each in steps if step is None or each <= step])


def _wide(leaf: np.ndarray) -> np.ndarray:
    return leaf.astype(np.complex128 if np.iscomplexobj(leaf) else np.float64)
