"""The finished checkpoints in a run's folder, and the metrics recorded with them."""

import re
from typing import Any

from flax import traverse_util

from ema_jax._storage._folders import is_shard, lacks_index, model_files, model_name
from ema_jax._storage._location import Location, is_remote, names_in, read_json
from ema_jax._storage._msgpack import is_msgpack
from ema_jax._storage._orbax import COMMIT_FILE, STEP_FILE, TREE_FILE, is_orbax
from ema_jax._storage._step_names import pattern_of, steps_of

_SUFFIX = re.compile(r"\.(safetensors(\.index(\.[^.]+)?\.json)?|msgpack|flax|ckpt)$", re.IGNORECASE)
_AN_OUTPUT = re.compile(r"avg|average|mean|soup|merge", re.IGNORECASE)
_UNFINISHED = re.compile(r"^tmp[-_]|\.orbax-checkpoint-tmp|[._](tmp|part|gda)$")


def finished_steps(folder: Location) -> dict[Any, Location]:
    """`{step: path}` in order. Among several series, that with a library's default names."""
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {folder}, as a run's would be.")
    names = names_in(folder)
    if TREE_FILE in names or STEP_FILE in names:
        return {}  # One checkpoint, whose items may be numbered too.
    series: dict[str, dict[str, Location]] = {}
    for name in _without_shards(folder, names):
        stem = _SUFFIX.sub("", name)
        if re.search(r"\d", stem) and not _UNFINISHED.search(name) and _is_model(folder / name):
            if stem in (members := series.setdefault(pattern_of(stem), {})):
                raise ValueError(f"{folder} holds {stem} twice, so it is unclear. Name the files.")
            members[stem] = folder / name

    def are_flaxs(pattern: str) -> bool:
        """Whether these are Orbax or msgpack checkpoints, as Flax would write."""
        path = next(iter(series[pattern].values()))
        return not model_name(path.name) and not model_files(path)

    usual = [x for x in ("#", "checkpoint_#") if x in series and are_flaxs(x)]
    usual += [x for x in ("checkpoint-#",) if x in series]
    usual = usual or [x for x in series if not _AN_OUTPUT.match(x)]
    if len(patterns := usual or list(series)) > 1:
        first, second = (next(iter(series[pattern].values())).name for pattern in patterns[:2])
        raise ValueError(
            f"{folder} holds several series, such as {first} and {second}. Move one of "
            "them out, or name the checkpoints."
        )
    if not patterns:
        return {}
    members = series[patterns[0]]
    found = steps_of(list(members), folder, are_flaxs=are_flaxs(patterns[0]))
    steps = dict(sorted(zip(found, members.values(), strict=True)))
    # Where a folder cannot be renamed, as on a bucket, only this file marks it as finished.
    committed = {step for step, path in steps.items() if (path / COMMIT_FILE).exists()}
    if committed or is_remote(folder):
        return {step: x for step, x in steps.items() if step in committed or not is_orbax(x)}
    return steps


def latest_checkpoint(folder: Location) -> Location:
    """A run's last finished step, or the folder itself if it has none."""
    return [folder, *finished_steps(folder).values()][-1]


def _without_shards(folder: Location, names: list[str]) -> list[str]:
    """As in a model folder, an index stands for all the files beside it."""
    parsed = {name: each for name in names if (each := model_name(name))}
    if any(each.is_index for each in parsed.values()):
        return [name for name in names if name not in parsed or parsed[name].is_index]
    if shard := next(filter(is_shard, names), None):
        raise lacks_index(folder, shard)
    return names


def _is_model(path: Location) -> bool:
    if path.is_dir():
        return bool(model_files(path)) or is_orbax(path)
    return bool(model_name(path.name)) or is_msgpack(path)


def recorded_metrics(checkpoint: Location) -> dict[str, Any]:
    """What Orbax or a Hugging Face trainer recorded at this checkpoint. Nested names have `/`."""
    found: Any = {}
    if (file := checkpoint / "trainer_state.json").exists():
        state = read_json(file)
        for entry in state.get("log_history", ()):
            found |= entry if entry.get("step") == state.get("global_step") else {}
    elif (file := checkpoint / "metrics" / "metrics").exists():
        found = read_json(file)
    elif (file := checkpoint / STEP_FILE).exists():
        found = read_json(file).get("metrics")
    flat = traverse_util.flatten_dict(found, sep="/") if isinstance(found, dict) else {}
    return {str(name): x for name, x in flat.items() if isinstance(x, int | float)}
