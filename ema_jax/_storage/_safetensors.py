"""The safetensors format: one file, or shards and their index."""

import itertools
import json
import math
import operator
import os
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from ema_jax._base import Path, name_of, path_of
from ema_jax._storage._boxes import Box, runs, whole
from ema_jax._storage._location import Location
from ema_jax._storage._mix import Mix
from ema_jax._storage._packed import Packed, open_file
from ema_jax._storage._source import Source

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
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_PIECES_A_FLUSH = 128
_MAX_HEADER = 100_000_000  # The format's own limit.


def is_index_file(path: Location) -> bool:
    return path.suffix.lower() == ".json"


def open_index(path: Location) -> Source:
    """A sharded model."""
    homes = _weight_map(path)
    shards = {name: open_safetensors(path.parent / name) for name in sorted(set(homes.values()))}
    listed = {(name_of(key), name) for name, shard in shards.items() for key in shard.leaves}
    if differing := sorted(listed ^ set(homes.items())):
        key, shard = differing[0]
        raise ValueError(
            f"The index {path} and the shard {shard} disagree about {key!r}. "
            "Use the index that was saved with these shards."
        )
    return Source(
        path,
        {key: leaf for shard in shards.values() for key, leaf in shard.leaves.items()},
        shards={shard.path: list(shard.leaves) for shard in shards.values()},
        metadata={key: text for shard in shards.values() for key, text in shard.metadata.items()},
    )


def _weight_map(path: Location) -> dict[str, str]:
    try:
        with open_file(path)[0] as file:
            homes = json.load(file)["weight_map"]
        if all(pathlib.Path(name).name == name for name in homes.values()):
            return homes
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ValueError(
        f"{path} is not a safetensors index: JSON whose 'weight_map' names files beside it."
    )


def open_safetensors(path: Location) -> Source:
    """One file. The library's own reader takes only local files, and no fp8 for NumPy."""
    try:
        layout, metadata = _header(path)
        odd = [(key, code) for key, (_, _, code) in layout.items() if code not in _DTYPES]
        if not odd:
            leaves = {
                path_of(key): Packed(path, [span], shape, _DTYPES[code])
                for key, (span, shape, code) in sorted(layout.items())
            }
            return Source(path, leaves, shards={path: list(leaves)}, metadata=metadata)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). Fetch it again if it was cut "
            "short, or convert it if it is of another format."
        ) from None
    key, code = odd[0]
    raise ValueError(f"{key!r} in {path} is {code}, which is not supported. Widen it.")


def _header(path: Location) -> tuple[dict[str, Any], dict[str, str]]:
    """Each tensor's span, shape and dtype code, and the metadata."""
    file, size = open_file(path)
    with file:
        start = 8 + int.from_bytes(file.read(8), "little")
        if start > min(size, _MAX_HEADER):
            raise ValueError("it has no header")
        header = json.loads(file.read(start - 8).decode())
    metadata, layout, end = dict(header.pop("__metadata__", None) or {}), {}, 0
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, stop = map(operator.index, entry["data_offsets"])
        if begin != end:
            raise ValueError("its tensors overlap or leave a gap")
        shape, end = tuple(map(operator.index, entry["shape"])), stop
        layout[key] = (start + begin, stop - begin), shape, entry["dtype"]
    if start + end != size:
        raise ValueError(f"it has {size:,} bytes, and should have {start + end:,}")
    return layout, metadata


def stream_safetensors(
    file: pathlib.Path, mix: Mix, paths: Iterable[Path], metadata: Mapping[str, str]
) -> None:
    """Writes these leaves of a mix, piece by piece. The caller makes that atomic."""
    layouts = {path: mix.layouts[path] for path in paths}
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    offsets, end = {}, 0
    for path in sorted(layouts, key=lambda path: -layouts[path].dtype.itemsize):  # To align them.
        shape, dtype = layouts[path].shape, layouts[path].dtype
        _check(name_of(path), dtype)
        if name_of(path) in header:
            raise ValueError(f"Two paths give the key {name_of(path)!r}. Rename one of them.")
        offsets[path], end = end, end + math.prod(shape) * dtype.itemsize
        span = offsets[path], end
        header[name_of(path)] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write_bytes(len(text).to_bytes(8, "little") + text)

    pieces = itertools.count(1)

    def write(path: Path, _: Box, box: Box, results: list[np.ndarray]) -> None:
        (array,), (starts, length) = results, runs(box, layouts[path].shape)
        rows = np.ascontiguousarray(array).reshape(len(starts), length).view(np.uint8)
        with file.open("r+b") as handle:
            for start, row in zip(starts, rows, strict=True):
                handle.seek(8 + len(text) + offsets[path] + start * array.itemsize)
                handle.write(row.data)
            if next(pieces) % _PIECES_A_FLUSH == 0:  # So the disk works during the sums, not after.
                os.fsync(handle.fileno())

    mix.run([(path, whole(layouts[path].shape)) for path in offsets], write)


def _check(key: str, dtype: np.dtype) -> None:
    if dtype not in _CODES or key == "__metadata__":
        raise ValueError(
            f"safetensors cannot hold the leaf {key!r} of dtype {dtype}. "
            "Cast it, rename it or leave it out."
        )


def write_file(path: pathlib.Path, tensors: Mapping[str, Any], metadata: dict[str, str]) -> None:
    """Writes arrays that are in memory. The caller makes that atomic."""
    for key, tensor in tensors.items():
        _check(key, tensor.dtype)
    # The library writes raw memory, so a transposed view would come back scrambled.
    contiguous = {key: np.asarray(tensor, order="C") for key, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata or None)
    except safetensors.SafetensorError as error:
        raise OSError(f"Could not write {path.name}: {error}") from None
