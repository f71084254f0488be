"""The three files under a `prefix`: writing them, and resuming from them."""

import contextlib
import json
import logging
import os
import pathlib
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ema_jax._arguments import integer
from ema_jax._devices.placement import has_shards_elsewhere, to_numpy, wait_for_processes
from ema_jax._files.storage import bucket
from ema_jax._files.storage.commits import replacing
from ema_jax._files.storage.listing import exists, read_json
from ema_jax._files.storage.locations import PathLike, file_prefix, is_remote, location
from ema_jax.keras._weights import Values, assign, swaps_in, values_of, variables_of

_logger = logging.getLogger("ema_jax")


class Files:
    """The saved average, its step, and the raw weights that were saved with them.

    In a job of several processes, every process must call each method.
    """

    def __init__(self, prefix: PathLike) -> None:
        prefix = file_prefix(prefix)
        self._average_file = f"{prefix}.ema.weights.h5"
        self._step_file = f"{prefix}.ema.json"
        self._raw_file = f"{prefix}.original.weights.h5"

    def save(self, model: Any, average: Values, step: int) -> None:
        """Replaces all three files together."""
        swaps = swaps_in(model)
        raw = swaps.set_aside()
        with _drafts(self._average_file, self._step_file, self._raw_file) as drafts:
            average_draft, step_draft, raw_draft = drafts
            with swaps.holding(model, average):
                _save_weights(model, average_draft)
            step_draft.write_text(json.dumps({"ema_step": step}) + "\n")
            with swaps.holding(model, raw):
                _save_weights(model, raw_draft)
        wait_for_processes("keras_saved")

    def exist(self) -> bool:
        """Whether there is an average to resume. Refuses one that has lost a file."""
        found = [exists(location(file)) for file in (self._average_file, self._step_file)]
        if not _all_processes_agree(found):
            raise FileNotFoundError(
                f"Only some of the job's processes can see {self._average_file} and "
                f"{self._step_file}. Put the prefix in a shared folder, or in a bucket."
            )
        if any(found) and not all(found):
            raise FileNotFoundError(
                f"To resume, Ema needs both {self._average_file} and {self._step_file}. Restore "
                "the one that is missing, or use another prefix."
            )
        return all(found)

    def load(self, model: Any) -> tuple[Values, int]:
        """The saved average and its step. The model keeps its weights."""
        content = read_json(location(self._step_file))
        step = content.get("ema_step") if isinstance(content, dict) else None
        if type(step) is not int:
            raise ValueError(
                f"{self._step_file} has no whole number 'ema_step'. Restore it from a copy."
            )
        step = integer("ema_step", step, 0)
        try:
            average = _read_weights(model, self._average_file)
        except (ValueError, OSError) as error:
            raise ValueError(
                f"Ema cannot resume from {self._average_file}, which is damaged or of another "
                "model. To begin anew, use another prefix."
            ) from error
        _logger.warning("Resuming the average at step %s, from %s", step, self._average_file)
        return average, step

    def check_model(self, model: Any, *, holds_average: bool, restore_raw: bool) -> None:
        """Refuses a model whose weights do not belong with the saved average.

        Args:
            model: A model for which the average was loaded.
            holds_average: Whether the model's weights are that average.
            restore_raw: Whether to give such a model the saved raw weights.
        """
        saved_raw = self._saved_raw_weights(model)
        if saved_raw is None:
            # A model that holds the average does belong with it, but may need the raw weights.
            if restore_raw or not holds_average:
                raise ValueError(
                    f"Ema would resume the average in {self._average_file}, but cannot check that "
                    f"the model holds its raw weights: {self._raw_file} is missing or damaged. If "
                    f"it does, call model.save_weights({self._raw_file!r}) first. If this is a "
                    "new run, use another prefix."
                )
            return

        variables = variables_of(model)
        if holds_average and restore_raw:
            assign(variables, saved_raw)
        elif differing := paths_that_differ(saved_raw, values_of(variables)):
            raise ValueError(
                f"{self._average_file} holds the average of other weights than the model's: "
                f"{len(differing)} of {len(variables)} variables differ, such as {differing[0]!r}. "
                f"To resume that run, call model.load_weights({self._raw_file!r}) first, and "
                "remove any backup of another epoch. To begin anew, use another prefix."
            )

    def check_left_out(self, model: Any, left_out: Values) -> None:
        """Refuses a mask that leaves out a part of the saved average, other than raw weights.

        The run may have had another mask. Or it used LoRA: Keras adds the adapters to the kernel
        as it saves, so their average comes back in the kernel, and the adapters as zeros.
        https://github.com/keras-team/keras/blob/v3.16.0/keras/src/layers/core/dense.py
        """
        saved_raw = self._saved_raw_weights(model)
        if saved_raw is not None and (lost := paths_that_differ(left_out, saved_raw)):
            raise ValueError(
                f"{self._average_file} holds an average of {lost[0]!r}, but `mask` leaves that "
                "variable out, so its average would be lost. Resume without the mask. Under "
                "LoRA this is needed, since Keras saves the adapters merged into the kernel."
            )

    def _saved_raw_weights(self, model: Any) -> Values | None:
        """The raw weights, or None if their file is missing or damaged: a resume needs none."""
        try:
            return _read_weights(model, self._raw_file)
        except (ValueError, OSError):
            return None


