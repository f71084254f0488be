"""Weights that are stored as a product, whose mean is not the product of the factors' means."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ema_jax._base import Path, name_of, warn
from ema_jax._storage import Source
from ema_jax.checkpoint._inputs import are_equal

_SCALE = re.compile(r"scale|absmax|scb|zero_?point|qzeros", re.IGNORECASE)
# The names of LoRA's factors, the left one of the product first: PEFT's, Kohya's and Flax's.
_FACTORS = [
    ("lora_B", "lora_A"),
    ("lora_embedding_B", "lora_embedding_A"),
    ("lora_up", "lora_down"),
    ("lora.up", "lora.down"),
    ("lora_a", "lora_b"),
    ("lora_kernel_a", "lora_kernel_b"),
]
_PROBES, _LORA_GAP = 64, 0.05


def refuse_quantised(sources: Sequence[Source]) -> None:
    """Refuses quantised weights that differ. A frozen base, as under QLoRA, is carried over."""
    *others, last = sources
    scales = [path for path in last.leaves if _SCALE.search(name_of(path))]
    for path, leaf in last.leaves.items():
        is_integer = jnp.issubdtype(leaf.dtype, jnp.integer)
        is_packed = leaf.dtype.itemsize == 1 or (is_integer and len(leaf.shape) > 1)
        if leaf.dtype == bool or not is_packed or path in scales:
            continue
        own = [scale for scale in scales if _belongs(name_of(scale), name_of(path))]
        # Under one scale, the mean of fp8 values is right. That of integers is never taken.
        for key in [*own, path] if own and is_integer else own:
            for other in others:
                if not are_equal(other.leaves[key], last.leaves[key]):
                    raise ValueError(
                        f"{name_of(path)!r} is quantised, as {leaf.dtype} with "
                        f"{name_of(own[0])!r}, and differs between {other.path} and {last.path}. "
                        "Dequantise the models first, or their average would be wrong."
                    )


def _belongs(scale: str, weight: str) -> bool:
    """Whether the scale is in the weight's layer, or at its place in a tree of scales."""
    layer, scales_layer = (re.sub(r"[^./]*$", "", name) for name in (weight, scale))
    return layer == scales_layer or weight.split("/", 1)[-1] in scale


def warn_of_lora(sources: Sequence[Source], shares: np.ndarray) -> None:
    """Warns if the product of the mean factors is far from the mean of the products."""
    gaps = {pair[0]: _gap(sources, shares, *pair) for pair in _pairs(sources[-1])}
    if gaps and max(gaps.values()) > _LORA_GAP:
        worst = max(gaps, key=gaps.__getitem__)
        warn(
            f"The mean of these LoRA factors is not the mean of the adapters: at "
            f"{name_of(worst)!r} their product is {gaps[worst]:.0%} from it. Merge each adapter "
            "into its base model, and average those."
        )


def _pairs(source: Source) -> Iterator[tuple[Path, Path, bool]]:
    paths = {name_of(path): path for path in source.leaves}
    for (left, right), (name, path) in itertools.product(_FACTORS, paths.items()):
        if left in name and name.replace(left, right) in paths:
            yield path, paths[name.replace(left, right)], not left.endswith("_a")


@np.errstate(all="ignore")  # A NaN is the mix's to report.
def _gap(sources: Sequence[Source], shares: Any, left: Path, right: Path, is_torchs: bool) -> float:
    """Relative to the mean product. A wide product is measured through 64 random columns."""
    products = lefts = rights = np.float32(0)
    for source, share in zip(sources, shares.astype(np.float32), strict=True):
        a, b = (source.leaves[path].read().astype(np.float32) for path in (left, right))
        if min(a.ndim, b.ndim) < 2:
            a, b = a.reshape(-1, 1), b.reshape(1, -1)
        elif is_torchs and a.ndim > 3:  # A convolution.
            a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
        if a.shape[-1] != b.shape[-2] or a.shape[-1] > b.shape[-1] == a.shape[-2]:
            a, b = b, a  # Some libraries store both transposed.
        if a.shape[-1] != b.shape[-2] or a.shape[:-2] != b.shape[:-2]:
            return 0.0
        if b.shape[-1] > _PROBES:
            b = b @ np.random.default_rng(0).standard_normal((b.shape[-1], _PROBES), np.float32)
        products, lefts, rights = products + share * a @ b, lefts + share * a, rights + share * b
    miss, size = np.linalg.norm(products - np.matmul(lefts, rights)), np.linalg.norm(products)
    return float(np.nan_to_num(miss / size))
