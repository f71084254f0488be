"""What an output folder held when it was written, so that `--force` deletes nothing of a user's."""

import zlib
from collections.abc import Mapping
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.formats import output_of_ours
from ema_jax._files.formats.base import Result, Stored
from ema_jax._files.formats.folder import FolderOfFormats, OpenedFolder
from ema_jax._files.storage.files import Span
from ema_jax._files.storage.listing import Folder

_LARGEST_READ = 32 << 20  # Bytes. A larger file, such as an optimizer's, is known by its size.


def contents_of(template: Stored | None, result: Result | None = None) -> dict[str, Any]:
    """The record's `entries` and `files`: of a folder or, with `result`, of one made from it."""
    if template is None:
        return {"entries": [], "files": {}}
    names = {*template.side_files, *(part.name for part in template.parts)}
    entries = {name.partition("/")[0] for name in names} - conventions.ORBAX_FILES
    files = {}
    for part in template.walk():
        folder = part.stored
        if isinstance(folder.format, FolderOfFormats):
            contents = folder.side_files
            if result is not None:
                own_result = result.branch(part.prefix, folder.leaves)
                contents = folder.format.side_files_for(own_result, folder)
            for name, content in contents.items():
                if name not in conventions.ORBAX_FILES:
                    files[part.full_name(name)] = _checksum(content)
    return {"entries": sorted(entries), "files": files}


def _checksum(content: Span | bytes) -> int:
    if isinstance(content, bytes):
        return zlib.crc32(content)
    return content.size if content.size > _LARGEST_READ else zlib.crc32(content.read())


def is_our_folder(new_record: Mapping[str, Any] | None, folder: Folder) -> bool:
    """Whether this is an earlier output of ours, of which the new one would lose nothing.

    So nothing was added, and each side file is as we wrote it, or as we would write it now.
    """
    stored = output_of_ours(folder)
    record = stored and stored.record()
    if not stored or not record:
        return False
    entries, files = record.get("entries"), record.get("files", {})
    if not (isinstance(entries, list) and isinstance(files, dict)):  # A file of ours has none.
        return False
    folders = [x.stored for x in stored.walk() if isinstance(x.stored, OpenedFolder)]
    if any(each.steps or each.duplicates for each in folders):
        return False
    now = contents_of(stored)
    hidden_folders = folder.entries.keys() - folder.visible.keys() - set(stored.side_files)
    added = [name for name in (*now["entries"], *hidden_folders) if name not in entries]
    new_files = (new_record or {}).get("files", {})
    is_unedited = all(
        checksum in (files.get(name), new_files.get(name))
        for name, checksum in now["files"].items()
    )
    return is_unedited and all(name in conventions.CLUTTER for name in added)
