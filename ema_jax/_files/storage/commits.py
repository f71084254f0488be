"""Making an output appear whole or not at all, whatever is killed or paused.

On a disk, a draft is renamed into place. A bucket cannot rename a folder, so there a writer commits
by creating a small file that names its finished draft. Only one writer can create that file, and
whoever finds it copies that draft into place, then deletes the draft, and then the file. So a
rerun completes a killed writer's commit. A writer that wakes up late changes nothing, since its
copies may only create objects, their source is gone, and its deletes name an object's generation.
"""

import contextlib
import errno
import json
import os
import pathlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from ema_jax._files import conventions
from ema_jax._files.storage import bucket
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.drafts import (
    LOCK_FILE,
    REPLACED,
    Draft,
    check_not_cleared,
    drafts_of,
    hidden_prefix,
    local_draft,
    new_hidden_name,
    temporary_folder,
)
from ema_jax._files.storage.files import BucketFile, Changed, File, refuse_zonal
from ema_jax._files.storage.listing import Folder, entry_at, exists
from ema_jax._files.storage.locations import Location, PathLike, absolute, is_remote, location

IsOurs: TypeAlias = Callable[[Folder], bool]  # Whether a folder in the way may be replaced.


@contextlib.contextmanager
def drafting(*paths: PathLike) -> Iterator[list[Draft]]:
    """Gives a local draft of each file. They take the files' places together, if all goes well.

    A link is replaced, not written through. A file that is replaced keeps its permissions.
    """
    targets = [location(path) for path in paths]
    if is_remote(targets[0]):
        with temporary_folder() as folder:
            drafts = [folder / target.name for target in targets]
            yield list(map(Draft, drafts))
            _upload_together(drafts, targets)
        return
    targets = [pathlib.Path(absolute(target.parent), target.name) for target in targets]
    with local_draft(targets[0]) as folder:
        drafts = [folder / target.name for target in targets]
        yield list(map(Draft, drafts))
        check_not_cleared(folder, targets[0])
        for draft, target in zip(drafts, targets, strict=True):
            # The lock file has a new file's usual permissions.
            _copy_permissions(target if target.exists() else folder / LOCK_FILE, draft)
        _rename_together(drafts, targets)


@contextlib.contextmanager
def replacing(*paths: PathLike) -> Iterator[list[pathlib.Path]]:
    """`drafting`, for files that another library writes by their paths."""
    with drafting(*paths) as drafts:
        files = [pathlib.Path(draft.path) for draft in drafts]
        yield files
        for file in files:
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())


def write_text(path: PathLike, text: str) -> None:
    with drafting(path) as (draft,):
        draft.write(text.encode())


def filling(
    target: Location, identity: str, is_ours: IsOurs | None = None
) -> contextlib.AbstractContextManager[Location | None]:
    """Gives the place to write a new folder to, and commits it afterwards.

    Args:
        target: The folder. One that holds anything is refused, unless `is_ours` accepts it.
        identity: Equal for two writes only if they write the same. If such a write was killed
            after its commit, it is completed, and this gives None.
        is_ours: Whether a folder in the way is an earlier output that may be replaced.
    """
    if is_remote(target):
        return _filling_bucket(target, identity, is_ours)
    return _filling_local(pathlib.Path(absolute(target)), is_ours)


def check_is_free(target: Location, is_ours: IsOurs | None = None) -> None:
    """Refuses a new folder that would replace something, other than an output that `is_ours`."""
    found = entry_at(target)
    if isinstance(found, File):
        raise ValueError(f"The output {target} is a file that exists. Choose another name.")
    # A bucket with a hierarchical namespace keeps folders that hold nothing.
    if found is None or not (found.all_files() if found.is_remote else found.entries):
        return
    if found.is_remote and exists(_commit_file(target)):
        return  # A commit is under way, and `filling` decides once it is complete.
    if is_ours is None:
        raise ValueError(
            f"The output {target} is a folder that exists. Choose another name or, to replace "
            "an earlier output of ema-jax, use --force."
        )
    if not is_ours(found):
        raise ValueError(
            f"The output {target} is a folder that exists, and --force cannot tell that ema-jax "
            "wrote all that it holds: it has no record, or has changed since. Choose another "
            "name, or remove it yourself."
        )


@contextlib.contextmanager
def scratch_beside(target: Location) -> Iterator[Location]:
    """A hidden folder beside the target. If this process is killed, the next writer clears it."""
    if not is_remote(target):
        with local_draft(pathlib.Path(absolute(target.parent), target.name)) as folder:
            yield folder
        return
    folder = new_hidden_name(target)
    try:
        yield folder
    finally:
        remove(folder)


