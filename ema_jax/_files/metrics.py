"""What a trainer recorded with its checkpoints: metrics, and the history of its losses."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from ema_jax._files import conventions
from ema_jax._files.storage.bucket import each_of
from ema_jax._files.storage.listing import Folder
from ema_jax._files.storage.locations import Location, is_remote
from ema_jax._paths import flattened, name_of


class Criterion(NamedTuple):
    metric: str
    mode: str | None  # "min" or "max", if the record shows which.


def recorded_metrics(checkpoint: Location) -> dict[str, Any]:
    """What Orbax or a Hugging Face trainer recorded at this checkpoint. Nested names have `/`."""
    folder = Folder(checkpoint)
    item = folder.subfolders().get("metrics")
    found: Any = {}
    if file := folder.file(conventions.TRAINER_STATE_FILE):
        state = file.whole.json_object()
        for entry in _log(state):
            if entry.get("step") == state.get("global_step"):
                found |= entry
    elif item and (file := item.file("metrics")):
        found = file.whole.json()
    elif file := folder.file(conventions.ORBAX_STEP_FILE):
        found = file.whole.json_object().get("metrics")
    flat = flattened(found) if isinstance(found, dict) else {}
    return {name_of(path): value for path, value in flat.items() if isinstance(value, int | float)}


def recorded_criterion(checkpoint: Location) -> Criterion | None:
    """What the run itself ranked its checkpoints by, as far as its last checkpoint shows."""
    file = Folder(checkpoint).file(conventions.TRAINER_STATE_FILE)
    if file is not None:
        return _trainer_criterion(file.whole.json_object())
    metrics = list(recorded_metrics(checkpoint))  # Orbax does not record its `best_mode`.
    return Criterion(metrics[0], None) if len(metrics) == 1 else None


def recorded_best(checkpoints: Sequence[Location]) -> list[int]:
    """The index of a run's best step by its own record. Two, if that shows no direction."""
    file = Folder(checkpoints[-1]).file(conventions.TRAINER_STATE_FILE)
    named = file and file.whole.json_object().get("best_model_checkpoint")
    names = [path.name for path in checkpoints]
    if isinstance(named, str) and (name := PureWindowsPath(named).name) in names:  # Either slash.
        return [names.index(name)]
    records = each_of(recorded_metrics, checkpoints, overlap=is_remote(checkpoints[-1]))
    metrics = {name for record in records for name in record}
    if file:  # Its other entries are of one batch, or are times.
        metrics &= {"eval_loss"}
    held_out = sorted(x for x in metrics if re.search("eval|val|test|dev", x)) or sorted(metrics)
    metric, mode = min(held_out, key=lambda x: "loss" not in x, default=""), None
    if file and (criterion := recorded_criterion(checkpoints[-1])):
        metric, mode = criterion
    scores = {i: x[metric] for i, x in enumerate(records) if math.isfinite(x.get(metric, math.nan))}
    mode = mode or ("min" if "loss" in metric else None)
    extremes = [each for each in (min, max) if mode in (None, each.__name__)]
    return sorted({each(scores, key=scores.__getitem__) for each in extremes if scores})


def _log(state: dict[str, Any]) -> list[dict[str, Any]]:
    log = state.get("log_history")
    return [entry for entry in log if isinstance(entry, dict)] if isinstance(log, list) else []


def _trainer_criterion(state: dict[str, Any]) -> Criterion | None:
    """The metric's name is only in a pickle. But its best value is here, and so is the log."""
    best = state.get("best_metric")
    history: dict[str, list[float]] = {}
    for entry in _log(state):
        for name, value in entry.items():
            is_number = isinstance(value, int | float) and value == value
            if name.startswith("eval") and is_number:
                history.setdefault(name, []).append(value)
    metrics = [name for name, values in history.items() if best in values]
    if len(metrics) != 1:
        return None
    values = history[metrics[0]]
    modes = [extreme.__name__ for extreme in (min, max) if extreme(values) == best]
    return Criterion(metrics[0], modes[0] if len(modes) == 1 else None)


def logged_losses(checkpoint: Location) -> dict[str, str]:
    """The history in a transformers checkpoint, as `{"loss at step 10": "3.2"}`."""
    file = Folder(checkpoint).file(conventions.TRAINER_STATE_FILE)
    if file is None:
        return {}
    try:
        log = _log(file.whole.json_object())
    except ValueError:  # The weights do not need this file.
        return {}
    # As text, so that one NaN equals another.
    return {
        f"{name} at step {entry.get('step')}": repr(value)
        for entry in log
        for name, value in entry.items()
        if name.endswith("loss") and name != "train_loss" and isinstance(value, int | float)
    }


def first_contradiction(earlier: Mapping[str, str], later: Mapping[str, str]) -> str | None:
    """A key that two results of `logged_losses` both have, with different values."""
    return next((key for key, value in earlier.items() if later.get(key, value) != value), None)


def check_histories(checkpoints: Sequence[Location]) -> None:
    """Refuses steps of a run, in order, of which two neighbours record different histories."""
    if len(checkpoints) < 2 or not logged_losses(checkpoints[-1]):
        return
    histories = ((path, losses) for path in checkpoints if (losses := logged_losses(path)))
    for (earlier, before), (later, after) in itertools.pairwise(histories):
        if key := first_contradiction(before, after):
            raise ValueError(
                f"{earlier} and {later} are of different runs, as after a restart: their "
                f"{conventions.TRAINER_STATE_FILE} has a {key} of {before[key]} and of "
                f"{after[key]}. Keep to one run with --until, --from or --match."
            )
