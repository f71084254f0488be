"""Orbax checkpoints: one tree of zarr arrays, and a step that holds such trees as its items.

Orbax itself is not used. It reads and writes only whole arrays through its public calls, and takes
seconds to import. The layout is at
https://orbax.readthedocs.io/en/latest/guides/checkpoint/checkpoint_format.html
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ema_jax._files import conventions
from ema_jax._files.formats.base import RECORD_KEY, Format, Result, Stored
from ema_jax._files.formats.folder import FolderOfFormats, main_model_names
from ema_jax._files.formats.msgpack import Msgpack
from ema_jax._files.formats.zarr_reading import (
    DATABASE_FILE,
    ArrayFolder,
    Store,
    ZarrArray,
    open_store,
)
from ema_jax._files.formats.zarr_writing import output_info, unfit_for_files, write_arrays
from ema_jax._files.mix.leaves import Missing
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import MAX_DEPTH, File, Span, too_deep
from ema_jax._files.storage.listing import Entry, Folder, fingerprint
from ema_jax._paths import Path, PyTree, flattened, name_of, nested, unwrapped_path

_TREE_FILE = conventions.ORBAX_TREE_FILE
_STEP_FILE = conventions.ORBAX_STEP_FILE
_COMMIT_FILE = conventions.ORBAX_COMMIT_FILE
_COMMITTED = {_COMMIT_FILE: conventions.ORBAX_COMMIT_TEXT}
_AGGREGATE = "checkpoint"  # Until Orbax 0.6, small arrays could be in this msgpack file.
# The names that Orbax gives a meaning to, beside the arrays' folders.
_RESERVED = (
    *conventions.ORBAX_FILES,
    DATABASE_FILE,
    _AGGREGATE,
    "_sharding",
    "_strings.json",
    "array_metadatas",
)
_UNNAMED_ITEM = "default"
METRICS_ITEM = "metrics"
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"

_SEQUENCE_KEY = 1
_DICT_KEY = 2
_ARRAY_TYPES = "jax.Array", "np.ndarray", "scalar"
_EMPTY_NODES = {"Dict": dict, "List": list, "Tuple": tuple}


class _Entry(NamedTuple):
    """A leaf, as the tree's metadata lists it."""

    keys: tuple[str | int, ...]  # An int is an index in a list.
    kind: str
    is_skipped: bool  # Whether it has no zarr array.

    @property
    def path(self) -> Path:
        return tuple(map(str, self.keys))

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def as_listed(self) -> dict[str, Any]:
        keys = [
            {"key": str(key), "key_type": _SEQUENCE_KEY if isinstance(key, int) else _DICT_KEY}
            for key in self.keys
        ]
        value = {"value_type": self.kind, "skip_deserialize": self.is_skipped}
        return {"key_metadata": keys, "value_metadata": value}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Opened(ArrayFolder):
    aggregate: Stored | None


class Orbax(Format):
    name = "orbax"
    is_folder = True

    def recognises(self, entry: Entry) -> bool:
        return isinstance(entry, Folder) and _TREE_FILE in entry.entries

    def is_finished(self, entry: Folder) -> bool | None:
        return _is_finished(entry)

    def has_record(self, entry: Folder) -> bool:
        return _has_record(entry)

    def open(self, entry: Folder) -> Stored:
        store, files = open_store(entry, "Orbax")
        description, entries = _described(files[_TREE_FILE], store)
        driver = "zarr3" if description.get("use_zarr3") else "zarr"
        arrays = store.arrays(
            {each.name: driver for each in entries if not each.is_skipped},
            has_all_chunks=bool(description.get("store_array_data_equal_to_fill_value")),
        )
        aggregate = None
        if _AGGREGATE in files and any(x.is_skipped and x.kind in _ARRAY_TYPES for x in entries):
            aggregate = Msgpack().open(files[_AGGREGATE], is_part_of_orbax=True)

        def node(each: _Entry) -> Any:
            if each.kind in _EMPTY_NODES:
                return _EMPTY_NODES[each.kind]()
            aggregated = aggregate.leaves.get(each.path) if aggregate else None
            leaf = aggregated if each.is_skipped else arrays.get(each.name)
            if leaf is None and each.kind in _ARRAY_TYPES:
                return Missing(store.damaged(f"the array {each.name} is missing"))
            return leaf

        tree = _tree({each.keys: node(each) for each in entries})
        side_files = store.side_files(files, arrays)
        if aggregate is not None:
            del side_files[_AGGREGATE]
        return _Opened(
            path=entry.path,
            format=self,
            leaves={path: leaf for path, leaf in flattened(tree).items() if leaf is not None},
            nesting=tree,
            side_files=side_files,
            read_record=lambda: _record_in(side_files.get(_STEP_FILE) or side_files[_TREE_FILE]),
            fingerprint=fingerprint(files),
            is_database=store.is_database,
            aggregate=aggregate,
        )

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        if template is None:
            _write_new(draft, result)
        else:
            _write_like(draft, result, template)


