"""Say how far back an average will look, before training."""

import argparse
import math

import numpy as np

from ema_jax import schedules
from ema_jax._base import require
from ema_jax._storage import Location, location, replacing
from ema_jax.cli._schedule_flags import add_schedule_flags, chosen_schedule
from ema_jax.schedules import resolve, run_length

_BARS = 500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, required=True, help="the run's length")
    add_schedule_flags(parser)
    parser.add_argument("--start-step", type=int, default=0, help="as for ema()")
    parser.add_argument("--every", type=int, default=1, help="as for ema()")
    parser.add_argument("--plot", help="an image of how much each step counts")


def run(arguments: argparse.Namespace) -> None:
    if (steps := run_length("--steps", arguments.steps)) == 0:
        raise ValueError("--steps must be at least 1.")
    schedule = chosen_schedule(arguments, steps)
    schedule = resolve(schedule, start_step=arguments.start_step, stride=arguments.every)
    half_life, mean_lag, initial_share = schedules.horizon(schedule, steps)
    if arguments.plot:
        _plot(schedule, steps, location(arguments.plot))
    half = "longer than the run" if math.isinf(half_life) else f"{half_life:,.0f} steps"
    print(f"{schedule} after {steps:,} steps")
    print(f"half-life        {half}")
    print(f"mean lag         {mean_lag:,.1f} steps")
    print(f"initial weights  {initial_share:.1%}")
    if initial_share > 0.01:
        print("The initial weights are still in this average. Lower the decay, or warm it up.")


def _plot(schedule: schedules.Schedule, steps: int, path: Location) -> None:
    figure = require("matplotlib.figure", "plot").Figure((7, 3.5), layout="constrained")
    weights = schedules.step_weights(schedule, steps)
    shown = np.flatnonzero(weights[1:] > 1e-3 * weights[1:].max())
    first = max(2 * shown[0] - steps, 0) if shown.size else 0  # Zooms in on a short average.
    edges = np.unique(np.linspace(first, steps, _BARS + 1).astype(int))
    ax = figure.subplots()
    ax.stairs(np.add.reduceat(weights[1:], edges[:-1]) / np.diff(edges), edges, fill=True)
    ax.set(xlabel="step", ylabel="share of the average, per step", xlim=(first, steps))
    ax.set_title(f"{schedule}\nthe initial weights hold {weights[0]:.1%}", fontsize=10, wrap=True)
    with replacing(path) as (draft,):
        figure.savefig(draft, dpi=120, format=path.suffix[1:] or "png")
