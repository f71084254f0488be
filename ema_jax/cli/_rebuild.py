"""Rebuild an average from a Tracker's snapshots, or from a run's ordinary checkpoints."""

import argparse
import json
from typing import Any

from ema_jax._base import printable
from ema_jax._storage import check_output, location, replacing, stream_safetensors
from ema_jax.cli._schedule_flags import add_schedule_flags, chosen_schedule
from ema_jax.schedules import from_config, to_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="the snapshots' folder, or the run's")
    add_schedule_flags(parser)
    parser.add_argument("--step", type=int, help="a snapshot's step (default: the last)")
    parser.add_argument("--item", metavar="PATH", help="the weights' path in each checkpoint")
    parser.add_argument(
        "--tracked",
        metavar="DECAY",
        help="the checkpoints' own average: its decay, or its schedule or {name: schedule} as JSON",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="a .safetensors file",
    )


def run(arguments: argparse.Namespace) -> None:
    from ema_jax.posthoc import mix_of, open_run, plans  # Orbax is slow to import.

    output, tracked = arguments.output, _tracked(arguments.tracked)
    run = open_run(arguments.directory, arguments.step, None, arguments.item, tracked)
    if not output.endswith(".safetensors") or location(output).is_dir():
        raise ValueError(f"The output {output} must be a file whose name ends in .safetensors.")
    target = chosen_schedule(arguments, run.step)
    (plan,) = plans(run, [target])
    mix = mix_of(run, [plan])
    check_output(output, run.sources(range(len(run.snapshots))) if run.is_ordinary else [])
    metadata = {"step": run.step, "schedule": json.dumps(to_config(target)), "error": plan.error}
    with replacing(output) as (draft,):
        texts = {name: str(value) for name, value in metadata.items()}
        stream_safetensors(draft, mix, mix.layouts, {**mix.last.metadata, **texts})
    summary = f"{target} at step {run.step:,}, with an error of {plan.error:.2g}"
    print(printable(f"Wrote {output}: {summary}"))
    if left_out := len(mix.last.holes):
        print(f"The run's mask left out {left_out} leaves or subtrees, which the file lacks too.")


def _tracked(text: str | None) -> Any:
    def parsed(value: Any) -> Any:
        if isinstance(value, dict) and "name" not in value:
            return {name: parsed(each) for name, each in value.items()}
        return value if type(value) in (int, float) else from_config(value)

    try:
        return None if text is None else parsed(json.loads(text))
    except json.JSONDecodeError as error:
        raise ValueError(f"--tracked is neither a number nor JSON ({error}).") from None
