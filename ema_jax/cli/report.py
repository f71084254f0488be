"""Showing a decision: the same rows, as tables and as JSON."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ema_jax._files.checkpoints import Checkpoint
from ema_jax._files.checks.models import describe
from ema_jax._files.formats.base import Stored
from ema_jax._files.layout.branches import Branch
from ema_jax._files.layout.files import label_files
from ema_jax._files.layout.labels import Group, Reason
from ema_jax._files.metrics import recorded_metrics
from ema_jax._files.mix.leaves import ArrayType
from ema_jax._files.outputs import is_model_folder
from ema_jax._files.recipe import Recipe
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.locations import Location, is_remote, location
from ema_jax._files.stored_averages import averages_of, raw_weights_apart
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
    return [
        _group_row(group, group.arrays, "averaged" if group.averaged else "copied", group.why)
        for group in checkpoint.layout.groups
    ]


def leaf_actions(recipe: Recipe) -> dict[Path, str]:
    """What becomes of each stored leaf of the last input."""
    last = recipe.models[-1]
    actions = dict.fromkeys(last.checkpoint.stored.leaves, "dropped")
    if recipe.places is None:
        places = {last.stand_ins.get(origin, origin): path for origin, path in last.paths.items()}
    else:
        places = recipe.places
        actions |= dict.fromkeys(recipe.result.paths, "copied")
    for place, path in places.items():
        actions[place] = "averaged" if recipe.mix.is_summed(path) else "copied"
    return actions


def recipe_rows(recipe: Recipe) -> list[Row]:
    """Each group with its action. Floating leaves that differ from the rest get a row too."""
    last = recipe.models[-1]
    actions = leaf_actions(recipe)
    flags = {last.origin(path): "--exclude" for path in recipe.excluded if path in last.leaves}
    flags |= {last.origin(path): "--include" for path in recipe.included if path in last.leaves}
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
            row = _group_row(group, parts[key], action, Reason(flag, "flag") if flag else group.why)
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


def file_rows(stored: Stored, recipe: Recipe | None = None) -> list[Row]:
    """Each file of a folder and, with a recipe, what becomes of it."""
    rows = []
    template = recipe and recipe.template
    kept = set(template.all_side_files()) if template else set()
    actions = leaf_actions(recipe) if recipe else {}
    parts = {part.name: part for part in stored.walk()}
    for name, role, why in label_files(stored):
        row = {"name": name, "role": role, "why": why.rule, "basis": why.basis}
        if recipe and name in parts:
            found = {actions[(*parts[name].prefix, *path)] for path in parts[name].stored.leaves}
            # "averaged" sorts first, and then "copied".
            row["action"] = min(found, default="copied" if template else "dropped")
        elif recipe:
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


def recipe_report(recipe: Recipe, arguments: argparse.Namespace, what: str) -> Report:
    """For a recipe that was written, or with `--dry-run` would be. `what` describes its result."""
    assert recipe.output is not None
    is_dry = arguments.dry_run
    lines = [*map(printable, _notes(recipe))]
    fields: Row = {"output": arguments.output, "format": recipe.output.format.name}
    if is_dry or arguments.json or arguments.leaves:
        fields |= recipe_fields(recipe, arguments.leaves)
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
        lines.append(f"The output holds {_HOLDS[recipe.output.holds]}. Format: {fields['format']}")
    verb = "Would write" if is_dry else "Wrote"
    lines.append(printable(f"{verb} {arguments.output or 'an output'}{what}"))
    return Report(fields, lines)


def recipe_fields(recipe: Recipe, with_leaves: bool = False) -> Row:
    if not recipe.models:
        folder = recipe.mix.last.path.parent
        inputs = [{"path": str(folder / x["name"]), **x} for x in recipe.summary["inputs"]]
        return {"inputs": inputs, **snapshot_fields(recipe.final_mix.types, with_leaves)}
    stored = recipe.inputs[-1].stored
    fields = {
        "inputs": input_rows(recipe),
        "groups": recipe_rows(recipe),
        "files": file_rows(stored, recipe),
    }
    if with_leaves:
        fields["leaves"] = leaf_rows(stored.leaves, leaf_actions(recipe))
    return fields


def input_rows(recipe: Recipe) -> list[Row]:
    inputs = zip(recipe.models, recipe.steps, recipe.shares, strict=True)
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


def _notes(recipe: Recipe) -> Iterator[str]:
    if not recipe.models:
        return
    last = recipe.models[-1]
    request = recipe.request
    is_bare_file = recipe.output and not recipe.output.path.suffix and not recipe.writes_a_folder
    if is_bare_file and is_model_folder(last.checkpoint.stored, None):
        yield f"{request.output} is one file. For a folder with the config, use {request.output}/."
    averages = recipe.averages[-1:] if request.ema else recipe.averages
    if recipe.places is not None and (request.ema or request.replaced):
        weights = last.branches
        if not weights[0].path:  # The model is all of the checkpoint.
            weights = [each.weights for each in averages if each.weights] or weights
        branches = [*weights, *(average.branch for average in averages)]
        yield f"Replaced {', '.join(dict.fromkeys(map(describe, branches)))}."
    elif request.ema:
        yield f"Took the stored average {describe(averages[0].branch)}."
    elif recipe.places is None and not request.replaced:
        unused = [
            x for x in averages_of(last) if last.paths.keys().isdisjoint(x.stand_ins.values())
        ]
        if unused:
            yield f"Took the raw weights. With --ema, {unused[0].name!r} is taken instead."
        for raw in raw_weights_apart(last):
            yield f"Took {describe(last.branches[0])}. For the raw weights, use --item {raw.name}."
