"""The transform, and finding, checking and changing its state."""

from ema_jax._optax._access import drop_in, ema_params, has_ema, read_state, restarted, set_ema
from ema_jax._optax._find import averages_in, find
from ema_jax._optax._followers import follow
from ema_jax._optax._transform import Averaging, averaging, ema, switch_ema
