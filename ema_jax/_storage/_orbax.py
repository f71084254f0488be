"""Orbax checkpoints as trees of unread leaves. Orbax is slow to import, so it loads on use."""

import contextlib
import functools
import importlib
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ema_jax._base import PyTree
from ema_jax._storage._atomic import PathLike
from ema_jax._storage._source import Box


class _Array:
    """One stored array. It is opened on first use, so the others cost nothing."""

    def __init__(self, folder: pathlib.Path, spec: dict[str, Any], context: Any) -> None:
        self.folder, self.spec, self.context = folder, spec, context

    @functools.cached_property
    def store(self) -> Any:
        with _reading(self.folder):
            return (
                importlib.import_module("tensorstore")
                .open(self.spec, context=self.context)
                .result()
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.store.shape

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype.numpy_dtype

    def read(self, box: Box = ()) -> np.ndarray:
        part = self.store[box]
        with _reading(self.folder):
            return part.read().result()


def orbax_tree(folder: pathlib.Path) -> PyTree:
    """A saved tree of dicts and lists, with a `Leaf` in each array's place."""
    import orbax.checkpoint as ocp

    handlers: Any = ocp.type_handlers

    class Lister(handlers.NumpyHandler):
        async def metadata(self, infos: Any) -> list[_Array]:
            specs = (handlers.get_json_tspec_read(i, i.is_ocdbt_checkpoint) for i in infos)
            return [_Array(folder, s, i.ts_context) for s, i in zip(specs, infos, strict=True)]

    class Registry(handlers.TypeHandlerRegistry):
        def get(self, ty: Any) -> Any:
            return handlers.StringHandler() if ty == "string" else Lister()

        def has(self, ty: Any) -> bool:
            return False

    with _reading(folder):
        handler = ocp.PyTreeCheckpointHandler(type_handler_registry=Registry())  # pyright: ignore
        tree = handler.metadata(folder).tree  # pyright: ignore
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, _Array) else None, tree)


def orbax_items(path: PathLike) -> dict[pathlib.Path, PyTree]:
    """The trees of a checkpoint, or of a manager's latest step, by their folders."""
    path = pathlib.Path(path).resolve()
    if not path.is_dir():
        raise FileNotFoundError(f"There is no folder {path}, as an Orbax checkpoint would be.")
    steps = {
        int(match[1]): child
        for child in path.iterdir()
        if (match := re.fullmatch(r"(?:\w+_)?(\d+)", child.name)) and child.is_dir()
    }
    step = steps[max(steps)] if steps else path
    files = [*path.glob("_METADATA")] or [*step.glob("_METADATA"), *step.glob("*/_METADATA")]
    if not files:
        raise ValueError(f"{path} holds no Orbax checkpoint. Give the folder that Orbax wrote.")
    return {file.parent: orbax_tree(file.parent) for file in files}


@contextlib.contextmanager
def _reading(folder: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = (str(error).splitlines() or [type(error).__name__])[0][:200]
        raise ValueError(
            f"Orbax cannot read {folder} ({reason}). Restore it from a whole copy."
        ) from error
