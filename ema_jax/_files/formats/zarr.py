"""A folder of zarr arrays, as big_vision and Levanter write: a folder for each, or one database.

An array's path is that of its folder. big_vision puts `~` in a folder's name for `/`.
"""

import contextlib
import copy
import json
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.formats.base import RECORD_KEY, Format, Result, Stored
from ema_jax._files.formats.zarr_reading import (
    DATABASE_FILE,
    METADATA_FILES,
    ArrayFolder,
    open_store,
)
from ema_jax._files.formats.zarr_writing import output_info, unfit_for_files, write_arrays
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import File
from ema_jax._files.storage.listing import Entry, Folder, entry_at, fingerprint
from ema_jax._paths import Path, name_of, path_of

_DEEPEST = 32
_LEVANTER_MANIFEST = "manifest.json"  # It repeats each array's type and chunk shape.
_ORBAX_FILES = "_METADATA", "checkpoint"


class Zarr(Format):
    name = "zarr"
    is_folder = True

    def recognises(self, entry: Entry) -> bool:
        """Whether it holds arrays, and no weights of another format."""
        if not isinstance(entry, Folder):
            return False
        if entry.file(DATABASE_FILE):  # Orbax keeps one for each process within its own.
            is_orbax = any(map(entry.file, _ORBAX_FILES)) or "ocdbt.process_" in entry.path.name
            return not is_orbax
        if not any(map(_leads_to_an_array, [entry, *entry.subfolders().values()])):
            return False
        names = [name.rpartition("/")[2] for name in entry.all_files()]
        return not any(
            conventions.has_weights_suffix(name) or name in _ORBAX_FILES for name in names
        )

    def is_finished(self, entry: Folder) -> bool | None:
        if entry.file(conventions.LEVANTER_STEP_FILE):
            return True
        if entry.file(_LEVANTER_MANIFEST):  # It comes before the arrays' values.
            return False
        step = conventions.BIG_VISION_STEP.fullmatch(entry.path.name)
        last = step and entry_at(entry.path.with_name(f"{step[1]}-LAST"))
        if not step or not isinstance(last, File):
            return None
        return step[2].encode() <= last.head.strip()  # It holds the last step that was finished.

    def has_record(self, entry: Folder) -> bool:
        folder = entry
        while not folder.file(METADATA_FILES["zarr"]) and folder.subfolders():
            folder = next(iter(folder.subfolders().values()))
        return not folder.file(METADATA_FILES["zarr"]) and super().has_record(entry)  # Version 3.

    def open(self, entry: Folder) -> Stored:
        store, files = open_store(entry, "tensorstore")

        def read(name: str) -> Any:
            if store.is_database:
                return json.loads(store.wait(store.keys.read(name)).value)
            with contextlib.closing(files[name]) as file:
                return file.whole.json_object()

        names = (
            sorted(map(bytes.decode, store.wait(store.keys.list()))) if store.is_database else files
        )
        drivers = {}  # Of each array, by its folder.
        for name in names:
            folder, _, base = name.rpartition("/")
            if base == METADATA_FILES["zarr"]:
                drivers[folder] = "zarr"
            elif base == METADATA_FILES["zarr3"] and read(name).get("node_type") == "array":
                drivers[folder] = "zarr3"
        arrays = store.arrays(drivers, has_all_chunks=None)
        records = (x.info.metadata.get("attributes", {}).get(RECORD_KEY) for x in arrays.values())
        record = next(filter(None, records), None)
        return ArrayFolder(
            path=entry.path,
            format=self,
            leaves={path_of(name.replace("~", "/")): array for name, array in arrays.items()},
            side_files=store.side_files(files, drivers),
            read_record=lambda: record,
            fingerprint=fingerprint(files),
            is_database=store.is_database,
        )

    def check(self, result: Result, template: Any) -> None:
        if template is not None and template.is_database:
            return
        if problem := unfit_for_files(_names(result, template).values()):
            raise ValueError(
                f"zarr stores each array in a folder of its name, but {problem}. Write "
                "safetensors, or use --format orbax."
            )

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        names = _names(result, template)
        infos = {x: output_info(x, result, template and template.leaves[x]) for x in names}
        first = next((path for path in infos if infos[path].driver == "zarr3"), None)
        if result.record and first is not None:  # Version 2 has attributes only in another file.
            metadata = copy.deepcopy(infos[first].metadata)
            metadata.setdefault("attributes", {})[RECORD_KEY] = result.record
            infos[first] = infos[first]._replace(metadata=metadata)

        files: dict[str, Any] = dict(template.side_files) if template else {}
        is_database = template is not None and template.is_database
        if is_database and _LEVANTER_MANIFEST in files:
            manifest = files[_LEVANTER_MANIFEST].json_object()
            by_name = {names[path]: info for path, info in infos.items()}
            for entry in manifest.get("arrays", ()):
                if info := by_name.get(entry.get("path")):
                    entry.update(dtype=info.dtype.name, chunk_shape=info.chunk or info.shape)
            files[_LEVANTER_MANIFEST] = json.dumps(manifest, indent=2).encode()
        draft.write_files(files)
        write_arrays(draft, result, names, infos, as_database=is_database)


def _leads_to_an_array(folder: Folder) -> bool:
    """Follows the first subfolder at each depth, which costs a bucket few requests."""
    for _ in range(_DEEPEST):
        if any(map(folder.file, METADATA_FILES.values())):
            return True
        if not folder.subfolders():
            break
        folder = next(iter(folder.subfolders().values()))
    return False


def _names(result: Result, template: Any) -> dict[Path, str]:
    if template is None:
        return {path: name_of(path) for path in result.types}
    return {path: array.name for path, array in template.leaves.items()}
