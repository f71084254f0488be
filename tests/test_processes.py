"""Two real processes on loopback. Run as a module, this file is one of them."""

import pathlib
import shutil
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import ema_jax
from ema_jax import checkpoint, posthoc, schedules


def new_state(tracker, devices):
    mesh = jax.make_mesh((len(devices),), ("data",), (AxisType.Auto,), devices=devices)

    def put(x, *spec):
        return jax.device_put(np.float32(x), NamedSharding(mesh, P(*spec)))

    return ema_jax.TrainState.create(
        apply_fn=None,
        params={"w": put(np.arange(32).reshape(8, 4), "data"), "b": put(np.ones(3))},
        collections={"batch_stats": {"mean": put(np.zeros(3))}},
        tx=optax.named_chain(
            ("sgd", optax.sgd(0.125)), ("ema", ema_jax.ema(0.9)), ("posthoc", tracker.transform)
        ),
        ema_name="ema",
    )


@jax.jit
def two_steps(state):
    for _ in range(2):
        statistics = {"batch_stats": {"mean": state.params["b"]}}
        state = state.apply_gradients(grads=state.params, collections=statistics)
    return state


def work(process, address, folder):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    tracker = posthoc.Tracker(folder / "snapshots")
    state = new_state(tracker, jax.devices())
    assert not state.ema_params["w"].is_fully_addressable
    for _ in range(2):
        state = two_steps(state)
        tracker.save(state)
    tracker.wait()
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", state)
    checkpoint.export(folder / "run", state)
    loaded = checkpoint.load_ema(folder / "orbax", state.params, name="ema")
    assert (loaded["w"] == state.ema_params["w"]).all()

    # The other process's chunks are made unreadable, in a copy for each.
    for name, scale in (("a", 1), ("b", 3)):
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)) as checkpointer:
            checkpointer.save(folder / name, {"w": state.params["w"] * scale})
        own = shutil.copytree(folder / name, folder / f"{name}{process}")
        for chunk in (0, 1) if process else (2, 3):
            assert (own / f"w/{chunk}.0").exists()
            (own / f"w/{chunk}.0").write_text("unreadable")
    like = {"w": state.params["w"]}
    mean = checkpoint.average([folder / f"{name}{process}" for name in "ab"], like=like)
    assert mean["w"].sharding == like["w"].sharding
    assert abs(mean["w"] - 2 * like["w"]).max() < 1e-5
    checkpoint.write_average(folder / "mean", [folder / "a", folder / "b"], format="orbax")
    assert (checkpoint.load(folder / "mean", like)["w"] == mean["w"]).all()


@pytest.mark.slow
def test_two_processes_train_and_one_resumes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    root = pathlib.Path(__file__).parent.parent
    command = [sys.executable, "-m", "tests.test_processes"]
    workers = [subprocess.Popen([*command, n, address, tmp_path], cwd=root) for n in "01"]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    tracker = posthoc.Tracker(tmp_path / "snapshots")
    fresh = new_state(tracker, jax.devices("cpu")[:1])
    expected = two_steps(two_steps(fresh))
    resumed = ocp.StandardCheckpointer().restore(tmp_path / "orbax", fresh)
    chex.assert_trees_all_equal(two_steps(resumed), two_steps(expected))
    exported = checkpoint.resume(tmp_path / "run", fresh)
    chex.assert_trees_all_equal(exported.ema_variables, expected.ema_variables)
    rebuilt = posthoc.rebuild(tmp_path / "snapshots", schedules.power(0.1), like=fresh.params)
    chex.assert_trees_all_equal(rebuilt.params, ema_jax.ema_params(expected, name="posthoc_1"))
    tracker.save(two_steps(resumed))
    tracker.wait()
    assert len(list(tmp_path.glob("snapshots/step_*"))) == 3


if __name__ == "__main__":
    work(int(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3]))
