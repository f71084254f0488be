"""The transform, and finding, checking and changing its state."""

from ema_jax._optax._access import drop_in, ema_params, has_ema, read_state, restarted, set_ema
from ema_jax._optax._find import averages_in, find
from ema_jax._optax._followers import continued, follow
from ema_jax._optax._migrate import followed_name, migrate, migrate_with_names
from ema_jax._optax._stale import warn_if_stale, warn_if_step_kept_stale
from ema_jax._optax._switch import switch_ema
from ema_jax._optax._transform import Averaging, averaging, ema
