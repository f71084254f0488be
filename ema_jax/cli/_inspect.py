"""List a safetensors model, the averages in an Orbax checkpoint, or a snapshot folder."""

import argparse
import pathlib
import textwrap

import jax

from ema_jax._paths import is_hole, name_of
from ema_jax._report import leaf_table
from ema_jax._search import averages_in
from ema_jax._table import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=pathlib.Path, metavar="PATH")


def run(arguments: argparse.Namespace) -> None:
    from ema_jax.checkpoint._safetensors import model_files  # Orbax is slow to import.
    from ema_jax.posthoc._folder import MANIFEST

    path = arguments.path
    if (path / MANIFEST).is_file():
        _snapshots(path)
    elif path.is_dir() and not model_files(path):
        _orbax(path)
    else:
        _safetensors(path)


def _safetensors(path: pathlib.Path) -> None:
    from ema_jax.checkpoint._safetensors import open_model

    model = open_model(path)
    print(printable(f"{model.path}: safetensors, as `ema-jax average` would treat it"))
    for key, text in sorted({item for each in model.metadata.values() for item in each.items()}):
        print(printable(f"{key}: {text}"))
    print(leaf_table({(key,): tensor for key, tensor in model.tensors.items()}, {}))


def _orbax(path: pathlib.Path) -> None:
    from ema_jax._lookup import read_state
    from ema_jax.checkpoint._orbax import open_checkpoint, read_leaves, stored_leaves

    folder, tree = open_checkpoint(path)
    found = list(averages_in(tree))
    for name in dict.fromkeys(name_of(part.names) for part in found) or [None]:
        state = read_state(tree, name, check_order=False)
        step = read_leaves(folder, tree, {"step": state.ema_step})["step"]
        title = f"the average {name!r}" if name else "an average"
        print(printable(f"{folder}: {title} at step {step}"))
        average, live = stored_leaves(tree, name, check_order=False)
        held = {path: leaf for path, leaf in average.items() if not is_hole(leaf)}
        print(leaf_table(held, live or average))
    for problem in dict.fromkeys(part.misplaced for part in found if part.misplaced):
        print(f"If this is a chain, the average is misplaced: {problem}.")


def _snapshots(path: pathlib.Path) -> None:
    from ema_jax.posthoc._folder import VERSION, read_manifest, saved_steps

    manifest, steps = read_manifest(path), saved_steps(path)
    print(printable(f"{path}: post-hoc snapshots, format version {VERSION}"))
    print(f"schedules: {', '.join(map(str, manifest.schedules))}")
    print(textwrap.fill(f"{len(steps)} steps: {', '.join(map(str, steps))}", 100))
    leaves = {path: jax.ShapeDtypeStruct(*layout) for path, layout in manifest.leaves.items()}
    print(leaf_table(leaves, dict.fromkeys(manifest.left_out)))
