"""The formats of checkpoints. To add one, write a `Format` in a file, and list it here."""

import contextlib
import warnings

from ema_jax._files.formats.base import Format, Stored
from ema_jax._files.formats.folder import FolderOfFormats
from ema_jax._files.formats.keras import KerasModel, KerasWeights
from ema_jax._files.formats.msgpack import Msgpack
from ema_jax._files.formats.numpy_files import Equinox, Npz
from ema_jax._files.formats.orbax import Orbax, OrbaxStep
from ema_jax._files.formats.safetensors import Safetensors
from ema_jax._files.formats.zarr import Zarr
from ema_jax._files.storage.listing import Entry


def format_of(entry: Entry) -> Format | None:
    return _own_format(entry) or (FOLDER if FOLDER.recognises(entry) else None)


def output_of_ours(entry: Entry) -> Stored | None:
    """Opens the entry if it has a record. It neither raises nor warns."""
    with (
        contextlib.suppress(ValueError, OSError, ImportError),
        warnings.catch_warnings(action="ignore"),
    ):
        format = format_of(entry)
        if format is not None and (stored := format.open(entry)).record():
            return stored
    return None


def is_ours(entry: Entry) -> bool:
    """Whether it has a record, by a quicker look than `output_of_ours`."""
    with contextlib.suppress(ValueError, OSError, ImportError):
        format = format_of(entry)
        return format is not None and format.has_record(entry)
    return False


def _own_format(entry: Entry) -> Format | None:
    return next((format for format in FORMATS if format.recognises(entry)), None)


SAFETENSORS = Safetensors()
ORBAX = Orbax()
# The first that recognises a file or a folder opens it.
FORMATS: tuple[Format, ...] = (
    Msgpack(),
    Npz(),
    KerasModel(),
    KerasWeights(),
    Equinox(),
    SAFETENSORS,
    ORBAX,
    OrbaxStep(_own_format),
    Zarr(),
)
FOLDER = FolderOfFormats(_own_format)  # Any other folder that holds some of those.