def clear_up(target: Location) -> None:
    """Does what the next writer of the target would do about a killed one."""
    if is_remote(target):
        _complete_commit(target)
    else:
        with local_draft(pathlib.Path(target)):
            pass


def remove(path: Location) -> None:
    """Removes a file or a folder that we wrote. At no moment does a part of it look whole."""
    if is_remote(path):
        bucket.delete(path)
        _delete_objects(Folder(path).all_files())
        bucket.delete_empty_folders(path)
        return
    with local_draft(pathlib.Path(path)) as folder, contextlib.suppress(FileNotFoundError):
        os.rename(path, folder / path.name)


def _copy_permissions(source: pathlib.Path, draft: pathlib.Path) -> None:
    with contextlib.suppress(OSError):  # SMB shares and WSL's Windows drives permit no chmod.
        shutil.copymode(source, draft)


def _rename_together(drafts: list[pathlib.Path], targets: list[pathlib.Path]) -> None:
    try:
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
    except BaseException:  # After a Ctrl-C between two renames, the rest must follow the first.
        for draft, target in zip(drafts, targets, strict=True):
            if draft.exists() and not drafts[0].exists():
                draft.replace(target)
        raise


def _upload_together(drafts: list[pathlib.Path], targets: list[Location]) -> None:
    if len(targets) == 1:
        bucket.upload(drafts[0], targets[0])
        return
    with scratch_beside(targets[0]) as folder:
        for draft in drafts:
            bucket.upload(draft, folder / draft.name)
        with contextlib.ExitStack() as all_of_them:  # Even after a Ctrl-C during one.
            for target in targets:
                all_of_them.callback(bucket.copy_object, folder / target.name, target)


@contextlib.contextmanager
def _filling_local(target: pathlib.Path, is_ours: IsOurs | None) -> Iterator[Location]:
    with local_draft(target) as folder:
        check_is_free(target, is_ours)
        draft = folder / target.name
        _check_renames_will_work(draft, target)
        draft.mkdir()
        yield draft
        check_not_cleared(folder, target)
        check_is_free(target, is_ours)
        if target.exists():
            _copy_permissions(target, draft)
        if is_ours is not None and Folder(target).entries:
            target.rename(folder / REPLACED)
            # It may have changed since the last look. Leaving the draft then puts it back.
            if not is_ours(Folder(folder / REPLACED)):
                raise ValueError(f"{target} changed meanwhile, and stays. Choose another name.")
        try:
            with contextlib.suppress(FileNotFoundError):
                target.rmdir()  # Windows cannot rename over an empty folder.
            draft.rename(target)  # This fails if another writer has finished first.
        except OSError:
            if Folder(target).entries:  # The earlier output has a whole successor, if not this one.
                shutil.rmtree(folder / REPLACED, ignore_errors=True)
            check_is_free(target)
            raise


def _check_renames_will_work(draft: pathlib.Path, target: pathlib.Path) -> None:
    """What would stop the commit should show before all the work."""
    trial = draft.with_name(".ema-jax-trial")
    trial.mkdir()
    (trial / "file").touch()
    try:
        trial.rename(draft)
    except OSError as error:
        raise OSError(
            f"Folders cannot be renamed in {target.parent} ({error.strerror}), as on some "
            "mounted buckets. Write to the bucket's gs:// path, or to a local disk."
        ) from None
    shutil.rmtree(draft)
    # `os.path.ismount` misses a bind mount. Linux reports a rename across mounts before it looks
    # for the file, so this one tells, and moves nothing.
    try:
        os.rename(target / draft.parent.name, trial)
    except OSError as error:
        if error.errno == errno.EXDEV or os.path.ismount(target):
            raise ValueError(
                f"The folder {target} is a mount point, and cannot be replaced. Name a new folder "
                f"within it, such as {target}/average/."
            ) from None


class _Commit(NamedTuple):
    """The content of a commit file. It outlives its writer, so it is a stored format."""

    version: int
    identity: str
    draft: str  # The name of its hidden folder.
    rivals: list[str]  # The drafts of other writers, which have lost.
    replaces: dict[str, str]  # The generation of each file of an earlier output.


def _commit_file(target: Location) -> Location:
    return target.with_name(hidden_prefix(target) + "commit")


