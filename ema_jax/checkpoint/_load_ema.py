"""Reading the average in an Orbax checkpoint, with no knowledge of its optimizer."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from ema_jax._base import Path, PyTree, by_path, is_hole, name_of, nodes_along, some_names, warn
from ema_jax._optax import averages_in, find, read_state, warn_if_stale
from ema_jax._state import fields, is_switch
from ema_jax._storage import (
    STEP_FILE,
    TREE_FILE,
    WEIGHTS,
    Leaf,
    Location,
    PathLike,
    Source,
    absolute,
    latest_checkpoint,
    location,
    names_in,
    orbax_tree,
    read_tree,
    unboxed,
)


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
            optimizer's `ema_model`. The statistics are those of the run's `ema_name`, which a
            checkpoint does not record, so among several averages this warns.
    """
    folder, tree = open_run_state(orbax_path)
    stored = StoredAverage(tree, name, check_order)
    leaves = stored.variables(folder) if collections else stored.weights()
    if check_order:
        stored.warn_of_doubts(collections)
    source = Source(folder, unboxed(leaves), stored.holes)
    result = read_tree(source, like)
    lacking = [path for path, x in by_path(like).items() if hasattr(x, "shape")]
    if kept := [path for path in lacking if path not in leaves and path not in source.leaves]:
        warn(
            f"{folder} holds no weights for the masked {some_names(kept)}, so `like` gave them. "
            "If they were trained, `like` must be the trained weights."
        )
    return result


def open_run_state(path: PathLike) -> tuple[Location, PyTree]:
    """The item that holds an average: its folder, and its tree beside the items with weights."""
    path = absolute(location(path))
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}, as an Orbax checkpoint would be.")
    latest = latest_checkpoint(path)
    folders = [latest, *(latest / name for name in names_in(latest))]
    folders = [folder for folder in folders if (folder / TREE_FILE).exists()]
    if not folders:
        raise ValueError(f"{path} holds no Orbax checkpoint. Give the folder that Orbax wrote.")
    items = {folder: orbax_tree(folder) for folder in folders}
    holders = [folder for folder, tree in items.items() if any(averages_in(tree))] or [*items][:1]
    if len(holders) > 1:
        raise ValueError(f"Several items hold an average. Give one, such as {holders[0]}.")
    (folder,), tree = holders, {"opt_state": items[holders[0]]}
    if (folder.parent / STEP_FILE).exists():  # As `ocp.args.Composite` saves them.
        beside = {folder.parent / key for key in (*WEIGHTS, "batch_stats")} - {folder}
        tree |= {
            item.name: items.get(item) or orbax_tree(item)
            for item in beside
            if (item / TREE_FILE).exists()
        }
    return folder, tree


class StoredAverage:
    """An average in a tree of unread leaves, and what was saved around it."""

    def __init__(self, tree: PyTree, name: str | None, check_order: bool) -> None:
        self._tree, self.state = tree, read_state(tree, name, check_order)
        self._found = found = find(tree, name, False)[0]
        self._is_nnx = isinstance(found.state.ema_step, Mapping)  # NNX boxes even the step.
        self._ancestors = [fields(node) for node in nodes_along(tree, found.path)[-2::-1]]
        everything = self._leaves(self.state.ema_params, holes=True)
        self.averaged = {path: leaf for path, leaf in everything.items() if not is_hole(leaf)}
        self.live = self._live(everything)
        self.holes = [] if self.live else [p for p in everything if p not in self.averaged]

    def weights(self) -> dict[Path, Leaf]:
        """The averaged leaves, and the live ones in place of those that were masked."""
        return self.live | self.averaged

    def variables(self, folder: Location) -> dict[Path, Leaf]:
        """The weights, with the model's other variables."""
        weights, followed = self.weights(), self._nearest("ema_collections")
        for state in self._ancestors:
            if (
                "params" in state
                and not self._is_nnx
                and self.live.keys() <= by_path(state["params"]).keys()
            ):
                live = {"batch_stats": state.get("batch_stats"), **(state.get("collections") or {})}
                params = {("params", *path): leaf for path, leaf in weights.items()}
                return params | by_path(live) | followed
        model = self._nearest("model") or self._nearest("params")
        if not (model or followed or self._is_nnx):
            raise ValueError(
                f"{folder} holds no ema_jax.TrainState or model. Drop `collections=True`."
            )
        return model | followed | weights

    def warn_of_doubts(self, collections: bool) -> None:
        """Warns of a stale average, and of statistics that may follow another."""
        step = next(iter(self._nearest("step").values()), 0)
        warn_if_stale(
            self._tree,
            self.state._replace(ema_params=self._by_name(self.averaged)),
            self._by_name(self.live),
            step,
        )
        others = [
            name_of(part.names)
            for part in averages_in(self._tree)
            if part.names != self._found.names
            and not part.trail
            and not is_switch(nodes_along(self._tree, part.path)[-2])
        ]
        if collections and others and self._nearest("ema_collections"):
            warn(
                "The averaged statistics belong to the run's `ema_name`, which may be "
                f"{others[0]!r}, not {name_of(self._found.names)!r}. If so, give this model its "
                "own with recompute_batch_stats. If not, pass check_order=False."
            )

    @staticmethod
    def _by_name(leaves: dict[Path, Leaf]) -> dict[str, Leaf]:
        return {name_of(path): leaf for path, leaf in leaves.items()}

    def _nearest(self, key: str) -> dict[Path, Leaf]:
        return next((self._leaves(state[key]) for state in self._ancestors if key in state), {})

    def _live(self, wanted: Collection[Path]) -> dict[Path, Leaf]:
        """The nearest saved weights that have every averaged leaf, as far as they are `wanted`."""
        for parent, key in itertools.product(self._ancestors, WEIGHTS):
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
