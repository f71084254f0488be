"""How the mix cuts its work, seen by leaves that count what is asked of them."""

import itertools
import math
import pathlib
import threading
import time

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ema_jax._files.dtypes import dtype_of
from ema_jax._files.mix import jobs, mix
from ema_jax._files.mix.leaves import ArrayType, Leaf
from ema_jax._files.mix.mix import Mix, Source
from ema_jax._files.mix.slices import index_of, whole
from ema_jax._files.storage.bucket import IN_FLIGHT
from ema_jax._files.storage.drafts import Share
from ema_jax._text import Progress
from ema_jax.checkpoint._trees import read_tree
from tests.reference import cpu_mesh

VALUES = np.arange(512, dtype="f4").reshape(8, 64)
EVERYTHING = {(): [whole(VALUES.shape)]}


@pytest.fixture(autouse=True)
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(jobs, "PIECE", 16)
    monkeypatch.setattr(mix, "SMALL", 0)


class Counting(Leaf):
    def __init__(self, chunk=None):
        super().__init__(VALUES.shape, dtype_of(VALUES.dtype))
        self.chunk, self.decoded = chunk, []

    @classmethod
    def read_many(cls, requests):
        for leaf, part in requests:
            sides = zip(part, leaf.chunk or (1, 1), strict=True)
            leaf.decoded += itertools.product(*({i // n for i in axis} for axis, n in sides))
        return [VALUES[index_of(part)].copy() for _, part in requests]


def mean_of(leaves, rows=1):
    sources = [Source(pathlib.Path(), {(): leaf}) for leaf in leaves]
    return Mix(sources, np.full((rows, len(leaves)), 1 / len(leaves)))


def pieces(mean, regions=EVERYTHING, **options):
    seen = []

    def sink(_, part, results):
        np.testing.assert_allclose(results[-1], VALUES[index_of(part)], rtol=1e-6)
        seen.append(part)

    mean.run(regions, sink, **options)
    return seen


@pytest.mark.parametrize("chunk", [(8, 64), (4, 64), (8, 32)])
@pytest.mark.parametrize(("inputs", "rows", "holds"), [(3, 1, True), (6, 1, False), (6, 2, True)])
def test_each_chunk_is_decoded_once_in_the_least_memory(chunk, inputs, rows, holds):
    """Held inputs take 4 bytes each. One pass takes 12 a row, and 4 for the input in hand."""
    leaves = [Counting(chunk) for _ in range(inputs)]
    assert len(pieces(mean_of(leaves, rows))) == 32
    assert len(leaves[0].decoded) == 512 // math.prod(chunk)
    plan = jobs.cut(ArrayType(VALUES.shape, dtype_of(VALUES.dtype)), leaves, rows, None, False)
    assert plan.holds_inputs == holds


def test_a_region_is_cut_along_the_chunks_and_each_job_states_its_memory(monkeypatch):
    seen = []
    monkeypatch.setattr(mix, "run_jobs", lambda found, *_, **__: seen.extend(found))
    mean_of([Counting((4, 64))]).run({(): [(range(1, 7), range(64))]}, None)
    # One chunk that is held and one being decoded, and 12 bytes for each element of a piece.
    assert [job[1:] for job in seen] == [(2 * 1024 + 12 * 16, 1024, 3 * 64 * 4)] * 2


@pytest.mark.parametrize("spec", [P(None, "data"), P("data"), P()])
def test_a_like_that_is_sharded_across_the_chunks_decodes_each_once(spec):
    leaf = Counting((2, 64))
    like = jax.device_put(VALUES * 0, NamedSharding(cpu_mesh((4,)), spec))
    result = read_tree(Source(pathlib.Path(), {(): leaf}), like)
    np.testing.assert_array_equal(result, VALUES)
    assert sorted(leaf.decoded) == [(0, 0), (1, 0), (2, 0), (3, 0)]


def test_only_the_wanted_slices_are_read():
    leaf = Counting((2, 64))
    pieces(mean_of([leaf]), {(): [(range(0, 2), range(64)), (range(6, 8), range(64))]})
    assert leaf.decoded == [(0, 0), (3, 0)]


@pytest.mark.parametrize("chunk", [None, (4, 64), (2, 16)])
def test_no_piece_splits_a_block(chunk):
    parts = pieces(mean_of([Counting(chunk), Counting()]), blocks={(): (2, 32)})
    assert sorted((rows.start, columns.start) for rows, columns in parts) == list(
        itertools.product(range(0, 8, 2), (0, 32))
    )


def test_processes_share_the_chunks_evenly_and_miss_none():
    leaves = [Counting((1, 64)) for _ in range(2)]
    for index, leaf in enumerate(leaves):
        pieces(mean_of([leaf]), share=Share(index, 2))
    assert [len(leaf.decoded) for leaf in leaves] == [4, 4]
    assert len({*leaves[0].decoded, *leaves[1].decoded}) == 8


@pytest.mark.parametrize("inputs", [1, 2, 4, 8, 300])
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_the_budget_has_room_for_the_requests_to_a_bucket(monkeypatch, inputs, dtype):
    monkeypatch.setattr(jobs, "PIECE", 1 << 19)
    leaf = Counting()
    leaf.dtype = dtype_of(dtype)
    plan = jobs.cut(ArrayType((8192, 8192), leaf.dtype), [leaf] * inputs, 1, None, True)
    assert jobs.BUDGET // plan.memory * plan.inputs_at_once >= 40 <= IN_FLIGHT


@pytest.mark.parametrize(("memory", "chunks", "most"), [(1.5, 0, 1), (0.5, 0, 2), (1.0, 1, 2)])
def test_jobs_keep_to_the_budget(monkeypatch, memory, chunks, most):
    monkeypatch.setattr(jobs, "usable_cores", lambda: 3)
    running, seen, together = set(), [], threading.Barrier(most, timeout=30)

    def work():
        running.add(threading.get_ident())
        together.wait()
        time.sleep(0.01)
        seen.append(len(running))
        running.remove(threading.get_ident())

    job = jobs.Job(work, memory * jobs.BUDGET, chunks * jobs.BUDGET, 1)
    jobs.run_jobs([job] * 6, 1 << 30, Progress(), is_remote=False)
    assert (len(seen), max(seen)) == (6, most)
