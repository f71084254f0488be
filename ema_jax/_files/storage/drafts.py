"""Drafts: where an output is written until it is whole.

Each write has a hidden folder of its own beside the output, with a lock file in it. On a disk the
writer holds a lock on that file. The system frees the lock when the writer dies, and keeps it while
the writer is paused, so a later writer knows which drafts it may clear.
"""

import contextlib
import dataclasses
import errno
import hashlib
import os
import pathlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import BinaryIO

from ema_jax._files.storage import bucket
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.files import COPY_BLOCK, Span
from ema_jax._files.storage.listing import Folder, exists
from ema_jax._files.storage.locations import Location, is_remote
from ema_jax._text import Progress

if sys.platform != "win32":
    import fcntl

LOCK_FILE = ".ema-jax-lock"
REPLACED = ".ema-jax-replaced"  # Where an earlier output waits while a new one takes its place.
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class Share:
    """Deals out work. Each process asks about the same items in the same order, so they agree."""

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self._index = index
        self._loads = [0] * count

    def takes(self, cost: int) -> bool:
        """Whether the next item is this process's. It goes to whichever has had the least."""
        idlest = self._loads.index(min(self._loads))
        self._loads[idlest] += cost
        return idlest == self._index


@dataclasses.dataclass(frozen=True)
class Draft:
    """A file or a folder that is being written. `draft / name` lies within it."""

    path: Location
    share: Share = dataclasses.field(default_factory=Share)
    progress: Progress = dataclasses.field(default_factory=Progress)  # Counts `write_files`.

    def __truediv__(self, name: str) -> "Draft":
        parts = name.split("/")
        if {"", ".", ".."} & set(parts):
            raise ValueError(f"The name {name!r} cannot be a file's in the output. Rename it.")
        return dataclasses.replace(self, path=self.path.joinpath(*parts))

    @property
    def parent(self) -> "Draft":
        return dataclasses.replace(self, path=self.path.parent)

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Creates the file. A mounted bucket uploads at each close or flush, so there is one."""
        if is_remote(self.path):
            with self.parent.on_disk() as folder, open(folder / self.path.name, "w+b") as handle:
                yield handle
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with open(self.path, "w+b") as handle:
            yield handle
            handle.flush()
            os.fsync(handle.fileno())

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[pathlib.Path]:
        """This folder or, for a bucket, a temporary one whose files are then uploaded to it."""
        if not is_remote(self.path):
            yield pathlib.Path(self.path)
            return
        with temporary_folder() as folder:
            yield folder
            names = Folder(folder).all_files()
            each_of(
                lambda name: bucket.upload(folder / name, self.path / name), names, overlap=True
            )

    def write(self, content: bytes) -> None:
        """Writes a small file, in one of the processes."""
        self.parent.write_files({self.path.name: content})

    def write_files(self, files: Mapping[str, bytes | Span]) -> None:
        """Writes or copies files into this folder, each in one of the processes."""

        def write_one(name: str) -> None:
            file = self / name
            content = files[name]
            if isinstance(content, Span):
                with file.open() as output:
                    for block in content.blocks():
                        self.progress.done += output.write(block)
                content.file.check_unchanged()
            elif is_remote(file.path):
                bucket.store(file.path, content)
                self.progress.done += len(content)
            else:
                with file.open() as output:
                    self.progress.done += output.write(content)

        sizes = {name: x.size if isinstance(x, Span) else len(x) for name, x in files.items()}
        mine = [name for name in files if self.share.takes(sizes[name])]
        # A large file's own blocks are fetched together, so those files take turns.
        each_of(write_one, (name for name in mine if sizes[name] <= COPY_BLOCK), overlap=True)
        each_of(write_one, (name for name in mine if sizes[name] > COPY_BLOCK), overlap=False)


def hidden_prefix(target: Location) -> str:
    """The start of the names of a target's drafts."""
    return f".ema-jax-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}-"


def new_hidden_name(target: Location) -> Location:
    return target.with_name(hidden_prefix(target) + os.urandom(8).hex())


