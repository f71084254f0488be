"""The safetensors format: one file, or shards and their index.

The library's own reader takes only local files, and its writer only arrays that are in memory.
The layout is at https://github.com/huggingface/safetensors#format
"""

import dataclasses
import functools
import json
import math
import operator
import pathlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ema_jax._files.dtypes import DType, dtype_named
from ema_jax._files.formats.base import RECORD_KEY, Format, Result, Stored
from ema_jax._files.formats.packed import Packed, Segment, all_values, write_packed
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.slices import Shape
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import File, Refusal, Span, is_too_deep, parsing
from ema_jax._files.storage.listing import Entry, Folder
from ema_jax._paths import Path, name_of, path_of

_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_DTYPES = {code: dtype_named(name) for code, name in _DTYPE_NAMES.items()}
_SUB_BYTE_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MAX_HEADER = 100_000_000  # The format's own limit.
_METADATA = "__metadata__"

_shared_path = functools.lru_cache(1 << 16)(path_of)  # So that many inputs hold one copy of it.


@dataclasses.dataclass(frozen=True)
class _SubByte(DType):
    """A tensor whose values share bytes. Its leaf is those bytes, which can only be copied."""

    code: str
    shape: Shape


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharded(Stored):
    """An index, and the files beside it that it names."""

    shards: Mapping[str, Sequence[Path]]
    index: Mapping[str, Any]  # Its entries other than the map of weights.


class Safetensors(Format):
    name = "safetensors"
    suffixes = (".safetensors",)
    has_wrappers = False

    def recognises(self, entry: Entry) -> bool:
        name = entry.path.name.lower()
        is_index = name.endswith(".json") and not name.endswith(".weights.json")  # That is Keras's.
        return isinstance(entry, File) and (is_index or has_header(entry))

    def has_record(self, entry: File) -> bool:
        if not has_header(entry):
            shard = Folder(entry.path.parent).file(min(_read_index(entry)[1].values()))
            return shard is not None and has_header(shard) and self.has_record(shard)
        if not entry.head[8:].startswith(f'{{"{_METADATA}":'.encode()):  # We write that first.
            return False
        size = min(int.from_bytes(entry.head[:8], "little"), entry.size - 8, _MAX_HEADER)
        return f'"{RECORD_KEY}":"{{'.encode() in Span(entry, 8, size).read()

    def open(self, entry: File) -> Stored:
        return self._open_file(entry) if has_header(entry) else self._open_index(entry)

    def write(self, draft: Draft, result: Result, template: Stored | None) -> None:
        metadata = {**(template.metadata if template else {}), **result.metadata}
        if result.record:
            metadata[RECORD_KEY] = result.record_text
        if not isinstance(template, Sharded):
            return write_packed(draft, _segments(result, result.types, metadata), result)
        for name, paths in template.shards.items():
            write_packed(draft.parent / name, _segments(result, paths, metadata), result)
        index = dict(template.index)
        index["metadata"] = {**(index.get("metadata") or {}), "total_size": result.nbytes}
        index["weight_map"] = {
            name_of(path): name for name, paths in template.shards.items() for path in paths
        }
        draft.write(json.dumps(index, indent=2).encode() + b"\n")

    def _open_file(self, file: File) -> Stored:
        with parsing(file.path, "not a whole safetensors file"):
            start = 8 + int.from_bytes(file.head[:8], "little")
            if not has_header(file) or start > min(file.size, _MAX_HEADER):
                raise ValueError("it has no header")
            header = json.loads(Span(file, 8, start - 8).read().decode())
            entries = dict(header.pop(_METADATA, None) or {})
            leaves = _tensors(header, file, start)
        # The format allows only text, so an output must not inherit a careless writer's numbers.
        metadata = {key: x if isinstance(x, str) else json.dumps(x) for key, x in entries.items()}
        record = metadata.pop(RECORD_KEY, None)  # Outputs inherit only the other metadata.
        return Stored(
            path=file.path,
            format=self,
            leaves=leaves,
            metadata=metadata,
            files=[file],
            read_record=lambda: record,
        )

    def _open_index(self, file: File) -> Stored:
        index, homes = _read_index(file)
        folder = Folder(file.path.parent)

        def open_shard(name: str) -> Stored:
            shard = folder.file(name)
            if shard is None:
                raise FileNotFoundError(f"There is no file {folder.path / name}.")
            return self._open_file(shard)

        names = sorted(set(homes.values()))
        shards = dict(zip(names, each_of(open_shard, names, overlap=file.is_remote), strict=True))
        held = {(name_of(path), name) for name, shard in shards.items() for path in shard.leaves}
        if mismatches := held ^ set(homes.items()):
            key, name = min(mismatches)
            raise ValueError(
                f"The index {file.path} and the shard {name} disagree about {key!r}. "
                "Use the index that was saved with these shards."
            )
        leaves = {path: leaf for shard in shards.values() for path, leaf in shard.leaves.items()}
        return Sharded(
            path=file.path,
            format=self,
            leaves=leaves,
            read_record=lambda: next((shard.read_record() for shard in shards.values()), None),
            metadata={key: x for shard in shards.values() for key, x in shard.metadata.items()},
            files=[file, *(shard.files[0] for shard in shards.values())],
            shards={name: list(shard.leaves) for name, shard in shards.items()},
            index=index,
        )


