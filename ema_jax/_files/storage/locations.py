"""Where a file is: on this machine, or in a Google Cloud Storage bucket."""

import importlib
import os
import pathlib
import re
from typing import TYPE_CHECKING, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
# An epath.Path serves as a name only. Its own calls keep stale listings, and change their backend
# where TensorFlow is installed, so all reading and writing goes through `bucket`.
if TYPE_CHECKING:
    from etils import epath

    Location: TypeAlias = pathlib.Path | epath.Path
else:
    Location = pathlib.PurePath  # etils is imported only for a bucket.

_URL = re.compile(r"([a-z][a-z0-9+.-]+):/+(.*)", re.IGNORECASE)  # pathlib folds :// into :/.


def location(path: PathLike) -> Location:
    """A path as given by a user. Refuses a URL other than `gs://`."""
    url = _URL.fullmatch(os.fspath(path))
    if not url:
        return pathlib.Path(os.path.expanduser(path))
    if url[1] != "gs":
        raise ValueError(
            f"{path} is a URL, and {url[1]}:// is not supported. Use gs://, or a local or "
            "mounted folder."
        )
    return importlib.import_module("etils.epath").Path(f"gs://{url[2]}")


def is_remote(path: Location) -> bool:
    return str(path).startswith("gs://")


def absolute(path: Location) -> Location:
    """With links and `..` resolved, even through folders that do not exist."""
    return path if is_remote(path) else pathlib.Path(os.path.realpath(path))


def names_a_folder(path: PathLike) -> bool:
    return os.fspath(path).endswith(("/", os.sep))


def file_prefix(prefix: PathLike) -> str:
    """Checks the start of some files' names."""
    location(prefix)
    prefix = os.fspath(prefix)
    if os.path.basename(prefix) in ("", ".", ".."):
        raise ValueError(
            f"The prefix {prefix!r} is a folder, so the files would be hidden. "
            "Add a name, as in 'folder/model'."
        )
    return prefix
