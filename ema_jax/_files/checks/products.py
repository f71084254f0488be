"""Weights that are stored as a product, whose mean is not the product of the factors' means."""

import itertools
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

from ema_jax._files import conventions
from ema_jax._files.alike import one_that_differs
from ema_jax._files.dtypes import DType
from ema_jax._files.mix.mix import Source
from ema_jax._files.plan import Plan
from ema_jax._paths import Path, name_of


def check_products(plan: Plan) -> None:
    last = plan.models[-1]
    # An optimizer's state is copied, however it is packed.
    keys = [key for key in last.leaves if last.group(key).role != "optimizer"]
    weights = Source(last.path, {key: last.leaves[key] for key in keys})
    flags = {last.keys.get(row.origin or ()): row.flag for row in plan.table.values() if row.flag}
    _refuse_quantised([*plan.models[:-1], weights], plan.summed, flags)
    if plan.request.dtype is not None:
        _refuse_recasting(weights, plan.request.dtype)
    if len(plan.models) > 1:
        paths = {name_of(key): key for key in keys if key in plan.summed}
        _refuse_other_alphas(plan.models, paths)


def _refuse_quantised(
    sources: Sequence[Source], summed: Collection[Path], flags: Mapping[Path | None, str]
) -> None:
    """Refuses quantised weights that differ. A frozen base, as under QLoRA, is carried over."""
    last = sources[-1]
    for key, leaf in last.leaves.items():
        is_opaque = leaf.dtype.kind == "V" and key not in flags
        if is_opaque and (other := one_that_differs(sources, key)):
            raise ValueError(
                f"{name_of(key)!r} is {leaf.dtype}, which can only be copied, and differs "
                f"between {other.path} and {last.path}. Dequantise the models first."
            )
    for path, scales in _quantised(last):
        is_excluded = path in flags and not any(key in summed for key in (path, *scales))
        if is_excluded or all(flags.get(key) == "--include" for key in scales):
            continue
        # Under one scale, the mean of fp8 values is right. That of integers is never taken.
        dtype = last.leaves[path].dtype
        must_agree = scales if dtype.is_floating else [*scales, path]
        for key in must_agree:
            if other := one_that_differs(sources, key):
                raise ValueError(
                    f"{name_of(path)!r} is quantised, as {dtype} with {name_of(scales[0])!r}, and "
                    f"differs between {other.path} and {last.path}. Dequantise the models first, "
                    "or their average would be wrong. If that is no quantisation's scale, pass "
                    f"--include {shlex.quote(name_of(scales[0]))}."
                )


def _refuse_recasting(source: Source, dtype: DType) -> None:
    """The loader of a quantised model expects its weights and scales in their own types."""
    for path, scales in _quantised(source):
        for key in (path, *scales):
            stored = source.leaves[key].dtype
            if stored.is_floating and stored != dtype:
                raise ValueError(
                    f"{name_of(path)!r} in {source.path} is quantised, so {name_of(key)!r} must "
                    f"stay {stored}. Drop --dtype or `dtype=`, or dequantise the models first."
                )


def _quantised(source: Source) -> Iterator[tuple[Path, list[Path]]]:
    """Each packed weight that has scales, in its layer or at its place in a tree of scales."""
    scales = {
        path: name_of(path)
        for path in source.leaves
        if conventions.SCALE_WORDS.search(name_of(path))
    }
    by_layer: dict[str, list[Path]] = {}
    for path, name in scales.items():
        by_layer.setdefault(_layer_of(name), []).append(path)
    for path, leaf in source.leaves.items():
        is_integer_matrix = leaf.dtype.kind in "iu" and len(leaf.shape) > 1
        # Wider integers may as well be a table of indexes, as Swin has beside its `logit_scale`.
        own_key = name_of(path).removeprefix(_layer_of(name_of(path)))
        is_named_packed = is_integer_matrix and conventions.PACKED_WORDS.search(own_key)
        is_packed = leaf.dtype.itemsize == 1 or is_named_packed
        if not is_packed or leaf.dtype.kind == "b" or path in scales:
            continue
        place = name_of(path).split("/", 1)[-1]
        own = by_layer.get(_layer_of(name_of(path)))
        own = own or [scale for scale, name in scales.items() if place in name]
        own = own or _unnamed_scales(source, path)
        if own:
            yield path, own


def _unnamed_scales(source: Source, path: Path) -> list[Path]:
    """Keras and Equinox only number their arrays. A kernel's bias and scale follow it."""
    leaf = source.leaves[path]
    if not path or not path[-1].isdecimal() or leaf.dtype.itemsize > 1 or len(leaf.shape) < 2:
        return []
    following = ((*path[:-1], str(int(path[-1]) + step)) for step in (1, 2))
    return [x for x in following if x in source.leaves and _is_wide(source.leaves[x].dtype)]


def _is_wide(dtype: DType) -> bool:
    return dtype.is_floating and dtype.itemsize > 1


def _layer_of(name: str) -> str:
    return re.sub(r"[^./]*$", "", name)


def _refuse_other_alphas(sources: Sequence[Source], paths: dict[str, Path]) -> None:
    """Kohya's files keep each adapter's scale as an array beside its factors."""
    *others, last = sources
    layers = (match[1] for match in map(conventions.KOHYA_FACTOR.fullmatch, paths) if match)
    alphas = [paths[f"{layer}.alpha"] for layer in layers if f"{layer}.alpha" in paths]
    for path, other in itertools.product(alphas, others):
        values = [source.leaves[path].read().astype(float) for source in (other, last)]
        if (values[0] != values[1]).any():
            raise ValueError(
                f"The adapter's scale {name_of(path)!r} is {values[0]} in {other.path} but "
                f"{values[1]} in {last.path}. Merge each into its base model, and average those."
            )
