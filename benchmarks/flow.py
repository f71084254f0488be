"""Scores the samples of `examples/flow_matching.py`, from its raw weights and from averages.

Each side tunes its rate on the first seed, by what it would ship. Choices are made on one set of
samples, and the reported scores are a mean over two others. See docs/evidence.md.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

import ema_jax
from benchmarks.timing import print_machine, print_table
from ema_jax import posthoc
from examples import flow_matching as flow

SEEDS = 0, 1, 2
TEST_SETS = 1, 2
FIRST_RATE = 4e-3
RAW, FLAT, EMA = "raw weights", "flat 0.9999, by hand", "ema(0.999)"
SWEEP, COSINE = "post-hoc sweep", "tuned cosine rate"


def flat_by_hand() -> optax.GradientTransformation:
    def update(updates: Any, average: Any, params: Any) -> tuple[Any, Any]:
        weights = optax.apply_updates(params, updates)
        return updates, optax.incremental_update(weights, average, 1e-4)

    return optax.GradientTransformation(lambda params: params, update)


def constant_run(rate: float, seed: int) -> tuple[dict[str, Any], posthoc.Sweep]:
    with tempfile.TemporaryDirectory() as folder:
        with posthoc.Tracker(folder) as tracker:
            averages = flat_by_hand(), ema_jax.ema(0.999), tracker.transform
            params, state = flow.train(optax.chain(optax.adam(rate), *averages), seed, tracker.save)
        sweep = posthoc.sweep(folder, "auto", flow.score, like=params)
        best = posthoc.rebuild(folder, sweep.best, like=params).params
    return {RAW: params, FLAT: state[1], EMA: ema_jax.ema_params(state[2]), SWEEP: best}, sweep


@functools.cache
def cosine_run(rate: float, seed: int) -> Any:
    return flow.train(optax.adam(optax.cosine_decay_schedule(rate, flow.STEPS)), seed)[0]


def average_alone(rate: float) -> Any:
    return ema_jax.ema_params(flow.train(optax.chain(optax.adam(rate), ema_jax.ema()), SEEDS[0])[1])


def tuned(shipped: Callable[[float], Any]) -> float:
    """Doubles and halves the rate until the best has a worse one on each side."""
    scores: dict[float, float] = {}
    best = FIRST_RATE
    while untried := [rate for rate in (best, best * 2, best / 2) if rate not in scores]:
        scores[untried[0]] = flow.score(shipped(untried[0]))
        best = min(scores, key=scores.__getitem__)
    print(f"Chose a rate of {best:g} from {scores}\n", flush=True)
    return best


def draw(
    path: str, models: dict[str, Any], scores: dict[str, list[float]], sweeps: list[Any]
) -> None:
    figure = Figure((9, 5), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[1, 1.2])
    for ax, (name, params) in zip(top.subplots(1, len(models)), models.items(), strict=True):
        ax.scatter(*flow.sample(params, jax.random.key(0))[:8000].T, s=0.6, alpha=0.5, linewidths=0)
        ax.set(xlim=(-2.4, 2.4), ylim=(-2.4, 2.4), xticks=[], yticks=[], aspect="equal")
        ax.set_title(f"{name}\n{statistics.mean(scores[name]):.0f}", fontsize=10)
    ax = bottom.subplots()
    for seed, sweep in zip(SEEDS, sweeps, strict=True):
        configs = map(ema_jax.schedules.to_config, sweep.targets)
        widths = [config.get("sigma_rel", 0) for config in configs]
        ax.plot(widths, sweep.scores, "o-", markersize=3, label=f"seed {seed}")
    ax.set(xlabel="the average's width, sigma_rel")
    ax.set(ylabel="sliced Wasserstein distance, x 1,000", ylim=(0, None))
    ax.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="flow.png", help="the picture to write")
    arguments = parser.parse_args()
    print_machine()
    constant_rate = tuned(average_alone)
    cosine_rate = tuned(lambda rate: cosine_run(rate, SEEDS[0]))
    runs, sweeps = zip(*(constant_run(constant_rate, seed) for seed in SEEDS), strict=True)
    runs = [
        x | {COSINE: cosine_run(cosine_rate, seed)} for x, seed in zip(runs, SEEDS, strict=True)
    ]
    scores = {
        name: [statistics.mean(flow.score(run[name], each) for each in TEST_SETS) for run in runs]
        for name in runs[0]
    }
    rows = [
        (name, *(f"{x:.1f}" for x in (*each, statistics.mean(each))))
        for name, each in scores.items()
    ]
    print_table(("Distance", *(f"Seed {seed}" for seed in SEEDS), "Mean"), rows)
    print("The sweeps chose", *(sweep.best for sweep in sweeps))
    floors = [
        flow.distance(*(flow.spirals(key, flow.SAMPLES) for key in keys))
        for keys in jax.random.split(jax.random.key(7), (32, 2))
    ]
    print(f"Data against data: {np.mean(floors):.1f}, with a spread of {np.std(floors):.1f}")
    draw(arguments.plot, runs[0], scores, list(sweeps))


if __name__ == "__main__":
    main()