def paths_that_differ(expected: Values, actual: Values) -> list[str]:
    """The paths in `expected` whose values differ in `actual`, at the precision of `actual`."""
    differing = []
    for path, value in expected.items():
        found = to_numpy(actual[path])
        if to_numpy(value).astype(found.dtype).tobytes() != found.tobytes():
            differing.append(path)
    return differing


def _all_processes_agree(flags: list[bool]) -> bool:
    if jax.process_count() == 1:
        return True
    flags_by_process = multihost_utils.process_allgather(np.array(flags))
    return bool(np.all(flags_by_process == np.array(flags)))


@contextlib.contextmanager
def _drafts(*files: str) -> Iterator[list[pathlib.Path]]:
    """A draft to write for each file. Those of the first process then replace the files.

    Every process must call `save_weights`, because it runs a collective: Keras reads each property
    of the model in search of things to save, and some properties compute on the devices. So the
    other processes write drafts too, and throw them away.
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/saving/saving_lib.py
    """
    if jax.process_index() == 0:
        with replacing(*files) as drafts:
            yield drafts
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield [pathlib.Path(folder, os.path.basename(file)) for file in files]


def _save_weights(model: Any, file: pathlib.Path) -> None:
    """`model.save_weights`, also for variables that are sharded across processes.

    Keras converts each variable to NumPy, which fails if another process holds some of its shards.
    So such a variable holds a gathered copy meanwhile. That takes the private `_value`, because
    `assign` would shard the copy again.
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/backend/jax/ops/core.py
    """
    with contextlib.ExitStack() as afterwards:
        for variable in [*model.weights, *model.optimizer.variables]:
            value = variable.value
            if has_shards_elsewhere(value):
                afterwards.callback(variable.assign, value)
                variable._value = to_numpy(value)
        model.save_weights(file)


def _read_weights(model: Any, file: str) -> Values:
    """The weights in a `.weights.h5` file. The model and its optimizer are left as they were.

    The file does not name its arrays by the variables' paths, and a layer may store them in a form
    of its own. So only loading the file into the model tells which array is which.
    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/saving/saving_lib.py
    """
    variables = variables_of(model)
    present = values_of(variables)
    optimizer = getattr(model, "optimizer", None)
    try:
        with _local_file(file) as local:
            model.load_weights(local, objects_to_skip=[optimizer])
        return values_of(variables)
    finally:
        assign(variables, present)


@contextlib.contextmanager
def _local_file(file: str) -> Iterator[str]:
    """The file itself, or a download of it. Keras reads from a bucket only through TensorFlow.

    https://github.com/keras-team/keras/blob/v3.16.0/keras/src/utils/file_utils.py
    """
    source = location(file)
    if not is_remote(source):
        yield os.fspath(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        download = os.path.join(folder, source.name)
        bucket.download(source, download)
        yield download
