"""The optimizer states that hold an average. Their fields are a stored format."""

from collections import OrderedDict
from typing import NamedTuple

import jax
from flax import serialization

from ema_jax._paths import PyTree


class ParamsEmaState(NamedTuple):
    """The state of `ema`. A field whose option is off is `None`.

    Attributes:
        ema_step: The optimizer steps finished, as int32.
        ema_rate: The rate (`1 - decay`) last used, as float32: 0 at first and on a skipped step.
        ema_params: The average, ready to use. A masked leaf is `optax.MaskedNode()`.
        ema_residual: With `compensated`, what rounding has lost from `ema_params`.
        ema_skipped: With `skip_nonfinite`, the updates skipped for non-finite weights, as int32.
    """

    ema_step: jax.Array
    ema_rate: jax.Array
    ema_params: PyTree
    ema_residual: PyTree = None
    ema_skipped: jax.Array | None = None


class SwitchEmaState(NamedTuple):
    """The state of `switch_ema`. Its own type tells the order check that it changes updates."""

    ema_switch: ParamsEmaState


# Several averages live in optax.named_chain's OrderedDict, which Flax alone cannot serialise.
if not serialization.is_serializable(OrderedDict):
    serialization.register_serialization_state(
        OrderedDict,
        lambda entries: serialization.to_state_dict(dict(entries)),
        lambda entries, saved: OrderedDict(serialization.from_state_dict(dict(entries), saved)),
    )
