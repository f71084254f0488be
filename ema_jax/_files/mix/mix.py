"""The one weighted sum of stored models."""

import dataclasses
import functools
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from ema_jax._files.dtypes import BFLOAT16, DType, decoded
from ema_jax._files.mix.bfloat16 import MOST_INPUTS
from ema_jax._files.mix.jobs import Cutting, Job, cut, run_jobs
from ema_jax._files.mix.leaves import ArrayType, Bundle, Leaf, read_together
from ema_jax._files.mix.slices import (
    Shape,
    Slice,
    enclosing,
    index_of,
    intersection,
    shape_of,
    size_of,
    tiles,
    whole,
)
from ema_jax._files.mix.sums import Inputs, Refused, mean_of_bfloat16, weighted_sums
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.drafts import Share
from ema_jax._files.storage.locations import Location, is_remote
from ema_jax._paths import Path, name_of, some_names
from ema_jax._text import Progress

Sink: TypeAlias = Callable[[Path, Slice, list[np.ndarray]], None]  # An array for each row.

SMALL = 1 << 15  # Elements. Such leaves are summed in bundles, so neighbours share a request.
_BUNDLE_ELEMENTS = 1 << 18
_BUNDLE_LEAVES = 512


@dataclasses.dataclass(frozen=True)
class Source:
    """One input of a mix.

    Attributes:
        path: Where it is stored, for messages.
        leaves: Its arrays, by their paths in the result.
        masked: The paths that a mask left out of it.
        is_trained_part: Whether it holds only what an optimizer saw.
        check_unchanged: Raises if what was read may be of more than one version.
    """

    path: Location
    leaves: Mapping[Path, Leaf]
    masked: Collection[Path] = ()
    is_trained_part: bool = False
    check_unchanged: Callable[[], None] = dataclasses.field(default=lambda: None)


class NotFinite(ValueError):
    """An average that would hold NaN or infinity. `culprit` is None if it overflows.

    Attributes:
        fault: The message, less the advice to leave the culprit out.
    """

    def __init__(self, path: Path, dtype: DType, culprit: Source | None) -> None:
        if culprit is None:
            self.fault = f"The average of {name_of(path)!r} overflows {dtype}. Use a wider dtype."
        else:
            self.fault = (
                f"{name_of(path)!r} has NaN or infinite values in {culprit.path} that another "
                "input lacks, as after a diverged run."
            )
        super().__init__(f"{self.fault} Leave that checkpoint out." if culprit else self.fault)


class Diverged(ValueError):
    """A leaf is mostly NaN or infinite in every input."""


class _Terms(NamedTuple):
    sources: list[Source]  # Those that are read.
    columns: np.ndarray  # For each of them, its coefficient in each row.


