"""The members of a zip archive, as byte ranges."""

import contextlib
import functools
import os
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import File, Refusal, Span, parsing, read_at
from ema_jax._files.storage.locations import Location

ZIP_MAGIC = b"PK\x03\x04"
MAX_MEMBERS = 100_000
# An archive may unpack to this many bytes, or to this many times its own size if that is more.
MAX_UNPACKED = 1 << 30
MAX_RATIO = 100

_BLOCK = 1 << 22
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The magic, and the lengths of the two last fields.


class Member(NamedTuple):
    span: Span
    compression: int


class Scratch(File):
    """A temporary file for members' contents, since a zip is only read and written in order."""

    def __init__(self, archive: Location) -> None:
        super().__init__(archive, 0)
        self._handle = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._handle.close)

    def add(self, write: Callable[[Any], object]) -> Span:
        """Gives what `write(file)` adds at the end."""
        start = self._handle.seek(0, os.SEEK_END)
        write(self._handle)
        self._handle.flush()
        self.size = self._handle.seek(0, os.SEEK_END)
        return Span(self, start, self.size - start)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        read_at(self._handle, offset, buffer, self.path)


def archive_comment(file: File) -> bytes:
    with _opened(file) as archive:
        return archive.comment


@contextlib.contextmanager
def _opened(file: File) -> Iterator[zipfile.ZipFile]:
    with (
        parsing(file.path, "not a whole zip archive", *_DAMAGE),
        zipfile.ZipFile(file.whole.stream()) as archive,
    ):
        yield archive


def member_names(file: File) -> list[str]:
    """Nothing, if the file is no whole archive."""
    if file.head.startswith(ZIP_MAGIC):
        with contextlib.suppress(Refusal), _opened(file) as archive:
            return archive.namelist()
    return []


def members(file: File) -> dict[str, Member]:
    """Reads the archive once. One that is past the limits is refused before that."""
    stream = file.whole.stream()  # One for all, so that small members share a request.
    found = {}
    unpacked = None
    with _opened(file) as archive:
        listed = [each for each in archive.infolist() if not each.is_dir()]
        _check(file, listed)
        for each in listed:
            if each.compress_type == zipfile.ZIP_STORED:
                span = _stored(file, stream, each)
            else:
                unpacked = unpacked or Scratch(file.path)
                with archive.open(each) as content:
                    span = unpacked.add(functools.partial(shutil.copyfileobj, content))
            found[each.filename] = Member(span, each.compress_type)
    return found


def write_archive(
    draft: Draft, kept: Mapping[str, Member], new: Mapping[str, Span], comment: bytes = b""
) -> None:
    """A `new` member takes the place and the compression of a `kept` one with its name."""
    contents = dict(kept)
    for name, span in new.items():
        compression = kept[name].compression if name in kept else zipfile.ZIP_STORED
        contents[name] = Member(span, compression)
    with draft.open() as output, zipfile.ZipFile(output, "w") as archive:
        if len(comment) < 1 << 16:  # The format's limit.
            archive.comment = comment
        for name, (span, compression) in contents.items():
            info = zipfile.ZipInfo(name)
            info.compress_type = compression
            info.file_size = span.size  # From this, zipfile knows whether it needs 64-bit sizes.
            with archive.open(info, "w") as member:
                member.writelines(span.blocks())


def check_unpacked_size(file: File, size: int) -> None:
    limit = max(MAX_UNPACKED, MAX_RATIO * file.size)
    if size > limit:
        raise Refusal(
            f"{file.path} would unpack to {size:,} bytes, and the limit for its size is "
            f"{limit:,}. Save it without compression."
        )


def _check(file: File, listed: list[zipfile.ZipInfo]) -> None:
    if len(listed) > MAX_MEMBERS:
        raise Refusal(
            f"{file.path} has {len(listed):,} members, and the limit is {MAX_MEMBERS:,}. "
            "Save it as safetensors."
        )
    check_unpacked_size(file, sum(each.file_size for each in listed))
    for each in listed:
        is_encrypted = each.flag_bits & 1
        if is_encrypted or each.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Refusal(
                f"{each.filename!r} in {file.path} is encrypted, or compressed otherwise than by "
                "deflate. Save it without compression."
            )


def _stored(file: File, stream: BinaryIO, member: zipfile.ZipInfo) -> Span:
    """An uncompressed member lies right after its own header. Its checksum is verified."""
    stream.seek(member.header_offset)
    header = stream.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    start = stream.tell() + name_length + extra_length
    if magic != ZIP_MAGIC or start + member.file_size > file.size:
        raise zipfile.BadZipFile(f"{member.filename!r} is not where the directory says")
    stream.seek(start)
    checksum = 0
    for left in range(member.file_size, 0, -_BLOCK):
        checksum = zlib.crc32(stream.read(min(left, _BLOCK)), checksum)
    if checksum != member.CRC:
        raise zipfile.BadZipFile(f"{member.filename!r} has the wrong checksum")
    return Span(file, start, member.file_size)
