"""Recognising the average that Kauldron keeps as a stage of the optax chain.

Its state is `EmaParamsState(count, ema_params)`, whose count is our `ema_step`. See
https://github.com/google-research/kauldron/blob/main/kauldron/optim/ema_params.py.
"""

from typing import Any

import numpy as np

from _ema_jax.chains import fields
from _ema_jax.paths import Path, PyTree
from ema_jax._base import is_tree_leaf, map_leaves, unwrapped
from ema_jax._state import ParamsEmaState


def is_kauldron_stage(node: Any) -> bool:
    """Whether this is that state, typed or as a plain dict."""
    known = fields(node)
    return known.keys() == {"count", "ema_params"} and is_tree_leaf(unwrapped(known["count"]))


def with_kauldron_stages_as_ours(opt_state: PyTree) -> tuple[PyTree, set[Path]]:
    """The state with each of Kauldron's stages in the form of our own, and the paths of those."""
    paths = set()

    def convert(path: Path, node: Any) -> Any:
        if not is_kauldron_stage(node):
            return node
        paths.add(path)
        stage = fields(node)
        no_rate: Any = np.float32(0)
        return ParamsEmaState(stage["count"], no_rate, stage["ema_params"])

    return map_leaves(convert, opt_state, is_leaf=is_kauldron_stage), paths
