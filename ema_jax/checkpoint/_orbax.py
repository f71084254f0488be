"""Reading part of an Orbax checkpoint, with no knowledge of the optimizer that it holds."""

import functools
import pathlib
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from ema_jax._atomic import PathLike
from ema_jax._lookup import read_state
from ema_jax._paths import Path, PyTree, by_path, children, is_hole, name_of, some_names
from ema_jax._search import Found, averages_in, fields, find
from ema_jax.checkpoint._trees import nested, shaped_like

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
    folder, tree = open_checkpoint(orbax_path)
    beside = _weights_beside(folder)
    whole = {"opt_state": tree} | {item.name: weights for item, weights in beside.items()}
    average, live = stored_leaves(whole, name, check_order)
    holes = [] if live else [path for path, leaf in average.items() if is_hole(leaf)]
    average = live | {path: leaf for path, leaf in average.items() if not is_hole(leaf)}
    if collections:
        average = _with_collections(average, whole, find(whole, name, check_order)[0], folder)
    arrays = {}
    for item, metadata in {folder: tree, **beside}.items():
        held = set(map(id, jax.tree.leaves(metadata)))
        if part := {path: leaf for path, leaf in average.items() if id(leaf) in held}:
            arrays |= read_leaves(item, metadata, part)
    if like is None:
        return nested(dict.fromkeys(holes) | _unboxed(arrays))
    wanted = by_path(like)
    arrays = _unboxed(arrays, but=wanted)
    named = {name_of(path): array for path, array in arrays.items()}
    result = shaped_like(named, like, folder, set(map(name_of, holes)))
    if kept := [path for path in wanted.keys() - arrays.keys() if hasattr(wanted[path], "shape")]:
        warnings.warn(
            f"{folder} holds no weights for the masked {some_names(kept)}, so `like` gave them. "
            "If they were trained, `like` must be the trained weights.",
            stacklevel=2,
        )
    return result


def _weights_beside(folder: pathlib.Path) -> dict[pathlib.Path, PyTree]:
    """The items of the same step that hold weights, as `ocp.args.Composite` saves them."""
    if not (folder.parent / "_CHECKPOINT_METADATA").exists():
        return {}
    items = {folder.parent / key for key in _WEIGHTS} - {folder}
    return {item: tree_metadata(item) for item in items if (item / "_METADATA").exists()}


def _unboxed(leaves: dict[Path, Any], but: Collection[Path] = ()) -> dict[Path, Any]:
    """Orbax stores the array in a Flax box under 'value', with nothing beside it."""
    under = Counter(path[:n] for path in leaves for n in range(1, len(path)))

    def is_boxed(path: Path) -> bool:
        return path[-1:] == ("value",) and under[path[:-1]] == 1 and path not in but

    return {path[:-1] if is_boxed(path) else path: leaf for path, leaf in leaves.items()}


def open_checkpoint(path: PathLike) -> tuple[pathlib.Path, PyTree]:
    """The folder of the item that holds an average, and its tree of metadata."""
    path = pathlib.Path(path).resolve()
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}, as an Orbax checkpoint would be.")
    steps = {
        int(match[1]): child
        for child in path.iterdir()
        if (match := re.fullmatch(r"(?:\w+_)?(\d+)", child.name)) and child.is_dir()
    }
    step = steps[max(steps)] if steps else path
    files = [*path.glob("_METADATA")] or [*step.glob("_METADATA"), *step.glob("*/_METADATA")]
    items = {file.parent: tree_metadata(file.parent) for file in files}
    if not items:
        raise ValueError(f"{path} holds no Orbax checkpoint. Give the folder that Orbax wrote.")
    holders = [folder for folder, tree in items.items() if any(averages_in(tree))] or [*items][:1]
    if len(holders) > 1:
        raise ValueError(f"Several items hold an average. Give one, such as {holders[0]}.")
    return holders[0], items[holders[0]]


def tree_metadata(folder: pathlib.Path) -> PyTree:
    """A saved tree, with a description of each array in its place."""
    try:
        return ocp.PyTreeCheckpointHandler().metadata(folder).tree  # pyright: ignore
    except Exception as error:
        raise _damaged(folder, error) from error


def read_leaves(folder: pathlib.Path, tree: PyTree, wanted: Mapping[Any, Any]) -> dict[Any, Any]:
    """Reads into NumPy the `wanted` leaves of `tree`, which is from `tree_metadata`."""
    chosen = set(map(id, wanted.values()))
    item = jax.tree.map(lambda leaf: 0 if id(leaf) in chosen else ocp.PLACEHOLDER, tree)
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            restored = checkpointer.restore(folder, item=item, restore_args=as_numpy)
    except Exception as error:
        raise _damaged(folder, error) from error
    arrays = dict(zip(map(id, jax.tree.leaves(tree)), jax.tree.leaves(restored), strict=True))
    return {key: np.asarray(arrays[id(leaf)]) for key, leaf in wanted.items()}


def stored_leaves(
    tree: PyTree, name: str | None, check_order: bool
) -> tuple[dict[Path, Any], dict[Path, Any]]:
    """The average's leaves and holes, and the leaves of the weights that were saved beside it."""
    found = find(tree, name, check_order)[0]
    is_nnx = _is_nnx(found)

    def leaves(node: PyTree, holes: bool) -> dict[Path, Any]:
        return {
            path[:-1] if is_nnx and path[-1:] == ("value",) else path: leaf
            for path, leaf in by_path(node, holes=holes).items()
        }

    average = leaves(read_state(tree, name, check_order).ema_params, True)
    held = {path for path, leaf in average.items() if not is_hole(leaf)}
    for parent in _ancestors(tree, found.path):
        for key in _WEIGHTS:
            live = leaves(parent.get(key), False)
            if live and held <= live.keys():
                covered = (p for p in live if any(p[:n] in average for n in range(len(p) + 1)))
                return average, {path: live[path] for path in covered}
    return average, {}


def _ancestors(tree: PyTree, path: Path) -> list[Mapping[str, Any]]:
    """The fields of each node above `path`, nearest first."""
    return [
        fields(functools.reduce(lambda node, key: dict(children(node)[0])[key], path[:n], tree))
        for n in reversed(range(len(path)))
    ]


def _with_collections(
    average: dict[Path, Any], tree: PyTree, found: Found, folder: pathlib.Path
) -> dict[Path, Any]:
    states = _ancestors(tree, found.path)
    if _is_nnx(found):
        model, followed = (
            next((_unboxed(by_path(state[key])) for state in states if key in state), {})
            for key in ("model", "ema_collections")
        )
        return model | followed | average
    for state in states:
        if state.keys() >= {"params", "collections", "ema_collections"}:
            params = {("params", *path): leaf for path, leaf in average.items()}
            return params | by_path(state["collections"]) | by_path(state["ema_collections"])
    raise ValueError(f"{folder} holds no ema_jax.TrainState. Drop `collections=True`.")


def _is_nnx(found: Found) -> bool:
    """NNX boxes every array, the step too."""
    return isinstance(fields(found.state)["ema_step"], Mapping)


def _damaged(folder: pathlib.Path, error: Exception) -> ValueError:
    reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
    return ValueError(f"Orbax cannot read {folder} ({reason}). Restore it from a whole copy.")
