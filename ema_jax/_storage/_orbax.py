"""Orbax checkpoints, read and written in parts. Orbax is slow to import, so it loads on use."""

import contextlib
import dataclasses
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath

from ema_jax._base import Path, PyTree, is_hole, map_leaves
from ema_jax._storage._boxes import Box, Shape, index_of, whole
from ema_jax._storage._location import Location, absolute, names_in
from ema_jax._storage._mix import Mix
from ema_jax._storage._source import Leaf, nested

COMMIT_FILE = "commit_success.txt"
TREE_FILE, STEP_FILE = "_METADATA", "_CHECKPOINT_METADATA"
_CHUNK = 1 << 20  # Elements. Each chunk that is written is a file.


class _Array(Leaf):
    """One stored array. It is opened on first use, so the others cost nothing."""

    def __init__(self, folder: Location, spec: dict[str, Any], context: Any) -> None:
        self.folder, self.spec, self.context, self._opened = folder, spec, context, None

    @property
    def store(self) -> Any:
        if self._opened is None:
            with _reading(self.folder):
                self._opened = _tensorstore().open(self.spec, context=self.context).result()
        return self._opened

    @property
    def shape(self) -> Shape:
        return self.store.shape

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype.numpy_dtype

    @property
    def chunk(self) -> Shape:
        return self.store.chunk_layout.read_chunk.shape

    def read(self, box: Box | None = None) -> np.ndarray:
        part = self.store if box is None else self.store[index_of(box)]
        with _reading(self.folder):
            return part.read().result()

    def cached(self) -> Leaf:
        context = _tensorstore().Context({"cache_pool": {"total_bytes_limit": 2**62}}, self.context)
        return _Array(self.folder, self.spec, context)


def _tensorstore() -> Any:
    return importlib.import_module("tensorstore")


def orbax_tree(folder: Location) -> PyTree:
    """A saved tree of dicts and lists, with a `Leaf` in each array's place."""
    import orbax.checkpoint as ocp

    handlers: Any = ocp.type_handlers

    usual = handlers.get_type_handler

    class Lister(handlers.NumpyHandler):
        async def metadata(self, infos: Any) -> list[_Array]:
            specs = (handlers.get_json_tspec_read(i, i.is_ocdbt_checkpoint) for i in infos)
            return [_Array(folder, s, i.ts_context) for s, i in zip(specs, infos, strict=True)]

    class Registry(handlers.TypeHandlerRegistry):
        def get(self, ty: Any) -> Any:
            return Lister() if isinstance(ty, str) and ty != "string" else usual(ty)

        def has(self, ty: Any) -> bool:
            return False

    with _reading(folder):
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=Registry())  # pyright: ignore
        tree = handler.metadata(epath.Path(absolute(folder))).tree  # pyright: ignore
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, _Array) else None, tree)


def orbax_items(path: Location) -> list[Location]:
    """The folders of a checkpoint's trees: itself, or its items. None, if it is no checkpoint."""
    names = names_in(path)
    if TREE_FILE in names:
        return [path]
    items = [path / name for name in names if (path / name / TREE_FILE).exists()]
    if STEP_FILE in names:
        return items
    # A checkpoint of its own has a _CHECKPOINT_METADATA, and an item has none.
    return [] if any((item / STEP_FILE).exists() for item in items) else items


def is_orbax(path: Location) -> bool:
    return (path / STEP_FILE).exists() or bool(orbax_items(path))


def stream_orbax(folder: Location, mix: Mix) -> None:
    """Writes a mix piece by piece, nested as its last source is."""
    import orbax.checkpoint as ocp

    handlers: Any = ocp.type_handlers

    @dataclasses.dataclass
    class Unwritten:
        path: Path

    def created(path: Path, info: Any) -> Any:
        shape, dtype = mix.layouts[path].shape, mix.layouts[path].dtype
        spec = handlers.get_json_tspec_write(info, False, shape, shape, dtype)
        spec["metadata"]["chunks"] = mix.piece(path, _CHUNK)
        return _tensorstore().open(spec, create=True, dtype=dtype, context=info.ts_context)

    class Writer(handlers.NumpyHandler):
        def memory_size(self, values: Any) -> list[tuple[int, int]]:
            return [(0, 0)] * len(values)

        async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
            opening = {x.path: created(x.path, info) for x, info in zip(values, infos, strict=True)}
            stores = {path: await each for path, each in opening.items()}

            def write(path: Path, _: Box, box: Box, results: list[np.ndarray]) -> None:
                stores[path][index_of(box)].write(results[0]).result()

            mix.run([(path, whole(mix.layouts[path].shape)) for path in stores], write, _CHUNK)
            return []

    def placeholder(path: Path, leaf: Any) -> Any:
        return leaf if is_hole(leaf) else Unwritten(path if path in mix.layouts else path[:-1])

    tree = nested(mix.last.leaves) if mix.last.tree is None else mix.last.tree
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.PyTreeCheckpointHandler(
        use_ocdbt=False,  # It would rewrite its manifest for each piece.
        type_handler_registry=handlers.create_type_handler_registry(
            (Unwritten, Writer()), (jax.Array, handlers.ArrayHandler())
        ),
        multiprocessing_options=alone,
    )
    with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
        checkpointer.save(epath.Path(folder), map_leaves(placeholder, tree))


@contextlib.contextmanager
def _reading(folder: Location) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if "permission denied" in str(error).lower():
            raise PermissionError(
                f"Permission denied: a file in {folder} may not be read."
            ) from error
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise ValueError(
            f"Orbax cannot read {folder} ({reason}). Restore it from a whole copy."
        ) from error
