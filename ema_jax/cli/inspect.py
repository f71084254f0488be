"""`ema-jax inspect`."""

import argparse
import contextlib
import importlib
import json
import textwrap
from collections.abc import Iterator

from ema_jax._files import conventions
from ema_jax._files.checkpoints import Checkpoint, open_checkpoint
from ema_jax._files.labels.files import unreadable_parts
from ema_jax._files.metrics import check_histories
from ema_jax._files.models import default_branches
from ema_jax._files.runs import Run, run_at
from ema_jax._files.storage.listing import exists
from ema_jax._files.storage.locations import location
from ema_jax._files.stored_averages import check_not_schedule_free, counter_of
from ema_jax._text import printable, warn
from ema_jax.cli.report import (
    Report,
    Row,
    decision_lines,
    file_rows,
    layout_rows,
    leaf_rows,
    metrics_of,
    rows_table,
)


def run(arguments: argparse.Namespace) -> Report:
    path = location(arguments.path)
    if exists(path / conventions.TRACKER_MANIFEST):
        return importlib.import_module("ema_jax.cli.rebuild").snapshots_report(
            path, arguments.leaves
        )
    if not exists(path):
        raise FileNotFoundError(f"There is no file {path}, and no such folder. Check the name.")
    fields: Row = {}
    lines = []
    if listed := run_at(path, arguments.match):
        fields["steps"] = _step_rows(listed)
        lines += [rows_table(fields["steps"], "name", "step", "finished"), ""]
        path = listed.finished[max(listed.finished)]

    checkpoint = open_checkpoint(path)
    stored = checkpoint.stored
    fields |= {"path": str(path), "format": stored.format.name}
    fields |= {"groups": layout_rows(checkpoint), "files": file_rows(stored)}
    if arguments.leaves:
        summed = checkpoint.layout.averaged
        actions = {x: "averaged" if x in summed else "copied" for x in stored.leaves}
        fields["leaves"] = leaf_rows(stored.leaves, actions)
    lines.append(
        printable(f"{path}: {fields['format']}, as `average --format same` would treat it")
    )
    lines += [*decision_lines(fields), "", *map(printable, _facts(checkpoint))]
    if record := stored.record():
        fields["record"] = record
        lines += ["", *_record_lines(record)]
    with _as_a_doubt():
        check_not_schedule_free(checkpoint)
    for doubt in _doubts(checkpoint):
        warn(doubt)
    return Report(fields, lines)


@contextlib.contextmanager
def _as_a_doubt() -> Iterator[None]:
    """Shows what another command would refuse."""
    try:
        yield
    except ValueError as error:
        warn(str(error))


def _step_rows(run: Run) -> list[Row]:
    run.warn_of_gaps()
    with _as_a_doubt():
        check_histories(list(run.finished.values()))
    metrics = metrics_of([each.path for each in run.steps])
    return [
        {
            "name": x.path.name,
            "step": x.step,
            "finished": x.finished,
            "why": x.why,
            "metrics": found,
        }
        for x, found in zip(run.steps, metrics, strict=True)
    ]


def _facts(checkpoint: Checkpoint) -> Iterator[str]:
    layout = checkpoint.layout
    branches = default_branches(layout)
    if branches is None:
        yield "An output of one model needs --item, with the path of one of these groups."
    else:
        taken = " and ".join(map(str, branches))
        yield f"An output of one model takes {taken}."
    for average in {each.branch: each for each in layout.averages}.values():
        of = "" if average.weights is None else f", of {average.weights}"
        age = f", at step {counter_of(average, 'ema_step', checkpoint)}" if average.states else ""
        yield f"It holds the average {average.name!r}{of}{age}."
    if checkpoint.stored.metadata:
        yield "Its metadata:"
    for key, text in sorted(checkpoint.stored.metadata.items()):
        yield f"{key}: {textwrap.shorten(str(text), 200)}"


def _doubts(checkpoint: Checkpoint) -> Iterator[str]:
    layout = checkpoint.layout
    for group in layout.groups:
        if group.role == "unknown":
            yield f"{group.branch} {group.why.rule}. Settle it with --include, --exclude or --item."
    for average in layout.averages:
        for state in average.states:
            if state.misplaced:
                yield f"If this is a chain, the average is misplaced: {state.misplaced}."
    for name, error in unreadable_parts(checkpoint.stored).items():
        yield f"{name} can only be copied. {error}"


def _record_lines(record: Row) -> list[str]:
    rest = {
        key: x
        for key, x in record.items()
        if key not in ("version", "ema_jax", "inputs", "entries", "files")
    }
    lines = [printable(f"Made by ema-jax {record.get('ema_jax')} from:")]
    with contextlib.suppress(
        LookupError, TypeError, AttributeError, ValueError
    ):  # A later version may differ.
        if kept := record.get("follow"):
            steps = f"{kept['first_step']} to {kept['last_step']}"
            lines.append(printable(f"{kept['count']} checkpoints, of steps {steps}. The last is:"))
        lines.append(rows_table(record["inputs"], "name", "step", "weight"))
    return lines + [
        printable(f"{key}: {json.dumps(value)}") for key, value in rest.items() if value
    ]
