"""Noticing a warm-up that would at once erase an average that was taken over.

An optax chain hides its stages, and a state holds no schedule. So the chain's `init` is traced, and
each `ema` in it reports its schedule on the way.
"""

import contextvars
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from _ema_jax.paths import Path, PyTree
from _ema_jax.text import warn
from ema_jax._base import to_numpy, tracing_weights
from ema_jax._optax._find import averages_in
from ema_jax._state import ParamsEmaState
from ema_jax.schedules import Schedule

_AFTER_ANY_WARM_UP = 2**30
_LONGEST_STRIDE = 10_000  # How many steps ahead to look for the next update.

# A state is known by its `ema_rate` array, which wrappers and presets pass on as it is.
_reports = contextvars.ContextVar[list[tuple[jax.Array, Schedule]]]("schedule_reports")


def report_schedule(state: ParamsEmaState, schedule: Schedule) -> None:
    """Tells `warn_if_erased`, if that is what called `init`, which schedule this state has."""
    _reports.get([]).append((state.ema_rate, schedule))


def warn_if_erased(
    tx: optax.GradientTransformation, params: PyTree, step: int, paths: Collection[Path]
) -> None:
    """Warns if an average at one of these paths is still warming up so fast at `step`.

    That is, if its next update has less than half the decay of an update after the warm-up.
    """
    with tracing_weights(params):
        decays = jax.jit(lambda params: _next_and_final_decays(tx, params, step))(params)
    for path in paths:
        if path not in decays:  # A jitted `init` hid its schedule.
            continue
        next_decay, final_decay = (float(to_numpy(decay)) for decay in decays[path])
        if next_decay < final_decay / 2:
            warn(
                f"At step={step} the schedule is still warming up, so its next update keeps only "
                f"{next_decay:.0%} of the average that you passed. To go on from that average, "
                "pass the run's own count as `step`, or use ema(decay, dynamic=False)."
            )
            return


def _next_and_final_decays(
    tx: optax.GradientTransformation, params: PyTree, step: int
) -> dict[Path, tuple[jax.Array, jax.Array]]:
    """For each average of `tx`. Traced, since optax.inject_hyperparams makes a decay a tracer."""
    reports: list[tuple[jax.Array, Schedule]] = []
    token = _reports.set(reports)
    try:
        state = tx.init(params)
    finally:
        _reports.reset(token)
    return {
        part.path: (_next_decay(schedule, step), _next_decay(schedule, _AFTER_ANY_WARM_UP))
        for part in averages_in(state)
        for ema_rate, schedule in reports
        if ema_rate is part.state.ema_rate
    }


def _next_decay(schedule: Schedule, step: int) -> jax.Array:
    """The decay of the first update from `step` on that a stride does not skip."""

    def is_skipped(candidate: Any) -> jax.Array:
        return (schedule.rate(candidate) == 0) & (candidate - step < _LONGEST_STRIDE)

    return schedule(lax.while_loop(is_skipped, lambda candidate: candidate + 1, jnp.int32(step)))
