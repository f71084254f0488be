"""Reading byte ranges from one version of a file."""

import contextlib
import io
import json
import os
import pathlib
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from ema_jax._files.storage import bucket
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.locations import Location

MAX_DEPTH = 100  # Of any tree: keys, groups, and the values of a JSON file.
_HEAD = 512  # The bytes that tell a file's format.
COPY_BLOCK = 1 << 21  # Bytes that are copied at a time.
_BUCKET_HEAD = 1 << 16  # Kept from the first request, since it holds most files' whole header.
# A process may have only about a thousand files open. Past this many, each read opens its file.
_may_stay_open = threading.Semaphore(200)


class File:
    """A file as it was when it was listed. A read gives that version's bytes, or fails."""

    is_remote = False

    def __init__(self, path: Location, size: int, version: object = None) -> None:
        self.path = path
        self.size = size
        self.version = version  # The same on every host that sees this file.
        self._head: bytes | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the buffer. Several threads may call this at once."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raises if another version has taken the file's place."""

    def close(self) -> None:
        """Frees what reading holds. A later read takes it again."""

    @property
    def whole(self) -> "Span":
        return Span(self, 0, self.size)

    @property
    def head(self) -> bytes:
        # Not functools.cached_property: on Python 3.11 it holds one lock for all instances.
        if self._head is None:
            self._head = Span(self, 0, min(self.size, _HEAD)).read()
        return self._head


class Refusal(ValueError):
    """An error about a file that names its own cause and fix, so `parsing` passes it on."""


class Changed(Refusal):
    """An input was replaced or removed while it was read."""

    def __init__(self, path: Location) -> None:
        super().__init__(
            f"{path} was replaced or removed while it was read, as by a run that is still "
            "training. Try again, or copy the checkpoint first."
        )


def too_deep(where: object) -> Refusal:
    return Refusal(f"{where} is nested past the limit of {MAX_DEPTH} levels. Save it flatter.")


def is_too_deep(content: Any) -> bool:
    """Whether parsed JSON is nested past the limit."""
    level = [[content]]
    for _ in range(MAX_DEPTH):
        values = (y for x in level for y in (x.values() if isinstance(x, dict) else x))
        level = [value for value in values if isinstance(value, dict | list)]
    return bool(level)


@contextlib.contextmanager
def parsing(where: object, problem: str = "damaged", *others: type[Exception]) -> Iterator[None]:
    """Turns what a parser raises on bad bytes into one error that names the file.

    Args:
        where: The file, or the place in it.
        problem: What it then is, such as "not a whole zip archive".
        *others: The errors of a library that has its own.
    """
    try:
        yield
    except Refusal:
        raise
    except (ValueError, LookupError, TypeError, RecursionError, *others) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Refusal(
            f"{where} is {problem} ({reason}). Fetch it again if it was cut short, or restore it "
            "from a copy."
        ) from None


def check_version(file: Location, content: Mapping[str, Any], known: int) -> None:
    """For the formats that we define."""
    if content["version"] != known:
        raise Refusal(
            f"{file} has format version {content['version']!r}, and this ema-jax reads version "
            f"{known}. Upgrade ema-jax."
        )


