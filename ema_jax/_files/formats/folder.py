"""A folder that holds checkpoints of other formats, and the files beside them.

It is one tree. Its main model's keys lie at the root, and each other file of weights and each
subfolder is a branch, named without its suffix.
"""

import dataclasses
import json
import mimetypes
import pathlib
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.formats.base import Format, Part, Result, Stored
from ema_jax._files.formats.safetensors import Sharded
from ema_jax._files.formats.unread import unreadable_error
from ema_jax._files.mix.leaves import Leaf
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.drafts import Draft
from ema_jax._files.storage.files import File, Span
from ema_jax._files.storage.listing import Entry, Folder
from ema_jax._files.storage.locations import Location, absolute, is_remote
from ema_jax._paths import Path
from ema_jax._text import warn

_DEEPEST_MODEL = 3  # Folders below a step, where its weights are looked for.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OpenedFolder(Stored):
    """A folder's parts and side files, and what is neither.

    Attributes:
        duplicates: The names of further copies of a part's weights. A copy of one in an output
            would be the last model under the average's name.
        steps: The names of a run's steps that lie in it, and are no part of it.
        unreadable: Weights that could not be opened, and why. Their files are side files.
    """

    duplicates: Sequence[str] = ()
    steps: Sequence[str] = ()
    unreadable: Mapping[str, Exception] = dataclasses.field(default_factory=dict)


class FolderOfFormats(Format):
    name = "folder"
    needs_template = True
    is_folder = True
    tolerates_damage = True  # Whether one part can be used although another is unreadable.

    def __init__(self, format_of: Callable[[Entry], Format | None]) -> None:
        """`format_of` gives the format of anything but a folder of this kind."""
        self._format_of = format_of

    def recognises(self, entry: Entry) -> bool:
        return self._holds_weights(entry, _DEEPEST_MODEL)

    def is_finished(self, entry: Folder) -> bool | None:
        formats = {each: self._format_of(each) for each in entry.subfolders().values()}
        marks = {format.is_finished(each) for each, format in formats.items() if format}
        if False in marks or any(map(_is_temporary, entry.visible)):
            return False
        return None

    def has_record(self, entry: Folder) -> bool:
        names = main_model_names(entry)[:1] or [
            x for x in entry.visible if x not in conventions.RESUME_FILES
        ]
        for name in names:  # Each part of an output has the record, so the first will do.
            inner = entry.entries[name]
            if format := self._format_of_part(name, inner):
                return format.has_record(inner)
            if isinstance(inner, Folder) and self.recognises(inner):
                return self.has_record(inner)
        return False

    def main_name(self, folder: Folder) -> str | None:
        """The file whose keys lie at the root, if there is one."""
        names = main_model_names(folder)
        if names and all(map(conventions.is_shard, names)):
            raise lacks_index(folder.path, names[0])
        if len(names) != 1:
            return None
        parsed = conventions.safetensors_name(names[0])
        if parsed and not parsed.is_index:
            for other in folder.visible:
                if conventions.safetensors_name(other) == parsed._replace(is_index=True):
                    warn(f"{folder.path} holds both {names[0]} and {other}. The first is read.")
        return names[0]

    def is_left_alone(self, entry: Entry) -> bool:
        """Whether this entry of the outermost folder is a run's step, and so no part of it."""
        name = entry.path.name
        if not is_step_name(name) or is_named_as_a_step(entry.path.parent.name):
            return False
        return is_named_as_a_step(name) or self._format_of_part(name, entry) is not None

    def open(self, entry: Folder, *, is_outermost: bool = True) -> Stored:
        main = self.main_name(entry)
        entries = {
            name: each
            for name, each in entry.visible.items()
            if name == main or not (is_outermost and self.is_left_alone(each))
            if not _leads_back(each, entry)
        }
        contents = _Contents(entries, main, self._open_part, tolerates_damage=self.tolerates_damage)
        parts = _parts(contents.opened, main)
        return OpenedFolder(
            path=entry.path,
            format=self,
            leaves=leaves_of_parts(parts),
            metadata=contents.opened[main].metadata if main else {},
            side_files=_hidden_files(entry) | contents.side_files,
            parts=parts,
            duplicates=contents.duplicates,
            steps=[name for name in entry.visible if name not in entries and is_step_name(name)],
            unreadable=contents.unreadable,
        )

    def check(self, result: Result, template: Any) -> None:
        for part in template.parts:
            part.stored.format.check(result.branch(part.prefix, part.stored.leaves), part.stored)

    def write(self, draft: Draft, result: Result, template: Any) -> None:
        if not is_remote(draft.path):  # An Orbax item may be an empty folder.
            pathlib.Path(draft.path).mkdir(parents=True, exist_ok=True)
        draft.write_files(self.side_files_for(result, template))
        for name, prefix, stored in template.parts:
            stored.format.write(draft / name, result.branch(prefix, stored.leaves), stored)

    def side_files_for(self, result: Result, template: Stored) -> dict[str, Any]:
        """The template's side files, with new bytes for those that would be wrong as copies."""
        files: dict[str, Any] = {
            name: result.new_files.get((name,), span) for name, span in template.side_files.items()
        }
        if conventions.ORBAX_COMMIT_FILE in files:  # Orbax's own holds the path that it saved to.
            files[conventions.ORBAX_COMMIT_FILE] = conventions.ORBAX_COMMIT_TEXT
        main = next((part.stored.leaves for part in template.parts if not part.prefix), {})
        if "config.json" in files and any(result.types[x].dtype == result.dtype for x in main):
            config = _with_dtype(files["config.json"].json(), str(result.dtype))
            files["config.json"] = json.dumps(config, indent=2).encode() + b"\n"
        return files

    def _holds_weights(self, entry: Entry, depth: int) -> bool:
        if not isinstance(entry, Folder) or not depth:
            return False
        return bool(main_model_names(entry)) or any(
            self._format_of_part(name, each) or self._holds_weights(each, depth - 1)
            for name, each in entry.visible.items()
            if not _is_temporary(name)
        )

    def _format_of_part(self, name: str, entry: Entry) -> Format | None:
        if isinstance(entry, Folder):
            return self._format_of(entry)
        format = self._format_of(entry) if may_hold_weights(name) else None
        if format is None:
            entry.close()
        return format

    def _open_part(self, name: str, entry: Entry) -> Stored | None:
        format = self._format_of_part(name, entry)
        if format is not None:
            return format.open(entry)
        if isinstance(entry, Folder):
            return FolderOfFormats(self._format_of).open(entry, is_outermost=False)
        return None


