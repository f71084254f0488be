"""Time, compile time and peak memory, beside the peers that are installed."""

import argparse
import resource
import time
from typing import Any

import jax
import numpy as np
import optax

from benchmarks import steps, trees, updates
from benchmarks.timing import in_turn, print_machine, print_table, ratio
from ema_jax import ema, migrate, switch_ema

TREES = {"transformer": trees.transformer, "resnet50": trees.resnet50, "tiny": trees.tiny_leaves}


def time_updates(name: str, scale: int, budget: float) -> None:
    shapes = TREES[name](scale)
    print(f"{name}: {trees.size(shapes) / 1e6:.1f}M weights in {len(shapes):,} leaves\n")
    contenders = updates.contenders(shapes)
    times = in_turn(contenders, budget)
    rows = [
        (
            label,
            f"{1e3 * np.median(times[label]):.2f}",
            ratio(times[updates.OURS], times[label]),
            "" if each.compile_seconds is None else f"{each.compile_seconds:.2f}",
            f"{each.peak_bytes / trees.size(shapes):.2f}",
        )
        for label, each in contenders.items()
    ]
    print_table(("Update", "ms", "ema_update / this", "Compile, s", "Peak bytes a weight"), rows)


def time_options(scale: int, budget: float) -> None:
    shapes = trees.transformer(scale)
    averages = {
        "AdamW": [],
        "AdamW + ema()": [ema()],
        "AdamW + ema(every=8)": [ema(every=8)],
        "AdamW + two averages": [ema(), ema(0.9999)],
        "AdamW + ema(dtype=bfloat16)": [ema(dtype="bfloat16")],
        "AdamW + ema(compensated=True)": [ema(compensated=True)],
        "AdamW + ema(skip_nonfinite=True)": [ema(skip_nonfinite=True)],
        "AdamW + switch_ema(100)": [switch_ema(100)],
    }
    if jax.default_backend() != "cpu":  # A CPU has nowhere to offload to.
        averages["AdamW + ema(offload=True)"] = [ema(offload=True)]
        averages["AdamW + ema(offload=True, every=8)"] = [ema(offload=True, every=8)]
    contenders = steps.optimizer_steps(shapes, averages)
    times = in_turn(contenders, budget)
    rows = [
        (
            label,
            f"{1e3 * np.median(times[label]):.1f}",
            ratio(times[label], times["AdamW"]),
            f"{each.peak_bytes / trees.size(shapes):.2f}",
        )
        for label, each in contenders.items()
    ]
    print_table(("Step", "ms", "This / AdamW", "Peak bytes a weight"), rows)


def time_training(model: steps.Transformer, batch: tuple[int, int], budget: float) -> None:
    times = in_turn(steps.train_steps(model, batch), budget)
    print(f"A whole train step, with / without: {ratio(times['with'], times['without'])}\n")


def time_compilation() -> None:
    def update_by_hand(updates: Any, average: Any, params: Any) -> tuple[Any, Any]:
        weights = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(weights, average, 0.001)

    by_hand = optax.GradientTransformation(lambda params: params, update_by_hand)
    shapes = dict(list(trees.transformer(layers=42, width=64).items())[:500])
    seconds: dict[str, list[Any]] = {"ours": [], "by hand": []}
    for _ in range(3):
        for label, average in zip(seconds, (ema(), by_hand), strict=True):
            jax.clear_caches()
            seconds[label].append(
                steps.optimizer_steps(shapes, {"": [average]})[""].compile_seconds
            )
    ours, theirs = map(np.array, seconds.values())
    print(f"Compiling AdamW over 500 leaves, ours / by hand: {ratio(ours, theirs)}", end="")
    print(f", from {np.median(theirs):.1f} s\n")


def time_migration() -> None:
    adam = optax.adam(1e-3)
    rows = []
    for count in (2_000, 20_000):
        params = trees.filled({f"leaf_{n}": (4,) for n in range(count)})
        state = adam.init(params)
        start = time.perf_counter()
        jax.block_until_ready(migrate(state, optax.chain(adam, ema()), params, step=0))
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        rows.append((count, f"{seconds:.1f}", f"{peak:.2f}"))
    print_table(("Leaves to migrate", "Seconds", "The process's peak GB"), rows)


def main() -> None:
    parts = [*TREES, "options", "training", "compile", "migrate"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scale", type=int, default=1, help="times as many weights in each tree")
    parser.add_argument("--seconds", type=float, default=30, help="of timing for each table")
    arguments = parser.parse_args()
    print_machine()
    for name in TREES:
        if name in arguments.only:
            time_updates(name, arguments.scale, arguments.seconds)
    if "options" in arguments.only:
        time_options(arguments.scale, 3 * arguments.seconds)
    if "training" in arguments.only:
        time_training(steps.Transformer(2, 128, "float32"), (32, 128), arguments.seconds)
    if "compile" in arguments.only:
        time_compilation()
    if "migrate" in arguments.only:
        time_migration()


if __name__ == "__main__":
    main()
