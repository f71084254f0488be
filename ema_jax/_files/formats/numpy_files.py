"""The formats that are made of NumPy's `.npy` arrays.

An `.npz` is a zip of them, whose names are paths joined with `/`. Equinox writes them in a row with
no names, after an optional line of JSON: https://docs.kidger.site/equinox/examples/serialisation/
"""

import dataclasses
import io
import math
import tokenize
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from ema_jax._files.dtypes import BFLOAT16, DType, dtype_of
from ema_jax._files.formats.base import RECORD_KEY, Format, Result, Stored
from ema_jax._files.formats.packed import (
    Segment,
    all_values,
    bytes_of,
    packed_leaf,
    write_packed,
    write_segments,
)
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.storage.archives import (
    ZIP_MAGIC,
    Member,
    Scratch,
    archive_comment,
    members,
    write_archive,
)
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import File, Refusal, Span, parsing
from ema_jax._files.storage.listing import Entry
from ema_jax._paths import Path, name_of, path_of

_NPY_MAGIC = b"\x93NUMPY"
_TWO_BYTES = np.dtype("V2")
_NAME_LENGTH = slice(26, 28)  # In a member's header, which the name follows.
_NAME_START = 30
_LONGEST_LINE = 1 << 20
_CONFIG = "config.json"  # What the line is called, among the side files.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Opened(Stored):
    members: Mapping[str, Member]


class Npz(Format):
    name = "npz"
    suffixes = (".npz",)

    def recognises(self, entry: Entry) -> bool:
        """By the first member's name, so that a file that was cut short is called that."""
        if not isinstance(entry, File) or not entry.head.startswith(ZIP_MAGIC):
            return False
        length = int.from_bytes(entry.head[_NAME_LENGTH], "little")
        return entry.head[_NAME_START:][:length].endswith(b".npy")

    def has_record(self, entry: File) -> bool:
        return f'"{RECORD_KEY}":'.encode() in archive_comment(entry)

    def open(self, entry: File) -> Stored:
        found = members(entry)
        leaves: dict[Path, Leaf] = {}
        for name, (span, _) in found.items():
            if name.endswith(".npy"):
                leaf = _read_array(span, span.stream(), f"{name!r} in {entry.path}")
                if leaf is not None:
                    leaves[path_of(name.removesuffix(".npy"))] = leaf
        return _Opened(
            path=entry.path,
            format=self,
            leaves=leaves,
            files=[entry],
            read_record=lambda: archive_comment(entry),
            members=found,
        )

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        arrays = {f"{name_of(path)}.npy": _array_segments(path, result) for path in result.types}
        if len(arrays) < len(result.types):
            raise ValueError("Two paths give the same name in the .npz. Rename one of them.")
        if not draft.share.takes(result.nbytes):
            return
        segments = [segment for array in arrays.values() for segment in array]
        scratch = Scratch(draft.path)
        scratch.add(lambda file: write_segments(file, segments, result))

        spans = {}
        start = 0
        for name, array in arrays.items():
            spans[name] = Span(scratch, start, sum(bytes_of(segment, result) for segment in array))
            start += spans[name].size
        write_archive(
            draft, template.members if template else {}, spans, result.record_text.encode()
        )


class Equinox(Format):
    name = "eqx"
    suffixes = (".eqx",)
    needs_template = True  # Only an input gives the order of the leaves.
    has_wrappers = False
    has_names = False

    def recognises(self, entry: Entry) -> bool:
        return isinstance(entry, File) and _first_array(entry) is not None

    def open(self, entry: File) -> Stored:
        start = _first_array(entry) or 0
        stream = entry.whole.stream()
        stream.seek(start)
        leaves: dict[Path, Leaf] = {}
        while stream.tell() < entry.size:
            where = f"Array {len(leaves)} in {entry.path}"
            leaf = _read_array(entry.whole, stream, where)
            if leaf is None:
                raise ValueError(f"{where} holds no numbers. Serialise arrays and numbers alone.")
            leaves[(str(len(leaves)),)] = leaf
        return Stored(
            path=entry.path,
            format=self,
            leaves=leaves,
            files=[entry],
            side_files={_CONFIG: Span(entry, 0, start)} if start else {},
        )

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        arrays = [segment for path in template.leaves for segment in _array_segments(path, result)]
        write_packed(draft, [*template.side_files.values(), *arrays], result)


def _first_array(file: File) -> int | None:
    """Where the arrays start, if this is such a file."""
    if file.head.startswith(_NPY_MAGIC):
        return 0
    if not file.head.startswith(b"{"):
        return None
    stream = file.whole.stream()
    line = stream.readline(_LONGEST_LINE)
    return len(line) if stream.read(len(_NPY_MAGIC)) == _NPY_MAGIC else None


def loaded_dtype(stored: np.dtype, where: str) -> DType | None:
    """None for text and the like. NumPy and HDF5 store bfloat16 as two bytes of no type."""
    if stored == _TWO_BYTES:
        return BFLOAT16
    if stored.kind == "V":
        raise Refusal(
            f"{where} has the type {stored}, which does not say what its bytes mean. Of such "
            "types only bfloat16 is read. Save it in a wider type, or as safetensors."
        )
    return dtype_of(stored) if stored.kind in "biufc" else None


def stored_dtype(dtype: DType, path: Path) -> np.dtype:
    if dtype == BFLOAT16:
        return _TWO_BYTES
    if not dtype.is_numpys_own:
        raise ValueError(
            f"This format cannot hold {name_of(path)!r}, of dtype {dtype}. Write safetensors."
        )
    return dtype.numpy


def _read_array(span: Span, stream: BinaryIO, where: str) -> Leaf | None:
    """The array of numbers at the position of the span's stream, which is left at its end."""
    with parsing(where, "not a whole NumPy array", SyntaxError, tokenize.TokenError):
        major, _ = npy.read_magic(stream)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        if dtype.hasobject:
            raise Refusal(
                f"{where} is a pickle, which is never read. Save arrays of numbers alone."
            )
        loaded = loaded_dtype(dtype, where)
        values = Span(span.file, span.offset + stream.tell(), math.prod(shape) * dtype.itemsize)
        if min(shape, default=0) < 0 or stream.seek(values.size, io.SEEK_CUR) > span.size:
            raise ValueError("it ends too soon")
    if loaded is None:
        return None
    return packed_leaf(values, shape, loaded, is_fortran=is_fortran, is_swapped=not dtype.isnative)


def _array_segments(path: Path, result: Result) -> list[Segment]:
    dtype = stored_dtype(result.types[path].dtype, path)
    fields: Any = {"descr": dtype.str, "fortran_order": False, "shape": result.types[path].shape}
    header = io.BytesIO()
    npy.write_array_header_1_0(header, fields)
    return [header.getvalue(), all_values(path, result)]
