"""Writing a result as zarr arrays, a chunk at a time."""

import collections
import copy
import functools
import json
import math
import os
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ema_jax._files.formats.base import RECORD_KEY, Result
from ema_jax._files.formats.zarr_reading import (
    METADATA_FILES,
    NEW_DATABASE,
    ArrayInfo,
    Store,
    array_info,
    array_spec,
    brief,
    tensorstore,
)
from ema_jax._files.mix.slices import Shape, Slice, fitted, index_of
from ema_jax._files.storage.drafts import Draft, Share
from ema_jax._files.storage.locations import is_remote
from ema_jax._paths import Path, name_of, path_of, prefixes

CHUNK = 1 << 20  # The most elements in a chunk that is written. Each chunk is a file.
# A job does not wait for a small chunk to be written, unless many are under way.
_SMALL_WRITE = 1 << 17  # Bytes.
_PENDING_WRITES = 128
_LONGEST_NAME = 255  # Bytes, on the common filesystems.


def unfit_for_files(names: Iterable[str], reserved: Collection[str] = ()) -> str | None:
    """Why these arrays cannot each have a folder of their name on every system, if they cannot."""
    spellings: dict[Path, Path] = {(name.casefold(),): (name,) for name in reserved}
    folders: set[Path] = set()
    paths = [path_of(name) for name in names if name]
    for path in paths:
        if path[0] in reserved or {"", ".", ".."} & set(path):
            return f"the name {name_of(path)!r} cannot be a file's"
        if any(len(os.fsencode(key)) > _LONGEST_NAME for key in path):
            return f"the name {name_of(path)!r} is longer than {_LONGEST_NAME} bytes"
        for prefix in prefixes(path)[1:]:
            # macOS and Windows ignore case, and macOS also how an accent is encoded.
            folded = tuple(unicodedata.normalize("NFD", key).casefold() for key in prefix)
            if spellings.setdefault(folded, prefix) != prefix:
                other = name_of(spellings[folded])
                return f"{name_of(prefix)!r} and {other!r} are one name on macOS and Windows"
        folders.update(prefixes(path)[:-1])
    if clashes := folders.intersection(paths):
        return f"another array lies under the array {name_of(min(clashes))!r}"
    return None


def write_arrays(
    draft: Draft,
    result: Result,
    names: Mapping[Path, str],
    infos: Mapping[Path, ArrayInfo],
    *,
    as_database: bool,
) -> None:
    """Writes each leaf as a folder of chunks, or all of them into one OCDBT database."""
    metadata = {}
    for path, name in names.items():
        file = f"{name}/{METADATA_FILES[infos[path].driver]}".lstrip("/")
        metadata[file] = json.dumps(infos[path].metadata, separators=(",", ":")).encode()
    if not as_database:
        _write_chunks(Store(draft.path, "tensorstore"), result, names, infos, draft.share)
        draft.write_files(metadata)
    elif draft.share.takes(sum(result.types[path].nbytes for path in names)):
        # Every commit rewrites the manifest, which a bucket allows about once a second.
        with draft.on_disk() as folder:
            store = Store(folder, "tensorstore", ocdbt_version=NEW_DATABASE)
            _write_chunks(store, result, names, infos, None)
            for writing in [store.keys.write(key, text) for key, text in metadata.items()]:
                _finish(writing, store)


def _write_chunks(
    store: Store,
    result: Result,
    names: Mapping[Path, str],
    infos: Mapping[Path, ArrayInfo],
    share: Share | None,
) -> None:
    pending: collections.deque[Any] = collections.deque()

    def write(path: Path, part: Slice, values: np.ndarray) -> None:
        array = store.open(names[path], infos[path].spec)
        values = values.view(infos[path].dtype.numpy)
        writing = array[index_of(part)].write(values).commit
        writing.force()
        if values.nbytes > _SMALL_WRITE:
            return _finish(writing, store)
        pending.append(writing)
        if len(pending) > _PENDING_WRITES:
            _finish(pending.popleft(), store)

    blocks = {path: infos[path].chunk for path in names}
    try:
        result.send(names, write, blocks, share=share, sink_is_remote=is_remote(store.folder))
    finally:  # Even after an error, so that no write outlives the draft.
        for writing in pending:
            writing.exception()
    for writing in pending:
        _finish(writing, store)


def _finish(writing: Any, store: Store) -> None:
    try:
        writing.result()
    except ValueError as error:
        raise OSError(f"Could not write {store.folder}: {brief(error)}") from error


def output_info(path: Path, result: Result, template: Any) -> ArrayInfo:
    """How to store a leaf: encoded as its template is, if it has one."""
    shape, dtype = result.types[path].shape, result.types[path].dtype
    if template is None:
        driver = "zarr"
        metadata = {"shape": shape, "compressor": {"id": "zstd", "level": 1}}  # As Orbax has it.
        chunk = _smaller_chunk(shape, result.mix.last.leaves[result.paths[path]].chunk, grow=True)
    else:
        driver = template.info.driver
        metadata = copy.deepcopy(template.info.metadata)
        metadata.get("attributes", {}).pop(RECORD_KEY, None)
        chunk = _smaller_chunk(shape, template.chunk, grow=False)

    if driver == "zarr":
        metadata["dtype"] = dtype.numpy.str if dtype.is_numpys_own else dtype.name
        metadata["chunks"] = chunk
    else:
        metadata["data_type"] = dtype.name
        metadata["chunk_grid"]["configuration"]["chunk_shape"] = chunk
        for codec in metadata.get("codecs", ()):
            if codec["name"] == "sharding_indexed":
                codec["configuration"]["chunk_shape"] = chunk
    try:
        return _completed(driver, json.dumps(metadata))
    except ValueError as error:
        raise ValueError(
            f"zarr cannot hold {name_of(path)!r} as {dtype} ({brief(error)}). Use another dtype."
        ) from None


@functools.lru_cache(1 << 10)
def _completed(driver: str, metadata: str) -> ArrayInfo:
    """Has tensorstore fill in the defaults, by creating the array in memory."""
    spec = {"driver": driver, "metadata": json.loads(metadata), "kvstore": "memory://"}
    array = tensorstore().open(spec, create=True).result()
    info = array_info(driver, array.kvstore[METADATA_FILES[driver]], True)
    spec = array_spec(driver, info.metadata, store_data_equal_to_fill_value=True)
    return info._replace(spec=spec)


def _smaller_chunk(shape: Shape, stored: Shape | None, *, grow: bool) -> Shape:
    """A chunk of about CHUNK elements at most, whose grid lines up with that of the stored one."""
    if stored is None:
        return fitted(shape, CHUNK)
    if math.prod(stored) <= CHUNK:
        return fitted(shape, CHUNK, stored) if grow else stored
    sides = zip(fitted(stored, CHUNK), stored, shape, strict=True)
    return tuple(_divisor(old, new) if old < size else new for new, old, size in sides)


def _divisor(side: int, most: int) -> int:
    """The largest divisor of `side` up to `most`, or `side` itself if there are only tiny ones."""
    candidates = range(most, most // 64, -1)
    return next((candidate for candidate in candidates if side % candidate == 0), side)
