"""Average safetensors checkpoints."""

import argparse
import itertools
import pathlib
import re

from ema_jax._base import printable
from ema_jax._storage import model_files
from ema_jax.checkpoint import write_average

_NUMBER = re.compile(r"[0-9]+")
_STEP = re.compile(r"(?:step|iter|batch|epoch)[a-z]*[-_=. ]?([0-9]+)", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=pathlib.Path,
        metavar="FILES",
        help="files, sharded models' indexes, or folders that hold one model each",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=pathlib.Path,
        required=True,
        metavar="OUT",
        help="a .safetensors file or, to keep a sharded model's shards, a new folder",
    )
    parser.add_argument("--weights", nargs="+", type=float, help="one for each; scaled to sum to 1")
    parser.add_argument("--last", type=int, metavar="K", help="the last K steps in a folder")


def run(arguments: argparse.Namespace) -> None:
    files = arguments.files
    if arguments.last is not None:
        if len(files) != 1 or not files[0].is_dir():
            raise ValueError(f"--last takes one folder, and got {', '.join(map(str, files))}.")
        ordered = _in_step_order(files[0])
        if not 1 <= arguments.last <= len(ordered):
            raise ValueError(
                f"--last is {arguments.last}, but {files[0]} holds {len(ordered)} checkpoints "
                "that are safetensors and have a step in their names."
            )
        files = ordered[-arguments.last :]
    write_average(files, arguments.weights, arguments.output)
    print(printable(f"Wrote {arguments.output}, the average of {', '.join(map(str, files))}"))


def _in_step_order(folder: pathlib.Path) -> list[pathlib.Path]:
    """A folder's numbered files and model folders. Refuses names whose order is in doubt."""
    entries = model_files(folder) + [p for p in folder.glob("[!.]*/") if model_files(p)]
    series: dict[str, list[pathlib.Path]] = {}
    for path in sorted(entries):
        if _NUMBER.search(path.name):
            series.setdefault(_NUMBER.sub("#", path.name), []).append(path)
    if len(series) > 1:
        names = " and ".join(paths[0].name for paths in list(series.values())[:2])
        raise ValueError(f"{folder} holds several series, such as {names}. Name the files.")

    def numbers(path: pathlib.Path) -> list[int]:
        return [int(n) for n in _STEP.findall(path.name) or _NUMBER.findall(path.name)]

    ordered = sorted(next(iter(series.values()), []), key=numbers)
    for early, late in itertools.pairwise(ordered):
        pairs = list(zip(numbers(early), numbers(late), strict=True))
        if any(a > b for a, b in pairs) or all(a == b for a, b in pairs):
            raise ValueError(
                f"The order of {early.name} and {late.name} is unclear. Name the files."
            )
    return ordered