class OrbaxStep(FolderOfFormats):
    """What a `CheckpointManager` or a `Composite` writes."""

    name = "orbax step"
    tolerates_damage = False

    def recognises(self, entry: Entry) -> bool:
        if not isinstance(entry, Folder) or main_model_names(entry):
            return False
        if _STEP_FILE in entry.entries:
            return True
        # Old steps have no such file. A checkpoint of its own has one, and an item has none.
        items = _items(entry).values()
        return bool(items) and not any(_STEP_FILE in item.entries for item in items)

    def is_finished(self, entry: Folder) -> bool | None:
        return _is_finished(entry)

    def has_record(self, entry: Folder) -> bool:
        return _has_record(entry) if entry.file(_STEP_FILE) else super().has_record(entry)

    def main_name(self, folder: Folder) -> str | None:
        return _UNNAMED_ITEM if list(_items(folder)) == [_UNNAMED_ITEM] else None

    def is_left_alone(self, entry: Entry) -> bool:
        return False

    def open(self, entry: Folder, *, is_outermost: bool = True) -> Stored:
        stored = super().open(entry, is_outermost=is_outermost)
        step_file = stored.side_files.get(_STEP_FILE)
        return dataclasses.replace(stored, read_record=lambda: step_file and _record_in(step_file))

    def side_files_for(self, result: Result, template: Stored) -> dict[str, Any]:
        return _as_output(super().side_files_for(result, template), result)


def _items(step: Folder) -> dict[str, Folder]:
    return {name: item for name, item in step.subfolders().items() if _TREE_FILE in item.entries}


def _is_finished(folder: Folder) -> bool | None:
    """Orbax writes the commit's time, and then, on a bucket or since release 0.12, its file.

    See `CommitFileTemporaryPath.finalize` in orbax/checkpoint/_src/path/atomicity.py.
    """
    if _COMMIT_FILE in folder.entries:
        return True
    if folder.is_remote:
        return False  # Orbax would not restore it, and may delete it.
    if any(_COMMIT_FILE in item.entries for item in _items(folder).values()):
        return None  # Its Orbax writes such files, so a copy of the step may be under way.
    # An Orbax so old that it writes no step file named a folder only once it was whole.
    return None if awaits_commit(folder) else True


def awaits_commit(folder: Folder) -> bool:
    """Whether Orbax has begun this step, and noted its end in neither way."""
    file = folder.file(_STEP_FILE)
    if file is None or _COMMIT_FILE in folder.entries:
        return False
    return not file.whole.json_object().get("commit_timestamp_nsecs")


def _described(file: File, store: Store) -> tuple[dict[str, Any], list[_Entry]]:
    """The tree's metadata, and the leaves that it lists."""

    def key(part: Any) -> str | int:
        return int(part["key"]) if part["key_type"] == _SEQUENCE_KEY else str(part["key"])

    def entry(listed: Any) -> _Entry:
        value = listed["value_metadata"]
        is_skipped = value["skip_deserialize"] or value["value_type"] == "string"
        return _Entry(tuple(map(key, listed["key_metadata"])), value["value_type"], is_skipped)

    content = file.whole.read()
    try:
        description = json.loads(content)
        entries = [entry(listed) for listed in description["tree_metadata"].values()]
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise store.damaged(f"{_TREE_FILE}: {error!r}") from None
    if any(len(each.keys) > MAX_DEPTH for each in entries):
        raise too_deep(file.path)
    return description, entries


def _tree(nodes: Mapping[tuple[str | int, ...], Any]) -> PyTree:
    """Dicts and lists, as Orbax would restore them without a target."""
    if () in nodes:
        return nodes[()]
    below: dict[Any, dict[Any, Any]] = {}
    for keys, node in nodes.items():
        below.setdefault(keys[0], {})[keys[1:]] = node
    if below and all(isinstance(key, int) for key in below):
        return [_tree(below[index]) if index in below else None for index in range(max(below) + 1)]
    return {str(key): _tree(below[key]) for key in sorted(below, key=str)}


def _has_record(folder: Folder) -> bool:
    file = folder.file(_STEP_FILE) or folder.file(_TREE_FILE)
    return file is not None and _record_in(file.whole) is not None


