"""Matching the leaves of a user's `like` with those that are stored."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from ema_jax._arguments import ARRAY_TYPES
from ema_jax._dtypes import is_key
from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.decision import keys_for_flags
from ema_jax._files.dtypes import FLOAT32, dtype_of
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.mix.slices import Shape, Slice
from ema_jax._files.models import Model
from ema_jax._mask import apply_mask
from ema_jax._paths import Path, PyTree, name_of, nested, some_names, unwrapped_path
from ema_jax._trees import by_path, is_flax_wrapper

_Matches: TypeAlias = dict[Path, tuple[Path, Any]]

_OTHER_TREE = (
    "Pass a tree of the same weights, such as `state.params`, or choose a part with `item`. An "
    "export holds all variables, and load_ema gives the weights alone unless collections=True."
)


def data_leaves(like: PyTree) -> dict[Path, Any]:
    """The leaves that a file may hold, in order. An Equinox module has functions too."""
    kinds = (*ARRAY_TYPES, jax.ShapeDtypeStruct)
    return {path: leaf for path, leaf in by_path(like).items() if isinstance(leaf, kinds)}


def restrict_to(like: PyTree, model: Model) -> Model:
    """The part of a model that `like` asks for, such as the weights without their statistics."""
    if like is None:
        return model
    home = model.home
    if home is not None and not home.stored.format.has_names:
        return _named_after(like, model)
    names = {name_of(path) for path in by_path(like)}
    is_taken_whole = set(map(name_of, model.leaves)) <= names
    keys = {path[0] for path in model.leaves if path and path[0] in conventions.WEIGHTS}
    for key in () if is_taken_whole else sorted(keys, reverse=True):
        weights = {path[1:]: path for path in model.leaves if path[:1] == (key,)}
        if weights and set(map(name_of, weights)) <= names:
            return model.renamed(weights)
    wanted = {path: path for path in model.leaves if name_of(path) in names}
    if hasattr(like, "flat_state") and len(wanted) == len(names):  # NNX's, under a filter.
        return model.renamed(wanted)
    return model


def _named_after(like: PyTree, model: Model) -> Model:
    """Equinox stores a model's arrays and numbers in the order of its leaves."""
    paths = list(data_leaves(like))
    if len(paths) != len(model.leaves):
        raise ValueError(
            f"{model.path} holds {len(model.leaves)} arrays and numbers, but `like` has "
            f"{len(paths)}. Pass the tree that was serialised."
        )
    return model.renamed(dict(zip(paths, model.leaves, strict=True)))


def is_whole_tree(like: PyTree, checkpoint: Checkpoint) -> bool:
    """Whether `like` is all of a train state, as one that `save` wrote, and not its weights."""
    names = {name_of(path) for path in by_path(like)}
    arrays = checkpoint.layout.root.spelled()
    return checkpoint.layout.is_train_state and all(name_of(path) in names for path in arrays)


def masked_keys(mask: PyTree, models: Sequence[Model], like: PyTree = None) -> set[Path]:
    """The leaves that a mask leaves out. It sees `like`, or else shapes in nested dicts."""
    if mask is None:
        return set()
    seen: dict[Path, tuple[Path, Leaf]] = {}
    for model in {model.checkpoint.layout: model for model in models}.values():
        keys = keys_for_flags(model)
        # It is a mask over models, and so is not asked about an optimizer or a trainer's notes.
        in_models = {
            path: key
            for path, key in keys.items()
            if model.group(key).role not in ("optimizer", "other")
            and model.origin(key) not in model.checkpoint.layout.masters
        }
        keys = in_models if in_models and model.checkpoint.layout.is_train_state else keys
        seen |= {path: (key, model.leaves[key]) for path, key in keys.items()}
    if like is None:
        like = nested(
            {x: jax.ShapeDtypeStruct(y.shape, y.dtype.numpy) for x, (_, y) in seen.items()}
        )
    kept = set(map(name_of, by_path(apply_mask(mask, like))))
    return {key for path, (key, _) in seen.items() if name_of(path) not in kept}


