"""Weights in files: a source for each format, one mix, and the sinks."""

from ema_jax._storage._atomic import remove, replacing
from ema_jax._storage._boxes import fitted, tiles, whole
from ema_jax._storage._folders import model_files
from ema_jax._storage._location import Location, PathLike, absolute, is_remote, location, names_in
from ema_jax._storage._location import read_json
from ema_jax._storage._mix import Mix
from ema_jax._storage._open import open_model, stored_tree
from ema_jax._storage._orbax import COMMIT_FILE, STEP_FILE, TREE_FILE, orbax_tree
from ema_jax._storage._output import check_is_file, check_output, file_prefix, write_mix
from ema_jax._storage._safetensors import stream_safetensors, write_file
from ema_jax._storage._source import Leaf, Source
from ema_jax._storage._steps import finished_steps, latest_checkpoint, recorded_metrics
from ema_jax._storage._trees import flattened, read_tree, read_trees
from ema_jax._storage._weights import WEIGHTS, unboxed
