"""Reading zarr arrays with tensorstore, for Orbax and for plain folders of them."""

import dataclasses
import functools
import importlib
import itertools
import json
import os
import re
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ema_jax._files.dtypes import DType, dtype_of
from ema_jax._files.formats.base import Damaged, Stored
from ema_jax._files.mix.jobs import usable_cores
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.mix.slices import Shape, Slice, index_of
from ema_jax._files.storage import bucket
from ema_jax._files.storage.files import Changed, File, Span, refuse_zonal
from ema_jax._files.storage.listing import Folder, fingerprint
from ema_jax._files.storage.locations import Location, absolute, is_remote

METADATA_FILES = {"zarr": ".zarray", "zarr3": "zarr.json"}  # By tensorstore's driver.
NEW_DATABASE = "new"
DATABASE_FILE = "manifest.ocdbt"
_DATABASE_FOLDERS = "d/", "ocdbt.process_"
_DAMAGE = re.compile(r"DATA_LOSS|NOT_FOUND|OUT_OF_RANGE|FAILED_PRECONDITION|INVALID_ARGUMENT")


def tensorstore() -> Any:
    return importlib.import_module("tensorstore")  # Safetensors should not wait for it.


class _Context:
    """tensorstore's connections and caches. The checkpoints that are open share one."""

    def __init__(self) -> None:
        resources: dict[str, Any] = {
            "gcs_request_concurrency": {"limit": 2 * bucket.IN_FLIGHT},
            "data_copy_concurrency": {"limit": usable_cores()},
            "cache_pool#index": {"total_bytes_limit": 32 << 20},
        }
        if project := os.environ.get("FSSPEC_GS_REQUESTER_PAYS"):
            resources["gcs_user_project"] = {"project_id": project}
        self.resources = tensorstore().Context(resources)
        self.versions: dict[str, str] = {}  # Of each database that was opened, by its path.


_in_use: weakref.WeakValueDictionary[str, _Context] = weakref.WeakValueDictionary()


def _context_for(folder: Location, version: str | None) -> _Context:
    """The shared context, whose cache is freed when the last checkpoint that uses it is.

    tensorstore caches a database's identity by its path, and would refuse a checkpoint that was
    saved there since: https://google.github.io/tensorstore/kvstore/ocdbt/index.html
    So another version of a database starts a new context.
    """
    context = _in_use.get("context") or _in_use.setdefault("context", _Context())
    if version is not None:
        path = str(absolute(folder))
        if context.versions.get(path, version) != version:
            context = _in_use["context"] = _Context()
        context.versions[path] = version
    return context


class Store:
    """A folder that holds arrays, as files or in OCDBT, which is tensorstore's database.

    Args:
        folder: Where the arrays are.
        owner: What to call the format, in an error.
        ocdbt_version: For a database, text that differs once it has been written again.
    """

    def __init__(self, folder: Location, owner: str, *, ocdbt_version: str | None = None) -> None:
        self.folder = folder
        self._owner = owner
        self.is_database = ocdbt_version is not None
        self._context = _context_for(folder, ocdbt_version)
        spec: dict[str, Any] = {"driver": "file", "path": f"{absolute(folder)}/"}
        if is_remote(folder):
            name, path = bucket.split(folder)
            spec = {"driver": "gcs", "bucket": name, "path": f"{path}/" if path else ""}
        if self.is_database:
            spec = {"driver": "ocdbt", "base": spec, "cache_pool": "cache_pool#index"}
            if ocdbt_version == NEW_DATABASE:
                # Each commit writes the nodes above its keys again, so small nodes waste less.
                spec["config"] = {"max_decoded_node_bytes": 1 << 16}
            if is_remote(folder):  # Lets neighbouring small arrays share a request.
                spec["experimental_read_coalescing_threshold_bytes"] = 1 << 18
                spec["experimental_read_coalescing_merged_bytes"] = 1 << 21
                spec["experimental_read_coalescing_interval"] = "1ms"
        self.keys = tensorstore().KvStore.open(spec, context=self._context.resources).result()
        self._spec = self.keys.spec(retain_context=True)

    def arrays(
        self, drivers: Mapping[str, str], *, has_all_chunks: bool | None
    ) -> dict[str, "ZarrArray"]:
        """Opens the arrays of these names, each with its driver. One that is absent is left out.

        Without `has_all_chunks`, a missing chunk stands for the fill value. With None, it does so
        if the array has one.
        """
        keys = [f"{name}/{METADATA_FILES[driver]}".lstrip("/") for name, driver in drivers.items()]
        # The first read fetches the database's index, and the others accept that version of it.
        reads = [self.keys.read(key) for key in keys[:1]]
        checked = min((self.wait(read).stamp.time for read in reads), default=0)
        reads += [self.keys.read(key, staleness_bound=checked) for key in keys[1:]]
        found = {}
        for (name, driver), read in zip(drivers.items(), reads, strict=True):
            content = self.wait(read)
            if content.state == "value":
                try:
                    info = array_info(driver, content.value, has_all_chunks)
                except (ValueError, TypeError) as error:
                    raise self.damaged(f"the metadata of {name}: {error}") from None
                found[name] = ZarrArray(self, name, info)
        return found

    def side_files(self, files: Mapping[str, File], arrays: Collection[str]) -> dict[str, Span]:
        """The files that are no part of the database, and no chunk or metadata of an array."""

        def is_array_data(name: str) -> bool:
            if self.is_database:
                return name == DATABASE_FILE or name.startswith(_DATABASE_FOLDERS)
            folders = itertools.accumulate(name.split("/")[:-1], "{}/{}".format)
            return not name.endswith(".zattrs") and any(x in arrays for x in ["", *folders])

        return {name: file.whole for name, file in files.items() if not is_array_data(name)}

    def open(self, name: str, spec: Any) -> Any:
        keys = self._spec + f"{name}/".lstrip("/")
        return tensorstore().open(spec, kvstore=keys, context=self._context.resources).result()

    def wait(self, reading: Any) -> Any:
        """A read's result. tensorstore raises ValueError for everything, with a code in front."""
        try:
            return reading.result()
        except ValueError as error:
            if _DAMAGE.match(str(error)):
                raise self.damaged(error) from error
            kind = PermissionError if "PERMISSION_DENIED" in str(error) else OSError
            raise kind(f"Could not read {self.folder}: {brief(error)}") from error

    def damaged(self, reason: object) -> Damaged:
        return Damaged(
            f"{self._owner} cannot read {self.folder} ({brief(reason)}). If no run was changing "
            "it, restore it from a whole copy."
        )


