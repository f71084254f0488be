"""`ema-jax horizon`, and reading a schedule from the flags."""

import argparse
import json
import math

import jax
import numpy as np

from ema_jax import schedules
from ema_jax.cli.plots import Plot
from ema_jax.cli.report import Report
from ema_jax.schedules._decays import resolve
from ema_jax.schedules._horizon import run_length

_BARS = 500  # The most that the plot draws. In a longer run, each stands for several steps.


def run(arguments: argparse.Namespace) -> Report:
    jax.config.update("jax_platforms", "cpu")  # The accelerator may be a training job's.
    steps = run_length("--steps", arguments.steps)
    if steps == 0:
        raise ValueError("--steps must be at least 1, but is 0.")
    schedule = chosen_schedule(arguments, steps)
    schedule = resolve(schedule, start_step=arguments.start_step, stride=arguments.every)
    horizon = schedules.horizon(schedule, steps)
    if arguments.plot:
        _plot(schedule, steps, Plot(arguments.plot))

    half_life = f"{horizon.half_life:,.0f} steps"
    if math.isinf(horizon.half_life):
        half_life = "longer than the run"
    lines = [
        f"{schedule} after {steps:,} steps",
        f"half-life        {half_life}",
        f"mean lag         {horizon.mean_lag:,.1f} steps",
        f"initial weights  {horizon.initial_share:.1%}",
    ]
    if horizon.initial_share > 0.01:
        lines.append(
            "The initial weights are still in this average. Lower the decay, or warm it up."
        )
    numbers = {name: float(value) for name, value in horizon._asdict().items()}
    return Report({"schedule": schedules.to_config(schedule), "steps": steps, **numbers}, lines)


def chosen_schedule(arguments: argparse.Namespace, steps: int) -> schedules.Schedule:
    """The schedule that the flags stand for, in a run of `steps` steps."""
    if arguments.decay is not None:
        return resolve(arguments.decay, not arguments.flat)
    if arguments.flat:
        raise ValueError("--flat goes with --decay alone. Drop it.")
    if arguments.sigma_rel is not None:
        return schedules.power(arguments.sigma_rel)
    if arguments.swa is not None:
        if not 0 < arguments.swa <= 1:
            raise ValueError(f"--swa is a share of the run, such as 0.25, but is {arguments.swa}.")
        return schedules.start_at(steps - round(arguments.swa * steps), schedules.uniform())
    try:
        return schedules.from_config(json.loads(arguments.schedule))
    except json.JSONDecodeError as error:
        example = '{"name": "half_life", "examples": 1000}'
        raise ValueError(f"--schedule is not JSON ({error}). An example: '{example}'") from None


def _plot(schedule: schedules.Schedule, steps: int, plot: Plot) -> None:
    """Draws each step's share of the average."""
    all_shares = schedules.step_weights(schedule, steps)
    initial_share = all_shares[0]
    shares = all_shares[1:]

    first = _first_step_to_show(shares)
    edges = np.unique(np.linspace(first, steps, _BARS + 1).astype(int))
    share_per_bar = np.add.reduceat(shares, edges[:-1])
    steps_per_bar = np.diff(edges)

    ax = plot.axes
    ax.stairs(share_per_bar / steps_per_bar, edges, fill=True)
    ax.set(xlabel="step", ylabel="share of the average, per step", xlim=(first, steps))
    title = f"{schedule}\nthe initial weights hold {initial_share:.1%}"
    ax.set_title(title, fontsize=10, wrap=True)
    plot.save()


def _first_step_to_show(shares: np.ndarray) -> int:
    """Zooms in on a short average, so that the steps that count fill half of the plot."""
    visible = np.flatnonzero(shares > 1e-3 * shares.max())
    if not visible.size:
        return 0
    span = len(shares) - int(visible[0])
    return max(len(shares) - 2 * span, 0)
