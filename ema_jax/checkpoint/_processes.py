"""Steps that the processes of a `jax.distributed` job take together, and fail together."""

import builtins
import contextlib
import json
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from ema_jax._devices.placement import wait_for_processes
from ema_jax._files.write import Processes

Value = TypeVar("Value")

_ROLL_CALL = 0.5  # Seconds.


class JaxProcesses(Processes):
    """The processes of the `jax.distributed` job that this one is in, or this one alone."""

    def __init__(self) -> None:
        self.index = jax.process_index()
        self.count = jax.process_count()

    def in_each(self, action: Callable[[], Value]) -> Value:
        """The action may take hours, and must use no collective."""
        if self.count == 1:
            return action()
        done = threading.Event()
        failure: BaseException | None = None
        value: Any = None
        # A collective times out if one process is late. So a thread answers roll calls meanwhile.
        with ThreadPoolExecutor(1) as pool:
            everyone_is_done = pool.submit(_answer_roll_calls, done)
            try:
                value = action()
            except BaseException as error:
                failure = error
            done.set()
            everyone_is_done.result()
        reports = self.gather(failure and (_builtin_name(failure), str(failure)))
        if failure is not None:
            raise failure
        for process, report in enumerate(reports):
            if report is not None:
                kind, message = report
                raise getattr(builtins, kind)(f"Process {process} failed: {message}")
        return value

    def gather(self, value: Any) -> list[Any]:
        if self.count == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = multihost_utils.process_allgather(np.int32(len(text))).max()
        padded = np.frombuffer(text.ljust(longest), np.uint8)
        return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@contextlib.contextmanager
def joined_job(
    coordinator: str | None, count: int | None, index: int | None
) -> Iterator[Processes]:
    """Joins a job for the command. Without a coordinator, JAX looks for the job."""
    jax.config.update("jax_platforms", "cpu")  # The accelerator may be a training job's.
    # Without "deactivate", JAX would ask a cloud's metadata server what it has been told already.
    detection = "deactivate" if coordinator else None
    jax.distributed.initialize(coordinator, count, index, cluster_detection_method=detection)
    try:
        # On CPUs a job's first collective times out after 30 s, so it comes before any work.
        wait_for_processes("joined")
        yield JaxProcesses()
    finally:
        jax.distributed.shutdown()


def _answer_roll_calls(done: threading.Event) -> None:
    while not multihost_utils.process_allgather(np.int32(done.is_set())).all():
        done.wait(_ROLL_CALL)


def _builtin_name(error: BaseException) -> str:
    """The kind of error that callers would catch it by."""
    of_files = FileNotFoundError, IsADirectoryError, PermissionError, OSError
    kinds = *of_files, ValueError, TypeError, ImportError
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError).__name__
