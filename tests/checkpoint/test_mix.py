"""How the mix cuts its work, seen by leaves that count what is asked of them."""

import itertools
import math
import pathlib
import threading
import time

import numpy as np
import pytest

from ema_jax._storage import Mix, Source, _jobs, _mix
from ema_jax._storage._boxes import shape_of, whole
from ema_jax._storage._source import Leaf


class Counting(Leaf):
    shape, dtype, chunk = (8, 64), np.dtype("f4"), None

    def __init__(self, chunk, decoded, kept=None):
        self.chunk, self.decoded, self.kept, self.reads, self.copies = chunk, decoded, kept, [], 0

    def read(self, box=None):
        self.reads.append(math.prod(shape_of(box)))
        axes = ({i // n for i in axis} for axis, n in zip(box, self.chunk or (1, 1), strict=True))
        touched = set(itertools.product(*axes))
        self.decoded.extend(touched - (self.kept or set()))
        if self.kept is not None:
            self.kept |= touched
        return np.ones(shape_of(box), self.dtype)

    def cached(self):
        self.copies += 1
        return Counting(self.chunk, self.decoded, set())


def run(leaves, rows=1, path=pathlib.Path()):
    sources, sizes = [Source(path, {(): leaf}) for leaf in leaves], []
    mix = Mix(sources, np.full((rows, len(leaves)), 1 / len(leaves)))
    mix.run([((), whole(Counting.shape))], lambda *piece: sizes.append(piece[3][-1].size))
    return sizes


@pytest.mark.parametrize("chunk", [(8, 64), (4, 64), (8, 32)])
@pytest.mark.parametrize(("inputs", "rows", "keeps"), [(4, 1, True), (6, 1, False), (6, 2, True)])
def test_each_chunk_is_decoded_once_in_the_least_memory(monkeypatch, chunk, inputs, rows, keeps):
    """Kept chunks take 4 bytes an input. Whole sums take 8 a row, and 12 for the part in hand."""
    monkeypatch.setattr(_mix, "BLOCK", 16)
    leaves = [Counting(chunk, []) for _ in range(inputs)]
    assert run(leaves, rows) == [16] * 32
    assert len(leaves[0].decoded) == 512 // math.prod(chunk)
    assert bool(leaves[0].copies) == keeps


def test_a_region_is_cut_along_the_chunks_and_each_job_states_its_memory(monkeypatch):
    monkeypatch.setattr(_mix, "BLOCK", 16)
    jobs, leaf = [], Counting((4, 64), [])
    monkeypatch.setattr(_mix, "run_jobs", lambda found, _: jobs.extend(found))
    Mix([Source(pathlib.Path(), {(): leaf})]).run([((), (range(1, 7), range(64)))], None)
    # One chunk that is kept and one being decoded, and 16 bytes for each element of a piece.
    assert [job[1:] for job in jobs] == [(2 * 1024 + 16 * 16, 1024, 3 * 64)] * 2


def test_a_bucket_is_read_in_larger_pieces(monkeypatch):
    monkeypatch.setattr(_mix, "BLOCK", 16)
    local, remote = Counting(None, []), Counting(None, [])
    run([local])
    run([remote], path="gs://")  # Only ever looked at as text.
    assert (local.reads, local.copies, remote.reads) == ([16] * 32, 0, [512])


@pytest.mark.parametrize(("memory", "chunks", "most"), [(1.5, 0, 1), (0.5, 0, 2), (1.0, 1, 2)])
def test_jobs_keep_to_the_budget(monkeypatch, memory, chunks, most):
    monkeypatch.setattr(_jobs, "_THREADS", 4)
    running, seen, together = set(), [], threading.Barrier(most, timeout=30)

    def work():
        running.add(threading.get_ident())
        together.wait()
        time.sleep(0.01)
        seen.append(len(running))
        running.remove(threading.get_ident())

    job = _jobs.Job(work, memory * _jobs._BUDGET, chunks * _jobs._BUDGET, 1)
    _jobs.run_jobs([job] * 6, [1 << 30])
    assert (len(seen), max(seen)) == (6, most)
