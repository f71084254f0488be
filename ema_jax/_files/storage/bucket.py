"""Requests to Google Cloud Storage. Each takes an exact name, and fails with an OSError.

fsspec's `rm`, `cp`, `get`, `put` and `cat` expand globs, and so may touch a neighbour of `avg[1]`.
None of them is used.
"""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ema_jax._files.storage.locations import Location, PathLike
from ema_jax._text import require

IN_FLIGHT = 48  # Requests. Each waits tens of milliseconds for its first byte, using no core.
_OLDEST_GCSFS = 2025, 10
REQUESTER_PAYS = "Set FSSPEC_GS_REQUESTER_PAYS to the project that pays."

Item = TypeVar("Item")
Value = TypeVar("Value")


def filesystem() -> Any:
    """This process's own gcsfs filesystem."""
    return _filesystem(os.getpid())


@functools.cache
def _filesystem(_process: int) -> Any:
    # The shared instance keeps its listings for ever, and so misses what a trainer writes:
    # https://filesystem-spec.readthedocs.io/en/latest/features.html#listings-caching
    fsspec = importlib.import_module("fsspec")
    version = require("gcsfs", "gcs").__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_GCSFS:
        raise ImportError(
            f"gcsfs {version} lists a folder's siblings as its files. Upgrade it: "
            'pip install "gcsfs>=2025.10"'
        )
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # It logs the errors it raises.
    options = {}
    if project := os.environ.get("FSSPEC_GS_REQUESTER_PAYS"):
        options["requester_pays"] = project
    return fsspec.filesystem("gs", skip_instance_cache=True, use_listings_cache=False, **options)


@contextlib.contextmanager
def _request(verb: str, path: Location) -> Iterator[Any]:
    """gcsfs raises errors of its own, of aiohttp and of google.auth, which share no base class."""
    try:
        yield filesystem()
    except (FileNotFoundError, FileExistsError, ImportError):
        raise
    except Exception as error:
        code = getattr(error, "code", None)
        kind = OSError
        advice = "Try again."
        if "requester pays" in str(error).lower():
            error = ValueError("the bucket makes the requester pay")
            advice = REQUESTER_PAYS
        elif code in (401, 403) or str(error).startswith("Forbidden"):
            kind = PermissionError
            advice = "Check your access, or log in: gcloud auth application-default login"
        elif isinstance(error, NotImplementedError):
            advice = "A zonal bucket cannot do this. Write to a local disk, and upload the result."
        cause = " ".join(str(error).split()) or type(error).__name__
        raise kind(f"Could not {verb} {path} ({cause}). {advice}") from error


def details(path: Location) -> dict[str, Any]:
    with _request("read", path) as bucket:
        return bucket.info(str(path))


def entries_in(folder: Location) -> list[dict[str, Any]]:
    with _request("list", folder) as bucket:
        return bucket.ls(str(folder), detail=True)


def objects_under(folder: Location) -> dict[str, dict[str, Any]]:
    with _request("list", folder) as bucket:
        return bucket.find(str(folder), detail=True)


def read_range(path: Location, start: int, end: int, generation: str | None) -> bytes:
    with _request("read", path) as bucket:
        return bucket.cat_file(str(path), start, end, generation=generation)


def download(path: Location, local: PathLike) -> None:
    with _request("read", path) as bucket:
        bucket.get_file(str(path), os.fspath(local))


def upload(local: PathLike, path: Location) -> None:
    """An upload stores nothing if it is interrupted."""
    with _request("write", path) as bucket:
        bucket.put_file(os.fspath(local), str(path))


def store(path: Location, content: bytes, *, only_if_new: bool = False) -> None:
    """With `only_if_new`, all but one of any number of writers get a FileExistsError."""
    with _request("write", path) as bucket:
        bucket.pipe_file(str(path), content, mode="create" if only_if_new else "overwrite")


def copy_object(source: Location, target: Location, *, only_if_new: bool = False) -> None:
    """Copies within the service. gcsfs's `cp_file` makes the same request, but has no condition.

    https://cloud.google.com/storage/docs/json_api/v1/objects/rewrite
    """
    options: dict[str, Any] = {"headers": {"Content-Type": "application/json"}, "json_out": True}
    if only_if_new:
        options["ifGenerationMatch"] = 0
    names = *split(source), *split(target)
    with _request("write", target) as bucket:
        while True:
            answer = bucket.call("POST", "b/{}/o/{}/rewriteTo/b/{}/o/{}", *names, **options)
            if answer["done"]:
                return
            options["rewriteToken"] = answer["rewriteToken"]


def delete(path: Location, generation: str | None = None) -> None:
    """Deletes an object, if it is there. With `generation`, only if it is still that version."""
    # gcsfs reports a condition that failed as a FileExistsError.
    with (
        contextlib.suppress(FileNotFoundError, FileExistsError),
        _request("delete", path) as bucket,
    ):
        bucket.call("DELETE", "b/{}/o/{}", *split(path), ifGenerationMatch=generation)


def delete_empty_folders(folder: Location) -> None:
    """In a bucket with a hierarchical namespace, a folder outlives its objects."""
    with contextlib.suppress(OSError), _request("delete", folder) as bucket:
        listed = bucket.find(str(folder), withdirs=True, detail=True)
        if all(each["type"] == "directory" for each in listed.values()):
            for name in sorted(listed, reverse=True):  # A folder's own name sorts first.
                bucket.rmdir(name)


def split(path: Location) -> tuple[str, str]:
    """The bucket's name, and the object's."""
    name, _, key = str(path).removeprefix("gs://").partition("/")
    return name, key


def each_of(
    function: Callable[[Item], Value], items: Iterable[Item], *, overlap: bool
) -> list[Value]:
    """`function` of each item. With `overlap`, the calls wait for their requests together."""
    items = list(items)
    if not overlap or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        return list(pool.map(function, items))
