"""Scoring a checkpoint with the user's command, and the log that keeps the scores."""

import contextlib
import json
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from typing import IO

from ema_jax._files.storage.commits import write_text
from ema_jax._files.storage.files import Refusal, check_version
from ema_jax._files.storage.listing import exists, file_at
from ema_jax._files.storage.locations import Location
from ema_jax._text import printable

_LOG_VERSION = 1
_NOISE = 1e-4  # Between two scores of one model, as from an accelerator's order of sums.
_STDERR_LINES = 20
_SHELL_OPERATORS = {"|", "||", "&&", ">", ">>", "<", "2>", "2>&1"}
_GRACE = 5  # Seconds between asking the command to stop and killing it.


class Failure(ValueError):
    """The user's command gave no score. The text has lines of its stderr, printable already."""


class Scorer:
    def __init__(self, command: str, metric: str | None) -> None:
        self._metric = metric
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise ValueError(
                f"--eval cannot be split into words ({error}). Check its quotes."
            ) from None
        if not any("{}" in word for word in self._words):
            raise ValueError(
                "--eval has no {}, which stands for the candidate's path. Add it, as in "
                "--eval 'python score.py {}'."
            )
        unquoted = re.sub(r"""'[^']*'|"(\\.|[^"\\])*"|\\.""", "_", command).split()
        if operators := _SHELL_OPERATORS.intersection(unquoted):
            raise ValueError(
                f"--eval holds {min(operators)}, but runs without a shell. Give it one, as in "
                "--eval 'sh -c \"python score.py \\$0 | tail -1\" {}'."
            )
        if shutil.which(self._words[0]) is None:
            raise FileNotFoundError(
                f"--eval starts with {self._words[0]!r}, which is no program that can be run. It "
                "runs without a shell: give a program's path, or start with `env` or `sh -c`."
            )

    def score(self, path: Location) -> float:
        words = [word.replace("{}", str(path)) for word in self._words]
        # Files, since a pipe would stay open for as long as any process that the command leaves.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            status = _run(words, stdout, stderr)
            last_line = "".join(_last_lines(stdout, 1))
            said = "".join(f"\n  {printable(line)}" for line in _last_lines(stderr, _STDERR_LINES))
        if status:
            raise Failure(f"the command exited with status {status}.{said}")
        try:
            return self._parsed(last_line)
        except (ValueError, LookupError, TypeError):
            wanted = "a number. If it is a JSON object, name its key with --metric"
            if self._metric is not None:
                wanted = f"a JSON object with a number under {self._metric!r}"
            shown = textwrap.shorten(repr(last_line), 200)
            raise Failure(
                f"the last line of its stdout is {shown}, and must be {wanted}.{said}"
            ) from None

    def _parsed(self, line: str) -> float:
        if self._metric is None:
            return float(line)
        value = json.loads(line)[self._metric]
        if type(value) not in (int, float):
            raise TypeError
        return float(value)


def _run(words: list[str], stdout: IO[bytes], stderr: IO[bytes]) -> int:
    """Runs the command in a group of its own, so that an interruption stops all that it started."""
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, start_new_session=True
    ) as process:
        try:
            return process.wait()
        except BaseException:
            _stop(process)
            raise


def _stop(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
        return
    with contextlib.suppress(ProcessLookupError):
        try:
            os.killpg(process.pid, signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def _last_lines(file: IO[bytes], count: int) -> list[str]:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - (1 << 20), 0))
    return file.read().decode(errors="replace").strip().splitlines()[-count:]


class ScoreLog:
    """Scores by a key that covers all they depend on. It is a stored format: JSON, one a line."""

    def __init__(self, path: Location | None) -> None:
        self._path = path
        self._lines: list[str] = []
        self._entries: list[tuple[str, float]] = []
        self.scores: dict[str, float] = {}
        if path is None or not exists(path):
            return
        text = file_at(path).whole.read().decode("utf-8-sig", errors="replace")
        self._lines = [line for line in text.splitlines() if line.strip()]
        for number, line in enumerate(self._lines, 1):
            try:
                entry = json.loads(line)
                check_version(path, entry, _LOG_VERSION)
                score = entry["score"]
                self._entries.append((entry["key"], math.nan if score is None else float(score)))
                self.scores.update(self._entries[-1:])
            except Refusal:
                raise
            except (ValueError, LookupError, TypeError):
                raise ValueError(
                    f"Line {number} of {path} is no entry of a search's log. Remove that line, or "
                    "give --log another name."
                ) from None

    def trust_only_with(self, key: str, score: float) -> bool:
        """Keeps the scores since the baseline has had this one. False if it last had another.

        An edit to the user's program, or to its data, shows in nothing else.
        """
        start = len(self._entries)
        earlier = [(index, x) for index, (each, x) in enumerate(self._entries) if each == key]
        for index, logged in reversed(earlier):
            if not math.isclose(logged, score, rel_tol=_NOISE):
                break
            start = index
        self.scores = dict(self._entries[start:])
        return bool(self.scores or not earlier)

    def add(self, key: str, name: str, score: float) -> None:
        self.scores[key] = score
        if self._path is not None:
            entry = {"version": _LOG_VERSION, "name": name, "score": None, "key": key}
            if math.isfinite(score):
                entry["score"] = score
            self._lines.append(json.dumps(entry))
            write_text(self._path, "".join(f"{line}\n" for line in self._lines))
