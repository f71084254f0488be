"""Keras's `.weights.h5`, which is HDF5, and `.keras`, which is a zip that holds such a file."""

import contextlib
import dataclasses
import re
import traceback
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from ema_jax._files.dtypes import BFLOAT16
from ema_jax._files.formats.base import RECORD_KEY, Format, Result, Stored
from ema_jax._files.formats.numpy_files import loaded_dtype, stored_dtype
from ema_jax._files.formats.packed import packed_leaf
from ema_jax._files.mix.leaves import Indexed, Leaf
from ema_jax._files.mix.slices import Slice, index_of
from ema_jax._files.storage.archives import (
    Member,
    Scratch,
    check_unpacked_size,
    member_names,
    members,
    write_archive,
)
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import MAX_DEPTH, File, Span, too_deep
from ema_jax._files.storage.listing import Entry, exists
from ema_jax._paths import Path, name_of, path_of
from ema_jax._text import require

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_WEIGHTS_MEMBER = "model.weights.h5"
_SHARD = re.compile(r"(.*)_\d{5}\.weights\.h5")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenedKeras(Stored):
    hdf5: Span
    attributes: Mapping[str, Mapping[str, Any]]  # Of each group and dataset.
    members: Mapping[str, Member]


class KerasWeights(Format):
    name = "h5"
    suffixes = (".weights.h5",)
    needs_template = True  # Keras finds a variable by the groups that it lies in.
    has_wrappers = False

    def recognises(self, entry: Entry) -> bool:
        return isinstance(entry, File) and entry.head.startswith(_HDF5_MAGIC)

    def accepts(self, template: Stored) -> bool:
        return isinstance(template, OpenedKeras)  # A .keras file holds such a file.

    def open(self, entry: File) -> Stored:
        shard = _SHARD.fullmatch(entry.path.name)
        if shard and exists(entry.path.with_name(f"{shard[1]}.weights.json")):
            raise ValueError(
                f"{entry.path} is one shard of Keras weights, which are not read. "
                "Save them without `max_shard_size`."
            )
        return _open(self, entry, entry.whole, {})

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        if draft.share.takes(template.hdf5.size):
            with draft.open() as output:
                _write_hdf5(output, result, template)


class KerasModel(Format):
    name = "keras"
    suffixes = (".keras",)
    needs_template = True
    has_wrappers = False

    def recognises(self, entry: Entry) -> bool:
        return isinstance(entry, File) and _WEIGHTS_MEMBER in member_names(entry)

    def open(self, entry: File) -> Stored:
        found = members(entry)
        return _open(self, entry, found[_WEIGHTS_MEMBER].span, found)

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        if not draft.share.takes(template.hdf5.size):
            return
        weights = Scratch(draft.path).add(lambda file: _write_hdf5(file, result, template))
        write_archive(draft, template.members, {_WEIGHTS_MEMBER: weights})


def _open(format: Format, file: File, hdf5: Span, found: Mapping[str, Member]) -> Stored:
    h5py = require("h5py", "h5")
    with _reading(file):
        root = h5py.File(hdf5.stream())
        nodes = _nodes(root, file)
        attributes = {name: dict(node.attrs) for name, node in {"/": root, **nodes}.items()}
        datasets = {name: node for name, node in nodes.items() if isinstance(node, h5py.Dataset)}
        check_unpacked_size(file, sum(dataset.nbytes for dataset in datasets.values()))
        found_leaves = {path_of(name): _leaf(name, x, hdf5) for name, x in datasets.items()}
    record = attributes["/"].pop(RECORD_KEY, None)
    leaves = {path: leaf for path, leaf in found_leaves.items() if leaf is not None}
    return OpenedKeras(
        path=file.path,
        format=format,
        leaves=leaves,
        read_record=lambda: record,
        files=[file],
        side_files={name: each.span for name, each in found.items() if name != _WEIGHTS_MEMBER},
        hdf5=hdf5,
        attributes=attributes,
        members=found,
    )


def _leaf(name: str, dataset: Any, hdf5: Span) -> Leaf | None:
    dtype = loaded_dtype(dataset.dtype, f"{name!r} in {hdf5.file.path}")
    if dataset.shape is None or dtype is None:
        return None
    offset = dataset.id.get_offset()
    if offset is None:  # Only h5py can read it, as when it is compressed. Keras writes none such.

        def read(part: Slice) -> np.ndarray:
            with _reading(hdf5.file):
                values = dataset[index_of(part)]
            return values.astype(values.dtype.newbyteorder("="))

        return Indexed(dataset.shape, dtype, read, dataset.chunks)
    values = Span(hdf5.file, hdf5.offset + offset, dataset.nbytes)
    return packed_leaf(values, dataset.shape, dtype, is_swapped=not dataset.dtype.isnative)


def _nodes(root: Any, file: File) -> dict[str, Any]:
    """Every group and dataset, parents first. Refuses whatever leads to another file."""
    h5py = require("h5py", "h5")
    links: dict[str, Any] = {}

    def note(name: str, link: Any) -> bool | None:
        links[name] = link
        return name.count("/") >= MAX_DEPTH or None  # A result ends the walk.

    if root.visititems_links(note):
        raise too_deep(file.path)
    nodes = {name: root[name] for name, link in links.items() if isinstance(link, h5py.HardLink)}
    for name in links:
        node = nodes.get(name)
        if node is None or (isinstance(node, h5py.Dataset) and (node.external or node.is_virtual)):
            raise ValueError(
                f"{name!r} in {file.path} is a link to other data, which is not followed. "
                "Save the weights with Keras."
            )
    return nodes


@contextlib.contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError, ValueError, TypeError) as error:
        # h5py has no error of its own for HDF5's complaints. They come from its compiled modules.
        if not traceback.extract_tb(error.__traceback__)[-1].filename.endswith(".pyx"):
            raise
        raise ValueError(
            f"{file.path} is not a whole HDF5 file ({error}). Restore it from a copy."
        ) from None


def _write_hdf5(output: BinaryIO, result: Result, template: OpenedKeras) -> None:
    h5py = require("h5py", "h5")
    with h5py.File(template.hdf5.stream()) as old, h5py.File(output, "w") as new:
        new.attrs.update(template.attributes["/"])
        if result.record:
            new.attrs[RECORD_KEY] = result.record_text
        for name, node in _nodes(old, template.hdf5.file).items():
            if isinstance(node, h5py.Group):
                new.create_group(name).attrs.update(template.attributes[name])
            elif path_of(name) in result.types:
                array_type = result.types[path_of(name)]
                dtype = stored_dtype(array_type.dtype, path_of(name))
                attributes = new.create_dataset(name, array_type.shape, dtype).attrs
                attributes.update(template.attributes[name])
                attributes.pop("dtype", None)
                if array_type.dtype == BFLOAT16:  # Keras reads this to know what the two bytes are.
                    attributes["dtype"] = BFLOAT16.name
            else:
                old.copy(node, new, name)

        def write(path: Path, part: Slice, values: np.ndarray) -> None:
            dtype = stored_dtype(result.types[path].dtype, path)
            new[name_of(path)][index_of(part)] = values.view(dtype)

        result.send(result.types, write)
