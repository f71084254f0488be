"""The states that users store. `_chains` knows them by their fields."""

from collections import OrderedDict
from typing import Any, NamedTuple

import jax
from flax import serialization

from ema_jax._chains import fields
from ema_jax._paths import PyTree

# The rate of an average that was given its values on purpose, until its next update. It equals 0,
# and only its sign tells it from that of a new average. Checkpoints store it.
RATE_WHEN_SET = -0.0


class ParamsEmaState(NamedTuple):
    """The state of `ema`. A field whose option is off is `None`.

    Attributes:
        ema_step: The optimizer steps finished, as int32.
        ema_rate: The rate (`1 - decay`) last used, as float32: 0 at first and on a skipped step.
            It is -0.0 after `set_ema` or `migrate(average=...)`, until the next update.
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


class KeepBestState(NamedTuple):
    """The state of `keep_best`."""

    epoch: jax.Array  # The updates so far.
    should_stop: jax.Array
    best_epoch: jax.Array  # -1 until the baseline is beaten.
    best_value: jax.Array
    kept: PyTree
    previous: PyTree  # The last epoch's tree, for "before_best" alone.


class TrailState(NamedTuple):
    """A `posthoc.Tracker`'s trail: checksums of the run's recent steps, which reveal a rollback."""

    ema_trail: jax.Array  # A ring of checksums: step t's is at t modulo its length.
    ema_trail_step: jax.Array
    ema_trail_schedules: jax.Array  # A checksum of the schedules that the run began with.


def restore_type(kind: Any, node: Any) -> Any:
    """A state, which may have been restored as a dict, as the NamedTuple `kind`."""
    # NNX stores no field that is `None`, so a field may be missing.
    stored = fields(node)
    return kind(*(stored.get(name) for name in kind._fields))


# Several averages live in optax.named_chain's OrderedDict, which Flax cannot serialise: it
# looks a container up by its exact type, and registers `dict` but no subclass. See
# https://github.com/google/flax/blob/main/flax/serialization.py.
if not serialization.is_serializable(OrderedDict):
    serialization.register_serialization_state(
        OrderedDict,
        lambda entries: serialization.to_state_dict(dict(entries)),
        lambda entries, saved: OrderedDict(serialization.from_state_dict(dict(entries), saved)),
    )