def _is_temporary(name: str) -> bool:
    return ".orbax-checkpoint-tmp" in name


def _leads_back(entry: Entry, folder: Folder) -> bool:
    """Whether this is a link to a folder that it lies in."""
    if not isinstance(entry, Folder) or entry.is_remote:
        return False
    return absolute(entry.path) in map(absolute, [folder.path, *folder.path.absolute().parents])


def _hidden_files(folder: Folder) -> dict[str, Span]:
    """Such as .gitattributes, but not a file manager's. Hidden folders are caches and drafts."""
    return {
        name: entry.whole
        for name, entry in folder.entries.items()
        if isinstance(entry, File) and name.startswith(".") and name not in conventions.CLUTTER
    }


def _parts(opened: Mapping[str, Stored], main: str | None) -> list[Part]:
    """The main model's keys win a clash, and the branch then keeps its suffix or gains one."""
    taken = {path[0] for path in opened[main].leaves if path} if main else set()
    parts = []
    for name, stored in opened.items():
        if name == main:
            parts.append(Part(name, (), stored))
            continue
        key = conventions.without_suffix(name)
        if key in taken:
            key = name
        while key in taken:
            key += ".folder"
        taken.add(key)
        parts.append(Part(name, (key,), stored))
    return parts


def leaves_of_parts(parts: Iterable[Part]) -> Mapping[Path, Leaf]:
    holders = [part for part in parts if part.stored.leaves]
    if len(holders) == 1 and not holders[0].prefix:
        return holders[0].stored.leaves  # No copy, since it may be large.
    return {
        (*part.prefix, *path): leaf for part in holders for path, leaf in part.stored.leaves.items()
    }


def _with_dtype(config: Any, dtype: str) -> Any:
    """transformers loads a model in the dtype that its config names, under either key."""
    if not isinstance(config, dict):
        return config
    return {
        key: dtype if key in ("dtype", "torch_dtype") else _with_dtype(value, dtype)
        for key, value in config.items()
    }


