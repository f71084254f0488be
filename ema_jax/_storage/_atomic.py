"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(*paths: PathLike) -> Iterator[list[pathlib.Path]]:
    """Gives a path to write to for each, and they take the places of `paths` if all goes well."""
    targets = [pathlib.Path(path).resolve() for path in paths]
    targets[0].parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".ema-jax-", dir=targets[0].parent) as folder:
        drafts = [pathlib.Path(folder, target.name) for target in targets]
        drafts[0].touch()
        usual_mode = drafts[0].stat().st_mode  # safetensors alone would let only the owner read.
        drafts[0].unlink()
        yield drafts
        for draft in drafts:
            for file in draft.iterdir() if draft.is_dir() else [draft]:
                file.chmod(usual_mode)
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
        try:
            for draft, target in zip(drafts, targets, strict=True):
                draft.replace(target)
        finally:  # After a Ctrl-C between two renames, the rest must follow the first.
            for draft, target in zip(drafts, targets, strict=True):
                if draft.exists() and not drafts[0].exists():
                    draft.replace(target)
