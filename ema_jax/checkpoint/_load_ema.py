"""Reading the average in an Orbax checkpoint, with no knowledge of its optimizer."""

import itertools
import pathlib
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from ema_jax._base import Path, PyTree, by_path, children, is_hole, some_names
from ema_jax._optax import averages_in, find, read_state
from ema_jax._state import fields, has_fields
from ema_jax._storage import Leaf, PathLike, Source, orbax_items, orbax_tree, read_tree

_WEIGHTS = "params", "model"


def load_ema(
    orbax_path: PathLike,
    like: PyTree = None,
    *,
    name: str | None = None,
    check_order: bool = True,
    collections: bool = False,
) -> PyTree:
    """Reads the average alone from an Orbax checkpoint. The optimizer's moments stay on disk.

    Masked leaves come from the checkpoint's own weights: an entry or an item named `params` or
    `model`, beside the optimizer. If it has none, they are `None`, or come from `like` with a
    warning.

    Args:
        orbax_path: A checkpoint, or a `CheckpointManager`'s folder for its latest step.
        like: Weights, or their shapes, whose structure, dtypes and sharding the result takes.
            Without them, the result is nested dicts of NumPy arrays, and an array that is alone
            under the key `value` is taken to be in a Flax box, and unboxed.
        name: Which entry of an `optax.named_chain`, where there are several averages.
        check_order: Whether to refuse an average that is misplaced in its chain.
        collections: Return all variables: a `TrainState`'s `ema_variables`, or the state of an NNX
            optimizer's `ema_model`. The statistics are those of the run's `ema_name`, whatever
            `name` is.
    """
    folder, tree = open_run_state(orbax_path)
    stored = StoredAverage(tree, name, check_order)
    leaves = stored.variables(folder) if collections else stored.weights()
    source = Source(folder, _unboxed(leaves, but=by_path(like)), stored.holes)
    result = read_tree(source, like)
    lacking = by_path(like).items()
    if kept := [path for path, x in lacking if path not in source.leaves and hasattr(x, "shape")]:
        warnings.warn(
            f"{folder} holds no weights for the masked {some_names(kept)}, so `like` gave them. "
            "If they were trained, `like` must be the trained weights.",
            stacklevel=2,
        )
    return result


def open_run_state(path: PathLike) -> tuple[pathlib.Path, PyTree]:
    """The item that holds an average: its folder, and its tree beside the items with weights."""
    items = orbax_items(path)
    holders = [folder for folder, tree in items.items() if any(averages_in(tree))] or [*items][:1]
    if len(holders) > 1:
        raise ValueError(f"Several items hold an average. Give one, such as {holders[0]}.")
    (folder,), tree = holders, {"opt_state": items[holders[0]]}
    if (folder.parent / "_CHECKPOINT_METADATA").exists():  # As `ocp.args.Composite` saves them.
        beside = {folder.parent / key for key in _WEIGHTS} - {folder}
        tree |= {item.name: orbax_tree(item) for item in beside if (item / "_METADATA").exists()}
    return folder, tree


class StoredAverage:
    """An average in a tree of unread leaves, and what was saved around it."""

    def __init__(self, tree: PyTree, name: str | None, check_order: bool) -> None:
        found, self.state = find(tree, name, check_order)[0], read_state(tree, name, check_order)
        self._is_nnx = isinstance(found.state.ema_step, Mapping)  # NNX boxes even the step.
        nodes = itertools.accumulate(
            found.path, lambda n, key: dict(children(n)[0])[key], initial=tree
        )
        self._ancestors = [fields(node) for node in nodes][-2::-1]  # The nearest first.
        everything = self._leaves(self.state.ema_params, holes=True)
        self.averaged = {path: leaf for path, leaf in everything.items() if not is_hole(leaf)}
        self.live = self._live(everything)
        self.holes = [] if self.live else [p for p in everything if p not in self.averaged]

    def weights(self) -> dict[Path, Leaf]:
        """The averaged leaves, and the live ones in place of those that were masked."""
        return self.live | self.averaged

    def variables(self, folder: pathlib.Path) -> dict[Path, Leaf]:
        """The weights, with the model's other variables."""
        if self._is_nnx:
            model, followed = (
                next((self._leaves(state[key]) for state in self._ancestors if key in state), {})
                for key in ("model", "ema_collections")
            )
            return model | followed | self.weights()
        for state in self._ancestors:
            if has_fields(state, "params", "collections", "ema_collections"):
                params = {("params", *path): leaf for path, leaf in self.weights().items()}
                return params | by_path(state["collections"]) | by_path(state["ema_collections"])
        raise ValueError(f"{folder} holds no ema_jax.TrainState. Drop `collections=True`.")

    def _live(self, wanted: Collection[Path]) -> dict[Path, Leaf]:
        """The nearest saved weights that have every averaged leaf, as far as they are `wanted`."""
        for parent, key in itertools.product(self._ancestors, _WEIGHTS):
            live = self._leaves(parent.get(key))
            if live and self.averaged.keys() <= live.keys():
                return {
                    p: x for p, x in live.items() if any(p[:n] in wanted for n in range(len(p) + 1))
                }
        return {}

    def _leaves(self, node: PyTree, holes: bool = False) -> dict[Path, Any]:
        return {
            path[:-1] if self._is_nnx and path[-1:] == ("value",) else path: leaf
            for path, leaf in by_path(node, holes=holes).items()
        }


def _unboxed(leaves: dict[Path, Any], but: Collection[Path] = ()) -> dict[Path, Any]:
    """Orbax stores the array in a Flax box under 'value', with nothing beside it."""
    under = Counter(path[:n] for path in leaves for n in range(1, len(path)))

    def is_boxed(path: Path) -> bool:
        return path[-1:] == ("value",) and under[path[:-1]] == 1 and path not in but

    return {path[:-1] if is_boxed(path) else path: leaf for path, leaf in leaves.items()}
