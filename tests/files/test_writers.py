"""Two writers of one output are killed, paused and interleaved at each storage operation.

Run as a module, this file starts the writers. Before each operation, a writer waits for its turn.
"""

import contextlib
import itertools
import os
import pathlib
import random
import shutil
import signal
import sys
import threading
import traceback
import types

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.bucket import Emulator, run_beside_emulator
from ema_jax._files.checkpoints import open_checkpoint
from ema_jax._files.checks import check
from ema_jax._files.plan import Request
from ema_jax._files.planning import plan_average
from ema_jax._files.storage import bucket
from ema_jax._files.write import write

CRASHED = 99
NAME = "avg[1,2]"  # As a glob, it would match its neighbour.
NEIGHBOUR = {"avg1/model.safetensors": b"someone else's"}
FOREIGN = {f"{NAME}/config.json": b"theirs", f"{NAME}/notes.txt": b"theirs"}
LOCAL_OPERATIONS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.listdir"}
LOCAL_OPERATIONS |= {"os.chmod", "fcntl.flock"}


class Disk:
    root = "outputs"

    def files(self):
        found = (path for path in pathlib.Path(self.root).rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in found}

    def reset(self, files):
        shutil.rmtree(self.root, ignore_errors=True)
        self.put(files)

    def put(self, files):
        for name, content in files.items():
            pathlib.Path(self.root, name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(self.root, name).write_bytes(content)

    def remove_output(self):
        shutil.rmtree(f"{self.root}/{NAME}", ignore_errors=True)

    def start(self, act):
        return Process(act, self.root)


class Bucket:
    root = "gs://bucket"

    def __init__(self, emulator):
        self.storage = emulator._storage
        self.files = emulator.objects
        request = bucket._request
        bucket._request = lambda *x: threading.current_thread().wait_for_turn() or request(*x)
        # So that each writer makes all its requests in its own thread.
        serial = types.SimpleNamespace(map=map)
        bucket.ThreadPoolExecutor = lambda _: contextlib.nullcontext(serial)

    def reset(self, files):
        for name in self.files():
            self.storage.delete_file("bucket", name)
        self.put(files)

    def put(self, files):
        from gcp_storage_emulator.handlers import objects

        for name, content in files.items():
            details = objects._make_object_resource("", "bucket", name, "", str(len(content)))
            self.storage.create_file("bucket", name, content, objects._checksums(content, details))

    def remove_output(self):
        for name in output_in(self.files()):
            self.storage.delete_file("bucket", name)

    def start(self, act):
        return Thread(act)


class Writer:
    status = None  # Once it has ended: 0, or 1 if it was refused.

    def run(self, operations=None):
        """Lets it do so many operations, or all. Returns its status."""
        for _ in itertools.islice(itertools.count(), operations):
            if self.status is not None:
                break
            self.take_turn()
        assert self.status != CRASHED
        return self.status


class Process(Writer):
    """On a disk, a writer is a process, since the system holds its lock."""

    def __init__(self, act, root):
        turns, self.turns = os.pipe()
        self.waits, waits = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            lock = threading.Lock()

            def wait_for_turn(event, arguments):
                if event in LOCAL_OPERATIONS and (event != "open" or root in str(arguments[0])):
                    with lock:
                        os.write(waits, b".")
                        os.read(turns, 1)

            sys.addaudithook(wait_for_turn)
            os._exit(status_of(act))
        os.close(turns)
        os.close(waits)
        self.watch()

    def take_turn(self):
        os.write(self.turns, b".")
        self.watch()

    def watch(self):
        if not os.read(self.waits, 1):
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            os.close(self.waits)
            os.close(self.turns)

    def kill(self):
        if self.status is None:
            os.kill(self.pid, signal.SIGKILL)
            self.watch()


class Thread(Writer):
    """To a bucket, a killed writer is one that never makes another request."""

    def __init__(self, act):
        self.turn, self.pause = threading.Semaphore(0), threading.Semaphore(0)

        def work():
            self.status = status_of(act)
            self.pause.release()

        thread = threading.Thread(target=work, daemon=True)
        thread.wait_for_turn = lambda: self.pause.release() or not self.turn.acquire()
        thread.start()
        self.pause.acquire()

    def take_turn(self):
        self.turn.release()
        self.pause.acquire()

    def kill(self):
        pass


def status_of(act):
    try:
        act()
    except (ValueError, OSError):
        return 1
    except BaseException:
        traceback.print_exc()
        return CRASHED
    return 0


def start(storage, source, force):
    request = Request(output=f"{storage.root}/{NAME}/", force=force)
    return storage.start(
        lambda: write(lambda: check(plan_average([open_checkpoint(source)], None, request)))
    )


def output_in(files):
    return {name: content for name, content in files.items() if name.startswith(f"{NAME}/")}


def check_guarantees(storage, force):
    whole = {}
    for source in ("old", "a", "b"):
        pathlib.Path(source).mkdir(exist_ok=True)
        save_file({"w": np.float32([len(whole)])}, f"{source}/model.safetensors")
        pathlib.Path(source, "config.json").write_text(f'{{"of": "{source}"}}')
        pathlib.Path(source, f"{source}.txt").write_text(source)
        storage.reset({})
        assert start(storage, source, False).run() == 0
        whole[source] = storage.files()
    before = NEIGHBOUR | (whole["old"] if force else {})

    def finished():
        """Whose the output is, if a reader would take it for finished."""
        files = storage.files()
        assert NEIGHBOUR.items() <= files.items()
        if f"{NAME}/model.safetensors" not in files:
            return None
        (owner,) = (source for source in whole if whole[source] == output_in(files))
        return owner

    def started(operations):
        storage.reset(before)
        writer = start(storage, "a", force)
        writer.run(operations)
        return writer

    def check_both_ended(writers):
        owner = finished()
        assert owner in writers and (force or writers[owner].status == 0)
        assert force or [writer.status for writer in writers.values()].count(0) == 1
        assert storage.files().keys() == NEIGHBOUR.keys() | whole[owner].keys()

    sizes = None
    for count in itertools.count():
        paused = started(count)
        if paused.status is not None:
            break
        earlier_sizes, sizes = sizes, sorted(map(len, storage.files().values()))
        other = start(storage, "b", force)
        other.run()
        finished()
        paused.run()
        check_both_ended({"a": paused, "b": other})

        if isinstance(storage, Bucket) and sizes == earlier_sizes:
            continue  # It has only read since, so a kill would leave what the last one left.
        started(count).kill()
        was_committed = finished() == "a"
        if force and isinstance(storage, Disk):  # The old one goes only once the new one is whole.
            assert finished() or any(b'"old"' in content for content in storage.files().values())
        status = start(storage, "a", force).run()
        assert finished() == "a" and (status == 0 or (was_committed and not force))
        assert status or storage.files().keys() == NEIGHBOUR.keys() | whole["a"].keys()

        started(count).kill()
        storage.remove_output()
        storage.put(FOREIGN)
        assert start(storage, "b", force).run() == 1
        assert output_in(storage.files()) == FOREIGN
    assert count > 20

    for seed in range(30):
        rng = random.Random(seed)
        writers = {"a": started(0), "b": start(storage, "b", force)}
        while running := [each for each in writers.values() if each.status is None]:
            rng.choice(running).run(rng.randint(1, 6))
            with contextlib.suppress(FileNotFoundError, KeyError):
                finished()
        check_both_ended(writers)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["new", "replaced"])
@pytest.mark.parametrize("storage", ["disk", "bucket"])
def test_the_guarantees_of_a_write(tmp_path, storage, output):
    run_beside_emulator(__name__, storage, output, folder=tmp_path, timeout=600)


if __name__ == "__main__":
    if sys.argv[1] == "disk":
        check_guarantees(Disk(), sys.argv[2] == "replaced")
    else:
        with Emulator() as emulator:
            check_guarantees(Bucket(emulator), sys.argv[2] == "replaced")