@dataclasses.dataclass(frozen=True)
class Mix:
    """`sum(row[i] * sources[i])` for each row of coefficients, from one reading of the sources.

    The result has the last source's leaves. A source whose coefficients are all 0 stays unread.

    Attributes:
        sources: Models whose leaves agree in shape.
        rows: The coefficients. Each row sums to 1.
        dtypes: The result's dtype, for each leaf where it is not the last source's.
        copied: The floating leaves that come from the last source, as all others do.
        spare_rows: The coefficients for a leaf that some source lacks, if there is one.
        earliest: Opens an earlier model, which must share any NaN or infinity that the sources
            share. Otherwise they are all from after a run diverged.
        variances: The leaves that negative coefficients must not push below zero.
        progress: Counts the bytes of the result.
        diverged: Filled in by `run`, for each piece in which all the sources share NaN or +inf: its
            leaf, and how many. -inf does not count, since attention masks hold it.
    """

    sources: Sequence[Source]
    rows: Sequence[Sequence[float]] | np.ndarray = ((1,),)
    dtypes: Mapping[Path, DType] = dataclasses.field(default_factory=dict)
    copied: Collection[Path] = ()
    spare_rows: np.ndarray | None = None
    earliest: Callable[[], Source] | None = None
    variances: Collection[Path] = ()
    progress: Progress = dataclasses.field(default_factory=Progress, init=False)
    diverged: list[tuple[Path, int]] = dataclasses.field(default_factory=list, init=False)

    @property
    def last(self) -> Source:
        return self.sources[-1]

    @functools.cached_property
    def types(self) -> dict[Path, ArrayType]:
        return {
            path: ArrayType(leaf.shape, self.dtypes.get(path, leaf.dtype))
            for path, leaf in self.last.leaves.items()
        }

    def run(
        self,
        regions: Mapping[Path, Sequence[Slice]],
        sink: Sink,
        *,
        blocks: Mapping[Path, Shape] | None = None,
        share: Share | None = None,
        sink_is_remote: bool = False,
    ) -> None:
        """Calls `sink` with pieces that cover the regions, in any order and from several threads.

        Args:
            regions: The slices that are wanted of each leaf.
            sink: Takes a leaf's path, the slice of one piece, and each row's result for it.
            blocks: For a sink that stores chunks, their shape. No piece then splits one.
            share: Which of the jobs this process does, if not all.
            sink_is_remote: Whether the sink waits for a bucket.
        """
        jobs = self._jobs(regions, sink, blocks or {})
        if share is not None:
            jobs = (job for job in jobs if share.takes(job.output_bytes))
        is_remote = self._is_remote or sink_is_remote
        run_jobs(jobs, self.bytes_in(regions), self.progress, is_remote=is_remote)

    def bytes_in(self, regions: Mapping[Path, Sequence[Slice]]) -> int:
        return sum(
            size_of(part) * self.types[path].dtype.itemsize
            for path, parts in regions.items()
            for part in parts
        )

    def is_summed(self, path: Path) -> bool:
        return path not in self.copied and self.types[path].dtype.is_floating

    def check_not_diverged(self) -> None:
        """Call it after the last `run`. A few such values may be placeholders, but not most."""
        counts: Counter[Path] = Counter()
        for path, count in self.diverged:
            counts[path] += count
        paths = [path for path, count in counts.items() if 2 * count > self.types[path].size]
        if paths:
            raise Diverged(
                f"{some_names(paths)} is NaN or infinite in every input, as after a diverged run. "
                "Choose earlier checkpoints, as with --until. If it is a placeholder, copy it with "
                f"--exclude {shlex.quote(name_of(paths[0]))} or `mask=`."
            )

    def check_unchanged(self) -> None:
        """Call it after the last `run`, and before the result is used."""
        each_of(lambda source: source.check_unchanged(), self.sources, overlap=self._is_remote)

    @functools.cached_property
    def _is_remote(self) -> bool:
        return any(is_remote(source.path) for source in self.sources)

    @functools.cached_property
    def _all_terms(self) -> dict[str, _Terms]:
        def terms(rows: object) -> _Terms:
            columns = np.array(rows, float).T
            used = np.flatnonzero(columns.any(1))
            return _Terms([self.sources[index] for index in used.tolist()], columns[used])

        return {
            "copied": _Terms([self.last], np.ones((1, len(self.rows)))),
            "common": terms(self.rows),
            "spare": terms(self.rows if self.spare_rows is None else self.spare_rows),
        }

    def _terms(self, path: Path) -> _Terms:
        if not self.is_summed(path):
            return self._all_terms["copied"]
        is_common = all(path in source.leaves for source in self.sources)
        return self._all_terms["common" if is_common else "spare"]

    def _jobs(
        self, regions: Mapping[Path, Sequence[Slice]], sink: Sink, blocks: Mapping[Path, Shape]
    ) -> Iterator[Job]:
        small = []
        for path, parts in regions.items():
            array_type = self.types[path]
            if not array_type.size:
                continue
            if array_type.size <= SMALL and sum(map(size_of, parts)) == array_type.size:
                small.append(path)
            else:
                yield from self._cell_jobs(path, parts, sink, blocks.get(path))
        for bundle in self._bundles(small):
            yield self._bundle_job(bundle, sink)

    def _cell_jobs(
        self, path: Path, parts: Sequence[Slice], sink: Sink, block: Shape | None
    ) -> Iterator[Job]:
        """One job for each cell that is wanted, however many of the wanted slices it serves."""
        inputs = [source.leaves[path] for source in self._terms(path).sources]
        must_hold = self._is_mean_of_bfloat16(path)
        cutting = cut(self.types[path], inputs, len(self.rows), block, self._is_remote, must_hold)
        for cell in tiles(enclosing(parts), cutting.cell):
            wanted = [
                each for each in (intersection(cell, part) for part in parts) if size_of(each)
            ]
            if wanted:
                cell = enclosing(wanted)
                run = functools.partial(self._sum_cell, path, inputs, cell, cutting, sink)
                yield Job(run, cutting.memory, cutting.chunk_bytes, self.bytes_in({path: [cell]}))

    def _sum_cell(
        self, path: Path, inputs: list[Leaf], cell: Slice, cutting: Cutting, sink: Sink
    ) -> None:
        read_cell = functools.partial(_read, inputs, cell, cutting.inputs_at_once)
        if cutting.holds_inputs:
            held = list(read_cell())
            for piece in tiles(cell, cutting.piece):
                values = [each[index_of(piece, cell)] for each in held]
                sink(path, piece, self._sum_slice(path, piece, values.__iter__))
        else:
            results = self._sum_slice(path, cell, read_cell)
            for piece in tiles(cell, cutting.piece):
                sink(path, piece, [result[index_of(piece, cell)] for result in results])

    def _sum_slice(self, path: Path, part: Slice, inputs: Inputs) -> list[np.ndarray]:
        try:
            flat, is_finite = self._sum(path, lambda: map(np.ravel, inputs()))
        except Refused as error:
            (blamed,) = error.args
            culprit = None if blamed is None else self._terms(path).sources[blamed]
            raise NotFinite(path, self.types[path].dtype, culprit) from None
        results = [result.reshape(shape_of(part)) for result in flat]
        if not is_finite:
            self._note_non_finite(path, part, results[0])
        return results

    def _sum(self, path: Path, inputs: Inputs) -> tuple[list[np.ndarray], bool]:
        """Each row's result, and whether those are known to be finite."""
        sources, columns = self._terms(path)
        dtype = self.types[path].dtype
        if len(sources) == 1 and sources[0].leaves[path].dtype == dtype:
            values = next(inputs())
            is_finite = not self.is_summed(path) or bool(np.isfinite(decoded(values)).all())
            return [values] * len(self.rows), is_finite
        if self._is_mean_of_bfloat16(path):
            return mean_of_bfloat16(list(inputs()))
        return weighted_sums(inputs, columns, dtype, are_variances=path in self.variances)

    def _is_mean_of_bfloat16(self, path: Path) -> bool:
        sources, columns = self._terms(path)
        if not 1 < len(sources) <= MOST_INPUTS or self.types[path].dtype != BFLOAT16:
            return False
        is_plain = columns.shape[1] == 1 and (columns == 1 / len(sources)).all()
        return bool(is_plain) and all(each.leaves[path].dtype == BFLOAT16 for each in sources)

    def _bundles(self, paths: Iterable[Path]) -> Iterator[list[Path]]:
        """Groups of small leaves that can be summed as if they were one."""
        alike: dict[object, list[Path]] = {}
        for path in paths:
            terms = self._terms(path)
            stored = tuple(source.leaves[path].dtype for source in terms.sources)
            kind = id(terms), stored, self.types[path].dtype, path in self.variances
            alike.setdefault(kind, []).append(path)
        for group in alike.values():
            bundle: list[Path] = []
            elements = 0
            for path in group:
                if elements >= _BUNDLE_ELEMENTS or len(bundle) == _BUNDLE_LEAVES:
                    yield bundle
                    bundle = []
                    elements = 0
                bundle.append(path)
                elements += self.types[path].size
            yield bundle

    def _bundle_job(self, paths: list[Path], sink: Sink) -> Job:
        sources = self._terms(paths[0]).sources
        inputs = [Bundle([source.leaves[path] for path in paths]) for source in sources]
        flat = ArrayType(inputs[0].shape, self.types[paths[0]].dtype)
        cutting = cut(flat, inputs, len(self.rows), flat.shape, self._is_remote)
        run = functools.partial(self._sum_bundle, paths, inputs, cutting, sink)
        return Job(run, cutting.memory, 0, flat.nbytes)

    def _sum_bundle(
        self, paths: list[Path], inputs: list[Bundle], cutting: Cutting, sink: Sink
    ) -> None:
        read = functools.partial(_read, inputs, whole(inputs[0].shape), cutting.inputs_at_once)
        try:
            flat, is_finite = self._sum(paths[0], read)
        except Refused:  # One at a time, so that the error names the leaf.
            for path in paths:
                for job in self._cell_jobs(path, [whole(self.types[path].shape)], sink, None):
                    job.run()
            return
        start = 0
        for path in paths:
            array_type = self.types[path]
            results = [
                row[start : start + array_type.size].reshape(array_type.shape) for row in flat
            ]
            if not is_finite:
                self._note_non_finite(path, whole(array_type.shape), results[0])
            sink(path, whole(array_type.shape), results)
            start += array_type.size

    def _note_non_finite(self, path: Path, part: Slice, result: np.ndarray) -> None:
        """What is non-finite by now is shared by the inputs, so it is the same in every row."""
        values = decoded(result)
        non_finite = ~np.isfinite(values)
        if not self.is_summed(path) or not non_finite.any():
            return
        if count := int(np.count_nonzero(non_finite & (values != -np.inf))):
            self.diverged.append((path, count))
        earliest = self.earliest and self.earliest().leaves.get(path)
        if earliest and np.isfinite(earliest.read(part)[non_finite]).any():
            raise NotFinite(path, self.types[path].dtype, self._terms(path).sources[-1])


def _read(leaves: Sequence[Leaf], part: Slice, at_once: int) -> Iterator[np.ndarray]:
    """The same slice of each leaf. None is kept here once it has been handed on."""
    for start in range(0, len(leaves), at_once):
        arrays = read_together([(leaf, part) for leaf in leaves[start : start + at_once]])
        while arrays:
            yield arrays.pop(0)
