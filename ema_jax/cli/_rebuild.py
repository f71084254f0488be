"""Rebuild an average from a posthoc.Tracker's snapshots."""

import argparse
import json
import pathlib

from ema_jax._base import printable
from ema_jax._storage import flattened
from ema_jax.checkpoint import write_together
from ema_jax.cli._schedule_flags import add_schedule_flags, chosen_schedule
from ema_jax.schedules import to_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=pathlib.Path, metavar="DIR", help="the snapshot folder")
    add_schedule_flags(parser)
    parser.add_argument("--step", type=int, help="a snapshot's step (default: the last)")
    parser.add_argument(
        "-o",
        "--output",
        type=pathlib.Path,
        required=True,
        metavar="OUT",
        help="a .safetensors file",
    )


def run(arguments: argparse.Namespace) -> None:
    from ema_jax.posthoc import open_run, rebuild  # Orbax is slow to import.

    output, snapshots = arguments.output, open_run(arguments.directory, arguments.step)
    if output.suffix != ".safetensors" or output.is_dir():
        raise ValueError(f"The output {output} must be a file whose name ends in .safetensors.")
    step = snapshots.steps[-1]
    target = chosen_schedule(arguments, step)
    params, error = rebuild(arguments.directory, target, step)
    metadata = {"step": str(step), "schedule": json.dumps(to_config(target)), "error": str(error)}
    write_together({output: flattened(params)}, metadata)
    print(printable(f"Wrote {output}: {target} at step {step:,}, with an error of {error:.2g}"))
    if left_out := len(snapshots.manifest.left_out):
        print(f"The run's mask left out {left_out} leaves or subtrees, which the file lacks too.")
