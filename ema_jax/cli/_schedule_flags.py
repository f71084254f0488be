"""The flags that choose a schedule."""

import argparse
import json

from ema_jax import schedules
from ema_jax.schedules import resolve


def add_schedule_flags(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group(required=True)
    one.add_argument("--decay", type=float, help="an EMA, warmed up as ema(DECAY) is")
    one.add_argument("--sigma-rel", type=float, help="a power average of this relative width")
    one.add_argument("--swa", type=float, metavar="SHARE", help="the mean of the run's last SHARE")
    one.add_argument("--schedule", metavar="JSON", help="any schedule, from schedules.to_config")
    parser.add_argument("--flat", action="store_true", help="use --decay with no warm-up")


def chosen_schedule(arguments: argparse.Namespace, steps: int) -> schedules.Schedule:
    """The schedule that the flags stand for, in a run of `steps` steps."""
    if arguments.decay is not None:
        return resolve(arguments.decay, not arguments.flat)
    if arguments.flat:
        raise ValueError("--flat goes with --decay alone. Drop it.")
    if arguments.sigma_rel is not None:
        return schedules.power(arguments.sigma_rel)
    if arguments.swa is not None:
        if not 0 < arguments.swa <= 1:
            raise ValueError(f"--swa is a share of the run, such as 0.25, but is {arguments.swa}.")
        return schedules.start_at(steps - round(arguments.swa * steps), schedules.uniform())
    try:
        return schedules.from_config(json.loads(arguments.schedule))
    except json.JSONDecodeError as error:
        example = '{"name": "half_life", "examples": 1000}'
        raise ValueError(f"--schedule is not JSON ({error}). An example: '{example}'") from None