def drafts_of(target: Location) -> list[Location]:
    """The folders of all the writers of this target, dead or alive."""
    pattern = re.compile(re.escape(hidden_prefix(target)) + "[0-9a-f]{16}")
    names = Folder(target.parent).entries if is_remote(target) else os.listdir(target.parent)
    return [target.with_name(name) for name in names if pattern.fullmatch(name)]


@contextlib.contextmanager
def local_draft(target: pathlib.Path, *, has_many_writers: bool = False) -> Iterator[pathlib.Path]:
    """Gives a new hidden folder beside the target, and removes it afterwards.

    Where there are no locks, other drafts count as dead, unless the target `has_many_writers`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    for other in drafts_of(target):
        _clear_if_dead(pathlib.Path(other), target, needs_lock=has_many_writers)
    with _naming_errors(target):
        folder, lock = _new_locked_folder(target)
        try:
            yield folder
        finally:
            with contextlib.suppress(OSError):  # The next writer clears what is left.
                try:
                    _restore_replaced(folder, target)
                finally:
                    lock.close()
                shutil.rmtree(folder)


@contextlib.contextmanager
def temporary_folder() -> Iterator[pathlib.Path]:
    """A folder in TMPDIR, which the next one clears if its process is killed."""
    owner = os.getuid() if hasattr(os, "getuid") else ""
    target = pathlib.Path(tempfile.gettempdir(), f"uploads{owner}")
    with local_draft(target, has_many_writers=True) as folder:
        (folder / "files").mkdir(0o700)  # Other users share TMPDIR.
        yield folder / "files"
        if not (folder / LOCK_FILE).exists():
            raise OSError(
                f"{folder} was removed while it was in use, as by a host that shares TMPDIR but "
                "not its locks. Set TMPDIR to a local folder, and try again."
            )


def take_lock(path: pathlib.Path, *, needs_lock: bool = False) -> BinaryIO | None:
    """Opens and locks a file, unless a living process has locked it."""
    handle = open(path, "ab")  # noqa: SIM115
    if sys.platform != "win32":  # There, a folder with an open file cannot be renamed or removed.
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            handle.close()
            return None
        except OSError:  # This filesystem has no locks. See `check_not_cleared`.
            if needs_lock:
                handle.close()
                return None
    return handle


def check_not_cleared(folder: Location, target: Location) -> None:
    """Where hosts do not share locks, a living writer's draft may be taken for a dead one's."""
    if not exists(folder / LOCK_FILE):
        raise OSError(
            f"Another writer of {target} cleared this one's draft, so this one wrote nothing. "
            "Give each command its own output."
        )


def _new_locked_folder(target: pathlib.Path) -> tuple[pathlib.Path, BinaryIO]:
    while True:  # Another writer may clear the folder in the moment before it is locked.
        folder = pathlib.Path(new_hidden_name(target))
        folder.mkdir()
        with contextlib.suppress(FileNotFoundError):
            lock = take_lock(folder / LOCK_FILE)
            if lock and (folder / LOCK_FILE).exists():
                return folder, lock
            if lock:
                lock.close()


def _clear_if_dead(folder: pathlib.Path, target: pathlib.Path, needs_lock: bool) -> None:
    with contextlib.suppress(OSError):  # Its writer has just finished, or it is another user's.
        lock = take_lock(folder / LOCK_FILE, needs_lock=needs_lock)
        if lock is None:
            return
        # It is renamed first, so that a writer that does live can never commit a part of it.
        doomed = pathlib.Path(new_hidden_name(target))
        with lock:
            if sys.platform == "win32":
                lock.close()
            folder.rename(doomed)
        _restore_replaced(doomed, target)
        shutil.rmtree(doomed)


def _restore_replaced(folder: pathlib.Path, target: pathlib.Path) -> None:
    """Puts an earlier output back, if its successor never took its place."""
    if (folder / REPLACED).exists() and (folder / target.name).exists():
        (folder / REPLACED).rename(target)


@contextlib.contextmanager
def _naming_errors(target: Location) -> Iterator[None]:
    """The error of a write to an open file has no path."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(
            f"Could not write in {target.parent}, for {target.name} ({error.strerror}). Make "
            "room there, or write elsewhere. A bucket's files pass through TMPDIR."
        ) from error