def widened_for(like: PyTree, mix: Mix) -> Mix:
    """Sums into the widest type of `like` and the sources, so no digits are lost on the way."""
    dtypes = {getattr(leaf, "dtype", int) for leaf in jax.tree.leaves(like)}
    real = {dtype_of(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)}
    real |= {
        x.dtype for source in mix.sources for x in source.leaves.values() if x.dtype.kind == "f"
    }
    if like is None or len(real) < 2:
        return mix
    widest = max(FLOAT32, *real, key=lambda dtype: dtype.itemsize)
    paths = (path for path, leaf in mix.last.leaves.items() if leaf.dtype.kind == "f")
    return dataclasses.replace(mix, dtypes=dict.fromkeys(paths, widest))


def leaves_from_like(source: Source, like: PyTree) -> dict[Path, Any]:
    """The arrays that the source lacks, and that a result takes from `like` as they are."""
    stored = matched(Mix([source]), like)
    arrays = data_leaves(like).items()
    return {path: leaf for path, leaf in arrays if path not in stored and hasattr(leaf, "shape")}


def matched(mix: Mix, like: PyTree) -> _Matches:
    """For each leaf of `like` that is stored, its path there and itself. Refuses another tree."""
    if like is None:
        return {}
    data = data_leaves(like)
    stored_paths = {name_of(path): path for path in mix.types}
    matches: _Matches = {}
    for path, leaf in data.items():
        # A weight that is alone under 'value' was taken to be in one of Flax's wrappers.
        for name in (name_of(path), name_of(unwrapped_path(path))):
            if name in stored_paths:
                matches.setdefault(path, (stored_paths[name], leaf))
    lacking = {path: leaf for path, leaf in data.items() if path not in matches}
    extra = mix.types.keys() - {stored for stored, _ in matches.values()}
    if extra:
        raise ValueError(
            f"{mix.last.path} has {some_names(extra)}, but `like` does not: it has "
            f"{some_names(lacking or data)}. {_OTHER_TREE}"
        )
    _check_were_masked(lacking, mix.last, like, matches)
    _check_types(mix, matches)
    return matches


def _check_were_masked(
    lacking: dict[Path, Any], source: Source, like: PyTree, stored: Collection[Path]
) -> None:
    """A leaf that is not stored comes from `like`, but only if it was left out on purpose."""
    masked = set(map(name_of, source.masked))
    if source.is_trained_part:
        masked |= set(map(name_of, _in_other_variables(like, stored)))
    for path, leaf in lacking.items():
        problem = f"`like` has the leaf {name_of(path)!r}, but {source.path} does not."
        if not any(name_of(path[:length]) in masked for length in range(len(path) + 1)):
            raise ValueError(f"{problem} {_OTHER_TREE}")
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise ValueError(f"{problem} It was masked: pass real weights.")


def _check_types(mix: Mix, matches: _Matches) -> None:
    for path, (stored, leaf) in matches.items():
        held = mix.types[stored]
        wanted = _as_stored(leaf)
        kinds = {(x.is_floating, x.kind == "c") for x in (held.dtype, dtype_of(wanted.dtype))}
        if held.shape != wanted.shape or len(kinds) > 1:
            raise ValueError(
                f"The leaf {name_of(path)!r} in {mix.last.path} is {held.dtype}{list(held.shape)}, "
                f"but `like` has {wanted.dtype}{list(wanted.shape)}. Pass a tree of the same model."
            )


def _in_other_variables(like: PyTree, stored: Collection[Path]) -> list[Path]:
    """The paths of NNX's variables of a type that is not stored, such as RNG state."""
    kinds: dict[Path, type] = {}

    def collect(keys: Any, node: Any) -> None:
        if is_flax_wrapper(node):
            kinds[tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)] = type(node)

    jax.tree.map_with_path(collect, like, is_leaf=is_flax_wrapper)
    trained = {kind for path, kind in kinds.items() if path in stored}
    return [path for path, kind in kinds.items() if kind not in trained]


def _as_stored(leaf: Any) -> Any:
    if is_key(leaf):
        return jax.eval_shape(jax.random.key_data, leaf)
    return leaf if hasattr(leaf, "dtype") else np.asarray(leaf)


def sharding_of(leaf: Any) -> Any:
    """The sharding of a leaf that is read shard by shard, or None."""
    if isinstance(leaf, Tracer) or is_key(leaf):
        return None
    sharding = getattr(leaf, "sharding", None)
    if sharding is None or len(sharding.device_set) == 1:
        return None
    return sharding


def shard_slice(index: Any, shape: Shape) -> Slice:
    return tuple(range(size)[part] for size, part in zip(shape, index, strict=True))
