"""A key is a path, split at `/`, at `.`, or as `jax.tree_util.keystr` writes it."""

import re

from ema_jax._paths import Path

_PART = re.compile(
    r"\['(?P<quoted>[^']*)'\]|\[(?P<index>\d+)\]"
    r"|(?P<decimal>[^./\[]*[_=-]\d\.\d+(?=[./\[]|$))"  # The dot in `ema_0.999` parts nothing.
    r"|(?P<plain>[^./\[]+)"
)


def parts_of(path: Path) -> Path:
    """The same for `("a", "b")`, `("a.b",)` and `("['a'].b",)`."""
    return tuple(part for key in path for part, _ in _split(key))


def without_first_parts(path: Path, count: int) -> Path:
    """The rest of a path, spelled as it was."""
    for index, key in enumerate(path):
        parts = _split(key)
        if count < len(parts):
            return (key[parts[count][1] :] if count else key, *path[index + 1 :])
        count -= len(parts)
    return ()


def _split(key: str) -> list[tuple[str, int]]:
    """Each part, and where it starts."""
    if key.isidentifier():
        return [(key, 0)]
    return [(x[x.lastgroup or 0], x.start()) for x in _PART.finditer(key)] or [(key, 0)]
