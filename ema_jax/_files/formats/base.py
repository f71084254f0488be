"""What a format is, what opening a checkpoint gives, and what a format is given to write."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ema_jax._files.dtypes import DType
from ema_jax._files.mix.leaves import ArrayType, Leaf
from ema_jax._files.mix.mix import Mix
from ema_jax._files.mix.slices import Shape, Slice, index_of, whole
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import File, Span, is_too_deep
from ema_jax._files.storage.listing import Entry
from ema_jax._files.storage.locations import Location
from ema_jax._paths import Path, PyTree, lies_in, nested

RECORD_KEY = "ema_jax"  # In a format's own metadata.


class Damaged(ValueError):
    """Arrays that turn out to be unreadable after their checkpoint was opened."""


class Format(Protocol):
    """One way of storing a checkpoint. A subclass inherits the defaults that are given here.

    Attributes:
        name: What `format=` calls it.
        suffixes: An output whose name ends in one of these has this format.
        needs_template: Whether it can only be written in the image of an input of its own.
        is_folder: Whether it is a folder, and not a file.
        has_wrappers: Whether an array alone under the key `value` is in one of Flax's wrappers.
        has_names: False if the leaves have only their order, and are numbered from 0.
    """

    name: str
    suffixes: tuple[str, ...] = ()
    needs_template: bool = False
    is_folder: bool = False
    has_wrappers: bool = True
    has_names: bool = True

    def recognises(self, entry: Entry) -> bool:
        """Whether the file or folder has this format, by its content. It may still be damaged."""
        ...

    def is_finished(self, entry: Any) -> bool | None:
        """Whether its writer has marked it as whole. None, if there is no sign either way."""
        return None

    def has_record(self, entry: Any) -> bool:
        """Whether it is an output of ours. Each step of a run is asked, so a quick look is best."""
        return self.open(entry).record() is not None

    def accepts(self, template: "Stored") -> bool:
        """Whether `write` can take its layout from this checkpoint."""
        return template.format is self

    def open(self, entry: Any) -> "Stored":
        """Lists all that the checkpoint holds, and reads no array."""
        ...

    def check(self, result: "Result", template: Any) -> None:
        """Refuses, before any work, what `write` could not store."""

    def write(self, draft: Draft, result: "Result", template: Any) -> None:
        """Writes the result's leaves, and copies the rest from the template, if there is one.

        The template is what `open` gave for the last input, and has the result's paths.
        """
        ...


class Part(NamedTuple):
    """A file or a subfolder of a folder."""

    name: str
    prefix: Path  # Where its leaves lie in the folder's tree. The main model's is ().
    stored: "Stored"

    def full_name(self, name: str) -> str:
        """One of its entries, by its name from the outermost folder."""
        return f"{self.name}/{name}".lstrip("/")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stored:
    """A whole checkpoint. Each format adds what it needs to write another like it.

    Attributes:
        path: Where it is.
        format: What opened it.
        leaves: Every array, by its path.
        nesting: The leaves in dicts and lists, with the empty nodes, if the format records that.
        metadata: The text that safetensors keeps beside the arrays.
        files: The files that the leaves are read from.
        side_files: What it holds besides arrays, such as a config, by name.
        parts: The checkpoints that a folder holds.
        read_record: Gives what was stored of `Result.record`, as JSON text or parsed, or None.
    """

    path: Location
    format: Format
    leaves: Mapping[Path, Leaf]
    nesting: PyTree = None
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    files: Sequence[File] = ()
    side_files: Mapping[str, Span] = dataclasses.field(default_factory=dict)
    parts: Sequence[Part] = ()
    read_record: Callable[[], Any] = dataclasses.field(default=lambda: None)

    def tree(self) -> PyTree:
        """The leaves in dicts and lists. For a folder, ask each part."""
        return nested(self.leaves) if self.nesting is None else self.nesting

    def walk(self) -> Iterator[Part]:
        """Itself, and its parts at any depth, whose names are then joined with `/`."""
        yield Part("", (), self)
        for part in self.parts:
            for inner in part.stored.walk():
                name = f"{part.name}/{inner.name}".rstrip("/")
                yield Part(name, (*part.prefix, *inner.prefix), inner.stored)

    def all_side_files(self) -> dict[str, Span]:
        return {
            part.full_name(name): span
            for part in self.walk()
            for name, span in part.stored.side_files.items()
        }

    def record(self) -> dict[str, Any] | None:
        """What it was made from, if it is an output of ours."""
        for part in self.walk():
            found = part.stored.read_record()
            with contextlib.suppress(ValueError, RecursionError):
                found = json.loads(found) if isinstance(found, str | bytes) else found
            if isinstance(found, dict) and "version" in found and not is_too_deep(found):
                return found
        return None

    def version(self) -> list[Any]:
        """Equal on two hosts, or at two times, only if they opened the same files."""
        files = *self.files, *(span.file for span in self.side_files.values())
        own = [(file.size, file.version) for file in files]
        return own + [part.stored.version() for part in self.parts]

    def check_unchanged(self) -> None:
        """Raises if a file has been replaced since it was opened."""
        overlap = any(file.is_remote for file in self.files)
        each_of(lambda file: file.check_unchanged(), self.files, overlap=overlap)
        for part in self.parts:
            part.stored.check_unchanged()


@dataclasses.dataclass(frozen=True)
class Result:
    """The one row of a mix, or a branch of it.

    Attributes:
        mix: Gives the values.
        paths: The path in the mix of each leaf.
        tree: How the leaves were nested, with lists and Flax's wrappers, if that is known.
        metadata: Text for safetensors to keep beside the arrays.
        record: What it was made from, for a format that has a place for that.
        dtype: What the user asked the weights to be cast to, if anything.
        new_files: Side files that replace the template's, by their paths in its tree.
    """

    mix: Mix
    paths: Mapping[Path, Path]
    tree: PyTree = None
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    record: Mapping[str, Any] | None = None
    dtype: DType | None = None
    new_files: Mapping[Path, bytes] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def types(self) -> dict[Path, ArrayType]:
        return {path: self.mix.types[inner] for path, inner in self.paths.items()}

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.types.values())

    @property
    def record_text(self) -> str:
        return json.dumps(self.record, separators=(",", ":")) if self.record else ""

    def branch(self, prefix: Path, paths: Iterable[Path]) -> "Result":
        """The leaves that have these paths below the prefix."""
        inner = {path: self.paths[(*prefix, *path)] for path in paths}
        files = {x[len(prefix) :]: y for x, y in self.new_files.items() if lies_in(x, prefix)}
        return dataclasses.replace(self, paths=inner, tree=None, new_files=files)

    def send(
        self,
        paths: Iterable[Path],
        sink: Callable[[Path, Slice, np.ndarray], None],
        blocks: Mapping[Path, Shape] | None = None,
        **options: Any,
    ) -> None:
        """Sends these leaves to the sink in pieces. `blocks` and the options are `Mix.run`'s."""
        outer = {self.paths[path]: path for path in paths}
        self.mix.run(
            {inner: [whole(self.mix.types[inner].shape)] for inner in outer},
            lambda inner, part, rows: sink(outer[inner], part, rows[0]),
            blocks={self.paths[path]: block for path, block in (blocks or {}).items()},
            **options,
        )

    def read(self, path: Path) -> np.ndarray:
        """One small leaf, whole."""
        array = np.empty(self.types[path].shape, self.types[path].dtype.carrier)

        def store(_: Path, part: Slice, values: np.ndarray) -> None:
            array[index_of(part)] = values

        self.send([path], store)
        return array.view(self.types[path].dtype.numpy)
