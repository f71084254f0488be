"""A model on disk: one safetensors file, or shards and their index. The library checks headers."""

import dataclasses
import json
import math
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from ema_jax._base import Path, path_of
from ema_jax._storage._atomic import PathLike
from ema_jax._storage._source import Box, Leaf, Source

_DTYPES = {
    "BOOL": jnp.dtype(bool),
    "BF16": jnp.dtype(jnp.bfloat16),
    "C64": jnp.dtype(jnp.complex64),
    "F8_E4M3": jnp.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": jnp.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": jnp.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": jnp.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": jnp.dtype(jnp.float8_e8m0fnu),
    **{f"F{8 * size}": jnp.dtype(f"f{size}") for size in (2, 4, 8)},
    **{
        f"{kind.upper()}{8 * size}": jnp.dtype(f"{kind}{size}")
        for kind in "iu"
        for size in (1, 2, 4, 8)
    },
}


@dataclasses.dataclass(frozen=True)
class _Tensor:
    file: pathlib.Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, box: Box = ()) -> np.ndarray:
        # The library's NumPy reader has no fp8, and its memory map grows with each open file.
        flat = np.fromfile(self.file, self.dtype, math.prod(self.shape), offset=self.offset)
        return flat.reshape(self.shape)[*box, ...]


class ModelFiles(NamedTuple):
    source: Source  # Its path is the one file, or the index.
    shards: dict[pathlib.Path, list[Path]]  # Each file's leaves.
    metadata: dict[str, str]


def model_files(folder: pathlib.Path) -> list[pathlib.Path]:
    """A folder's index files or, if it has none, its safetensors files."""
    indexes = sorted(folder.glob("[!.]*.safetensors.index.json"))
    return indexes or sorted(folder.glob("[!.]*.safetensors"))


def open_model(path: PathLike) -> ModelFiles:
    """Reads the headers of a file, of an index's shards, or of a folder's one model."""
    path = pathlib.Path(path)
    if path.is_dir():
        found = model_files(path)
        if len(found) != 1:
            raise ValueError(
                f"The folder {path} holds {len(found)} safetensors models, not one. Name a file "
                "(or, for `ema-jax average`, choose the latest with --last)."
            )
        path = found[0]
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    if path.suffix != ".json":
        return _joined(path, {path: _headers(path)})

    homes = _weight_map(path)
    shards = {name: _headers(path.parent / name) for name in sorted(set(homes.values()))}
    listed = {(key, name) for name, (tensors, _) in shards.items() for key in tensors}
    if differing := sorted(listed ^ set(homes.items())):
        key, shard = differing[0]
        raise ValueError(
            f"The index {path} and the shard {shard} disagree about {key!r}. "
            "Use the index that was saved with these shards."
        )
    return _joined(path, {path.parent / name: shard for name, shard in shards.items()})


def _joined(path: pathlib.Path, files: dict[pathlib.Path, Any]) -> ModelFiles:
    leaves = {path_of(key): x for tensors, _ in files.values() for key, x in tensors.items()}
    shards = {file: list(map(path_of, tensors)) for file, (tensors, _) in files.items()}
    metadata = {key: text for _, each in files.values() for key, text in each.items()}
    return ModelFiles(Source(path, leaves), shards, metadata)


def _weight_map(path: pathlib.Path) -> dict[str, str]:
    try:
        homes = json.loads(path.read_bytes())["weight_map"]
        if all(pathlib.Path(name).name == name for name in homes.values()):
            return homes
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ValueError(
        f"{path} is not a safetensors index: JSON whose 'weight_map' names files beside it."
    )


def _headers(path: pathlib.Path) -> tuple[dict[str, Leaf], dict[str, str]]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            parts = {key: file.get_slice(key) for key in file.offset_keys()}
            layout = {key: (tuple(p.get_shape()), p.get_dtype()) for key, p in parts.items()}
            metadata = file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). Fetch it again if it was cut "
            "short, or convert it if it is of another format."
        ) from None
    tensors, offset = {}, path.stat().st_size  # The format packs tensors up to the file's end.
    for key, (shape, code) in reversed(layout.items()):
        if code not in _DTYPES:
            raise ValueError(f"{key!r} in {path} is {code}, which is not supported. Widen it.")
        offset -= math.prod(shape) * _DTYPES[code].itemsize
        tensors[key] = _Tensor(path, offset, shape, _DTYPES[code])
    return dict(sorted(tensors.items())), metadata


def write_file(path: pathlib.Path, tensors: Mapping[str, Any], metadata: dict[str, str]) -> None:
    """Writes one file. The caller makes that atomic."""
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPES.values() or key == "__metadata__":
            raise ValueError(
                f"safetensors cannot hold the leaf {key!r} of dtype {tensor.dtype}. "
                "Cast it, rename it or leave it out."
            )
    # The library writes raw memory, so a transposed view would come back scrambled.
    contiguous = {key: np.asarray(tensor, order="C") for key, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata or None)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path.name}: {error}") from None
