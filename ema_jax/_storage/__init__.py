"""Weights in files: a source for each format, one mix, and the sinks."""

from ema_jax._storage._atomic import PathLike, replacing
from ema_jax._storage._mix import Mix
from ema_jax._storage._orbax import orbax_items, orbax_tree
from ema_jax._storage._safetensors import ModelFiles, model_files, open_model, write_file
from ema_jax._storage._source import Leaf, Source
from ema_jax._storage._trees import flattened, read_tree, to_tree
