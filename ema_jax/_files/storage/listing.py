"""What lies at a path: a file, or a folder that is listed once."""

import errno
import hashlib
import os
import pathlib
import stat
from collections.abc import Mapping
from typing import Any, TypeAlias

from ema_jax._files.storage import bucket
from ema_jax._files.storage.files import BucketFile, File, LocalFile
from ema_jax._files.storage.locations import Location, is_remote

_PLACEHOLDERS = "/", "_$folder$"  # Empty objects that some tools store in a folder's name.


class Folder:
    """A folder, as it was when it was first looked into."""

    def __init__(self, path: Location) -> None:
        self.path = path
        self.is_remote = is_remote(path)
        self._entries: dict[str, Entry] | None = None

    @property
    def entries(self) -> dict[str, "Entry"]:
        """By name, in order, with the hidden ones."""
        if self._entries is None:
            listed = _list_bucket(self.path) if self.is_remote else _list_local(self.path)
            self._entries = dict(sorted(listed.items()))
        return self._entries

    @property
    def visible(self) -> dict[str, "Entry"]:
        return {name: each for name, each in self.entries.items() if not name.startswith(".")}

    def file(self, name: str) -> File | None:
        found = self.entries.get(name)
        return found if isinstance(found, File) else None

    def subfolders(self) -> dict[str, "Folder"]:
        return {name: each for name, each in self.visible.items() if isinstance(each, Folder)}

    def all_files(self) -> dict[str, File]:
        """A new listing of the files at any depth, by their names joined with `/`."""
        if self.is_remote:
            start = len(_key(self.path)) + 1
            listed = bucket.objects_under(self.path)
            return {
                key[start:]: BucketFile(self.path / key[start:], details)
                for key, details in sorted(listed.items())
                if details["type"] == "file" and key[start:] and not key.endswith(_PLACEHOLDERS)
            }
        found: dict[str, File] = {}
        for name, entry in Folder(self.path).entries.items():
            if isinstance(entry, File):
                found[name] = entry
            else:
                found |= {f"{name}/{inner}": file for inner, file in entry.all_files().items()}
        return found


Entry: TypeAlias = File | Folder


def entry_at(path: Location) -> Entry | None:
    if not is_remote(path):
        return _local_entry(pathlib.Path(path))
    try:
        return _bucket_entry(path, bucket.details(path))
    except FileNotFoundError:
        return None


def existing(path: Location) -> Entry:
    found = entry_at(path)
    if found is None:
        raise FileNotFoundError(f"There is no file {path}.")
    return found


def exists(path: Location) -> bool:
    return entry_at(path) is not None


def is_folder(path: Location) -> bool:
    return isinstance(entry_at(path), Folder)


def file_at(path: Location) -> File:
    found = existing(path)
    if isinstance(found, Folder):
        raise IsADirectoryError(f"{path} is a folder, where a file is needed.")
    return found


def read_json(path: Location) -> Any:
    return file_at(path).whole.json()


def fingerprint(files: Mapping[str, File]) -> str:
    """Differs if any of the files is another version."""
    versions = [(name, file.size, file.version) for name, file in files.items()]
    return hashlib.sha256(repr(versions).encode()).hexdigest()


def _local_entry(path: pathlib.Path) -> Entry | None:
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):  # A link may lead nowhere.
            return None
        raise
    if stat.S_ISDIR(status.st_mode):
        return Folder(path)
    return LocalFile(path, status) if stat.S_ISREG(status.st_mode) else None


def _bucket_entry(path: Location, details: Mapping[str, Any]) -> Entry:
    is_file = details["type"] == "file" and not details["name"].endswith("/")
    return BucketFile(path, details) if is_file else Folder(path)


def _list_local(folder: Location) -> dict[str, Entry]:
    if not os.path.isdir(folder):
        return {}
    found = {name: _local_entry(pathlib.Path(folder, name)) for name in os.listdir(folder)}
    return {name: entry for name, entry in found.items() if entry is not None}


def _list_bucket(folder: Location) -> dict[str, Entry]:
    try:
        listed = bucket.entries_in(folder)
    except FileNotFoundError:
        return {}
    start = len(_key(folder)) + 1
    named = {details["name"][start:].rstrip("/"): details for details in listed}
    return {
        name: _bucket_entry(folder / name, details)
        for name, details in named.items()
        if name not in ("", ".", "..") and not name.endswith(_PLACEHOLDERS)
    }


def _key(path: Location) -> str:
    """The name that gcsfs lists it by."""
    return str(path).removeprefix("gs://").rstrip("/")
