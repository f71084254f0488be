"""Fine-tunes a tiny GPT-2 in Levanter, with an average.

    python examples/levanter_gpt2.py FOLDER

The lines to copy are between `# >>>` and `# <<<`.
"""

import dataclasses
import pathlib
import subprocess
import sys

import equinox as eqx
import haliax as hax
import jax
import numpy as np
import optax
from levanter.checkpoint import CheckpointerConfig, load_checkpoint
from levanter.distributed import DistributedConfig
from levanter.layers.attention import AttentionMask
from levanter.models.gpt2 import Gpt2Config, Gpt2LMHeadModel
from levanter.tracker import NoopConfig
from levanter.trainer import Trainer, TrainerConfig
from levanter.trainer_state import TrainerState

import ema_jax

TOKENS = np.random.default_rng(0).integers(32, size=(9, 4, 8), dtype=np.int32)
BATCHES = [hax.named(tokens, ("batch", "position")) for tokens in TOKENS]
TRAIN_BATCHES, EVAL_BATCH = BATCHES[:8], BATCHES[8]

adamw = optax.adamw(0.01)

# >>> Keep the average
tx = optax.chain(adamw, ema_jax.ema(0.999))
# <<<


# >>> Evaluate on it
def averaged_model(state):
    averaged = ema_jax.ema_params(state.opt_state, state.trainable_model)
    return eqx.nn.inference_mode(eqx.combine(averaged, state.model))
    # <<<


def new_model(seed: int) -> Gpt2LMHeadModel:
    config = Gpt2Config(max_seq_len=8, hidden_dim=16, num_layers=1, num_heads=2)
    return Gpt2LMHeadModel.init(hax.Axis("vocab", 32), config, key=jax.random.PRNGKey(seed))


def loss_fn(model: Gpt2LMHeadModel, tokens: hax.NamedArray, *, key=None) -> jax.Array:
    logits = model(tokens, AttentionMask.causal(), key=key)
    logits = logits.rearrange(("batch", "position", "vocab")).array
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens.array[:, 1:])
    return losses.mean()


def new_trainer(run: pathlib.Path, tx: optax.GradientTransformation, steps: int) -> Trainer:
    config = TrainerConfig(
        id=run.name,
        num_train_steps=steps,
        train_batch_size=4,
        checkpointer=CheckpointerConfig(base_path=str(run.parent), keep=[{"every": 1}]),
        log_dir=run.parent / "logs",
        tracker=NoopConfig(),
        require_accelerator=False,
        distributed=DistributedConfig(initialize_jax_distributed=False),
        log_jaxprs=False,
        log_xla_hlo=False,
    )
    config.initialize()
    return Trainer(config, tx, loss_fn)


def initial_state(trainer: Trainer) -> TrainerState:
    """Levanter restores the run's last checkpoint, if it has one."""
    return trainer.initial_state(jax.random.PRNGKey(0), model_init=lambda: new_model(seed=0))


def train(run: pathlib.Path, steps: int) -> TrainerState:
    with new_trainer(run, tx, steps) as trainer:
        state = initial_state(trainer)
        if state.step == 0:
            # A stand-in for weights that you load.
            state = dataclasses.replace(state, model=new_model(seed=1))
        return trainer.train(state, TRAIN_BATCHES[int(state.step) :]).state


def add_mid_run(run: pathlib.Path, steps: int) -> TrainerState:
    """Goes on with a run that has kept no average so far."""
    # >>> Add it mid-run
    with new_trainer(run, adamw, steps) as trainer:  # The old optimizer, for the restore.
        state = initial_state(trainer)
        opt_state = ema_jax.migrate(state.opt_state, tx, state.trainable_model, step=0)
        state = dataclasses.replace(state, optimizer=tx, opt_state=opt_state)
        # <<<
        return trainer.train(state, TRAIN_BATCHES[int(state.step) :]).state


def load(checkpoint: pathlib.Path) -> Gpt2LMHeadModel:
    with TrainerConfig().use_device_mesh():
        return load_checkpoint(new_model(seed=0), str(checkpoint), subpath="model")


def main(folder: pathlib.Path) -> None:
    train(folder / "run", steps=4)
    state = train(folder / "run", steps=8)  # Resumes.
    print("Loss of the average:", loss_fn(averaged_model(state), EVAL_BATCH))

    # Levanter counts from 0, so the eighth step's checkpoint is step-7.
    command = "ema-jax average run --last 4 --format same -o avg/step-7"
    subprocess.run(command.split(), cwd=folder, check=True)
    print("Loss of the checkpoints' mean:", loss_fn(load(folder / "avg/step-7"), EVAL_BATCH))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]).resolve())
