"""Adapters from separate runs, whose mean is not the product of their factors' means.

PEFT's LoRA adapters are stacked by rank: with each input's share and scale folded into its `B`,
`[B1 B2] @ [A1; A2]` is exactly the mean of the merged models. Other adapters are refused.
"""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ema_jax._files import conventions
from ema_jax._files.alike import one_that_differs
from ema_jax._files.dtypes import DType
from ema_jax._files.mix.leaves import Indexed, Leaf
from ema_jax._files.mix.mix import NotFinite
from ema_jax._files.mix.slices import Slice, index_of
from ema_jax._files.models import Model
from ema_jax._files.outputs import Output
from ema_jax._files.storage.files import parsing
from ema_jax._files.storage.listing import Folder
from ema_jax._files.storage.locations import Location
from ema_jax._paths import Path, name_of

MERGE = "Merge each adapter into its base model, and average those."

_PEFT_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_FACTOR_WORD = re.compile("lora|hada_|lokr_")
# With any other start, such as PiSSA's, PEFT changes the base model as it loads the adapter.
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal"
_VARIANTS = re.compile(
    r"use_(?!rslora).*|(?!eva|megatron).*_config|lora_bias|target_parameters|alora_.*"
)


@dataclasses.dataclass
class Stack:
    """What stacking gives.

    Attributes:
        factors: By their keys in the models.
        configs: Each adapter's new config, by its path in the checkpoint's tree.
    """

    factors: dict[Path, Leaf] = dataclasses.field(default_factory=dict)
    configs: dict[Path, bytes] = dataclasses.field(default_factory=dict)


class _Adapter(NamedTuple):
    model: Model
    file: Location  # Of its config.
    config: dict[str, Any]
    factors: dict[Path, re.Match[str]]  # By key: its layer's name, and A or B.


def has_peft_name(model: Model) -> bool:
    return any(x.stored.path.name == conventions.PEFT_FILE for x in model.checkpoint.stored.walk())


def lora_scale(config: Mapping[str, Any], alpha: float, rank: float) -> float:
    """What PEFT multiplies the product of an adapter's factors by."""
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def stack_adapters(
    models: Sequence[Model], shares: Sequence[float], output: Output | None
) -> Stack:
    """For models of separate runs. It is empty if they hold no adapter with a config."""
    stack = Stack()
    *others, last = map(_adapters_of, models)
    for prefix, adapter in last.items():
        inputs = [*(each.get(prefix) for each in others), adapter]
        for model, each in zip(models, inputs, strict=True):
            _check_can_be_stacked(each, model, adapter)
        if output is None or not _keeps_config(output, adapter):
            raise ValueError(
                f"{adapter.model.path} is a LoRA adapter. Those of separate runs are stacked by "
                "rank, which changes their config, so name a folder: -o soup/, or "
                "checkpoint.write_average('soup/', paths)."
            )
        ranks = _stack(stack, [each for each in inputs if each], shares)
        folder = prefix if output.is_whole else ()
        stack.configs[(*folder, conventions.PEFT_CONFIG)] = _config(adapter.config, ranks)
    return stack


def check_no_factors(models: Sequence[Model], summed: Collection[Path]) -> None:
    """Refuses to sum the factors of an adapter, unless the inputs share all of them but one.

    Where the layer's own weights were trained too, they are no adapter, but weights like the rest.
    """
    keys = {name_of(key): key for key in sorted(summed)}
    differs = functools.partial(one_that_differs, models)

    def has_trained_base(factor: Path) -> bool:
        layer = _FACTOR_WORD.split(name_of(factor))[0]
        own = (y for x, y in keys.items() if x.startswith(layer) and not _FACTOR_WORD.search(x))
        return bool(layer) and any(map(differs, own))

    for factors in _products(keys):
        differing = list(filter(differs, factors))
        if len(differing) > 1 and not has_trained_base(factors[0]):
            raise ValueError(
                f"{name_of(differing[0])!r} in {models[-1].path} is a factor of an adapter, and "
                f"for separate runs the mean of the factors is not that of the adapters. {MERGE} "
                "If these are steps of one run, name that run's folder, or pass --include '*'."
            )


def _products(keys: Mapping[str, Path]) -> Iterator[list[Path]]:
    lycoris: dict[tuple[str, ...], list[Path]] = {}
    for name, key in keys.items():
        for left, right in conventions.LORA_FACTORS:
            if left in name and name.replace(left, right) in keys:
                yield [key, keys[name.replace(left, right)]]
        if match := conventions.LYCORIS_FACTOR.fullmatch(name):
            lycoris.setdefault(match.groups(), []).append(key)
    yield from lycoris.values()


