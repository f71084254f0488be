"""A plan: all that one request will do, as a table. It holds no callback.

Every command and call builds one, and nothing after it asks which of them that was.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.dtypes import DType
from ema_jax._files.formats.base import Format, Result, Stored
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.models import Model
from ema_jax._files.outputs import Output
from ema_jax._files.records import contents_of, is_our_folder
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.listing import Folder
from ema_jax._files.storage.locations import PathLike, absolute
from ema_jax._paths import Path, PyTree, name_of, unwrapped_path
from ema_jax._version import __version__

STACKED = "stacked by rank"  # In place of a flag, for a factor that is made of all the inputs'.


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user asked for, apart from the inputs and their weights.

    Attributes:
        item: The branch to take.
        ema: Whether each stored average stands for its raw weights.
        dtype: What to cast the models to.
        include: Globs for floating leaves to average, whatever their role.
        exclude: Globs for leaves to take from the last input.
        output: Where to write. With None, the result is a tree in memory.
        format: How to write it.
        force: Whether an earlier output folder of ours may be replaced.
        may_replace_any_file: Whether an output file may replace one that is not ours.
        may_cast: Whether the inputs' floating types may differ, although there is no `dtype`.
    """

    item: str | None = None
    ema: bool = False
    dtype: DType | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    output: PathLike | None = None
    format: str | None = None
    force: bool = False
    may_replace_any_file: bool = True
    may_cast: bool = False


