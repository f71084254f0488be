"""What we say to a person: warnings, tables, progress, and two common errors."""

import contextlib
import dataclasses
import importlib
import inspect
import itertools
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_PROGRESS_DELAY = 1.0  # Seconds.
_PROGRESS_INTERVAL = 0.2


def printable(text: object) -> str:
    """Escapes control characters, so that a name cannot break a line or drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns. Integers go right, with separators."""

    def text(cell: object) -> str:
        return f"{cell:,}" if isinstance(cell, int) else printable(cell)

    columns = []
    for cells in zip(header, *rows, strict=True):
        align = str.rjust if isinstance(cells[-1], int) else str.ljust
        width = max(len(text(cell)) for cell in cells)
        columns.append([align(text(cell), width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def some_of(names: Iterable[str], most: int = 4) -> str:
    """Lists the first few names, for a message."""
    listed = list(itertools.islice(names, most + 1))
    if len(listed) > most:
        listed[most] = "..."
    return ", ".join(listed)


def warn(message: str) -> None:
    """Warns at the nearest line of the caller's own, however deep in our code it is raised."""
    package = os.path.join(os.path.dirname(__file__), "")
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def choice(name: str, value: str, *options: str) -> str:
    """Checks that an argument is one of a few words."""
    if value not in options:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, options))}, but is {value!r}.")
    return value


def require(module: str, extra: str) -> Any:
    """Imports a module, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, from ema-jax's extra '{extra}'. "
            f'In the checkout, run: pip install ".[{extra}]"'
        ) from None


@dataclasses.dataclass
class Progress:
    """Counts the bytes of a long task. Within `shown`, a terminal gets a bar for them."""

    total: int = 0
    done: int = 0

    @contextlib.contextmanager
    def shown(self, title: str) -> Iterator[None]:
        if not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        # A thread draws it, so that it also shows while the task waits for a flush or an upload.
        has_ended = threading.Event()
        thread = threading.Thread(target=self._draw, args=(title, has_ended), daemon=True)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    def _draw(self, title: str, has_ended: threading.Event) -> None:
        if has_ended.wait(_PROGRESS_DELAY):
            return
        from tqdm import tqdm

        # Left to itself, tqdm draws nothing on a terminal that reports no size, as `script` may.
        columns, lines = shutil.get_terminal_size()
        with tqdm(
            desc=title,
            total=self.total,
            initial=self.done,
            unit="B",
            unit_scale=True,
            ncols=columns - 1,
            nrows=lines,
        ) as bar:
            while not has_ended.wait(_PROGRESS_INTERVAL):
                bar.n = min(self.done, self.total)
                bar.refresh()
            bar.n = min(self.done, self.total)
