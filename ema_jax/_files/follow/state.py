"""What `follow` keeps in its folder. It is a stored format: a JSON file, and the average."""

import dataclasses
import json
import zlib
from collections.abc import Iterable
from typing import Any

from ema_jax._files import conventions
from ema_jax._files.follow.weighting import Weighting
from ema_jax._files.step_names import StepNumber
from ema_jax._files.storage.commits import write_text
from ema_jax._files.storage.files import check_version, parsing
from ema_jax._files.storage.listing import Folder, entry_at, read_json
from ema_jax._files.storage.locations import Location

_VERSION = 2


@dataclasses.dataclass(frozen=True)
class State:
    """An average.

    Attributes:
        checkpoints: How many are in it.
        weight: Their total, where the last one's is 1.
        first_step: That of the first one.
        name: That of the last one, and of the step in the output's folder.
        run: The path to its run from the output's folder, so that the two can move together.
        taken: Each step, with a checksum of its weights in the run. Version 1 noted only the last.
        passed_over: The run's other steps before the last one, when that was taken. Any more are
            of a trainer that went back. Version 1 did not note them.
        losses: A loss that transformers logged early in the run.
        abandoned: Those that the run has since gone back on.
        contents: A checksum of the names and sizes in its step, once that is whole.
    """

    checkpoints: int
    weight: float
    first_step: StepNumber
    name: str
    run: str
    taken: dict[StepNumber, int]
    passed_over: list[StepNumber] | None
    losses: dict[str, str] | None
    abandoned: list[StepNumber]
    contents: int | None = None

    @property
    def step(self) -> StepNumber:
        return max(self.taken)

    def strangers_among(self, steps: Iterable[StepNumber]) -> list[StepNumber]:
        """Those that have appeared before the last step, since it was taken."""
        if self.passed_over is None:
            return []
        unknown = (x for x in steps if x not in self.taken and x not in self.passed_over)
        return [x for x in unknown if 0 < x < self.step]

    @property
    def average_file(self) -> str:
        return f".ema-jax-follow-{self.checkpoints}.safetensors"


@dataclasses.dataclass
class Notes:
    """The JSON file.

    Attributes:
        options: The flags that must not change.
        weighting: As it was chosen at the start, by a flag or by default.
        default: What no flag meant at the start.
        state: What the folder holds, or None before the first checkpoint.
        next: What it holds once the step that is being written has appeared.
        unsigned: A step that lacked its writer's last file. Later ones may then lack it too.
    """

    options: dict[str, Any]
    weighting: Weighting
    default: Weighting
    state: State | None = None
    next: State | None = None
    unsigned: StepNumber | None = None

    def save(self, folder: Location) -> None:
        def stored(state: State | None) -> Any:
            return state and vars(state) | {"step": state.step, "taken": list(state.taken.items())}

        content = {
            "version": _VERSION,
            "options": self.options | self.weighting._asdict(),
            "default": self.default._asdict(),
            "state": stored(self.state),
            "next": stored(self.next),
            "unsigned": self.unsigned,
        }
        write_text(folder / conventions.FOLLOW_STATE_FILE, json.dumps(content) + "\n")


def read_notes(folder: Location) -> Notes:
    file = folder / conventions.FOLLOW_STATE_FILE
    content = read_json(file)
    with parsing(file):
        if content["version"] == 1:
            content = _from_version_1(content)
        check_version(file, content, _VERSION)
        options = dict(content["options"])
        weighting = Weighting(options.pop("sigma_rel"), options.pop("decay")).checked()
        state, following = (content[key] and _state(content[key]) for key in ("state", "next"))
        unsigned = _typed(content["unsigned"], int | float | None)
        return Notes(
            options, weighting, Weighting(**content["default"]), state, following, unsigned
        )


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
    """Its default was the plain mean."""
    state = content["state"]
    for each in filter(None, (state, content["next"])):
        each.update(taken=[[each["step"], each["checksum"]]], passed_over=None, abandoned=[])
    return content | {
        "version": _VERSION,
        "options": content["options"]
        | {"sigma_rel": None, "decay": content["options"]["decay"] or 1},
        "default": {"decay": 1},
        "unsigned": state["step"] if state and state["losses"] is None else None,
    }


def _state(stored: dict[str, Any]) -> State:
    state = State(
        checkpoints=_typed(stored["checkpoints"], int),
        weight=_typed(stored["weight"], int | float),
        first_step=_typed(stored["first_step"], int | float),
        name=_typed(stored["name"], str),
        run=_typed(stored["run"], str),
        taken={_typed(step, int | float): _typed(crc, int) for step, crc in stored["taken"]},
        passed_over=_typed(stored["passed_over"], list | None),
        losses=_typed(stored["losses"], dict | None),
        abandoned=[_typed(step, int | float) for step in stored["abandoned"]],
        contents=_typed(stored.get("contents"), int | None),
    )
    is_a_name = state.name.strip(".") and "/" not in state.name  # That entry will be removed.
    if not (is_a_name and state.weight >= 1 and state.checkpoints and state.step == stored["step"]):
        raise ValueError("its values contradict each other")
    return state


def _typed(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{value!r} has the wrong type")
    return value


def contents_checksum(path: Location) -> int | None:
    entry = entry_at(path)
    if entry is None:
        return None
    files = entry.all_files() if isinstance(entry, Folder) else {"": entry}
    sizes = [
        (x, file.size)
        for x, file in files.items()
        if x.rpartition("/")[2] not in conventions.CLUTTER
    ]
    return zlib.crc32(json.dumps(sorted(sizes)).encode())
