"""Where a file is: on this machine, or in a Google Cloud Storage bucket."""

import json
import os
import pathlib
import re
import sys
from typing import Any, TypeAlias

from etils import epath

PathLike: TypeAlias = str | os.PathLike[str]
Location: TypeAlias = pathlib.Path | epath.Path

_URL = re.compile(r"([a-z][a-z0-9+.-]+):/+(.*)", re.IGNORECASE)  # pathlib folds :// into :/.


def location(path: PathLike) -> Location:
    """A path as given by a user. Refuses a URL other than `gs://`."""
    if not (url := _URL.fullmatch(os.fspath(path))):
        return pathlib.Path(os.path.expanduser(path))
    if url[1] != "gs":
        raise ValueError(
            f"{path} is a URL, and {url[1]}:// is not supported. Use gs://, or a local or "
            "mounted folder."
        )
    # gcsfs keeps its listings for ever, and so misses what Orbax or another process writes.
    if gcsfs := sys.modules.get("gcsfs"):
        for system in list(gcsfs.GCSFileSystem._cache.values()):
            system.invalidate_cache()
    return epath.Path(f"gs://{url[2]}")


def is_remote(path: Location) -> bool:
    return str(path).startswith("gs://")


def absolute(path: Location) -> Location:
    """With links and `..` resolved, even through folders that do not exist."""
    return path if is_remote(path) else pathlib.Path(os.path.realpath(path))


def names_in(folder: Location) -> list[str]:
    """What a folder holds, but for hidden entries. Nothing, if it is no folder."""
    if not folder.is_dir():
        return []
    names = {entry.name for entry in folder.iterdir() if entry != folder}
    return sorted(name for name in names if not name.startswith("."))


def read_json(file: Location) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged ({error}). Restore it from a copy.") from None
