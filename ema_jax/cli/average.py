"""`ema-jax average`."""

import argparse
from typing import Any

from ema_jax._files.checkpoints import open_checkpoints
from ema_jax._files.checks import check
from ema_jax._files.formats.folder import is_step_name
from ema_jax._files.plan import Plan
from ema_jax._files.planning import plan_average
from ema_jax._files.runs import run_at
from ema_jax._files.selection import Selection, choose_steps
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.files import File
from ema_jax._files.storage.listing import Folder, entry_at
from ema_jax._files.storage.locations import Location, location
from ema_jax._text import some_of
from ema_jax.cli.arguments import carry_out, request_from
from ema_jax.cli.report import Report, plan_report


def run(arguments: argparse.Namespace) -> Report | None:
    request = request_from(arguments)
    if arguments.best is None and (arguments.metric or arguments.mode):
        raise ValueError("--metric and --mode go together with --best. Add --best, or drop them.")

    def prepare() -> Plan:
        ranking = {name: getattr(arguments, name) for name in ("best", "metric", "mode")}
        steps = chosen_steps(arguments, **ranking)
        inputs = open_checkpoints(arguments.files if steps is None else steps.values())
        return check(plan_average(inputs, arguments.weights, request, list(steps or ()) or None))

    plan = carry_out(prepare, arguments)
    if plan is None:
        return None
    paths = [str(checkpoint.path) for checkpoint in plan.inputs]
    names = some_of(paths) if arguments.dry_run else ", ".join(paths)
    return plan_report(plan, arguments, f", the average of {names}")


def chosen_steps(
    arguments: argparse.Namespace, **ranking: Any
) -> dict[StepNumber, Location] | None:
    """The steps that the flags choose from a run. None, if the user has listed checkpoints."""
    names = "match", "start", "until", "every", "last"
    selection = Selection(**{name: getattr(arguments, name) for name in names}, **ranking)
    if arguments.all and (selection.last is not None or selection.best is not None):
        raise ValueError("--all takes every checkpoint. Drop it, or drop --last and --best.")
    first, *others = arguments.files
    if not arguments.all and selection == Selection():
        if (
            not others
            and any(map(is_step_name, Folder(location(first)).visible))
            and run_at(location(first))
        ):
            raise ValueError(
                f"{first} is a run. Choose some of its steps with --last or --all. To take a final "
                "model that lies beside them, name that model's file."
            )
        return None
    if others or isinstance(entry_at(location(first)), File):
        raise ValueError(
            f"--last and the like choose from one folder, and got {', '.join(arguments.files)}. "
            "Name one run's folder, or drop the flag and list the checkpoints themselves."
        )
    return choose_steps(location(first), selection)
