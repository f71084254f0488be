"""Two real processes on loopback share one average. Run as a module, this file is one of them."""

import os
import pathlib
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from ema_jax import checkpoint
from ema_jax._files.mix.mix import Mix
from ema_jax.cli import main
from tests.libraries import Orbax, Zarr

SIZE = 1 << 20
TIMEOUT = 10  # Seconds, for a collective.


def weights(n):
    return {f"w{index}": np.arange(SIZE, dtype="f4") + n for index in range(4)}


def assert_is_mean(path):
    found = checkpoint.load(path)
    assert found.keys() == weights(2).keys()
    assert all((found[key] == x).all() for key, x in weights(2).items())


def work(process, address):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, process, cluster_detection_method="deactivate")
    summed, sum_slice = [], Mix._sum_slice

    def share_of(output, run, before_each_piece=lambda: None, **options):
        def counting(*arguments):
            before_each_piece()
            results = sum_slice(*arguments)
            summed.append(results[0].size)
            return results

        summed.clear()
        Mix._sum_slice = counting
        try:
            checkpoint.write_average(output, [f"{run}/1", f"{run}/3"], **options)
        finally:
            Mix._sum_slice = sum_slice
        return sum(summed) / (4 * SIZE)

    for run in ("orbax", "zarr", "shards"):
        assert share_of(f"{run}-mean", run, format="same") == 0.5
        assert_is_mean(f"{run}-mean")
    assert share_of("one.safetensors", "orbax") == 1 - process
    assert_is_mean("one.safetensors")

    for failing in (0, 1):

        def fail(failing=failing):
            if process == failing:
                raise OSError("No space left")

        with pytest.raises(OSError, match="No space left"):
            share_of("failed", "orbax", fail, format="orbax")
    with pytest.raises(FileNotFoundError, match="no file missing/1"):
        share_of("one.safetensors", "missing")
    with pytest.raises(IsADirectoryError):
        checkpoint.save("orbax", weights(1))

    deadline = time.time() + 1.5 * TIMEOUT
    share_of("slow.safetensors", "orbax", lambda: time.sleep(max(deadline - time.time(), 0)))

    # The second host lacks the inputs, has others under their name, or lacks the draft.
    root = pathlib.Path.cwd()
    os.chdir(f"host{process}")
    assert share_of(root / "unseen", "only_first", format="orbax") == 1 - process
    assert share_of(root / "unlike", "own", format="orbax") == 1 - process
    exists = os.stat
    if process:
        os.stat = lambda path, **k: exists("gone" if ".ema-jax-" in str(path) else path, **k)
    assert share_of(root / "hidden", root / "orbax", format="orbax") == 1 - process
    os.stat = exists


@pytest.fixture
def two(tmp_path):
    for n in (1, 3):
        Orbax().write(tmp_path / f"orbax/{n}", weights(n))

    def run(command):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{free.getsockname()[1]}"
        environment = os.environ | {
            "PYTHONPATH": str(pathlib.Path(__file__).parents[2]),
            "JAX_COORDINATOR_BIND_ADDRESS": address,
            "XLA_FLAGS": f"--xla_cpu_collective_timeout_seconds={TIMEOUT}",
        }
        options = dict(cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)
        workers = [
            subprocess.Popen([sys.executable, *command(n, address)], **options) for n in "01"
        ]
        try:
            return [(worker.communicate(timeout=240)[0], worker.returncode) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()

    return run


@pytest.mark.slow
def test_write_average(tmp_path, two):
    for n in (1, 3):
        Zarr().write(tmp_path / f"zarr/{n}", weights(n))
        (shards := tmp_path / f"shards/{n}").mkdir(parents=True)
        homes = {key: f"model-0000{key[1]}-of-00004.safetensors" for key in weights(n)}
        for key, name in homes.items():
            save_file({key: weights(n)[key]}, shards / name)
        (shards / "model.safetensors.index.json").write_text(
            str({"weight_map": homes}).replace("'", '"')
        )
        checkpoint.save(tmp_path / f"host0/only_first/{n}", weights(n))
        for host in (0, 1):
            checkpoint.save(tmp_path / f"host{host}/own/{n}", weights(n + 100 * host))
    results = two(lambda n, address: ["-m", __name__, n, address])
    assert [status for _, status in results] == [0, 0]
    for name in ("unseen", "unlike", "hidden", "slow.safetensors"):
        assert_is_mean(tmp_path / name)
    assert not [x for x in os.listdir(tmp_path) if x.startswith((".ema-jax", "failed"))]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["average orbax --all", "rebuild orbax --decay=0 --flat"])
def test_the_command(tmp_path, two, command):
    def arguments(n, address):
        job = f"--distributed --coordinator={address} --processes=2 --process-id={n}"
        program = "import sys, ema_jax.cli; sys.exit(ema_jax.cli.main())"
        return ["-c", program, *f"{command} --format=same -o out {job}".split()]

    (first, second) = two(arguments)
    assert (first[1], second[1]) == (0, 0)
    assert "Wrote out" in first[0] and "Wrote" not in second[0]
    assert checkpoint.load(tmp_path / "out")["w3"][0] == (2 if "average" in command else 3)
    assert [status for _, status in two(arguments)] == [1, 1]  # The output exists by now.


def test_half_of_a_jobs_flags_is_refused(capsys):
    assert main(["average", "a", "-o", "b", "--processes=2"]) == 1
    assert "go together" in capsys.readouterr().err


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2])
