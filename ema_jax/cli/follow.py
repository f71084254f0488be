"""`ema-jax follow`."""

import argparse
import time
from collections.abc import Iterator

from ema_jax._files.follow.follower import Follower, Taken
from ema_jax._files.follow.weighting import Weighting
from ema_jax._files.runs import list_run, no_steps
from ema_jax._files.storage.listing import exists
from ema_jax._files.storage.locations import Location, is_remote, location
from ema_jax._text import printable, some_of, warn
from ema_jax.cli.arguments import request_from
from ema_jax.cli.report import Report, Row, plan_fields

_SECONDS_BETWEEN_LOOKS = 1.0
_SECONDS_ON_A_BUCKET = 10.0


def run(arguments: argparse.Namespace) -> Report:
    if arguments.json and not arguments.once and arguments.until is None:
        raise ValueError(
            "follow would never end, and give --json no result. Add --once or --until."
        )
    folder = location(arguments.output)
    source = location(arguments.run)
    if arguments.once and not exists(source):
        raise FileNotFoundError(f"There is no folder {source}. To wait for it, drop --once.")
    weighting = Weighting(arguments.sigma_rel, arguments.decay)
    follower = Follower(
        source,
        folder,
        request_from(arguments),
        weighting=None if weighting == Weighting() else weighting,
        **{name: getattr(arguments, name) for name in ("match", "start", "until")},
    )

    def say(text: str) -> None:
        if not arguments.json:
            print(printable(f"{text} {_holdings(follower, folder)}"), flush=True)

    taken = []
    with follower.opened():
        if arguments.once:
            taken += follower.take_new(is_last_look=True)
        else:
            say(f"Following {source}.")
            for each in _until_the_end(follower, source):
                taken.append(each)
                say(f"Took {each.path.name}.")
    state = follower.state
    if state is None and follower.has_ended:
        raise ValueError(
            f"{source} has no step up to {arguments.until:g} that could be taken, so there is no "
            "average. Give a later --until."
        )
    if state is None and not list_run(source, arguments.match).finished:
        warn(f"Nothing was taken. {no_steps(source, arguments.match)}")

    fields: Row = plan_fields(follower.plan) if follower.plan else {"groups": [], "files": []}
    fields |= {
        "inputs": _input_rows(taken),
        "output": state and str(folder / state.name),
        "count": state.checkpoints if state else 0,
    }
    names = some_of((each.path.name for each in taken), 8) or "nothing new"
    done = f"Took {names}." if arguments.once else f"The run has reached step {arguments.until:g}."
    return Report(fields, [printable(f"{done} {_holdings(follower, folder)}")])


def _until_the_end(follower: Follower, source: Location) -> Iterator[Taken]:
    while True:
        try:
            yield from follower.take_new(is_last_look=False)
        except OSError as error:  # A bucket's outage, or a full disk, may well pass.
            warn(f"{error} It will look again.")
        if follower.has_ended:
            return
        time.sleep(_SECONDS_ON_A_BUCKET if is_remote(source) else _SECONDS_BETWEEN_LOOKS)


def _input_rows(taken: list[Taken]) -> list[Row]:
    """Each checkpoint's share of the average as it is now."""
    rows = []
    left = 1.0
    for path, step, share in reversed(taken):
        rows.append({"path": str(path), "step": step, "weight": left * share})
        left *= 1 - share
    return rows[::-1]


def _holdings(follower: Follower, folder: Location) -> str:
    state = follower.state
    if state is None:
        return f"{folder} holds no average yet."
    return f"{folder / state.name} averages {state.checkpoints}, from step {state.first_step}."
