"""Time, compile time and peak memory, beside the peers that are installed."""

import argparse

import jax
import numpy as np

from benchmarks import steps, trees, updates
from benchmarks.timing import in_turn, print_machine, print_table, ratio
from ema_jax import ema, switch_ema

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
    shapes = dict(list(trees.transformer(layers=42, width=64).items())[:500])
    seconds = []
    for _ in range(5):
        jax.clear_caches()
        both = steps.optimizer_steps(shapes, {"without": [], "with": [ema()]})
        seconds.append([both[label].compile_seconds for label in ("with", "without")])
    with_ema, without = np.array(seconds).T
    print(f"Compiling AdamW over 500 leaves, with / without: {ratio(with_ema, without)}", end="")
    print(f", from {np.median(without):.1f} s\n")


def main() -> None:
    parts = [*TREES, "options", "training", "compile"]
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


if __name__ == "__main__":
    main()
