"""Model folders, as Hugging Face's libraries write them."""

import fnmatch
import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ema_jax._base import name_of, warn
from ema_jax._storage._atomic import replacing
from ema_jax._storage._location import Location, names_in, read_json
from ema_jax._storage._mix import Mix
from ema_jax._storage._safetensors import is_index_file, stream_safetensors

_STEMS = "model", "diffusion_pytorch_model", "adapter_model"  # In order of preference.
_FILE = re.compile(r"(.*?)(\.[^.]+)?\.safetensors(\.index(\.[^.]+)?\.json)?", re.IGNORECASE)
_SHARD = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)(\.[^.]+)?\.safetensors$", re.IGNORECASE)
# What a library needs beside the weights. A trainer's own files are not among them.
_COMPANIONS = (
    *("*config.json", "tokenizer*", "*vocab*", "merges.txt", "bpe.codes", "normalizer.json"),
    *("*_tokens*.json", "chat_template*", "*.model", "*.spm", "*.tiktoken", "*.py"),
)


class ModelName(NamedTuple):
    """The name of a safetensors file or index, taken apart."""

    stem: str
    variant: str  # Such as '.fp16'.
    is_index: bool


def model_name(name: str) -> ModelName | None:
    match = _FILE.fullmatch(name)
    return match and ModelName(match[1], match[2] or match[4] or "", bool(match[3]))


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


def lacks_index(folder: Location, shard: str) -> ValueError:
    return ValueError(
        f"{folder} holds shards, such as {shard}, but no index. Restore the "
        "*.safetensors.index.json that was saved with them."
    )


def model_files(folder: Location) -> list[Location]:
    """The files and indexes that may be the folder's model: one, where transformers has a rule."""
    names = names_in(folder)
    found = {name: each for name in names if (each := model_name(name)) and not is_shard(name)}
    if not any(each.is_index for each in found.values()):
        found |= {name: ModelName(name, "", False) for name in names if is_shard(name)}
    if usual := {name: each for name, each in found.items() if each.stem in _STEMS}:
        ranks = {k: (_STEMS.index(x.stem), bool(x.variant), x.is_index) for k, x in usual.items()}
        return [folder / name for name, rank in ranks.items() if rank == min(ranks.values())]
    indexes = [name for name, each in found.items() if each.is_index]
    return [folder / name for name in indexes or found or {"flax_model.msgpack"} & set(names)]


def model_file(folder: Location) -> Location:
    """The file or index of a folder's one model."""
    found = model_files(folder)
    if found and all(is_shard(file.name) for file in found):
        raise lacks_index(folder, found[0].name)
    if len(found) != 1:
        raise ValueError(
            f"The folder {folder} holds {len(found)} safetensors models, not one, and no Orbax "
            "checkpoint. Name a file (or, for `ema-jax average`, choose the latest with --last)."
        )
    if (name := model_name(found[0].name)) and not name.is_index:
        for other in names_in(folder):
            if model_name(other) == name._replace(is_index=True):
                warn(f"{folder} holds both {found[0].name} and {other}. The first is read.")
    return found[0]


def stream_folder(folder: Location, mix: Mix, dtype: np.dtype | None) -> None:
    """Writes a mix in the last source's shards, with the config and tokenizer that lie by them."""
    last, name = mix.last, model_name(mix.last.path.name)
    stem = name.stem if name and (name.stem in _STEMS or name.is_index) else "model"
    is_sharded = is_index_file(last.path)
    shards = {file.name: paths for file, paths in last.shards.items()}
    if not is_sharded:
        shards = {f"{stem}.safetensors": list(mix.layouts)}
    files = dict(_companions(last.path.parent, dtype)) if last.shards else {}
    for file, content in files.items():
        (folder / file).write_bytes(content)
    for file, paths in shards.items():
        with replacing(folder / file) as (draft,):
            stream_safetensors(draft, mix, paths, last.metadata)
    if is_sharded:  # Last, since it is what makes the shards a model.
        index = read_json(last.path)
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in mix.layouts.values())
        index["metadata"] = {**(index.get("metadata") or {}), "total_size": size}
        index["weight_map"] = {name_of(x): file for file, paths in shards.items() for x in paths}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _companions(folder: Location, dtype: np.dtype | None) -> Iterator[tuple[str, bytes]]:
    names = names_in(folder)
    if not {"config.json", "adapter_config.json"} & set(names):
        return  # This is no model's own folder.
    for name in names:
        if name == "config.json" and dtype is not None:
            config = read_json(folder / name)
            config |= {key: dtype.name for key in ("dtype", "torch_dtype") if key in config}
            yield name, json.dumps(config, indent=2).encode() + b"\n"
        elif any(fnmatch.fnmatch(name, x) for x in _COMPANIONS) and not (folder / name).is_dir():
            yield name, (folder / name).read_bytes()