def _record_in(file: Span) -> Any:
    custom = file.json_object().get("custom_metadata")
    return custom.get(RECORD_KEY) if isinstance(custom, dict) else None


def _with_record(content: dict[str, Any], record: Mapping[str, Any] | None) -> bytes:
    """One of Orbax's two files of metadata, with this record in place of any earlier one."""
    custom = content.get("custom_metadata") or {}
    if isinstance(custom, dict) and (record or RECORD_KEY in custom):
        custom = {key: value for key, value in custom.items() if key != RECORD_KEY}
        content["custom_metadata"] = custom | ({RECORD_KEY: record} if record else {})
    return json.dumps(content).encode()


def _as_output(side_files: Mapping[str, Any], result: Result) -> dict[str, Any]:
    """A template's side files, with our commit file, and the record in any step file."""
    files: dict[str, Any] = {**side_files, **_COMMITTED}
    if _STEP_FILE in files:
        step = files[_STEP_FILE].json_object()
        if step.get("metrics"):  # They were measured on the last input.
            step["metrics"] = {}
        if isinstance(step.get("item_handlers"), dict) and "Json" in str(
            step["item_handlers"].get(METRICS_ITEM)
        ):
            del step["item_handlers"][METRICS_ITEM]
        files[_STEP_FILE] = _with_record(step, result.record)
    return files


def _needs_database(names: Mapping[Path, str]) -> bool:
    """A file for each chunk lets processes share the work. OCDBT is for names that no file has."""
    return unfit_for_files(names.values(), _RESERVED) is not None


def _write_like(draft: Draft, result: Result, template: _Opened) -> None:
    arrays = {path: leaf for path, leaf in template.leaves.items() if isinstance(leaf, ZarrArray)}
    names = {path: array.name for path, array in arrays.items()}
    as_database = _needs_database(names)
    files = _as_output(template.side_files, result)
    description = files[_TREE_FILE].json()
    if "use_ocdbt" in description:  # Where it is not stated, Orbax looks for the database.
        description["use_ocdbt"] = as_database
    files[_TREE_FILE] = _with_record(description, None if _STEP_FILE in files else result.record)
    draft.write_files(files)
    if template.aggregate is not None:
        aggregated = result.branch((), template.aggregate.leaves)
        Msgpack().write(draft / _AGGREGATE, aggregated, template.aggregate)
    infos = {path: output_info(path, result, array) for path, array in arrays.items()}
    write_arrays(draft, result, names, infos, as_database=as_database)


def _write_new(draft: Draft, result: Result) -> None:
    tree = nested(dict.fromkeys(result.types, 0)) if result.tree is None else result.tree
    entries = list(_new_entries(tree))
    names = {}
    for each in entries:
        if not each.is_skipped:
            path = each.path if each.path in result.types else unwrapped_path(each.path)
            names[path] = each.name
    if len(set(names.values())) < len(names):
        raise ValueError("Orbax would store two leaves under one name. Write safetensors.")
    if "" in names.values():
        raise ValueError("An Orbax output holds a tree, not one array. Choose a larger item.")
    for path, array_type in result.types.items():
        if not array_type.size:
            raise ValueError(f"Orbax cannot hold the empty {name_of(path)!r}. Write safetensors.")

    description = {
        "tree_metadata": {str(each.path): each.as_listed() for each in entries},
        "use_ocdbt": _needs_database(names),
        "use_zarr3": False,
        "store_array_data_equal_to_fill_value": True,
        "custom_metadata": None,
    }
    # Orbax needs a commit's time. A fixed one gives the same bytes for the same inputs.
    step = {"item_handlers": _HANDLER, "metrics": {}, "performance_metrics": {}}
    step |= {"init_timestamp_nsecs": 1, "commit_timestamp_nsecs": 1, "custom_metadata": {}}
    files = {
        _TREE_FILE: json.dumps(description).encode(),
        _STEP_FILE: _with_record(step, result.record),
    }
    draft.write_files(files | _COMMITTED)
    infos = {path: output_info(path, result, None) for path in names}
    write_arrays(draft, result, names, infos, as_database=description["use_ocdbt"])


def _new_entries(node: PyTree, keys: tuple[str | int, ...] = ()) -> Iterator[_Entry]:
    if node is None:
        yield _Entry(keys, "None", True)
    elif not isinstance(node, dict | list | tuple):
        yield _Entry(keys, "np.ndarray", False)
    elif not node:
        yield _Entry(keys, type(node).__name__.title(), True)
    else:
        for key in sorted(node) if isinstance(node, dict) else range(len(node)):
            yield from _new_entries(node[key], (*keys, key))
