"""What every layer needs: trees, dtypes, arguments, masks and placement."""

from ema_jax._base._arguments import ARRAY_TYPES, INJECTED, MAX_STEP, array_leaf, fraction
from ema_jax._base._arguments import integer, one_number, positive, refuse_replicated, step_count
from ema_jax._base._dtypes import floating_dtype, is_averaged, is_narrow, requested_dtype
from ema_jax._base._dtypes import storage_dtype
from ema_jax._base._mask import apply_mask, select
from ema_jax._base._paths import by_path, children, is_flax_wrapper, is_placeholder
from ema_jax._base._paths import is_stored_wrapper, is_tree_leaf, join, map_leaves, nodes_along
from ema_jax._base._paths import pair_up, unwrapped
from ema_jax._base._placement import fresh_copy, is_concrete, is_on_host, placed_like
from ema_jax._base._placement import scalar_beside, sharded_like, to_device, to_host, to_numpy
from ema_jax._base._placement import varying_axes, wait_for_processes, wrapped_key, zeroed
from ema_jax._base._shard_over import ShardOver, shard_over, tracing_weights
