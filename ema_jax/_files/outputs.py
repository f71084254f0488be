"""The form of an output, from its name, `format` and the last input."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from typing import Literal

from ema_jax._files import conventions
from ema_jax._files.formats import FOLDER, FORMATS, SAFETENSORS
from ema_jax._files.formats.base import Format, Part, Stored
from ema_jax._files.formats.folder import OpenedFolder, leaves_of_parts
from ema_jax._files.formats.orbax import METRICS_ITEM, OrbaxStep
from ema_jax._files.formats.safetensors import Sharded
from ema_jax._files.mix.mix import Source
from ema_jax._files.models import Model
from ema_jax._files.storage.files import File, Span
from ema_jax._files.storage.listing import Folder
from ema_jax._files.storage.locations import Location, PathLike, location, names_a_folder
from ema_jax._paths import Path
from ema_jax._text import choice

SAME = "same"
_BY_NAME = {format.name: format for format in FORMATS if format.name != "orbax step"}
FORMAT_NAMES = (SAME, *sorted(_BY_NAME))
_OTHER_SUFFIXES = ".zarr", ".npy", ".json", ".zip"


@dataclasses.dataclass(frozen=True)
class Output:
    """Where a result goes, and in what form.

    Attributes:
        path: Its name.
        is_named_a_folder: Whether that ended in `/`.
        format: What writes it.
        holds: "model" is one model, and "model folder" that with its config and tokenizer.
            "checkpoint" is all of the last input, and "published" that without its resume files.
    """

    path: Location
    is_named_a_folder: bool
    format: Format
    holds: Literal["model", "model folder", "checkpoint", "published"]

    @property
    def is_whole(self) -> bool:
        """Whether it holds every model of the last input, each in its place."""
        return self.holds in ("checkpoint", "published")


def output_for(
    output: PathLike, format: str | None, last: Stored | None, item: str | None
) -> Output:
    """`last` is None where the inputs are no checkpoints, such as a Tracker's snapshots."""
    if format is not None:
        choice("format", format, *FORMAT_NAMES)
    path = location(output)
    made = functools.partial(Output, path, names_a_folder(output))
    wanted = _BY_NAME.get(format) if format else _by_suffix(output, last)
    if format is None and wanted is None and not names_a_folder(output):
        check_suffix(path, SAFETENSORS)
    elif format == SAME and last and not last.format.is_folder and path.suffix != last.path.suffix:
        check_suffix(path, last.format)
    if format == SAME or (wanted is not None and wanted.needs_template):
        if last is None or (wanted is not None and not wanted.accepts(last)):
            raise ValueError(
                f"The format {format!r} takes its layout from the last input, which is no such "
                "checkpoint. Write .safetensors, .msgpack or .npz, or use --format orbax."
            )
        return made(wanted or last.format, "checkpoint")
    if wanted not in (None, SAFETENSORS):
        return made(wanted, "model")

    is_named_a_file = path.suffix.lower() in SAFETENSORS.suffixes
    has_a_folder = _is_sharded(last) or bool(last and not format and is_model_folder(last, None))
    if not names_a_folder(output) and (is_named_a_file or not has_a_folder):
        return made(SAFETENSORS, "model")
    if item is None and last is not None and is_model_folder(last, format):
        return made(FOLDER, "published")
    return made(FOLDER, "model folder")


def check_suffix(path: Location, format: Format) -> None:
    """Refuses a name that promises another format than the one that the file would hold."""
    name = path.name.lower()
    promises_a_format = conventions.has_weights_suffix(name) or name.endswith(_OTHER_SUFFIXES)
    if promises_a_format and not name.endswith(format.suffixes):
        raise ValueError(
            f"{path} would hold {format.name}, whatever its name says. End the name in "
            f"{format.suffixes[0]}, or choose another format with --format or write_average."
        )


def _by_suffix(output: PathLike, last: Stored | None) -> Format | None:
    for format in FORMATS:
        can_write = not format.needs_template or (last is not None and format.accepts(last))
        if can_write and os.fspath(output).lower().endswith(format.suffixes):
            return format
    return None


def _is_sharded(stored: Stored | None) -> bool:
    if stored is None:
        return False
    main = next((part.stored for part in stored.parts if not part.prefix), stored)
    return isinstance(main, Sharded)


