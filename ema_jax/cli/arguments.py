"""The flags of every command. A function's docstring is the start and the end of its help."""

import argparse
import contextlib
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ema_jax._files.dtypes import dtype_named
from ema_jax._files.follow.weighting import SIGMA_REL
from ema_jax._files.outputs import FORMAT_NAMES
from ema_jax._files.plan import Plan, Request
from ema_jax._files.write import ALONE, write
from ema_jax._version import __version__


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ema-jax", description="Weight averaging for JAX.")
    parser.add_argument("--version", action="version", version=f"ema-jax {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add_flags in (_average, _search, _follow, _inspect, _rebuild, _horizon, _demo):
        name = add_flags.__name__.removeprefix("_")
        summary, _, rest = inspect.cleandoc(add_flags.__doc__ or "").partition("\n\n")
        command = subparsers.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=rest,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add_flags(command)
        if name != "demo":
            command.add_argument(
                "--json", action="store_true", help="print one JSON object instead"
            )
    return parser.parse_args(argv)


def _average(parser: argparse.ArgumentParser) -> None:
    """Average checkpoints, into one model or into a checkpoint that your trainer loads.

    examples:
      ema-jax average run --last 5 -o model.safetensors
      ema-jax average run --last 5 --format same -o averaged/500
      ema-jax average base tuned --weights 0.3 0.7 -o blend/
    """
    add = parser.add_argument
    add("files", nargs="+", metavar="PATH", help="checkpoints, or one run's folder to choose from")
    add("--weights", nargs="+", type=float, help="one for each; scaled to sum to 1")
    _add_output_flags(parser)
    _add_leaf_flags(parser)
    add = _add_choosing_flags(parser).add_argument
    add("--best", type=int, metavar="K", help="the best K, by a metric that the run recorded")
    add("--metric", metavar="NAME", help="for --best, such as eval_loss (default: the run's)")
    add(
        "--mode",
        choices=["min", "max"],
        help="for --best: is low or high good (default: the run's)",
    )
    _add_job_flags(parser)


def _search(parser: argparse.ArgumentParser) -> None:
    """Find the best average of checkpoints, by scoring candidates with a command of yours.

    By default, for a run it tries the last checkpoint, the one recorded as best, and
    means of several widths. For two other models it searches the line between them.
    For more, it scores each and builds a greedy soup.

    examples:
      ema-jax search run --eval 'python score.py {}' --mode min -o best/
      ema-jax search base tuned --eval 'python score.py {}' --mode min -o blend/
      ema-jax search seed_* --eval 'python score.py {}' --mode max -o soup/
    """
    add = parser.add_argument
    add("files", nargs="+", metavar="PATH", help="a run's folder, or any checkpoints")
    add("--eval", required=True, metavar="COMMAND", help="prints a score last; {} is the candidate")
    add("--mode", required=True, choices=["min", "max"], help="is a low or a high score good")
    add("--metric", metavar="KEY", help="if that last line is a JSON object, the score's key")
    add("--budget", type=int, metavar="N", help="the most scores (default: 12, or a soup's need)")
    add("--log", metavar="FILE", help="keeps each score, so that a rerun repeats only the first")
    add("--plot", metavar="FILE", help="an image of the scores")
    _add_output_flags(parser)
    _add_leaf_flags(parser)
    _add_choosing_flags(parser)


def _follow(parser: argparse.ArgumentParser) -> None:
    """Keep an average beside a running job, taking each checkpoint before it is rotated away.

    By default, a checkpoint's weight rises as a power of its step, so the average
    forgets the start and widens with the run. It goes on until you stop it.

    examples:
      ema-jax follow run -o kept/ --until 100000
      ema-jax follow run -o kept/ --once
      ema-jax follow run -o kept/ --from 5000 --decay 1
    """
    add = parser.add_argument
    add("run", metavar="RUN", help="the folder that the trainer writes its checkpoints to")
    add("-o", "--output", required=True, metavar="DIR", help="the folder to keep the average in")
    add("--from", dest="start", type=float, metavar="STEP", help="none before this step")
    add("--until", type=float, metavar="STEP", help="exit once the run has reached this step")
    width = parser.add_mutually_exclusive_group().add_argument
    width("--sigma-rel", type=float, metavar="S", help=f"the relative width (default: {SIGMA_REL})")
    width("--decay", type=float, metavar="D", help="weigh by D**age instead; 1 is the plain mean")
    add("--once", action="store_true", help="take what is there, and exit")
    _add_match_flag(parser)
    _add_dtype_flag(parser)
    _add_leaf_flags(parser)


def _inspect(parser: argparse.ArgumentParser) -> None:
    """Show what a checkpoint or a run holds, and what an average would do with each part.

    examples:
      ema-jax inspect run
      ema-jax inspect run/checkpoint-500 --leaves
    """
    parser.add_argument("path", metavar="PATH", help="a checkpoint, a run, or a Tracker's folder")
    _add_match_flag(parser)
    _add_leaves_flag(parser)


def _rebuild(parser: argparse.ArgumentParser) -> None:
    """Rebuild an average from a Tracker's snapshots, or from a run's ordinary checkpoints.

    examples:
      ema-jax rebuild snapshots --sigma-rel 0.1 -o model.safetensors
      ema-jax rebuild run --decay 0.999 --format same -o rebuilt/500
    """
    add = parser.add_argument
    add("directory", metavar="DIR", help="the snapshots' folder, or the run's")
    _add_schedule_flags(parser)
    add("--step", type=int, help="a snapshot's step (default: the last)")
    add("--item", metavar="PATH", help="the weights' path in each checkpoint")
    add(
        "--tracked",
        action="append",
        metavar="DECAY",
        help="the checkpoints' own average: its schedule or {name: schedule} as JSON or, if ema() "
        "kept it, DECAY or NAME=DECAY; may be repeated",
    )
    add("--max-error", type=float, default=0.5, help="refuse a larger error (default: 0.5)")
    _add_match_flag(parser)
    _add_output_flags(parser)
    _add_job_flags(parser)


def _horizon(parser: argparse.ArgumentParser) -> None:
    """Say how far back an average will look, before training.

    examples:
      ema-jax horizon --steps 100000 --decay 0.9999
      ema-jax horizon --steps 100000 --sigma-rel 0.1 --plot horizon.png
    """
    parser.add_argument("--steps", type=int, required=True, help="the run's length")
    _add_schedule_flags(parser)
    parser.add_argument("--start-step", type=int, default=0, help="as for ema()")
    parser.add_argument("--every", type=int, default=1, help="as for ema()")
    parser.add_argument("--plot", help="an image of how much each step counts")


def _demo(parser: argparse.ArgumentParser) -> None:
    """Train a small CNN on MNIST-1D, and compare the raw weights with their average.

    examples:
      ema-jax demo
      ema-jax demo --steps 1000 --decay 0.99 -o quick
    """
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--steps", type=int, default=4000, help="default: 4000")
    parser.add_argument("--decay", type=float, default=0.999, help="default: 0.999")
    parser.add_argument("-o", "--output", default="ema-jax-demo", help="the plot's folder")


def _add_output_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the output")
    add = group.add_argument
    add("-o", "--output", metavar="OUT", help="a file, or if it ends in /, a new model folder")
    add(
        "--format",
        choices=FORMAT_NAMES,
        help="'same' gives a checkpoint that your trainer loads (default: by the output's name)",
    )
    _add_dtype_flag(group)
    add("--force", action="store_true", help="replace any file, or an earlier output folder")
    add("--dry-run", action="store_true", help="check the inputs and show the plan; write nothing")
    _add_leaves_flag(group)


def _add_leaf_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to average").add_argument
    add("--item", metavar="PATH", help="only this part, such as state/params")
    add("--ema", action="store_true", help="each stored average in place of its raw weights")
    for flag, effect in (
        ("--include", "average these leaves, whatever they are"),
        ("--exclude", "take these leaves from the last input"),
    ):
        add(flag, action="append", default=[], metavar="GLOB", help=f"{effect}; may be repeated")


def _add_choosing_flags(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("choosing from a run, in this order")
    add = group.add_argument
    _add_match_flag(group)
    add("--all", action="store_true", help="every finished checkpoint")
    add("--from", dest="start", type=float, metavar="STEP", help="none before this step")
    add("--until", type=float, metavar="STEP", help="none after this step")
    add("--every", type=int, metavar="N", help="each N-th checkpoint, counting back from the last")
    add("--last", type=int, metavar="K", help="the last K")
    return group


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("sharing the work among hosts").add_argument
    add("--distributed", action="store_true", help="join a jax.distributed job")
    add("--coordinator", metavar="HOST:PORT", help="of process 0, if JAX cannot find the job")
    add("--processes", type=int, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="this one's, from 0")


def _add_schedule_flags(parser: argparse.ArgumentParser) -> None:
    one = parser.add_mutually_exclusive_group(required=True)
    one.add_argument("--decay", type=float, help="an EMA, warmed up as ema(DECAY) is")
    one.add_argument("--sigma-rel", type=float, help="a power average of this relative width")
    one.add_argument("--swa", type=float, metavar="SHARE", help="the mean of the run's last SHARE")
    one.add_argument("--schedule", metavar="JSON", help="any schedule, from schedules.to_config")
    parser.add_argument("--flat", action="store_true", help="use --decay with no warm-up")


def _add_match_flag(parser: Any) -> None:
    parser.add_argument(
        "--match", metavar="GLOB", help="only entries with such names; {step} marks the step"
    )


def _add_dtype_flag(parser: Any) -> None:
    choices = ["bfloat16", "float16", "float32", "float64"]
    parser.add_argument("--dtype", choices=choices, help="cast the models")


def _add_leaves_flag(parser: Any) -> None:
    parser.add_argument("--leaves", action="store_true", help="show each leaf, not only the groups")


def request_from(arguments: argparse.Namespace) -> Request:
    """What a command's flags ask for, as far as it has those flags."""
    given = vars(arguments)
    if given.get("output") is None and not given.get("dry_run"):
        raise ValueError("Name the output with -o, such as -o average.safetensors.")
    names = "item", "ema", "include", "exclude", "format", "force"
    return Request(
        output=arguments.output or "OUT",
        may_replace_any_file=given.get("force", False),
        dtype=arguments.dtype and dtype_named(arguments.dtype),
        **{name: given[name] for name in names if name in given},
    )


def carry_out(prepare: Callable[[], Plan], arguments: argparse.Namespace) -> Plan | None:
    """Writes, unless it is a dry run. Of a job's processes, the first gets the plan to report."""
    job = arguments.coordinator, arguments.processes, arguments.process_id
    given = [value is not None for value in job]
    if any(given) and not (all(given) and arguments.distributed):
        raise ValueError(
            "--coordinator, --processes and --process-id go together, and with --distributed. "
            "Give all four, or --distributed alone where JAX can find the job."
        )
    if all(given) and not 0 <= arguments.process_id < arguments.processes:
        raise ValueError(f"--process-id must be from 0 to {arguments.processes - 1}.")
    joined = contextlib.nullcontext(ALONE)
    if arguments.distributed:
        joined = importlib.import_module("ema_jax.checkpoint._processes").joined_job(*job)
    with joined as processes:
        return prepare() if arguments.dry_run else write(prepare, processes)
