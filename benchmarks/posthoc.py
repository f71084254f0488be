"""Rebuilt averages against ones tracked directly in real runs, and the cost of a large fit."""

import pathlib
import shutil
import sys
import tempfile
import time
import warnings
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax import serialization
from jax.flatten_util import ravel_pytree
from mnist1d.data import make_dataset

import ema_jax
from benchmarks.timing import print_machine, print_table
from ema_jax import posthoc
from ema_jax.schedules import Schedule, constant, power, start_at, step_weights, uniform

STEPS, GAP = 6400, 200
TRACKED = power(0.05), power(0.10)
TARGETS = {f"power({s})": power(s) for s in (0.06, 0.075, 0.125, 0.15, 0.2)} | {
    "SWA, last quarter": start_at(STEPS * 3 // 4, uniform()),
    "ema(0.999)": ema_jax.ema(0.999).schedule,
}
OPTIMIZERS = {"AdamW": optax.adamw(1e-3), "Momentum SGD": optax.sgd(0.02, momentum=0.9)}


def flat(tree: Any) -> np.ndarray:
    return np.float64(ravel_pytree(tree)[0])


def train(optimizer: Any, folder: pathlib.Path) -> tuple[Any, Any]:
    """An MLP on MNIST-1D, with 32 pairs of snapshots in each of three dtypes."""
    data = make_dataset()
    x, y = jax.numpy.array(data["x"]), jax.numpy.array(data["y"])
    model = nn.Sequential([nn.Dense(100), nn.relu, nn.Dense(100), nn.relu, nn.Dense(10)])
    trackers = [
        posthoc.Tracker(folder / f"{dtype}-32", TRACKED, snapshot_dtype=dtype)
        for dtype in ("float32", "bfloat16", "float16")
    ]
    direct = [(name, ema_jax.ema(each, compensated=True)) for name, each in TARGETS.items()]
    tx = optax.named_chain(("optimizer", optimizer), ("tracker", trackers[0].transform), *direct)

    def loss(params: Any, rows: Any) -> jax.Array:
        logits = model.apply(params, x[rows])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y[rows]).mean()

    def step(carry: Any, rows: Any) -> Any:
        params, state, by_hand = carry
        updates, state = tx.update(jax.grad(loss)(params, rows), state, params)
        params = optax.apply_updates(params, updates)
        return (params, state, optax.incremental_update(params, by_hand, 0.001)), None

    params = model.init(jax.random.key(0), x[:1])
    carry = params, tx.init(params), params
    (folder / "ordinary-32").mkdir()
    for n, batches in enumerate(np.random.default_rng(0).integers(len(x), size=(32, GAP, 64)), 1):
        carry, _ = jax.lax.scan(step, carry, batches)
        params, state, by_hand = carry
        stored = dict(params=params, opt_state=state["ema(0.999)"], params_ema=by_hand)
        (folder / f"ordinary-32/step_{n * GAP}").write_bytes(serialization.to_bytes(stored))
        for tracker in trackers:
            tracker.save(state)
    for tracker in trackers:
        tracker.wait()
    for source in list(folder.iterdir()):
        thinned = shutil.copytree(source, folder / source.name.replace("-32", "-8"))
        for snapshot in thinned.glob("step_*"):
            if int(snapshot.name[5:]) % (STEPS // 8):
                shutil.rmtree(snapshot) if snapshot.is_dir() else snapshot.unlink()
    return params, state


def papers_fits(snapshots: list[tuple[Schedule, int]], target: Schedule) -> np.ndarray:
    """Least squares on the weight profiles themselves: as it comes, and scaled to sum to 1."""
    profiles = np.array([np.pad(step_weights(s, n), (0, STEPS - n)) for s, n in snapshots])
    coefficients = np.linalg.lstsq(profiles.T, step_weights(target, STEPS))[0]
    return np.array([coefficients, coefficients / coefficients.sum()])


def compare(folder: pathlib.Path, pairs: int, params: Any, state: Any) -> None:
    snapshots = [(s, STEPS * i // pairs) for i in range(1, pairs + 1) for s in TRACKED]
    saved = [flat(posthoc.rebuild(folder / f"float32-{pairs}", *each).params) for each in snapshots]
    rows, gains = [], []
    for name, target in TARGETS.items():
        true = flat(ema_jax.ema_params(state, name=name))
        ours, *narrow = (
            posthoc.rebuild(folder / f"{dtype}-{pairs}", target)
            for dtype in ("float32", "float16", "bfloat16")
        )
        both = papers_fits(snapshots, target) @ saved
        theirs = both[np.linalg.norm(both - true, axis=1).argmin()]
        rebuilt = [flat(ours.params), theirs, *(flat(each.params) for each in narrow)]
        misses = np.linalg.norm(rebuilt - true, axis=1) / np.linalg.norm(true - flat(params))
        gains.append(misses[1] / misses[0])
        rows.append((name, *(f"{value:.1e}" for value in (ours.error, *misses))))
    print_table(
        ("Target", ".error", "Ours", "The paper's", "Ours, float16", "Ours, bfloat16"), rows
    )
    print(f"Ours is closer by {np.exp(np.log(gains).mean()):.2f} (geometric mean),", end=" ")
    print(f"from {min(gains):.2f} to {max(gains):.2f}\n")


def ordinary(folder: pathlib.Path, params: Any, state: Any) -> None:
    """From plain checkpoints, alone and with each average that they hold: ours, and a flat one."""
    rows = []
    for tracked in (None, 0.999, {"params_ema": constant(0.999)}):
        results = []
        for name, target in list(TARGETS.items())[:-1]:
            true = flat(ema_jax.ema_params(state, name=name))
            with warnings.catch_warnings(action="ignore"):
                rebuilt, error = posthoc.rebuild(folder, target, tracked=tracked, max_error=1e9)
            miss = np.linalg.norm(flat(rebuilt) - true) / np.linalg.norm(true - flat(params))
            results.append((miss, miss / error))
        low, high = np.min(results, 0), np.max(results, 0)
        rows.append((tracked, *(f"{a:.2g} to {b:.2g}" for a, b in zip(low, high, strict=True))))
    print_table((f"{folder.name}: tracked", "True error", "True error / .error"), rows)


def large_fit(steps: int, pairs: int) -> None:
    snapshots = [(s, steps * i // pairs) for i in range(1, pairs + 1) for s in TRACKED]
    start = time.perf_counter()
    posthoc.fit(snapshots, power(0.15), steps)
    print(
        f"A fit of {2 * pairs} snapshots over {steps:,} steps: {time.perf_counter() - start:.2f} s"
    )


def large_rebuild(leaves: int, size: int) -> None:
    """From 8 pairs of snapshots. Linux reports the memory, since Orbax's is not Python's."""

    def memory(field: str) -> int:
        return int(pathlib.Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024

    weights = list(jax.random.normal(jax.random.key(0), (leaves, size)))
    with tempfile.TemporaryDirectory() as folder:
        with posthoc.Tracker(folder) as tracker:
            state = tracker.transform.init(weights)
            for step in range(1, 81):
                state = tracker.transform.update(weights, state, weights)[1]
                if step % 10 == 0:
                    tracker.save(state)
        pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, start = memory("VmRSS:"), time.perf_counter()
        posthoc.rebuild(folder, power(0.2))
        seconds, peak = time.perf_counter() - start, memory("VmHWM:") - before
    print(f"A rebuild of {leaves} leaves of {size:,}: {seconds:.1f} s, {peak / 1e6:.0f} MB")


def main() -> None:
    print_machine()
    for steps, pairs in ((10_000_000, 100), (100_000, 100), (100_000, 1000)):
        large_fit(steps, pairs)
    for leaves, size in (
        ((1, 1 << 24), (32, 1 << 21), (1000, 64)) if sys.platform == "linux" else ()
    ):
        large_rebuild(leaves, size)
    for name, optimizer in OPTIMIZERS.items():
        with tempfile.TemporaryDirectory() as folder:
            params, state = train(optimizer, pathlib.Path(folder))
            for pairs in (8, 32):
                print(f"{name}, {pairs} pairs: |rebuilt - true| / |true - last raw weights|\n")
                compare(pathlib.Path(folder), pairs, params, state)
                ordinary(pathlib.Path(folder, f"ordinary-{pairs}"), params, state)


if __name__ == "__main__":
    main()