def has_header(file: File) -> bool:
    """Whether it starts with a length of under 4 GB, and then JSON."""
    return file.head[4:8] == bytes(4) and file.head[8:].lstrip().startswith(b"{")


def _read_index(file: File) -> tuple[dict[str, Any], dict[str, str]]:
    """The other entries of an index, and the file of each key."""
    content = file.whole.read() if file.size <= _MAX_HEADER else b""
    try:
        index = json.loads(content)
        homes = index.pop("weight_map")
        if all(pathlib.Path(x).name == x for x in homes.values()) and not is_too_deep(index):
            return index, homes
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise ValueError(
        f"{file.path} is not a safetensors index: JSON whose 'weight_map' names files beside it."
    )


def _tensors(header: Mapping[str, Any], file: File, start: int) -> dict[Path, Leaf]:
    """The tensors of a header. They must fill the file, from `start` to its end."""
    leaves = {}
    end = start
    for key, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        begin, stop = (start + operator.index(offset) for offset in entry["data_offsets"])
        shape = tuple(map(operator.index, entry["shape"]))
        code = entry["dtype"]
        dtype = _DTYPES.get(code)
        if code in _SUB_BYTE_BITS:
            dtype = _SubByte(f"{code}{list(shape)} in bytes", 1, "V", code, shape)
            shape = (math.prod(shape) * _SUB_BYTE_BITS[code] // 8,)
        if dtype is None:
            raise Refusal(f"{key!r} in {file.path} is {code}, which is not supported. Widen it.")
        if begin != end:
            raise ValueError("its tensors overlap or leave a gap")
        leaves[key] = Packed(Span(file, begin, stop - begin), shape, dtype)
        end = stop
    if end != file.size:
        raise ValueError(f"it has {file.size:,} bytes, and should have {end:,}")
    return {_shared_path(key): leaves[key] for key in sorted(leaves)}


def _segments(result: Result, paths: Iterable[Path], metadata: Mapping[str, str]) -> list[Segment]:
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    # The widest types come first, so that every tensor is aligned, as a memory map needs.
    paths = sorted(paths, key=lambda path: -result.types[path].dtype.itemsize)
    end = 0
    for path in paths:
        key = name_of(path)
        array_type = result.types[path]
        code = _CODES.get(array_type.dtype)
        shape = array_type.shape
        if isinstance(array_type.dtype, _SubByte):
            code = array_type.dtype.code
            shape = array_type.dtype.shape
        if code is None or key == _METADATA:
            raise ValueError(
                f"safetensors cannot hold the leaf {key!r} of dtype {array_type.dtype}. "
                "Cast it, rename it or leave it out."
            )
        if key in header:
            raise ValueError(f"Two paths give the key {key!r}. Rename one of them.")
        offsets = end, end + array_type.nbytes
        header[key] = {"dtype": code, "shape": shape, "data_offsets": offsets}
        end += array_type.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(all_values(path, result) for path in paths)]
