"""Fine-tunes an NNX model with dropout and fixed random features, in a plain loop with Orbax.

    python examples/nnx_loop.py FOLDER

The lines to copy are between `# >>>` and `# <<<`.
"""

import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import ema_jax
from ema_jax import posthoc

BATCHES = np.random.default_rng(0).normal(size=(9, 32, 2)).astype(np.float32)
TRAIN_BATCHES, EVAL_BATCH = BATCHES[:8], BATCHES[8]


class Frequencies(nnx.Variable):
    """Drawn once and never trained, so the optimizer does not see them."""


class Model(nnx.Module):
    def __init__(self, seed: int) -> None:
        rngs = nnx.Rngs(seed)
        self.frequencies = Frequencies(jax.random.normal(rngs.params(), (2, 16)))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(16, 2, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.head(self.dropout(jnp.sin(x @ self.frequencies[...])))


def loss_fn(model: Model, x: jax.Array) -> jax.Array:
    return ((model(x) - jnp.tanh(x)) ** 2).mean()


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, x: jax.Array) -> None:
    optimizer.update(model, nnx.grad(loss_fn)(model, x))


def evaluate(model: Model) -> float:
    model.eval()
    return float(loss_fn(model, EVAL_BATCH))


def restore(manager: ocp.CheckpointManager, **objects: nnx.Module | nnx.Optimizer) -> None:
    """Updates each object from the item of its name, in the last checkpoint."""
    targets = {name: ocp.args.StandardRestore(nnx.state(each)) for name, each in objects.items()}
    restored = manager.restore(manager.latest_step(), args=ocp.args.Composite(**targets))
    for name, each in objects.items():
        nnx.update(each, restored[name])


def train(folder: pathlib.Path, steps: int) -> tuple[Model, nnx.Optimizer]:
    """Goes on from the run's last checkpoint, if it has one."""
    model = Model(seed=0)
    with (
        ocp.CheckpointManager(folder / "run") as manager,
        posthoc.Tracker(folder / "snapshots") as tracker,
    ):
        # >>> Keep the average
        # The tracker is optional. It lets you choose another average after training.
        tx = optax.chain(optax.adam(0.05), ema_jax.ema(0.999), tracker.transform)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        # <<<

        if manager.latest_step() is None:
            nnx.update(model, nnx.state(Model(seed=1)))  # A stand-in for weights that you load.
        else:
            restore(manager, model=model, optimizer=optimizer)

        for step in range(int(optimizer.step[...]), steps):
            train_step(model, optimizer, TRAIN_BATCHES[step])
            items = ocp.args.Composite(
                model=ocp.args.StandardSave(nnx.state(model)),
                optimizer=ocp.args.StandardSave(nnx.state(optimizer)),
            )
            manager.save(step + 1, args=items)
            tracker.save(optimizer.opt_state)
    return model, optimizer


def load(run: pathlib.Path) -> Model:
    model = Model(seed=0)
    with ocp.CheckpointManager(run) as manager:
        restore(manager, model=model)
    return model


def rebuild(folder: pathlib.Path, target: ema_jax.schedules.Schedule) -> Model:
    # >>> Rebuild a whole model
    # Snapshots hold only what the optimizer sees, and the other variables come from `like`.
    # So pass the trained model's state: a new model would bring other frequencies.
    model = load(folder / "run")
    state, _ = posthoc.rebuild(folder / "snapshots", target, like=nnx.state(model))
    nnx.update(model, state)
    # <<<
    return model


def main(folder: pathlib.Path) -> None:
    train(folder, steps=4)
    model, optimizer = train(folder, steps=8)  # Resumes.
    # >>> Evaluate on it
    averaged = ema_jax.nnx.ema_model(model, optimizer)
    # <<<
    print("Loss of the average:", evaluate(averaged))

    command = "ema-jax average run --last 4 --format same -o avg/8"
    subprocess.run(command.split(), cwd=folder, check=True)
    print("Loss of the checkpoints' mean:", evaluate(load(folder / "avg")))
    print("Loss of a rebuilt average:", evaluate(rebuild(folder, ema_jax.schedules.power(0.15))))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]).resolve())