@contextlib.contextmanager
def _filling_bucket(
    target: Location, identity: str, is_ours: IsOurs | None
) -> Iterator[Location | None]:
    if _complete_commit(target) == identity:
        yield None
        return
    check_is_free(target, is_ours)
    folder = new_hidden_name(target)
    try:
        bucket.store(folder / LOCK_FILE, b"")
        refuse_zonal(Folder(folder).all_files(), target)
        yield folder / target.name
        written = _checksums(Folder(folder / target.name).all_files())
        _complete_commit(target)
        earlier = Folder(target).all_files()  # Listed before it is judged, so no more can go.
        check_is_free(target, is_ours)
        check_not_cleared(folder, target)
    except BaseException:
        with contextlib.suppress(OSError):  # The next commit clears what is left.
            remove(folder)
        raise

    rivals = [other.name for other in drafts_of(target) if other != folder]
    replaces = {}
    if is_ours is not None and earlier and is_ours(Folder(target)):
        replaces = {name: _as_object(file).generation or "" for name, file in earlier.items()}
    content = json.dumps(_Commit(1, identity, folder.name, rivals, replaces)._asdict()).encode()
    while True:
        try:
            bucket.store(_commit_file(target), content, only_if_new=True)
            break
        except FileExistsError:
            _complete_commit(target)
    _complete_commit(target)
    if _checksums(Folder(target).all_files()) != written:
        check_is_free(target)
        raise OSError(f"Another writer of {target} cleared this one's draft. Try again.")


def _complete_commit(target: Location) -> str | None:
    """Carries out the target's commit, if there is one. Gives its identity, if this placed it."""
    file = entry_at(_commit_file(target))
    if not isinstance(file, BucketFile):
        return None
    try:
        commit = _Commit(**file.whole.json_object())
    except Changed:  # Another writer has completed it.
        return None
    folder = target.with_name(commit.draft)
    # A draft's lock file is deleted before its files, so while it is there this list is whole.
    files = Folder(folder / target.name).all_files()
    is_placed = exists(folder / LOCK_FILE) and _copy_into_place(files, target, commit.replaces)

    drafts = [draft for draft in drafts_of(target) if draft.name in (commit.draft, *commit.rivals)]
    for draft in drafts:
        bucket.delete(draft / LOCK_FILE)
    for draft in drafts:
        remove(draft)
    bucket.delete(file.path, file.generation)
    return commit.identity if is_placed else None


def _copy_into_place(files: Mapping[str, File], target: Location, replaces: dict[str, str]) -> bool:
    """Returns False, and changes nothing, if the target holds anything that is not expected."""
    present = Folder(target).all_files()
    earlier = {
        x: file for x, file in present.items() if _as_object(file).generation == replaces.get(x)
    }
    others = {name: file for name, file in present.items() if name not in earlier}
    if not _checksums(others).items() <= _checksums(files).items():
        return False
    _delete_objects(earlier)

    def copy(name: str) -> None:
        with contextlib.suppress(FileExistsError):
            bucket.copy_object(files[name].path, target / name, only_if_new=True)

    with contextlib.suppress(FileNotFoundError):  # Another writer has completed the commit.
        for names in in_writing_order(files.keys() - others.keys()):
            each_of(copy, names, overlap=True)
    return True


def in_writing_order(names: Iterable[str]) -> list[list[str]]:
    """Files in rounds, so that what makes a folder look finished comes after all that it holds."""
    rounds: dict[tuple[int, int, bool], list[str]] = {}
    for name in sorted(names):
        *folders, base = name.split("/")
        if base in conventions.MARKS:
            rank = 2, -len(folders), base == conventions.ORBAX_COMMIT_FILE
        else:
            rank = int(conventions.has_weights_suffix(base)), 0, False
        rounds.setdefault(rank, []).append(name)
    return [rounds[rank] for rank in sorted(rounds)]


def _delete_objects(files: Mapping[str, File]) -> None:
    def delete(name: str) -> None:
        bucket.delete(files[name].path, _as_object(files[name]).generation)

    for names in reversed(in_writing_order(files)):
        each_of(delete, names, overlap=True)


def _checksums(files: Mapping[str, File]) -> dict[str, object]:
    def checksum(file: File) -> object:
        # With customer-managed keys a listing has no checksums, and each must be asked for.
        with contextlib.suppress(FileNotFoundError):
            return _as_object(file).checksum or bucket.details(file.path).get("crc32c")

    is_listed = all(_as_object(file).checksum for file in files.values())
    checksums = each_of(checksum, files.values(), overlap=not is_listed)
    return {name: (files[name].size, x) for name, x in zip(files, checksums, strict=True)}


def _as_object(file: File) -> BucketFile:
    assert isinstance(file, BucketFile)
    return file
