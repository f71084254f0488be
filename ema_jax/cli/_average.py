"""Average checkpoints: Orbax's, Flax's, safetensors files or Hugging Face folders."""

import argparse
import math

from ema_jax._base import printable, warn
from ema_jax._storage import Location, absolute, location, names_in, recorded_metrics
from ema_jax.checkpoint import steps, write_average


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="PATH", help="checkpoints, or one run's folder to choose from")
    add(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="a .safetensors file or, if it ends in /, a new model folder",
    )
    add("--format", choices=["safetensors", "orbax"], default="safetensors")
    add("--dtype", choices=["bfloat16", "float16", "float32", "float64"], help="of the output")
    add("--item", metavar="PATH", help="the part to average, such as state/params")
    add("--weights", nargs="+", type=float, help="one for each; scaled to sum to 1")

    add = parser.add_argument_group("choosing from a run, in this order").add_argument
    add("--until", type=float, metavar="STEP", help="none after this step")
    add("--every", type=int, metavar="N", help="each N-th checkpoint, counting back from the last")
    add("--last", type=int, metavar="K", help="the last K")
    add("--best", type=int, metavar="K", help="the best K, by a metric that the run recorded")
    add("--metric", metavar="NAME", help="for --best, such as eval_loss")
    add("--mode", choices=["min", "max"], help="for --best: whether low or high is good")


def run(arguments: argparse.Namespace) -> None:
    files = arguments.files
    if len({getattr(arguments, flag) is None for flag in ("best", "metric", "mode")}) > 1:
        raise ValueError("--best, --metric and --mode go together. Give all three.")
    if any(getattr(arguments, flag) is not None for flag in ("until", "every", "last", "best")):
        if len(files) != 1 or not location(files[0]).is_dir():
            raise ValueError(
                f"--last and the like choose from one folder, and got {', '.join(files)}."
            )
        files = _chosen(files[0], arguments)
    elif len(files) == 1 and any(
        name.startswith("checkpoint-") for name in names_in(location(files[0]))
    ):
        warn(f"To average the checkpoints in {files[0]}, choose some with --last.")
    options = {name: getattr(arguments, name) for name in ("item", "dtype", "format")}
    write_average(arguments.output, files, arguments.weights, **options)
    print(printable(f"Wrote {arguments.output}, the average of {', '.join(map(str, files))}"))


def _chosen(folder: str, arguments: argparse.Namespace) -> list[Location]:
    until = math.inf if arguments.until is None else arguments.until
    everything = steps(folder)
    if absolute(location(arguments.output)) in map(absolute, everything.values()):
        raise ValueError(f"The output {arguments.output} is one of the run's. Choose another name.")
    paths = [path for step, path in everything.items() if step <= until]

    def enough(flag: str, count: int, found: int, which: str = "with a step in their names") -> int:
        if not 1 <= count <= found:
            raise ValueError(f"{flag} is {count}, but {folder} holds {found} checkpoints {which}.")
        return count

    if arguments.every is not None:
        which = "to choose from. It counts checkpoints, not steps"
        paths = paths[:: -enough("--every", arguments.every, len(paths), which)][::-1]
    if arguments.last is not None:
        paths = paths[-enough("--last", arguments.last, len(paths)) :]
    if arguments.best is not None:
        metrics = {path: recorded_metrics(path) for path in paths}
        scores = {path: each.get(arguments.metric, math.nan) for path, each in metrics.items()}
        scored = [path for path in reversed(paths) if not math.isnan(scores[path])]
        names = sorted({name for each in metrics.values() for name in each})
        which = f"with the metric {arguments.metric!r}. Those recorded are {names}"
        ranked = sorted(scored, key=scores.__getitem__, reverse=arguments.mode == "max")
        best = ranked[: enough("--best", arguments.best, len(ranked), which)]
        paths = [path for path in paths if path in best]
    if not paths:
        raise ValueError(f"{folder} holds no finished checkpoint to choose from.")
    return paths