class LocalFile(File):
    """It is opened once, on the first read. A memory map would count as the process's memory."""

    def __init__(self, path: Location, status: os.stat_result) -> None:
        super().__init__(path, status.st_size, status.st_mtime_ns)
        self._lock = threading.Lock()
        self._handle: BinaryIO | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._opened() as handle:
            read_at(handle, offset, buffer, self.path)

    def check_unchanged(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # Then each read had it open, or has failed.
            self._check(os.stat(self.path))

    def close(self) -> None:
        if self._handle is not None:
            self._handle = None
            self._release()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self._lock:
            if self._handle is None and _may_stay_open.acquire(blocking=False):
                self._keep_open()
        if self._handle is not None:
            yield self._handle
        else:
            with self._open() as handle:
                yield handle

    def _keep_open(self) -> None:
        with contextlib.ExitStack() as held:
            held.callback(_may_stay_open.release)
            self._handle = held.enter_context(self._open())
            self._release = weakref.finalize(self, held.pop_all().close)

    def _open(self) -> BinaryIO:
        with contextlib.ExitStack() as on_error:
            try:
                handle = on_error.enter_context(pathlib.Path(self.path).open("rb", 0))
            except FileNotFoundError:
                raise Changed(self.path) from None
            self._check(os.fstat(handle.fileno()))
            on_error.pop_all()
        return handle

    def _check(self, now: os.stat_result) -> None:
        # Not the inode, whose number a mounted bucket may change while the file stays the same.
        if (now.st_size, now.st_mtime_ns) != (self.size, self.version):
            raise Changed(self.path)


_seeking = threading.Lock()


def read_at(handle: Any, offset: int, buffer: memoryview, path: Location) -> None:
    """Fills the buffer from an unbuffered file that other threads read too."""
    while buffer.nbytes:
        if hasattr(os, "preadv"):
            count = os.preadv(handle.fileno(), [buffer], offset)
        else:  # Windows.
            with _seeking:
                handle.seek(offset)
                count = handle.readinto(buffer)
        if not count:
            raise Changed(path)
        buffer = buffer[count:]
        offset += count


class BucketFile(File):
    """Each request names the generation that was listed."""

    is_remote = True

    def __init__(self, path: Location, details: Mapping[str, Any]) -> None:
        super().__init__(path, int(details["size"]), _version(details))
        self.generation = details.get("generation")
        self.checksum = details.get("crc32c")
        self.is_zonal = details.get("storageClass") == "RAPID"
        self._start: bytes | None = None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        end = offset + buffer.nbytes
        if end > _BUCKET_HEAD:
            buffer[:] = self._fetch(offset, end)
            return
        if self._start is None:
            self._start = self._fetch(0, min(self.size, _BUCKET_HEAD))
        buffer[:] = self._start[offset:end]

    def check_unchanged(self) -> None:
        # Older gcsfs releases drop the generation from a request, so it is compared too.
        with contextlib.suppress(FileNotFoundError):
            if _version(bucket.details(self.path)) != self.version:
                raise Changed(self.path)

    def close(self) -> None:
        self._start = None

    def _fetch(self, start: int, end: int) -> bytes:
        if start == end:
            return b""
        try:
            content = bucket.read_range(self.path, start, end, self.generation)
        except FileNotFoundError:
            raise Changed(self.path) from None
        if len(content) != end - start:
            raise Changed(self.path)
        return content


def _version(details: Mapping[str, Any]) -> object:
    # Not the checksum too: with customer-managed keys, a listing has none.
    return details.get("generation") or details.get("crc32c")


class Span(NamedTuple):
    """Some bytes of a file."""

    file: File
    offset: int
    size: int

    def read(self) -> bytes:
        content = bytearray(self.size)
        self.file.read_into(self.offset, memoryview(content))
        return bytes(content)

    def blocks(self) -> Iterator[bytes]:
        """All the bytes, in order. From a bucket, several blocks are fetched at once."""
        starts = range(self.offset, self.offset + self.size, COPY_BLOCK)
        spans = [Span(self.file, x, min(COPY_BLOCK, starts.stop - x)) for x in starts]
        at_once = bucket.IN_FLIGHT // 2 if self.file.is_remote else 1
        for first in range(0, len(spans), at_once):
            yield from each_of(Span.read, spans[first : first + at_once], overlap=True)

    def stream(self) -> BinaryIO:
        """A seekable stream, for a parser of headers."""
        buffer_size = _BUCKET_HEAD if self.file.is_remote else io.DEFAULT_BUFFER_SIZE
        return io.BufferedReader(_Stream(self), buffer_size)

    def json(self) -> Any:
        with parsing(self.file.path):
            content = json.loads(self.read())
        if is_too_deep(content):
            raise too_deep(self.file.path)
        return content

    def json_object(self) -> dict[str, Any]:
        content = self.json()
        if not isinstance(content, dict):
            raise ValueError(f"{self.file.path} is no JSON object. Restore it from a copy.")
        return content


class _Stream(io.RawIOBase):
    def __init__(self, span: Span) -> None:
        self._span = span
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._span.size}
        if origins[whence] + offset < 0:
            raise OSError(f"{self._span.file.path} points to a place before its start.")
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._span.size - self._position), 0)
        if count:
            part = memoryview(buffer).cast("B")[:count]
            self._span.file.read_into(self._span.offset + self._position, part)
        self._position += count
        return count


def refuse_zonal(files: Mapping[str, File], folder: Location) -> None:
    """A zonal bucket cannot copy objects, and tensorstore's `gcs` driver cannot read it."""
    if any(isinstance(file, BucketFile) and file.is_zonal for file in files.values()):
        raise ValueError(
            f"{folder} is in a zonal bucket, where only single files are supported. Use another "
            "bucket or a local disk, and copy the folder with `gcloud storage cp -r`."
        )
