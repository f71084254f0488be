"""Where pickles from release 0.1 look for this state."""

from ema_jax._state import KeepBestState as KeepBestState
