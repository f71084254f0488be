"""Writing a mix to where a user asks, in the form that they ask for."""

import os
from collections.abc import Sequence

import numpy as np

from ema_jax._storage._atomic import filling, is_taken, replacing
from ema_jax._storage._folders import stream_folder
from ema_jax._storage._location import PathLike, absolute, is_remote, location
from ema_jax._storage._mix import Mix
from ema_jax._storage._orbax import stream_orbax
from ema_jax._storage._safetensors import is_index_file, stream_safetensors
from ema_jax._storage._source import Source


def check_output(output: PathLike, sources: Sequence[Source]) -> None:
    """Refuses an output that would replace an input, or lie within one."""
    target = absolute(location(output))
    for source in sources:
        for path in {source.path, *source.shards}:
            path = absolute(path)
            is_linked = (
                not is_remote(path) and os.path.exists(target) and os.path.samefile(path, target)
            )
            if (
                is_linked
                or target in (path, absolute(source.path.parent))
                or path in target.parents
            ):
                raise ValueError(f"The output {output} is also an input. Choose another name.")


def names_a_folder(path: PathLike) -> bool:
    return os.fspath(path).endswith(("/", os.sep))


def file_prefix(prefix: PathLike) -> str:
    """The start of some files' names."""
    location(prefix)
    if os.path.basename(prefix := os.fspath(prefix)) in ("", ".", ".."):
        raise ValueError(
            f"The prefix {prefix!r} is a folder, so the files would be hidden. "
            "Add a name, as in 'folder/model'."
        )
    return prefix


def check_is_file(path: PathLike) -> None:
    if names_a_folder(path) or location(path).is_dir():
        raise IsADirectoryError(f"{path} is a folder, where a file's name is needed. Add one.")


def write_mix(output: PathLike, mix: Mix, format: str, dtype: np.dtype | None) -> None:
    """A safetensors file, a model folder or an Orbax checkpoint, written atomically."""
    target = location(output)
    is_sharded = is_index_file(mix.last.path) and target.suffix.lower() != ".safetensors"
    is_folder = format == "orbax" or names_a_folder(output) or is_sharded
    if is_taken(target) if is_folder else target.is_dir():
        kind = "folder" if target.is_dir() else "file"
        raise ValueError(f"The output {output} is a {kind} that exists. Choose another name.")
    if not is_folder:
        with replacing(target) as (draft,):
            return stream_safetensors(draft, mix, mix.layouts, mix.last.metadata)
    with filling(target) as folder:
        if format == "orbax":
            return stream_orbax(folder, mix)
        if not is_remote(folder):
            folder.mkdir()
        stream_folder(folder, mix, dtype)
