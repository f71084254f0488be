"""Labelling the files of a checkpoint's folder."""

from typing import Any, Literal, NamedTuple

from ema_jax._files import conventions
from ema_jax._files.formats.base import Stored
from ema_jax._files.formats.folder import OpenedFolder
from ema_jax._files.labels.layout import Reason


class SideFile(NamedTuple):
    """An entry of a checkpoint's folder. Orbax's and zarr's own files are not listed."""

    name: str
    role: Literal["arrays", "config", "tokenizer", "resume", "duplicate", "unread", "step", "other"]
    why: Reason


def label_files(stored: Stored) -> list[SideFile]:
    found = []
    unreadable = unreadable_parts(stored)
    for part in stored.walk():
        folder = part.stored
        if not isinstance(folder, OpenedFolder):
            continue
        labels = {name: label_by_name(part.full_name(name)) for name in folder.side_files}
        for each in folder.parts:
            if not isinstance(each.stored, OpenedFolder) or each.name in conventions.RESUME_FILES:
                role, why = label_by_name(each.name)
                if role != "resume":
                    role = "arrays"
                    why = Reason(f"is in the format {each.stored.format.name}", "structure")
                labels[each.name] = role, why
        for name in labels:
            if part.full_name(name.partition("/")[0]) in unreadable:
                labels[name] = "unread", Reason("weights in a format that is not read", "structure")
        for name in folder.duplicates:
            labels[name] = "duplicate", Reason("named as another copy of the weights")
        for name in folder.steps:
            labels[name] = "step", Reason("a step of a run, and no part of this one", "convention")
        for name, (role, why) in sorted(labels.items()):
            found.append(SideFile(part.full_name(name), role, why))
    return found


def label_by_name(name: str) -> tuple[Any, Reason]:
    """A file's role, by its name from the outermost folder."""
    for role, names in (
        ("resume", conventions.RESUME_FILES),
        ("tokenizer", conventions.VOCABULARIES),
        ("tokenizer", conventions.TOKENIZER_MODELS),
        ("config", conventions.CONFIGS),
    ):
        for each in (name.rpartition("/")[2], name):
            if each in names:
                return role, Reason(f"{names.library(each)} writes it", "convention")
    return "other", Reason("any other file", "default")


def unreadable_parts(stored: Stored) -> dict[str, Exception]:
    """The weights within a folder that could not be opened, by name. Resume files hold none."""
    return {
        part.full_name(name): error
        for part in stored.walk()
        if isinstance(part.stored, OpenedFolder)
        and not any(folder in conventions.RESUME_FILES for folder in part.name.split("/"))
        for name, error in part.stored.unreadable.items()
    }
