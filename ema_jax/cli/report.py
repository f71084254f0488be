"""Showing a decision: the same rows, as tables and as JSON."""

import argparse
import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.formats.base import Stored
from ema_jax._files.labels.branches import Branch
from ema_jax._files.labels.files import label_files
from ema_jax._files.labels.layout import Group, Reason
from ema_jax._files.metrics import recorded_metrics
from ema_jax._files.mix.leaves import ArrayType
from ema_jax._files.plan import STACKED, Plan
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.locations import Location, is_remote, location
from ema_jax._paths import Path, common_prefix, name_of
from ema_jax._text import printable, some_of, table

Row: TypeAlias = dict[str, Any]
_MOST_METRICS = 4
_MOST_FILES = 24


class Report(NamedTuple):
    """What a command prints. Its lines are printable already."""

    fields: Row
    lines: list[str]


def to_json(fields: Row) -> str:
    """JSON has no NaN or infinity, so those become null."""
    plain = json.loads(json.dumps(fields, default=str), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)


def layout_rows(checkpoint: Checkpoint) -> list[Row]:
    """Each group, with what an average of whole checkpoints does with it."""

    def action(group: Group) -> str:
        if group.role == "unknown":
            return "refused"
        return "averaged" if group.is_averaged and group.floats else "copied"

    return [_group_row(x, x.arrays, action(x), x.why) for x in checkpoint.layout.groups]


def leaf_actions(plan: Plan) -> dict[Path, str]:
    """What becomes of each stored leaf of the last input."""
    actions = dict.fromkeys(plan.inputs[-1].stored.leaves, "dropped")
    for path in plan.result.paths:
        row = plan.table[path]
        if row.origin is not None:
            is_copied = row.key is None and row.flag != STACKED
            actions[row.origin] = "copied" if is_copied else "averaged"
    return actions


def plan_rows(plan: Plan) -> list[Row]:
    """Each group with its action. Floating leaves that differ from the rest get a row too."""
    last = plan.models[-1]
    actions = leaf_actions(plan)
    flags = {row.origin: row.flag for row in plan.table.values()}
    rows = []
    for group in last.checkpoint.layout.groups:
        floats = group.floats
        parts: dict[tuple[str, str | None], list[Branch]] = {}
        for array in floats or group.arrays:
            key = actions[array.stored_path], flags.get(array.stored_path)
            parts.setdefault(key, []).append(array)
        largest = max(parts, key=lambda key: (key[1] is None, len(parts[key])))
        if floats:  # Integers are never averaged, and are not worth a row.
            parts[largest] += [x for x in group.arrays if not x.leaf.dtype.is_floating]
        for key in sorted(parts, key=lambda key: key != largest):
            action, flag = key
            why = Reason(flag, "convention" if flag == STACKED else "flag") if flag else group.why
            row = _group_row(group, parts[key], action, why)
            if key != largest:
                row["path"] = name_of(common_prefix([array.path for array in parts[key]]))
            rows.append(row)
    return rows


def _group_row(group: Group, arrays: list[Branch], action: str, why: Reason) -> Row:
    return {
        "path": group.branch.name,
        "role": group.role,
        "action": action,
        "of": group.of and group.of.name,
        "arrays": len(arrays),
        "bytes": sum(array.leaf.nbytes for array in arrays),
        "why": why.rule,
        "basis": why.basis,
    }


def leaf_rows(leaves: Mapping[Path, ArrayType], actions: Mapping[Path, str]) -> list[Row]:
    return [
        {
            "path": name_of(path),
            "action": actions[path],
            "shape": leaf.shape,
            "dtype": str(leaf.dtype),
            "bytes": leaf.nbytes,
        }
        for path, leaf in leaves.items()
    ]


def file_rows(stored: Stored, plan: Plan | None = None) -> list[Row]:
    """Each file of a folder and, with a plan, what becomes of it."""
    rows = []
    template = plan and plan.template
    kept = set(template.all_side_files()) if template else set()
    actions = leaf_actions(plan) if plan else {}
    parts = {part.name: part for part in stored.walk()}
    for name, role, why in label_files(stored):
        row = {"name": name, "role": role, "why": why.rule, "basis": why.basis}
        if plan and name in parts:
            found = {actions[(*parts[name].prefix, *path)] for path in parts[name].stored.leaves}
            # "averaged" sorts first, and then "copied".
            row["action"] = min(found, default="copied" if template else "dropped")
        elif plan:
            row["action"] = "copied" if name in kept else "dropped"
        rows.append(row)
    return rows


def groups_table(rows: list[Row]) -> str:
    cells = []
    for row in rows:
        role = row["role"]
        if row["of"] is not None:
            role += f" of {row['of'] or 'the model'}"
        why = Reason(row["why"], row["basis"])
        cells.append(
            (row["path"] or "(all)", role, row["action"], row["arrays"], row["bytes"], why)
        )
    return table(("group", "role", "action", "arrays", "bytes", "why"), cells)


