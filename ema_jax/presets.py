"""Transforms that equal another library's average, under its argument names and defaults.

Each also takes `ema`'s options for what to store and where: `mask`, `dtype`, `compensated`,
`skip_nonfinite`, `sharding` and `offload`. The result's `schedule` goes into `to_config`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from ema_jax._arguments import fraction, integer
from ema_jax._devices.placement import zero_floats
from ema_jax._ema import Averaging, ema, make_averaging
from ema_jax._paths import PyTree
from ema_jax._restart import restart_from, set_ema
from ema_jax._start import is_unstarted
from ema_jax._state import ParamsEmaState
from ema_jax._switch import switch_ema
from ema_jax.schedules import (
    Schedule,
    constant,
    debiased,
    dynamic,
    inverse_power,
    start_at,
    uniform,
)
from ema_jax.schedules._decays import at_least, only_on, shifted

__all__ = [
    "diffusers",
    "ema_pytorch",
    "haiku",
    "kauldron",
    "keras",
    "keras_callback",
    "prototype",
    "tf_ema",
    "tfa_moving_average",
    "tfa_swa",
    "timm",
    "torch_averaged_model",
]


def keras_callback(decay: float = 0.999, global_step: int = 0, **options: Any) -> Averaging:
    """The Keras `ExponentialMovingAverage` callback: always warmed up, from a decay of 2/11.

    `global_step` is the step that the count starts at, as is `set_ema`'s `step`.
    """
    step = integer("global_step", global_step, 0)
    return _preset(shifted(1, dynamic(decay)), options, step=step)


def tfa_moving_average(
    average_decay: float = 0.99,
    num_updates: int | None = None,
    start_step: int = 0,
    dynamic_decay: bool = False,
    **options: Any,
) -> Averaging:
    """TensorFlow Addons' `MovingAverage`. `num_updates` is a fixed cap there, not a warm-up."""
    decay = fraction("average_decay", average_decay)
    if num_updates is not None:
        count = integer("num_updates", num_updates, 0)
        decay = min(decay, (1 + count) / (10 + count))
    schedule = dynamic(decay) if dynamic_decay else constant(decay)
    return _preset(start_at(integer("start_step", start_step, 0), schedule), options)


def tfa_swa(start_averaging: int = 0, average_period: int = 10, **options: Any) -> Averaging:
    """TensorFlow Addons' `SWA`: the mean of periodic snapshots. Zero until the first."""
    start = integer("start_averaging", start_averaging, 0)
    period = integer("average_period", average_period, 1)
    # At s steps after the start, m = s / period snapshots are in: m / (m + 1) = s / (s + period).
    mean = start_at(start + 1, dynamic(1.0, warmup=period + 1))
    return _preset(only_on(start, period, mean), options, from_zero=True)


def tf_ema(decay: float, num_updates: bool = False, **options: Any) -> Averaging:
    """`tf.train.ExponentialMovingAverage`, as Lingvo uses it, and torch-ema.

    `num_updates=True` stands for passing the global step, already incremented.
    """
    if not isinstance(num_updates, bool):
        raise TypeError(
            f"`num_updates` must be True (warm up with the step) or False, but is {num_updates!r}."
        )
    schedule = shifted(1, dynamic(decay)) if num_updates else constant(decay)
    return _preset(schedule, options)


def prototype(
    decay: float,
    copy_init: bool = False,
    use_double: bool = False,
    inner_T: int = 1,
    warmup: float = 1,
    first_step: int = 0,
    **options: Any,
) -> Averaging:
    """The Prototype framework's `EMA` class. It starts from zero unless `copy_init` is set.

    `use_double` is float64 where x64 is on, and `compensated=True` elsewhere. `first_step` is
    the `curr_step` that the original's first call was given.
    """
    stride = integer("inner_T", inner_T, 1)
    first = integer("first_step", first_step, 0)
    ramp = shifted(first, dynamic(fraction("decay", decay) ** stride, warmup))
    if use_double:
        has_x64 = jax.dtypes.canonicalize_dtype(jnp.float64) == jnp.float64
        if has_x64:
            options.setdefault("dtype", jnp.float64)
        else:
            options.setdefault("compensated", True)
    return _preset(only_on(-first % stride, stride, ramp), options, from_zero=not copy_init)


def keras(
    ema_momentum: float = 0.99, ema_overwrite_frequency: int | None = None, **options: Any
) -> Averaging:
    """A Keras 3 optimizer's `use_ema=True`. An overwrite frequency changes training."""
    schedule = start_at(1, constant(fraction("ema_momentum", ema_momentum)))
    if ema_overwrite_frequency is None:
        return _preset(schedule, options)
    period = integer("ema_overwrite_frequency", ema_overwrite_frequency, 1)
    return switch_ema(period, schedule, **_storage_options(options))


def torch_averaged_model(decay: float | None = None, **options: Any) -> Averaging:
    """`torch.optim.swa_utils.AveragedModel`: the plain mean or, given a decay, its EMA."""
    if decay is None:
        return _preset(uniform(), options)
    return _preset(start_at(1, constant(decay)), options)


