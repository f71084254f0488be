"""Watching a run that is being written: whether it has changed, and whether a step is whole."""

from collections.abc import Iterable

from ema_jax._files import conventions
from ema_jax._files.formats import format_of
from ema_jax._files.formats.orbax import awaits_commit
from ema_jax._files.storage.files import File
from ema_jax._files.storage.listing import Folder, entry_at, fingerprint
from ema_jax._files.storage.locations import Location


def version_of(path: Location) -> object:
    """Differs once anything in a checkpoint has changed. None if it has vanished."""
    entry = entry_at(path)
    if isinstance(entry, Folder):
        return fingerprint(entry.all_files())
    return entry and (entry.size, entry.version)


class Glance:
    """A run's listing and a few of its steps, which cost the same however many it has."""

    def __init__(self, run: Location) -> None:
        self._run = run
        self._listing = self._listed()
        self._versions: dict[Location, object] = {}

    def add(self, steps: Iterable[Location]) -> None:
        self._versions |= {path: version_of(path) for path in steps}

    def is_current(self) -> bool:
        return self._listed() == self._listing and all(
            version_of(path) == version for path, version in self._versions.items()
        )

    def _listed(self) -> dict[str, object]:
        entries = Folder(self._run).visible.items()
        return {name: isinstance(x, File) and (x.size, x.version) for name, x in entries}


def missing_sign(step: Location) -> str | None:
    """What a known trainer writes last, if this looks like its step and lacks that."""
    folder = Folder(step)
    names = folder.entries.keys()
    if conventions.ORBAX_STEP_FILE in names:
        return "commit time" if awaits_commit(folder) else None
    for name in folder.subfolders():
        if name.endswith("_ema"):  # diffusers' scripts save the average first.
            raw = folder.entries.get(name.removesuffix("_ema"))
            if raw is None or format_of(raw) is None:
                return f"{name.removesuffix('_ema')}/"
    is_pretrained = any(name in conventions.MODEL_CONFIGS for name in names)
    if is_pretrained and conventions.TRAINER_STATE_FILE not in names:
        return conventions.TRAINER_STATE_FILE
    return None