def files_table(rows: list[Row]) -> str:
    """Files that are treated alike share a row."""
    keys = [key for key in ("role", "action") if key in rows[0]]
    alike: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        why = str(Reason(row["why"], row["basis"]))
        alike.setdefault((*(row[key] for key in keys), why), []).append(row["name"])
    cells = [(*key, some_of(names, _MOST_FILES)) for key, names in alike.items()]
    return table((*keys, "why", "files"), cells)


def rows_table(rows: list[Row], *keys: str) -> str:
    """These columns, and then the first few of the metrics that the rows have."""
    names = {name for row in rows for name in row.get("metrics", ())} - {"step"}
    metrics = sorted(names, key=lambda name: ("loss" not in name, "eval" not in name, name))
    metrics = metrics[:_MOST_METRICS]

    def cell(value: Any) -> Any:
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, float):
            return f"{value:.6g}"
        return "-" if value is None else value

    cells = [
        [*(row[key] for key in keys), *(row.get("metrics", {}).get(name) for name in metrics)]
        for row in rows
    ]
    return table((*keys, *metrics), [list(map(cell, row)) for row in cells])


def metrics_of(paths: Sequence[Location]) -> list[Row]:
    def read(path: Location) -> Row:
        with contextlib.suppress(ValueError, FileNotFoundError):  # It may be half written.
            return recorded_metrics(path)
        return {}

    return each_of(read, paths, overlap=any(map(is_remote, paths)))


_HOLDS = {
    "model": "one model",
    "model folder": "one model, with its config",
    "checkpoint": "the whole checkpoint",
    "published": "the model folder, without its resume files",
}


def plan_report(plan: Plan, arguments: argparse.Namespace, what: str) -> Report:
    """For a plan that was written, or with `--dry-run` would be. `what` describes its result."""
    assert plan.output is not None
    is_dry = arguments.dry_run
    lines = [*map(printable, plan.notes)]
    fields: Row = {"output": arguments.output, "format": plan.output.format.name}
    if is_dry or arguments.json or arguments.leaves:
        fields |= plan_fields(plan, arguments.leaves)
    if is_dry or arguments.leaves:
        paths = [location(row["path"]) for row in fields["inputs"]]
        for row, metrics in zip(fields["inputs"], metrics_of(paths), strict=True):
            row["metrics"] = metrics
        lines += [
            rows_table(fields["inputs"], "path", "step", "weight"),
            "",
            *decision_lines(fields),
            "",
        ]
        lines.append(f"The output holds {_HOLDS[plan.output.holds]}. Format: {fields['format']}")
    verb = "Would write" if is_dry else "Wrote"
    lines.append(printable(f"{verb} {arguments.output or 'an output'}{what}"))
    return Report(fields, lines)


def plan_fields(plan: Plan, with_leaves: bool = False) -> Row:
    if not plan.models:
        folder = plan.terms.last.path.parent
        inputs = [{"path": str(folder / x["name"]), **x} for x in plan.summary["inputs"]]
        return {"inputs": inputs, **snapshot_fields(plan.mix.types, with_leaves)}
    stored = plan.inputs[-1].stored
    fields = {
        "inputs": input_rows(plan),
        "groups": plan_rows(plan),
        "files": file_rows(stored, plan),
    }
    if with_leaves:
        fields["leaves"] = leaf_rows(stored.leaves, leaf_actions(plan))
    return fields


def input_rows(plan: Plan) -> list[Row]:
    inputs = zip(plan.models, plan.steps, plan.shares, strict=True)
    return [{"path": str(x.path), "step": step, "weight": share} for x, step, share in inputs]


def snapshot_fields(types: Mapping[Path, ArrayType], with_leaves: bool) -> Row:
    """A Tracker's snapshots hold weights alone, so they need no labels."""
    group = {"path": "", "role": "weights", "action": "averaged", "of": None, "arrays": len(types)}
    group["bytes"] = sum(each.nbytes for each in types.values())
    fields: Row = {"groups": [group | {"why": "a Tracker's", "basis": "convention"}], "files": []}
    if with_leaves:
        actions = {
            x: "averaged" if each.dtype.is_floating else "copied" for x, each in types.items()
        }
        fields["leaves"] = leaf_rows(types, actions)
    return fields


def decision_lines(fields: Row) -> list[str]:
    lines = [groups_table(fields["groups"])]
    if "leaves" in fields:
        lines += ["", rows_table(fields["leaves"], "path", "action", "shape", "dtype", "bytes")]
    if fields["files"]:
        lines += ["", files_table(fields["files"])]
    return lines
