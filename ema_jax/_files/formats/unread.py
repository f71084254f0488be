"""Naming a format that is not read, with the way out."""

import re

from ema_jax._files.storage.archives import ZIP_MAGIC, member_names
from ema_jax._files.storage.files import File
from ema_jax._files.storage.listing import Entry, Folder

_AS_SAFETENSORS = "Save it as safetensors."
_TORCH = f"a PyTorch pickle, and pickles are never read. {_AS_SAFETENSORS}"
_BY_CONTENT = {
    rb"\x80\x02\x8a\x0al\xfc\x9c": _TORCH,  # The magic number of torch.save's older format.
    rb"\x80[\x02-\x05]": f"a pickle, and pickles are never read. {_AS_SAFETENSORS}",
    rb"GGUF": "GGUF. Average the models that it was converted from.",
    rb"....TFL3": "a TensorFlow Lite model. Average the models that it was converted from.",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`.",
    rb"(?i)\s*<(!doctype|html)": "a web page. Download the file itself.",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "an archive. Unpack it first.",
}
_BY_NAME = {
    r"\.onnx": "ONNX. Average the models that it was exported from.",
    r"\.distcp": f"a PyTorch distributed checkpoint. {_AS_SAFETENSORS}",
    r"\.weights\.json": "sharded Keras weights. Save them without `max_shard_size`.",
    r"\.index|\.data-\d+-of-\d+|\.pb": f"a TensorFlow checkpoint. {_AS_SAFETENSORS}",
}


def unreadable_error(entry: Entry) -> ValueError:
    """Why no format recognises this file or folder."""
    known = unread_format(entry)
    if known is not None:
        return known
    if isinstance(entry, Folder):
        return ValueError(
            f"The folder {entry.path} holds no Orbax checkpoint, and no weights in another format "
            "that is read. Name a checkpoint."
        )
    return ValueError(
        f"{entry.path} is not a whole file in a format that is read. Fetch it again if it was cut "
        "short. If it is of another format, save it as safetensors."
    )


def unread_format(entry: Entry, depth: int = 2) -> ValueError | None:
    """The error for a file in a known format that is not read, or for a folder that has one."""
    if isinstance(entry, Folder):
        # The largest file is the model's, and not a trainer's settings.
        inner = sorted(entry.visible.values(), key=lambda each: -getattr(each, "size", 0))
        errors = (unread_format(each, depth - 1) for each in inner if depth)
        return next(filter(None, errors), None)
    description = _described(entry)
    entry.close()
    if description is None:
        return None
    return ValueError(f"{entry.path} is in another format than those that are read: {description}")


def _described(file: File) -> str | None:
    for pattern, description in _BY_CONTENT.items():
        if re.match(pattern, file.head, re.DOTALL):
            return description
    if file.head.startswith(ZIP_MAGIC) and (names := member_names(file)):
        is_torch = any(name.endswith("data.pkl") for name in names)
        return _TORCH if is_torch else "a zip archive. Unpack it first."
    for pattern, description in _BY_NAME.items():
        if re.search(f"({pattern})$", file.path.name):
            return description
    return None
