"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[pathlib.Path]:
    """Gives a path to write to, which takes the place of `path` if the block ends well."""
    path = pathlib.Path(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".ema-jax-", dir=path.parent) as folder:
        draft = pathlib.Path(folder, path.name)
        draft.touch()
        usual_mode = draft.stat().st_mode  # safetensors alone would let only the owner read.
        draft.unlink()
        yield draft
        for file in draft.iterdir() if draft.is_dir() else [draft]:
            file.chmod(usual_mode)
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        draft.replace(path)