def open_store(folder: Folder, owner: str) -> tuple[Store, dict[str, File]]:
    """A stored folder of arrays, and its files."""
    files = folder.all_files()
    refuse_zonal(files, folder.path)
    version = fingerprint(files) if DATABASE_FILE in files else None
    return Store(folder.path, owner, ocdbt_version=version), files


def brief(error: object) -> str:
    return re.split(r" \[(?:source locations|tensorstore_spec)|\n", str(error))[0][:300]


class ArrayInfo(NamedTuple):
    driver: str
    metadata: dict[str, Any]
    spec: Any
    shape: Shape
    dtype: DType
    chunk: Shape


@functools.lru_cache(1 << 10)  # So arrays of one shape share it, within and among checkpoints.
def array_info(driver: str, text: bytes, has_all_chunks: bool | None) -> ArrayInfo:
    metadata = json.loads(text)
    if has_all_chunks is None:
        has_all_chunks = metadata.get("fill_value") is None
    spec = array_spec(driver, metadata, fill_missing_data_reads=not has_all_chunks)
    if spec.domain is None or spec.dtype is None:
        raise ValueError("it has no shape or no dtype")
    chunk = spec.chunk_layout.read_chunk.shape
    return ArrayInfo(driver, metadata, spec, spec.shape, dtype_of(spec.dtype.numpy_dtype), chunk)


def array_spec(driver: str, metadata: Any, **options: bool) -> Any:
    """With this, opening an array costs no request, so none needs to be kept open."""
    known = {"open": True, "assume_metadata": True, "recheck_cached_data": False}
    return tensorstore().Spec({"driver": driver, "metadata": metadata, **known, **options})


class ZarrArray(Leaf):
    __slots__ = ("chunk", "info", "name", "store")

    def __init__(self, store: Store, name: str, info: ArrayInfo) -> None:
        super().__init__(info.shape, info.dtype)
        self.store = store
        self.name = name
        self.info = info
        self.chunk = info.chunk

    @classmethod
    def read_many(cls, requests: Sequence[tuple[Any, Slice]]) -> list[np.ndarray]:
        parts = [leaf.store.open(leaf.name, leaf.info.spec)[index_of(x)] for leaf, x in requests]
        reads = [part.read() for part in parts]
        pairs = zip(requests, reads, strict=True)
        return [leaf.store.wait(read).view(leaf.dtype.carrier) for (leaf, _), read in pairs]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArrayFolder(Stored):
    """A folder of arrays. Its files may be too many to keep, so it keeps their fingerprint."""

    fingerprint: str
    is_database: bool

    def version(self) -> list[Any]:
        return [self.fingerprint]

    def check_unchanged(self) -> None:
        if fingerprint(Folder(self.path).all_files()) != self.fingerprint:
            raise Changed(self.path)
