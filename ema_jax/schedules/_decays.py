"""The schedules, and schedules that wrap schedules. Those that are not public serve the presets.

Each formula gives the rate, `1 - decay`, and never subtracts two nearly equal float32 numbers. It
takes the steps `t`, and as `xp` either `numpy` or `jax.numpy`.
"""

import math
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from ema_jax._arguments import MAX_STEP, fraction, integer, positive
from ema_jax._power import power_of_width
from ema_jax.schedules._schedule import Decay, Schedule, ScheduleLike, as_schedule, define


def constant(decay: ArrayLike) -> Schedule:
    """The same decay at every step.

    Examples:
        >>> print(f"{constant(0.999999).rate(0):.7g}")
        1e-06
    """
    value = fraction("decay", decay)
    return define("constant", lambda t, xp: xp.full_like(t, 1 - value, dtype=float), decay=value)


def dynamic(decay: ArrayLike = 0.999, warmup: float = 10) -> Schedule:
    """`min(decay, (1 + t) / (warmup + t))`: forgets the initial weights quickly.

    Examples:
        >>> print(f"{dynamic()(0):.3f} {dynamic()(100):.3f} {dynamic()(100_000):.3f}")
        0.100 0.918 0.999
    """
    value = fraction("decay", decay)
    warmup = positive("warmup", warmup)
    if warmup < 1:
        raise ValueError(f"`warmup` must be at least 1, which is no warm-up, but is {warmup}.")

    def formula(t: Any, xp: Any) -> Any:
        return xp.maximum(1 - value, (warmup - 1) / (warmup + t.astype(float)))

    return define("dynamic", formula, decay=value, warmup=warmup)


def debiased(decay: ArrayLike) -> Schedule:
    """Rate `(1 - decay) / (1 - decay^(t+1))`: Adam's correction. No initial weights remain."""
    value = fraction("decay", decay)

    def formula(t: Any, xp: Any) -> Any:
        rate = xp.maximum(1 - value, 1e-30)  # At decay 1, 0/0 tends to the plain mean.
        correction = -xp.expm1((t.astype(float) + 1) * xp.log1p(-rate))  # 1 - decay^(t+1)
        return xp.where(t == 0, 1.0, xp.minimum(rate / correction, 1.0))

    return define("debiased", formula, copies_first=True, decay=value)


def uniform() -> Schedule:
    """`t / (t + 1)`: the plain mean of the weights after each step, as in SWA."""
    return define("uniform", lambda t, xp: 1 / (t.astype(float) + 1), copies_first=True)


def power(sigma_rel: float) -> Schedule:
    """`(t / (t + 1))^(g + 1)`: an average whose width is `sigma_rel` of the run so far.

    `g` is the largest root of `sigma_rel^2 = (g + 1) / ((g + 2)^2 (g + 3))` (Karras et al. 2024,
    arXiv 2312.02696). There is none above a `sigma_rel` of 0.3003.
    """
    sigma_rel = positive("sigma_rel", sigma_rel)
    exponent = power_of_width(sigma_rel)
    return define(
        "power",
        lambda t, xp: -xp.expm1(exponent * xp.log1p(-1 / (t.astype(float) + 1))),
        copies_first=True,
        sigma_rel=sigma_rel,
    )


def inverse_power(
    decay: ArrayLike, inv_gamma: float = 1.0, power: float = 2 / 3, min_decay: ArrayLike = 0.0
) -> Schedule:
    """`1 - (1 + t / inv_gamma)^-power`, clipped to `[min_decay, decay]`."""
    high = fraction("decay", decay)
    low = fraction("min_decay", min_decay)
    inv_gamma = positive("inv_gamma", inv_gamma)
    power = positive("power", power)
    if isinstance(high, float) and isinstance(low, float) and low > high:
        raise ValueError(f"`min_decay` ({low}) must not be above `decay` ({high}).")
    return define(
        "inverse_power",
        lambda t, xp: xp.clip((1 + t.astype(float) / inv_gamma) ** -power, 1 - high, 1 - low),
        decay=high,
        inv_gamma=inv_gamma,
        power=power,
        min_decay=low,
    )


def half_life(examples: float, batch_size: float = 1, ramp: float | None = None) -> Schedule:
    """Halves a step's weight every `examples` examples, whatever the batch size.

    With `ramp`, the half-life is at most that share of the examples seen so far.
    """
    examples = positive("examples", examples)
    batch_size = positive("batch_size", batch_size)
    if ramp is not None:
        ramp = positive("ramp", ramp)

    def formula(t: Any, xp: Any) -> Any:
        steps = xp.full_like(t, examples / batch_size, dtype=float)
        if ramp is not None:
            steps = xp.minimum(steps, ramp * t.astype(float))
        return -xp.expm1(-math.log(2) / steps)

    return define("half_life", formula, examples=examples, batch_size=batch_size, ramp=ramp)