def is_model_folder(stored: Stored, format: str | None) -> bool:
    """Whether it is laid out as Hugging Face's libraries do it."""
    return stored.format is FOLDER and any(
        part.stored.format is SAFETENSORS
        or (format is None and part.name.endswith(conventions.FLAX_MODEL_FILE))
        for part in stored.walk()
    )


def template_for(output: Output, last: Source) -> Stored | None:
    """What gives an output its layout and its other files, if it holds more than arrays."""
    if output.holds == "model":
        return None
    if output.holds == "model folder":
        return _model_folder(last)
    assert isinstance(last, Model)
    stored = last.checkpoint.stored
    if output.holds == "published":
        return _published(stored)
    if isinstance(stored, Sharded):
        return _folder_of_shards(stored)
    if isinstance(stored.format, OrbaxStep):  # The last step's metrics are not the average's.
        parts = [x for x in stored.parts if x.name != METRICS_ITEM or x.stored.leaves]
        return dataclasses.replace(stored, parts=parts)
    return stored


def _published(folder: Stored, *, is_outermost: bool = True) -> Stored:
    """A model folder without what only its trainer needs."""
    parts = []
    for part in folder.parts:
        if part.name in conventions.RESUME_FILES:
            continue
        if part.stored.format.name == FOLDER.name:
            part = part._replace(stored=_published(part.stored, is_outermost=False))
        elif is_outermost and not part.prefix and part.stored.format is SAFETENSORS:
            part = part._replace(name=_usual_name(part.stored))
        parts.append(part)
    files = {
        name: x for name, x in folder.side_files.items() if name not in conventions.RESUME_FILES
    }
    return dataclasses.replace(folder, parts=parts, side_files=files, leaves=leaves_of_parts(parts))


def _model_folder(source: Source) -> Stored:
    """One model in its last input's shards, with the config and tokenizer that lie beside them."""
    weights = Stored(path=source.path, format=SAFETENSORS, leaves=source.leaves)
    home = source.home if isinstance(source, Model) else None
    if not isinstance(source, Model) or home is None or home.stored.format is not SAFETENSORS:
        return _folder_of(Part("model.safetensors", (), weights), {})
    if isinstance(home.stored, Sharded):
        shards = _shards_of(source, home.prefix, home.stored)
        weights = dataclasses.replace(home.stored, leaves=source.leaves, shards=shards)
    companions = _companions(Folder(home.stored.path.parent))
    return _folder_of(Part(_usual_name(home.stored), (), weights), companions)


def _folder_of_shards(index: Sharded) -> Stored:
    """The folder for an input that was named by its index."""
    return _folder_of(Part(index.path.name, (), index), _companions(Folder(index.path.parent)))


def _folder_of(main: Part, side_files: Mapping[str, Span]) -> Stored:
    return OpenedFolder(
        path=main.stored.path.parent,
        format=FOLDER,
        leaves=main.stored.leaves,
        parts=[main],
        side_files=side_files,
    )


def _usual_name(weights: Stored) -> str:
    """The name that `from_pretrained` looks for, without a variant such as `fp16`."""
    name = conventions.safetensors_name(weights.path.name)
    stem = "model"
    own_stem = re.sub(r"^\d+_", "", name.stem) if name else ""  # MLX puts the step before it.
    if name and (own_stem in conventions.LOADED_STEMS or name.is_index):
        stem = own_stem
    return f"{stem}.safetensors{'.index.json' if isinstance(weights, Sharded) else ''}"


def _shards_of(model: Model, prefix: Path, index: Sharded) -> dict[str, list[Path]]:
    homes = {(*prefix, *path): name for name, paths in index.shards.items() for path in paths}
    shards: dict[str, list[Path]] = {}
    for path in model.leaves:
        shards.setdefault(homes[model.origin(path)], []).append(path)
    return shards


def _companions(folder: Folder) -> dict[str, Span]:
    if not any(name in conventions.MODEL_CONFIGS for name in folder.visible):
        return {}  # This is no model's own folder.
    found = {}
    for name, entry in folder.visible.items():
        if name in conventions.COMPANIONS and isinstance(entry, File):
            found[name] = entry.whole
        elif name in conventions.COMPANION_FOLDERS and isinstance(entry, Folder):
            found |= {f"{name}/{key}": file.whole for key, file in entry.all_files().items()}
    return found
