"""A run that is killed at random, while it gains an average, a Tracker and another mesh.

Run as a module, this file is that run.
"""

import contextlib
import os
import pathlib
import random
import signal
import subprocess
import sys
import threading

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

PHASE, SAVE_EVERY = 12, 4


def train(folder, kill_after_save, delay):
    jax.config.update("jax_num_cpu_devices", 4)
    from tests import models  # It makes arrays.

    adam, tracker = optax.adam(0.01), posthoc.Tracker(folder / "snapshots")
    average = ema_jax.ema(0.9)
    tracked = optax.chain(adam, average, tracker.transform)
    phases = [(adam, 2), (optax.chain(adam, average), 2), (tracked, 2), (tracked, 4)]

    @jax.jit(static_argnums=0)
    def advance(tx, run, step):
        x = jax.random.normal(jax.random.fold_in(jax.random.key(0), step), (16, 4))

        def loss(params):
            variables = {"params": params, "batch_stats": run["batch_stats"]}
            y, mutated = models.NET.apply(variables, x, train=True, mutable=["batch_stats"])
            return ((y - x) ** 2).mean(), mutated

        grads, mutated = jax.grad(loss, has_aux=True)(run["params"])
        updates, opt_state = tx.update(grads, run["opt_state"], run["params"])
        return dict(
            mutated, params=optax.apply_updates(run["params"], updates), opt_state=opt_state
        )

    def entered(run, phase):
        tx, devices = phases[phase]
        mesh = jax.make_mesh((devices,), ("x",), (AxisType.Auto,), devices=jax.devices()[:devices])
        variables = {key: run[key] for key in ("params", "batch_stats")}
        run |= jax.device_put(jax.device_get(variables), NamedSharding(mesh, P("x")))
        return run | {"opt_state": ema_jax.migrate(run["opt_state"], tx, run["params"], step=0)}

    with tracker, ocp.CheckpointManager(folder / "run") as manager:
        run, first = dict(models.NET.init(jax.random.key(1), models.X)), manager.latest_step() or 0
        run["opt_state"] = adam.init(run["params"])
        tracker.save(tracker.transform.init(run["params"]))  # As careless scripts do.
        if first:
            run = manager.restore(first, args=ocp.args.StandardRestore())
        for step in range(first, PHASE * len(phases)):
            # Migrating at each save gives a restarted run the layout of an unbroken one.
            run = entered(run, step // PHASE) if step % SAVE_EVERY == 0 else run
            tx = phases[step // PHASE][0]
            run = advance(tx, run, step)
            if (step + 1) % SAVE_EVERY == 0:
                if step + 1 >= kill_after_save:
                    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
                if tx is tracked:
                    tracker.save(run)
                    tracker.wait()  # A snapshot is safe before the checkpoint that passes it.
                manager.save(step + 1, args=ocp.args.StandardSave(run))


@pytest.mark.slow
def test_a_killed_run_ends_like_an_unbroken_one(tmp_path):
    def start(name, step=999, delay=0.0):
        command = [sys.executable, "-m", "tests.test_killed_runs", tmp_path / name, step, delay]
        return subprocess.Popen(list(map(str, command)), cwd=pathlib.Path(__file__).parents[1])

    chance, drafts = random.Random(0), 0
    with contextlib.ExitStack() as stack:
        whole = stack.enter_context(start("whole"))
        for step in (8, 20, 28, 32, 40):
            assert start("killed", step, chance.uniform(0.01, 0.08)).wait() == -signal.SIGKILL
            drafts += len(list(tmp_path.glob("killed/*/*.orbax-checkpoint-tmp*")))
        assert start("killed").wait() == whole.wait() == 0
    assert drafts, "No kill fell during a save."

    def outcome(folder):
        with ocp.CheckpointManager(folder / "run") as manager:
            weights = manager.restore(48, args=ocp.args.StandardRestore())["params"]
        rebuilt = posthoc.rebuild(folder / "snapshots", schedules.power(0.15))
        return weights, checkpoint.load_ema(folder / "run"), rebuilt

    weights, average, rebuilt = outcome(tmp_path / "killed")
    chex.assert_trees_all_equal((weights, average, rebuilt), outcome(tmp_path / "whole"))
    assert not np.array_equal(weights["Dense_0"]["kernel"], average["Dense_0"]["kernel"])


if __name__ == "__main__":
    train(pathlib.Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
