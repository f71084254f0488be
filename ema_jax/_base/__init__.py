"""What every layer needs: paths, dtypes, arguments, masks and placement."""

from ema_jax._base._arguments import ARRAY_TYPES, INJECTED, MAX_STEP, array_leaf, choice, fraction
from ema_jax._base._arguments import integer, one_number, positive, refuse_replicated, step_count
from ema_jax._base._dtypes import floating_dtype, is_averaged, is_narrow, requested_dtype
from ema_jax._base._dtypes import storage_dtype
from ema_jax._base._extras import require
from ema_jax._base._mask import apply_mask, select
from ema_jax._base._paths import Path, PyTree, by_path, children, is_box, is_hole, join, map_leaves
from ema_jax._base._paths import name_of, nodes_along, pair_up, path_of, some_names
from ema_jax._base._placement import ShardOver, fresh_copy, in_first_process, is_concrete
from ema_jax._base._placement import is_on_host, placed_like, scalar_beside, shard_over
from ema_jax._base._placement import sharded_like, to_device, to_host, to_numpy, tracing_weights
from ema_jax._base._placement import wait_for_processes, wrapped_key, zeroed
from ema_jax._base._text import printable, table, warn