class Row(NamedTuple):
    """One leaf of the output.

    Attributes:
        key: The leaf of the plan's `terms` that is summed. None if it is a copy.
        leaf: What is copied, or else what gives the shape.
        dtype: Its type in the output. None leaves that to the sum.
        origin: The stored leaf of the last input that it stands for.
        flag: The flag that decided it, if any.
    """

    key: Path | None
    leaf: Leaf
    dtype: DType | None = None
    origin: Path | None = None
    flag: str | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What will be summed, copied and written.

    Attributes:
        request: What was asked for.
        table: Each leaf of the output, by its path there.
        terms: The sources and their coefficients, by the rows' keys.
        models: What is taken from each input that is a checkpoint.
        steps: Each one's step, if that is known.
        is_one_run: Whether they are steps of one run.
        output: Its form, unless it is a tree in memory.
        template: What gives the output its layout and its side files, if it holds more than arrays.
        tree: How to nest the leaves where no template says, if that is known.
        metadata: Text for safetensors to keep.
        new_files: Side files that replace the template's, by their paths in its tree.
        summary: What the output's record says in addition, or in place of the usual.
        notes: What the user may not expect, for the command to print.
    """

    request: Request
    table: Mapping[Path, Row]
    terms: Mix
    models: Sequence[Model] = ()
    steps: Sequence[StepNumber | None] = ()
    is_one_run: bool = False
    output: Output | None = None
    template: Stored | None = None
    tree: PyTree = None
    metadata: Mapping[str, str] = dataclasses.field(default_factory=dict)
    new_files: Mapping[Path, bytes] = dataclasses.field(default_factory=dict)
    summary: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()

    @property
    def inputs(self) -> list[Checkpoint]:
        return [model.checkpoint for model in self.models]

    @functools.cached_property
    def summed(self) -> set[Path]:
        """The keys of the models' leaves that are summed."""
        return {row.key for row in self.table.values() if row.key is not None}

    @functools.cached_property
    def shares(self) -> list[float]:
        """Each input's share of the result. One input may give several of the sources."""
        row = np.asarray(self.terms.rows, float)[0].tolist()
        if self.terms.sources is self.models:
            return row
        pairs = list(zip(self.terms.sources, row, strict=True))
        return [sum(x for source, x in pairs if source.path == each.path) for each in self.models]

    @property
    def writes_a_folder(self) -> bool:
        return self.output is not None and self.format.is_folder

    @property
    def format(self) -> Format:
        """What writes the output. A folder's template writes its parts, each in its own format."""
        assert self.output is not None
        if self.template is not None and self.template.format.is_folder:
            return self.template.format
        return self.output.format

    @functools.cached_property
    def mix(self) -> Mix:
        """The mix that gives every leaf of the output, by its path there."""
        terms = self.terms
        keys = {path: row.key for path, row in self.table.items() if row.key is not None}
        keeps_keys = all(path == key for path, key in keys.items())

        def moved(source: Source) -> Source:
            if keeps_keys:  # No copy, since a hundred inputs may have millions of leaves.
                return source
            leaves = {x: source.leaves[key] for x, key in keys.items() if key in source.leaves}
            return dataclasses.replace(source, leaves=leaves)

        # The last source gives the result's leaves, and so holds the copies too.
        leaves, dtypes = {}, {}
        for path, row in self.table.items():
            leaves[path] = row.leaf if row.key is None else terms.last.leaves[row.key]
            if dtype := row.dtype or (row.key is not None and terms.dtypes.get(row.key)):
                dtypes[path] = dtype
        earliest = terms.earliest
        has_negatives = (np.asarray(terms.rows) < 0).any()
        return dataclasses.replace(
            terms,
            sources=[
                *map(moved, terms.sources[:-1]),
                dataclasses.replace(terms.last, leaves=leaves),
            ],
            dtypes=dtypes,
            copied=leaves.keys() - keys.keys(),
            earliest=earliest and functools.cache(lambda: moved(earliest())),
            variances=variances_in(leaves) if has_negatives else (),
        )

    @functools.cached_property
    def result(self) -> Result:
        """What the output's format is given to write."""
        paths = {path: path for path in (self.template.leaves if self.template else self.table)}
        result = Result(
            self.mix, paths, self.tree, self.metadata, None, self.request.dtype, self.new_files
        )
        record = self._record()
        if self.writes_a_folder:  # So that --force can tell if someone has changed it.
            record |= contents_of(self.template, result)
        return dataclasses.replace(result, record=record)

    def may_replace(self, folder: Folder) -> bool:
        """Whether `--force` may put the output in this folder's place."""
        return is_our_folder(self.result.record, folder)

    def identity(self) -> str:
        """Equal for two plans only if they would write the same, wherever they write it."""
        versions = [checkpoint.stored.version() for checkpoint in self.inputs]
        rows = np.asarray(self.terms.rows).round(12).tolist()
        sources = [source.path.name for source in self.terms.sources]
        form = self.output and (self.output.holds, self.output.format.name)
        facts = [versions, sources, rows, self._record()["options"], self.result.types, form]
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    def _record(self) -> dict[str, Any]:
        """What the output was made from. It is a stored format, and has no path or time."""
        request = self.request
        names = [
            absolute(x.path).name if x.path.name in ("", "..") else x.path.name for x in self.models
        ]
        masked = (name_of(path) for path, row in self.table.items() if row.flag == "mask")
        options = {
            "item": request.item,
            "ema": request.ema,
            "dtype": request.dtype and request.dtype.name,
            "include": list(request.include),
            "exclude": [*request.exclude, *sorted(masked)],
        }
        return {
            "version": 1,
            "ema_jax": __version__,
            "inputs": [
                {"name": name, "step": step, "weight": share}
                for name, step, share in zip(names, self.steps, self.shares, strict=True)
            ],
            "options": {name: value for name, value in options.items() if value},
            **self.summary,
        }


def variances_in(paths: Collection[Path]) -> set[Path]:
    """A normalisation layer's running variances, and each `var` that lies beside a `mean`."""
    names = {name_of(unwrapped_path(path)): path for path in paths}
    found = set()
    for name, path in names.items():
        match = conventions.VARIANCE_BESIDE_MEAN.fullmatch(name)
        if name in conventions.RUNNING_VARIANCE or (match and f"{match[1] or ''}mean" in names):
            found.add(path)
    return found
