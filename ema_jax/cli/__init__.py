"""The `ema-jax` command."""

import importlib
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ema_jax._files.mix.jobs import keep_freed_memory
from ema_jax._files.scoring import Failure
from ema_jax._text import printable
from ema_jax.cli.arguments import parse_arguments
from ema_jax.cli.report import to_json


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status."""
    arguments = parse_arguments(sys.argv[1:] if argv is None else argv)
    if argv is None and arguments.command in ("average", "rebuild"):  # The process is ours.
        keep_freed_memory()
    as_json = getattr(arguments, "json", False)
    # These two show the doubts as part of the decision.
    lists_doubts = arguments.command == "inspect" or getattr(arguments, "dry_run", False)
    doubts: dict[str, None] = {}

    def note(message: object, *_: object) -> None:
        if str(message) not in doubts:
            doubts[str(message)] = None
            if not lists_doubts:
                show_warning(str(message))

    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns about its internals.
    try:
        with warnings.catch_warnings():
            # A doubt is part of the result, so Python's settings for warnings must not hide it.
            warnings.simplefilter("always", UserWarning)
            warnings.showwarning = note
            # Each command is imported only when it is run, since some of them need JAX.
            report = importlib.import_module(f"ema_jax.cli.{arguments.command}").run(arguments)
        if report is not None and as_json:
            print(to_json({"version": 1, **report.fields, "doubts": list(doubts)}), flush=True)
        elif report is not None:
            listed = [f"Doubt: {printable(doubt)}" for doubt in doubts if lists_doubts]
            print("\n".join([*report.lines, *listed]), flush=True)
    except BrokenPipeError:  # As under `| head`. Python would fail again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ImportError) as error:
        for doubt in doubts if lists_doubts else ():
            show_warning(doubt)
        text = str(error) if isinstance(error, Failure) else printable(error)
        print(f"ema-jax: error: {text}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if argv is None:  # A second Ctrl-C, while Python exits, would print a traceback.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        return 130
    return 0


def show_warning(message: str) -> None:
    print(f"ema-jax: warning: {printable(message)}", file=sys.stderr)