def cosine(start: ArrayLike, steps: int, end: ArrayLike = 1.0) -> Schedule:
    """From `start` to `end` on half a cosine over `steps`, then `end`: BYOL and DINO teachers."""
    first = fraction("start", start)
    last = fraction("end", end)
    steps = integer("steps", steps, 1)

    def formula(t: Any, xp: Any) -> Any:
        done = xp.minimum(t, steps)
        # Sines of exact integer distances stay accurate at both ends, where a cosine would cancel.
        angle_per_step = math.pi / 2 / steps
        share_of_start = xp.sin((steps - done).astype(float) * angle_per_step) ** 2
        share_of_end = xp.sin(done.astype(float) * angle_per_step) ** 2
        return xp.minimum((1 - first) * share_of_start + (1 - last) * share_of_end, 1.0)

    return define("cosine", formula, start=first, steps=steps, end=last)


def start_at(step: int, schedule: ScheduleLike) -> Schedule:
    """Copies the weights before `step`, then follows `schedule` from its own step 0.

    Examples:
        >>> [start_at(2, uniform()).rate(t).item() for t in range(4)]
        [1.0, 1.0, 1.0, 0.5]
    """
    step = integer("step", step, 0)
    inner = as_schedule(schedule)

    def formula(t: Any, xp: Any) -> Any:
        return xp.where(t < step, 1.0, inner._formula(xp.maximum(t - step, 0), xp))

    if step == 0:
        return inner
    return define(
        "start_at", formula, skips=inner._skips, copies_first=True, step=step, schedule=inner
    )


def every(k: int, schedule: ScheduleLike) -> Schedule:
    """Updates on each `k`-th step only, with the product of the last `k` decays.

    The horizon therefore stays that of `schedule`.

    Examples:
        >>> [round(every(2, constant(0.9))(t).item(), 2) for t in range(4)]
        [1.0, 0.81, 1.0, 0.81]
    """
    k = integer("k", k, 1)
    inner = as_schedule(schedule)

    def compound(t: Any, xp: Any) -> Any:
        """One minus the product of the decays at steps `t - k + 1` to `t`."""
        window = xp.maximum(xp.subtract.outer(t, xp.arange(k, dtype=t.dtype)), 0)
        return -xp.expm1(xp.log1p(-inner._formula(window, xp)).sum(-1))

    def formula(t: Any, xp: Any) -> Any:
        due = t % k == k - 1
        if xp is not np:
            return xp.where(due, compound(t, xp), 0.0)
        rates = np.zeros(t.shape)  # The host asks for millions of steps: form only due windows.
        rates[due] = compound(t[due], np)
        return rates

    if k == 1:
        return inner
    return define("every", formula, skips=True, k=k, schedule=inner)


def shifted(steps: int, schedule: ScheduleLike) -> Schedule:
    """`schedule(t + steps)`: for code that counts from 1."""
    steps = integer("steps", steps, 0)
    inner = as_schedule(schedule)

    def formula(t: Any, xp: Any) -> Any:
        return inner._formula(xp.minimum(t, MAX_STEP - steps) + steps, xp)

    if steps == 0:
        return inner
    return define("shifted", formula, skips=inner._skips, steps=steps, schedule=inner)


def only_on(first: int, period: int, schedule: ScheduleLike) -> Schedule:
    """`schedule(t)` on steps `first`, `first + period`, ...: skipped decays are not made up."""
    first = integer("first", first, 0)
    period = integer("period", period, 1)
    inner = as_schedule(schedule)

    def formula(t: Any, xp: Any) -> Any:
        due = (t >= first) & ((t - first) % period == 0)
        return xp.where(due, inner._formula(t, xp), 0.0)

    if first == 0 and period == 1:
        return inner
    return define("only_on", formula, skips=True, first=first, period=period, schedule=inner)


def at_least(min_decay: float, schedule: ScheduleLike) -> Schedule:
    """`max(min_decay, schedule(t))`."""
    low = fraction("min_decay", min_decay)
    inner = as_schedule(schedule)

    def formula(t: Any, xp: Any) -> Any:
        return xp.minimum(inner._formula(t, xp), 1 - low)

    return define("at_least", formula, skips=inner._skips, min_decay=low, schedule=inner)


def resolve(decay: Decay, warm_up: bool = True, start_step: int = 0, stride: int = 1) -> Schedule:
    """The schedule that `ema`'s `decay`, `dynamic`, `start_step` and `every` stand for."""
    start_step = integer("start_step", start_step, 0)
    stride = integer("every", stride, 1)
    if not callable(decay):
        decay = dynamic(decay) if warm_up else constant(decay)
    return start_at(start_step, every(stride, decay))