def timm(
    decay: float = 0.9999,
    min_decay: float = 0.0,
    update_after_step: int = 0,
    use_warmup: bool = False,
    warmup_gamma: float = 1.0,
    warmup_power: float = 2 / 3,
    first_step: int = 1,
    **options: Any,
) -> Averaging:
    """timm's `ModelEmaV3`, given a `step` that counts from `first_step`.

    Given no step, the original is `ema(decay, dynamic=False)`.
    """
    schedule = constant(decay)
    if use_warmup:
        schedule = at_least(min_decay, inverse_power(decay, warmup_gamma, warmup_power))
    delay = integer("update_after_step", update_after_step, 0)
    copies = delay + 2 - integer("first_step", first_step, 0)
    return _preset(_after_copies(copies, schedule), options)


def diffusers(
    decay: float = 0.9999,
    min_decay: float = 0.0,
    update_after_step: int = 0,
    use_ema_warmup: bool = False,
    inv_gamma: float = 1.0,
    power: float = 2 / 3,
    **options: Any,
) -> Averaging:
    """diffusers' `EMAModel`. Without `use_ema_warmup` it still warms up, from 2/11."""
    ramp = inverse_power(decay, inv_gamma, power) if use_ema_warmup else dynamic(decay)
    delay = integer("update_after_step", update_after_step, 0)
    return _preset(_after_copies(delay + 1, at_least(min_decay, ramp)), options)


def ema_pytorch(
    beta: float = 0.9999,
    update_after_step: int = 100,
    update_every: int = 10,
    inv_gamma: float = 1.0,
    power: float = 2 / 3,
    min_value: float = 0.0,
    **options: Any,
) -> Averaging:
    """ema-pytorch's `EMA`. Skipped steps are not made up, so `update_every` lengthens it."""
    beta = fraction("beta", beta)
    min_decay = min(fraction("min_value", min_value), beta)
    ramp = inverse_power(beta, inv_gamma, power, min_decay)
    delay = integer("update_after_step", update_after_step, 0)
    stride = integer("update_every", update_every, 1)
    return _preset(only_on(0, stride, _after_copies(delay + 1, ramp)), options)


def haiku(
    decay: float, zero_debias: bool = True, warmup_length: int = 0, **options: Any
) -> Averaging:
    """Haiku's `EMAParamsTree`, which starts from zero. For its `ignore_regex`, use `mask`."""
    warmup = integer("warmup_length", warmup_length, 0)
    if zero_debias and warmup:
        raise ValueError("Haiku has no debiasing after a warm-up: pass zero_debias=False.")
    if zero_debias:
        return _preset(debiased(decay), options)
    return _preset(start_at(warmup, constant(decay)), options, from_zero=warmup == 0)


def kauldron(decay: float, debias: bool = True, **options: Any) -> Averaging:
    """Kauldron's `kd.optim.ema_params`. Its `debias` is a warm-up from 2/11, not Adam's correction.

    `ema_jax.migrate` takes over that stage's average and count. Its `accumulator_dtype` is `dtype`.
    """
    if not isinstance(debias, bool):
        raise TypeError(f"`debias` must be True (warm up) or False, but is {debias!r}.")
    return tf_ema(decay, num_updates=debias, **options)


def _after_copies(copies: int, schedule: Schedule) -> Schedule:
    """Copies on the first steps, then gives `schedule` a count that starts at 1.

    A negative number of `copies` starts the count that much later.
    """
    return start_at(max(copies, 0), shifted(1 + max(-copies, 0), schedule))


def _storage_options(options: dict[str, Any]) -> dict[str, Any]:
    """`options`, unless one of them would change the schedule."""
    if timing := options.keys() & {"dynamic", "start_step", "every"}:
        raise TypeError(
            f"A preset keeps its original's schedule, so it takes no `{min(timing)}`. "
            "Use the original's own arguments, or ema_jax.ema."
        )
    return options


def _preset(
    schedule: Schedule, options: dict[str, Any], *, from_zero: bool = False, step: int = 0
) -> Averaging:
    """`ema(schedule)`, whose first average may be zero, and whose count starts at `step`."""
    inner: Any = ema(schedule, **_storage_options(options))

    def init(params: PyTree) -> Any:
        state = inner.init(params)
        if not from_zero:
            return state
        return set_ema(state, jax.tree.map(zero_floats, state.ema_params), step=0)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra_args: Any) -> Any:
        if step and isinstance(state, ParamsEmaState) and params is not None:
            state = _begun_at(step, state, params)
        return inner.update(updates, state, params)

    return make_averaging(init, update, schedule)


def _begun_at(step: int, state: ParamsEmaState, params: PyTree) -> ParamsEmaState:
    """Only a count of 0 shows that an average has not started, so it jumps at the first update."""
    unstarted = is_unstarted(state)
    if unstarted is False:
        return state
    average = restart_from(state.ema_params, params, chosen=(), unstarted=unstarted)
    return state._replace(ema_step=state.ema_step + step * unstarted, ema_params=average)
