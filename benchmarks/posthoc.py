"""Rebuilt averages against ones tracked directly in real runs, and the cost of a large fit."""

import pathlib
import shutil
import tempfile
import time
import tracemalloc
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from mnist1d.data import make_dataset

import ema_jax
from benchmarks.timing import print_machine, print_table
from ema_jax import posthoc
from ema_jax.schedules import Schedule, power, start_at, step_weights, uniform

STEPS = 6400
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
        updates, state = tx.update(jax.grad(loss)(carry[0], rows), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    params = model.init(jax.random.key(0), x[:1])
    carry = params, tx.init(params)
    for batches in np.random.default_rng(0).integers(len(x), size=(32, STEPS // 32, 64)):
        carry, _ = jax.lax.scan(step, carry, batches)
        for tracker in trackers:
            tracker.save(carry[1])
    for tracker in trackers:
        tracker.wait()
    for source in list(folder.iterdir()):
        thinned = shutil.copytree(source, folder / source.name.replace("-32", "-8"))
        for snapshot in thinned.glob("step_*"):
            if int(snapshot.name[5:]) % (STEPS // 8):
                shutil.rmtree(snapshot)
    return carry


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


def large_fit() -> None:
    steps = 10_000_000
    snapshots = [(s, steps * i // 100) for i in range(1, 101) for s in TRACKED]
    tracemalloc.start()
    start = time.perf_counter()
    posthoc.fit(snapshots, power(0.15), steps)
    seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"A fit of 200 snapshots over {steps:,} steps: {seconds:.1f} s, {peak / 1e6:.0f} MB\n")


def main() -> None:
    print_machine()
    large_fit()
    for name, optimizer in OPTIMIZERS.items():
        with tempfile.TemporaryDirectory() as folder:
            params, state = train(optimizer, pathlib.Path(folder))
            for pairs in (8, 32):
                print(f"{name}, {pairs} pairs: |rebuilt - true| / |true - last raw weights|\n")
                compare(pathlib.Path(folder), pairs, params, state)


if __name__ == "__main__":
    main()
