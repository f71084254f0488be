"""Writing a file or a folder so that it appears whole or not at all."""

import contextlib
import importlib
import os
import pathlib
import shutil
import tempfile
import zlib
from collections.abc import Iterator

from etils import epath

from ema_jax._storage._location import Location, PathLike, absolute, is_remote, location

_DRAFT = ".ema-jax-"


@contextlib.contextmanager
def replacing(*paths: PathLike) -> Iterator[list[pathlib.Path]]:
    """Gives a local draft to write for each path. They take the paths' places if all goes well.

    A link is replaced, not written through. A file that is replaced keeps its permissions.
    """
    targets = [location(path) for path in paths]
    if is_remote(targets[0]):
        with tempfile.TemporaryDirectory(prefix=_DRAFT) as folder:
            drafts = [pathlib.Path(folder, target.name) for target in targets]
            yield drafts
            _upload(drafts, targets)
        return

    targets = [absolute(x) if x.is_dir() else absolute(x.parent) / x.name for x in targets]
    parent, prefix = pathlib.Path(targets[0].parent), _hidden(targets[0]).name
    parent.mkdir(parents=True, exist_ok=True)
    for left in parent.glob(f"{_DRAFT}*"):  # By a killed run. Those of 0.1 have no checksum.
        if left.name.startswith(prefix) or os.path.exists(left / targets[0].name):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as folder:
        drafts = [pathlib.Path(folder, target.name) for target in targets]
        drafts[0].touch()
        usual_mode = drafts[0].stat().st_mode  # safetensors alone would let only the owner read.
        drafts[0].unlink()
        yield drafts
        for draft, target in zip(drafts, targets, strict=True):
            for file in filter(os.path.isfile, [draft, *draft.rglob("*")]):
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
            if draft.is_file() or os.path.exists(target):
                draft.chmod(os.stat(target).st_mode if os.path.exists(target) else usual_mode)
        _rename_together(drafts, targets)


@contextlib.contextmanager
def filling(folder: Location) -> Iterator[Location]:
    """Gives the place to write a new folder to. What marks it as whole must be written last.

    A bucket cannot rename a folder. So there it is written in place, with a mark beside it that
    lets a rerun clear it.
    """
    if not is_remote(folder):
        with replacing(folder) as (draft,):
            yield draft
        return
    remove(folder)
    _hidden(folder).write_text("The folder that this names is unfinished: " + folder.name)
    try:
        yield folder
    except BaseException:
        remove(folder)
        _hidden(folder).unlink()
        raise
    _hidden(folder).unlink()


def is_taken(folder: Location) -> bool:
    """Whether a new folder here would replace something, other than a killed run's draft."""
    if is_remote(folder) and _hidden(folder).exists():
        return False
    return folder.exists() and (not folder.is_dir() or any(folder.iterdir()))


def remove(folder: Location) -> None:
    if (found := epath.Path(location(folder))).exists():
        found.rmtree()


def _hidden(target: Location) -> Location:
    return target.with_name(f"{_DRAFT}{zlib.crc32(os.fsencode(target.name)):08x}-")


def _upload(drafts: list[pathlib.Path], targets: list[Location]) -> None:
    """Unlike a file that epath opens, these calls store nothing if they are interrupted."""
    bucket = importlib.import_module("fsspec").filesystem("gs")
    if len(targets) == 1:
        return bucket.put_file(str(drafts[0]), str(targets[0]))
    for draft, target in zip(drafts, targets, strict=True):
        bucket.put_file(str(draft), str(_hidden(target)))
    with contextlib.ExitStack() as all_of_them:  # Even after a Ctrl-C during one.
        for target in targets:
            all_of_them.callback(bucket.rm_file, str(_hidden(target)))
            all_of_them.callback(bucket.cp_file, str(_hidden(target)), str(target))


def _rename_together(drafts: list[pathlib.Path], targets: list[Location]) -> None:
    try:
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
    except BaseException:  # After a Ctrl-C between two renames, the rest must follow the first.
        for draft, target in zip(drafts, targets, strict=True):
            if draft.exists() and not drafts[0].exists():
                draft.replace(target)
        raise
