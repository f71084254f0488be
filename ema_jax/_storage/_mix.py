"""The one weighted sum of stored models, cut into pieces that bound its memory."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from ema_jax._base import Path, is_averaged, name_of
from ema_jax._storage._boxes import Box, Shape, fitted, index_of, shape_of, tiles
from ema_jax._storage._jobs import Job, run_jobs
from ema_jax._storage._location import is_remote
from ema_jax._storage._source import Source
from ema_jax._storage._sum import BLOCK, NotFinite, mixed

Region: TypeAlias = tuple[Path, Box]
Sink: TypeAlias = Callable[[Path, Box, Box, list[np.ndarray]], None]

_REMOTE_PIECE = 1 << 22  # Each request to a bucket has a long wait.


class Mix:
    """`sum(row[i] * sources[i])` for each row of coefficients, from one reading of the sources.

    Leaves that are not averaged come from the last source. Any other source whose coefficients
    are all 0 stays unread.

    Args:
        sources: Models whose leaves agree in shape.
        rows: The coefficients. Each row sums to 1.
        dtype: Maps a stored dtype to the result's.
        spare_rows: The coefficients for a leaf that some source lacks, if there is one.
        witness: Opens another model, which must share any NaN or infinity that the sources share.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        rows: Any = ((1,),),
        dtype: Callable[[Any], Any] = np.dtype,
        spare_rows: Any = None,
        witness: Callable[[], Source] | None = None,
    ) -> None:
        self.sources, self.last, self.count = sources, sources[-1], len(rows)
        self._rows, self._spare_rows = np.array(rows, float), np.array(spare_rows, float)
        self._witness = witness
        self._size = _REMOTE_PIECE if any(is_remote(each.path) for each in sources) else BLOCK
        self.layouts = {
            path: jax.ShapeDtypeStruct(leaf.shape, dtype(leaf.dtype))
            for path, leaf in self.last.leaves.items()
        }

    def run(self, regions: Sequence[Region], sink: Sink, size: int = 0) -> None:
        """Calls `sink(path, region, box, results)` for pieces that cover the regions.

        It is called from several threads. A piece has about `size` elements, or what is fastest.
        """
        size = max(size, self._size)
        jobs = (job for region in regions for job in self._jobs(*region, sink, size))
        run_jobs(jobs, [math.prod(shape_of(box)) for _, box in regions])

    def piece(self, path: Path, size: int) -> Shape:
        """The shape of the pieces that `run` cuts this leaf into."""
        return fitted(self._cell(path, size), size)

    def _terms(self, path: Path) -> tuple[list[Source], np.ndarray]:
        """The sources that are read for this leaf, and their coefficients in each row."""
        if not is_averaged(self.layouts[path].dtype):
            return [self.last], np.ones((1, self.count))
        is_common = all(path in source.leaves for source in self.sources)
        columns = (self._rows if is_common else self._spare_rows).T
        used = np.flatnonzero(columns.any(1))
        return [self.sources[index] for index in used.tolist()], columns[used]

    def _cell(self, path: Path, size: int) -> Shape:
        """The part of a leaf that is one job. A larger one than `size` is within one chunk."""
        chunks = [x for each in self._terms(path)[0] if (x := each.leaves[path].chunk) is not None]
        shape = self.layouts[path].shape
        # An axis that a chunk spans whole puts no limit on where to cut.
        sides = [[x[axis] for x in chunks if x[axis] < n] for axis, n in enumerate(shape)]
        unit = tuple(math.gcd(*cuts) or max(n, 1) for cuts, n in zip(sides, shape, strict=True))
        return fitted(shape, size, unit if chunks else None)

    def _jobs(self, path: Path, region: Box, sink: Sink, size: int) -> Iterator[Job]:
        (sources, columns), dtype = self._terms(path), self.layouts[path].dtype
        leaves, cell = [source.leaves[path] for source in sources], self._cell(path, size)
        piece = fitted(cell, size)
        # A chunk is decoded whole. Either every input's is kept while pieces are cut from them,
        # or the sums are as large as a chunk. Each input and each sum counts in bytes.
        chunks = [math.prod(x.chunk) * x.dtype.itemsize for x in leaves if x.chunk is not None]
        per_element = 8 * self.count + 2 * dtype.itemsize
        keeping, at_once = sum(chunks) + per_element * size, per_element * math.prod(cell)
        keeps = piece != cell and keeping < at_once + max(chunks, default=0)

        def job(box: Box) -> None:
            inputs = [leaf.cached() for leaf in leaves] if keeps else leaves
            for part in tiles(box, piece) if keeps else [box]:
                try:
                    results = mixed(path, inputs, columns, part, dtype)
                except NotFinite as error:
                    raise _refusal(path, dtype, sources, *error.args) from None
                self._ask_witness(path, part, results, sources[-1])
                for each in tiles(part, piece):
                    sink(path, region, each, [x[index_of(each, part)] for x in results])

        memory = (keeping if keeps else at_once) + max(chunks, default=0)  # As it is decoded.
        for box in tiles(region, cell, aligned=True):
            yield Job(functools.partial(job, box), memory, sum(chunks), math.prod(shape_of(box)))

    def _ask_witness(self, path: Path, box: Box, results: list[np.ndarray], used: Source) -> None:
        if self._witness is None or not is_averaged(results[0].dtype):
            return
        odd = ~np.isfinite(results[0])  # What is odd by now is shared, so it is so in every row.
        leaf = self._witness().leaves.get(path) if odd.any() else None
        if leaf is not None and np.isfinite(leaf.read(box)[odd]).any():
            raise _refusal(path, results[0].dtype, [used], 0)


def _refusal(path: Path, dtype: np.dtype, sources: list[Source], blamed: int | None) -> ValueError:
    if blamed is None:
        return ValueError(f"The average of {name_of(path)!r} overflows {dtype}. Use a wider dtype.")
    return ValueError(
        f"{name_of(path)!r} has NaN or infinite values in {sources[blamed].path} that another "
        "input lacks, as after a diverged run. Leave that one out."
    )
