"""`ema-jax follow`."""

import argparse
import time
from typing import NoReturn

from ema_jax._files.follow import Follower
from ema_jax._files.runs import list_run, no_steps
from ema_jax._files.storage.listing import exists
from ema_jax._files.storage.locations import Location, is_remote, location
from ema_jax._text import printable, some_of, warn
from ema_jax.cli.arguments import request_from
from ema_jax.cli.report import Report, Row, plan_fields

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_ON_A_BUCKET = 10.0


def run(arguments: argparse.Namespace) -> Report:
    if arguments.json and not arguments.once:
        raise ValueError("Without --once, follow never ends, and has no result for --json. Add it.")
    folder = location(arguments.output)
    source = location(arguments.run)
    options = {name: getattr(arguments, name) for name in ("match", "start", "decay")}
    follower = Follower(source, folder, request_from(arguments), **options)

    with follower.opened():
        if not arguments.once:
            _follow_for_ever(follower, source, folder)
        taken = list(follower.take_new(is_last_look=True))
    if follower.state is None and not exists(source):
        warn(f"There is no folder {source} yet, so nothing was taken.")
    elif follower.state is None and not list_run(source, arguments.match).finished:
        warn(f"Nothing was taken. {no_steps(source, arguments.match)}")

    fields: Row = {"groups": [], "files": []}
    if follower.plan is not None:
        fields = plan_fields(follower.plan)
    fields["inputs"] = [
        {"path": str(path), "step": step, "weight": follower.share_of(step)} for path, step in taken
    ]
    state = follower.state
    fields |= {
        "output": state and str(folder / state.name),
        "count": state.checkpoints if state else 0,
    }
    names = some_of((path.name for path, _ in taken), 8) or "nothing new"
    return Report(fields, [printable(f"Took {names}. {_holdings(follower, folder)}")])


def _follow_for_ever(follower: Follower, source: Location, folder: Location) -> NoReturn:
    print(printable(f"Following {source}. {_holdings(follower, folder)}"), flush=True)
    while True:
        for path, _ in follower.take_new(is_last_look=False):
            print(printable(f"Took {path.name}. {_holdings(follower, folder)}"), flush=True)
        time.sleep(_SECONDS_ON_A_BUCKET if is_remote(source) else _SECONDS_BETWEEN_LOOKS)


def _holdings(follower: Follower, folder: Location) -> str:
    state = follower.state
    if state is None:
        return f"{folder} holds no average yet."
    return f"{folder / state.name} averages {state.checkpoints}, from step {state.first_step}."
