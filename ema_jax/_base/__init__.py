"""What every layer needs: paths, dtypes, arguments, masks and placement."""

from ema_jax._base._arguments import ARRAY_TYPES, MAX_STEP, array_leaf, choice, fraction, integer
from ema_jax._base._arguments import positive, step_count
from ema_jax._base._dtypes import is_averaged, is_narrow, requested_dtype, storage_dtype
from ema_jax._base._extras import require
from ema_jax._base._mask import apply_mask, select
from ema_jax._base._paths import Path, PyTree, by_path, children, is_hole, join, map_leaves, name_of
from ema_jax._base._paths import pair_up, path_of, some_names
from ema_jax._base._placement import ShardOver, fresh_copy, is_on_host, placed_like, scalar_beside
from ema_jax._base._placement import shard_over, sharded_like, to_device, to_host, to_numpy, zeroed
from ema_jax._base._text import printable, table
