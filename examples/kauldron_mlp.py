"""Trains a tiny MLP in Kauldron, with an average.

    python examples/kauldron_mlp.py FOLDER

The lines to copy are between `# >>>` and `# <<<`.
"""

import dataclasses
import pathlib
import subprocess
import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from kauldron import kd

import ema_jax

X = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)

adam = optax.adam(0.01)

# >>> Keep the average
tx = kd.optim.named_chain(adam=adam, ema_params=ema_jax.ema(0.999))
# <<<

# >>> Evaluate on it
evaluator = kd.evals.Evaluator(
    run=kd.evals.EveryNSteps(4),
    num_batches=1,
    init_transform=kd.optim.UseEmaParams(ema_params_transform="ema_params"),
)
# <<<


# >>> Add it mid-run
@dataclasses.dataclass(frozen=True)
class ContinueFrom(kd.ckpts.InitTransform):
    old: kd.train.Trainer  # A new Trainer, with the old run's workdir and optimizer.

    def transform(self, state):
        return state

    def transform_after_optimizer(self, state):
        state = self.old.checkpointer.restore(self.old.init_state())
        return state.replace(opt_state=ema_jax.migrate(state.opt_state, tx, state.params, step=0))
        # <<<


class Mlp(nn.Module):
    x: kd.kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        return {"y": nn.Dense(4)(nn.tanh(nn.Dense(8)(x)))}


def examples() -> dict[str, np.ndarray]:
    return {"x": X, "y": np.sin(X)}


def new_trainer(run: pathlib.Path, steps: int, **changes) -> kd.train.Trainer:
    # Each batch is the whole set, since this pipeline does not save its position.
    data = kd.data.InMemoryPipeline(loader=examples, batch_size=len(X))
    options = {"optimizer": tx, "evals": {"average": evaluator}} | changes
    return kd.train.Trainer(
        workdir=run,
        seed=0,
        num_train_steps=steps,
        train_ds=data,
        eval_ds=data,
        model=Mlp(),
        train_losses={"l2": kd.losses.L2(preds="preds.y", targets="batch.y")},
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=1, max_to_keep=10),
        **options,
    )


def load(run: pathlib.Path) -> kd.train.TrainState:
    # A new trainer, since one that has saved a checkpoint cannot restore the state alone.
    trainer = new_trainer(run, steps=0)
    return trainer.checkpointer.restore(trainer.init_state())


def loss_of(params) -> float:
    return float(((Mlp().apply({"params": params}, X)["y"] - np.sin(X)) ** 2).mean())


def main(folder: pathlib.Path) -> None:
    new_trainer(folder / "run", steps=4).train()
    trainer = new_trainer(folder / "run", steps=8)
    trainer.train()  # Resumes.
    results = trainer.evals["average"].evaluate(load(folder / "run"), step=8).compute()
    print("Loss of the average:", results.loss_values["losses/total"])

    command = "ema-jax average run/checkpoints --last 4 --format same -o avg/checkpoints/ckpt_8"
    subprocess.run(command.split(), cwd=folder, check=True)
    print("Loss of the checkpoints' mean:", loss_of(load(folder / "avg").params))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]).resolve())
