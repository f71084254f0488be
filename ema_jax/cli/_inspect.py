"""List a model, the averages in an Orbax checkpoint, or a snapshot folder."""

import argparse
import textwrap
from typing import Any

import jax

from ema_jax._base import name_of, printable
from ema_jax._optax import averages_in
from ema_jax._storage import (
    Location,
    latest_checkpoint,
    location,
    model_files,
    open_model,
)
from ema_jax._training import leaf_table
from ema_jax.checkpoint import StoredAverage, open_run_state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")


def run(arguments: argparse.Namespace) -> None:
    path = location(arguments.path)
    if (path / "posthoc.json").exists():
        _snapshots(path)
    elif path.is_dir() and not model_files(path):
        _orbax(path)
    else:
        _model(path)


def _model(path: Location) -> None:
    model = open_model(path)
    kind = "safetensors" if model.shards else "weights"
    print(printable(f"{model.path}: {kind}, as `ema-jax average` would treat it"))
    for key, text in sorted(model.metadata.items()):
        print(printable(f"{key}: {text}"))
    print(leaf_table(dict(model.leaves), {}))


def _orbax(path: Location) -> None:
    folder, tree = open_run_state(path)
    found = list(averages_in(tree))
    if not found:
        print(printable(f"{folder} holds no average."))
        return _model(latest_checkpoint(path))
    for name in dict.fromkeys(name_of(part.names) for part in found):
        stored: Any = StoredAverage(tree, name, check_order=False)
        title = f"the average {name!r}" if name else "an average"
        print(printable(f"{folder}: {title} at step {stored.state.ema_step.read()}"))
        print(leaf_table(stored.averaged, stored.live or dict.fromkeys(stored.holes)))
    for problem in dict.fromkeys(
        part.verdict.misplaced for part in found if part.verdict.misplaced
    ):
        print(f"If this is a chain, the average is misplaced: {problem}.")


def _snapshots(path: Location) -> None:
    from ema_jax.posthoc import VERSION, read_manifest, saved_steps  # It imports Orbax.

    manifest, steps = read_manifest(path), saved_steps(path)
    print(printable(f"{path}: post-hoc snapshots, format version {VERSION}"))
    print(f"schedules: {', '.join(map(str, manifest.schedules))}")
    print(textwrap.fill(f"{len(steps)} steps: {', '.join(map(str, steps))}", 100))
    leaves = {path: jax.ShapeDtypeStruct(*layout) for path, layout in manifest.leaves.items()}
    print(leaf_table(leaves, dict.fromkeys(manifest.left_out)))