class _Contents:
    """Opens one copy of each model in a folder.

    Attributes:
        opened: The files and subfolders that were opened, by name.
        duplicates: The names of further copies of those.
        side_files: All other files, but for the shards of an index that was opened.
        unreadable: Why each of those that may hold weights could not be opened.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        main: str | None,
        open_entry: Callable[[str, Entry], Stored | None],
        *,
        tolerates_damage: bool,
    ) -> None:
        self._entries = entries
        self._main = main
        self._open_entry = open_entry
        self._tolerates_damage = tolerates_damage
        self._errors: dict[str, Exception] = {}
        self.opened: dict[str, Stored] = {}
        self._open_all()
        self.opened = dict(sorted(self.opened.items()))

        rest = [name for name in entries if not self._is_read(name)]
        self.duplicates = list(filter(self._is_duplicate, rest))
        self.side_files: dict[str, Span] = {}
        self.unreadable: dict[str, Exception] = {}
        for name in rest:
            if name not in self.duplicates:
                self._keep_as_it_is(name)

    def _open_all(self) -> None:
        if self._main is not None:
            self._open(self._main)
            if self._main not in self.opened:
                entry = self._entries[self._main]
                raise self._errors.get(self._main) or unreadable_error(entry)
        # One at a time, since each may make a later one a duplicate. Among copies of one model,
        # safetensors comes first, and then the plainest name.
        weights = filter(conventions.has_weights_suffix, self._entries)
        for name in sorted(
            weights, key=lambda x: (not conventions.safetensors_name(x), not _is_plain(x), x)
        ):
            if self._is_wanted(name):
                self._open(name)
        others = [name for name in self._entries if not conventions.has_weights_suffix(name)]
        is_remote = any(entry.is_remote for entry in self._entries.values())
        each_of(self._open, filter(self._is_wanted, others), overlap=is_remote)

    def _open(self, name: str) -> None:
        try:
            stored = self._open_entry(name, self._entries[name])
        except (ValueError, OSError, ImportError) as error:
            if not self._tolerates_damage:
                raise
            self._errors[name] = error
        else:
            if stored is not None:
                self.opened[name] = stored

    def _is_wanted(self, name: str) -> bool:
        if self._is_read(name) or conventions.is_shard(name):
            return False
        # model.msgpack beside model.safetensors may be a train state, so both are averaged.
        is_in_another_format = _is_plain(name) and not conventions.safetensors_name(name)
        return is_in_another_format or not self._is_duplicate(name)

    def _is_read(self, name: str) -> bool:
        indexes = (stored for stored in self.opened.values() if isinstance(stored, Sharded))
        return name in self.opened or any(name in index.shards for index in indexes)

    def _is_duplicate(self, name: str) -> bool:
        if name in conventions.RESUME_FILES:
            return False
        if self._main is not None and name in conventions.EXPORTS:
            return True
        models = (
            conventions.model_stem(each)
            for each in self.opened
            if conventions.has_weights_suffix(each)
        )
        return conventions.has_weights_suffix(name) and conventions.model_stem(name) in models

    def _keep_as_it_is(self, name: str) -> None:
        entry = self._entries[name]
        if isinstance(entry, File):
            self.side_files[name] = entry.whole
        else:
            self.side_files |= {f"{name}/{key}": x.whole for key, x in entry.all_files().items()}
        may_hold_weights = name in self._errors or conventions.has_weights_suffix(name)
        if may_hold_weights and name not in conventions.RESUME_FILES:
            self.unreadable[name] = self._errors.get(name) or unreadable_error(entry)


def _is_plain(name: str) -> bool:
    """Whether it is a file of weights whose name has no shard, precision or framework in it."""
    stem = conventions.without_suffix(name)
    return conventions.has_weights_suffix(name) and stem == conventions.model_stem(name)


def lacks_index(folder: Location, shard: str) -> ValueError:
    return ValueError(
        f"{folder} holds shards, such as {shard}, but no index. Restore the "
        "*.safetensors.index.json that was saved with them."
    )


def main_model_names(folder: Folder) -> list[str]:
    """The files that may be the folder's own model: one, where transformers has a rule."""
    parsed = {name: each for name in folder.visible if (each := conventions.safetensors_name(name))}
    if any(each.is_index for each in parsed.values()):
        parsed = {name: each for name, each in parsed.items() if not conventions.is_shard(name)}

    ranks = {
        name: (conventions.MAIN_STEMS.index(each.stem), bool(each.variant), each.is_index)
        for name, each in parsed.items()
        if each.stem in conventions.MAIN_STEMS and not conventions.is_shard(name)
    }
    if ranks:
        return [name for name, rank in ranks.items() if rank == min(ranks.values())]
    indexes = [name for name, each in parsed.items() if each.is_index]
    return (
        indexes
        or list(parsed)
        or [name for name in folder.visible if name == conventions.FLAX_MODEL_FILE]
    )


def may_hold_weights(name: str) -> bool:
    """False for text, pictures and the like, whose content then needs no look."""
    kind = mimetypes.guess_type(name)[0] or ""
    return conventions.has_weights_suffix(name) or not re.match(
        r"(text|image|audio|video)/|.*json$", kind
    )


def is_step_name(name: str) -> bool:
    return conventions.without_suffix(name) in conventions.STEP_FOLDERS


def is_named_as_a_step(name: str) -> bool:
    """Whether it has a word such as `checkpoint` before its number."""
    return is_step_name(name) and not conventions.without_suffix(name).isdecimal()
