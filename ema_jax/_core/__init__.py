"""The kernel, one step of a whole tree, and `ema_init` and `ema_update`."""