def _adapters_of(model: Model) -> dict[Path, _Adapter]:
    found = {}
    for _, prefix, stored in model.checkpoint.stored.walk():
        if not stored.path.name.startswith("adapter") or stored.parts:
            continue
        keys = {x: key for x in stored.leaves if (key := model.keys.get((*prefix, *x)))}
        if keys and (file := Folder(stored.path.parent).file(conventions.PEFT_CONFIG)):
            factors = {
                y: match for x, y in keys.items() if (match := _PEFT_FACTOR.fullmatch(name_of(x)))
            }
            found[prefix] = _Adapter(model, file.path, file.whole.json_object(), factors)
    return found


def _keeps_config(output: Output, adapter: _Adapter) -> bool:
    is_a_folder = adapter.model.checkpoint.stored.format.is_folder
    return output.holds == "model folder" or (output.is_whole and is_a_folder)


def _check_can_be_stacked(adapter: _Adapter | None, model: Model, last: _Adapter) -> None:
    def refuse(problem: str) -> ValueError:
        return ValueError(
            "Adapters of separate runs can be stacked only if they are plain LoRA on the same "
            f"layers, and {model.path} {problem}. {MERGE}"
        )

    if adapter is None:
        raise refuse(f"has no {conventions.PEFT_CONFIG} like {last.file}")
    config = adapter.config
    if config.get("peft_type") != "LORA":
        raise refuse(f"has the peft_type {config.get('peft_type')!r}")
    for key, value in config.items():
        is_other_start = key == "init_lora_weights" and value not in _PLAIN_STARTS
        if is_other_start or (value and _VARIANTS.fullmatch(key)):
            raise refuse(f"has {key}={value!r}")
    if adapter.factors.keys() != last.factors.keys():
        raise refuse(f"adapts other layers than {last.model.path}")
    for key, match in adapter.factors.items():
        own, other = (each.model.leaves[key].shape for each in (adapter, last))
        axis = _rank_axis(match)
        if len(own) < 2 or own[:axis] + own[axis + 1 :] != other[:axis] + other[axis + 1 :]:
            raise refuse(f"has the shape {own} at {name_of(key)!r}, which does not fit {other}")


def _rank_axis(match: re.Match[str]) -> int:
    return "AB".index(match[2])


def _stack(stack: Stack, adapters: list[_Adapter], shares: Sequence[float]) -> dict[str, int]:
    """Adds the stacked factors, and gives each layer's rank."""
    ranks = {}
    for key, match in adapters[-1].factors.items():
        axis = _rank_axis(match)
        leaves = [each.model.leaves[key] for each in adapters]
        scales = [
            share * _scale(each, match[1], leaf.shape[axis]) if axis else 1.0
            for each, share, leaf in zip(adapters, shares, leaves, strict=True)
        ]
        shape = list(leaves[-1].shape)
        shape[axis] = ranks[match[1]] = sum(leaf.shape[axis] for leaf in leaves)
        dtype = max((leaf.dtype for leaf in leaves), key=lambda each: each.itemsize)
        read = functools.partial(
            _read_stacked, [x.model for x in adapters], key, scales, axis, dtype
        )
        stack.factors[key] = Indexed(tuple(shape), dtype, read)
    return ranks


def _read_stacked(
    models: list[Model], key: Path, scales: list[float], axis: int, dtype: DType, part: Slice
) -> np.ndarray:
    """A factor is small, so each slice is cut from the whole."""
    blocks = []
    for model, scale in zip(models, scales, strict=True):
        blocks.append(scale * model.leaves[key].read().astype(float))
        if not np.isfinite(blocks[-1]).all():
            raise NotFinite(key, dtype, model)
    return np.concatenate(blocks, axis)[index_of(part)].astype(dtype.numpy)


def _scale(adapter: _Adapter, layer: str, rank: int) -> float:
    """The first of the config's patterns that ends a layer's name gives its alpha."""
    config = adapter.config
    with parsing(adapter.file, "no config of PEFT's", re.error):
        patterns = (config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", layer))
        alpha = next(own, config["lora_alpha"])
        return lora_scale(config, alpha, rank)


def _config(last: dict[str, Any], ranks: Mapping[str, int]) -> bytes:
    """With each alpha equal to its rank, every scale is 1."""
    usual = max(ranks.values(), default=last.get("r"))
    patterns = {f"^{re.escape(layer)}": rank for layer, rank in ranks.items() if rank != usual}
    config = last | {"r": usual, "lora_alpha": usual, "use_rslora": False}
    config |= {"rank_pattern": patterns, "alpha_pattern": patterns}
    if last.get("init_lora_weights") not in (True, False, None):  # Some need a certain rank.
        config["init_lora_weights"] = True
    return json.dumps(config, indent=2).encode() + b"\n"
