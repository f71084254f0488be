"""Fine-tunes a tiny Qwen3 with LoRA in Tunix, and averages the adapters.

    python examples/tunix_lora.py FOLDER

The lines to copy are between `# >>>` and `# <<<`.
"""

import pathlib
import subprocess
import sys

import jax
import numpy as np
import optax
import qwix
from flax import nnx
from orbax.checkpoint import v1 as ocp
from tunix.models.qwen3 import model as qwen3
from tunix.sft import checkpoint_manager, checkpoint_options, peft_trainer

import ema_jax

BATCHES = list(np.random.default_rng(0).integers(32, size=(9, 4, 8), dtype=np.int32))
TRAIN_BATCHES, EVAL_BATCHES = BATCHES[:8], BATCHES[8:]
MESH = jax.make_mesh((1, 1), ("fsdp", "tp"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

adamw = optax.adamw(0.01)

# >>> Keep the average
tx = optax.chain(adamw, ema_jax.ema(0.999))
# <<<


# >>> Evaluate on it
class AveragingTrainer(peft_trainer.PeftTrainer):
    def jit_train_and_eval_step(self, *args, **kwargs):
        train_step, _ = super().jit_train_and_eval_step(*args, **kwargs)
        eval_step = nnx.jit(self.create_eval_step_fn())

        def eval_average(batch):
            averaged = ema_jax.nnx.ema_model(self.model, self.optimizer, share=True)
            return eval_step(averaged, batch)

        return train_step, eval_average
        # <<<


def model_inputs(tokens: jax.Array) -> dict[str, jax.Array]:
    size, length = tokens.shape
    return {
        "input_tokens": tokens,
        "input_mask": np.ones((size, length), bool),
        "positions": np.tile(np.arange(length), (size, 1)),
        "attention_mask": np.tile(np.tri(length, dtype=bool), (size, 1, 1)),
    }


def new_model() -> nnx.Module:
    config = qwen3.ModelConfig(
        num_layers=1,
        vocab_size=32,
        embed_dim=16,
        hidden_dim=32,
        num_heads=2,
        head_dim=8,
        num_kv_heads=2,
        rope_theta=10_000,
        norm_eps=1e-6,
    )
    base = qwen3.Qwen3(config, rngs=nnx.Rngs(0))
    lora = qwix.LoraProvider(module_path=".*q_proj|.*v_proj", rank=2, alpha=2.0)
    return qwix.apply_lora_to_model(base, lora, **base.get_model_input(), rngs=nnx.Rngs(1))


def new_trainer(
    run: pathlib.Path, tx: optax.GradientTransformation, steps: int
) -> peft_trainer.PeftTrainer:
    """Tunix restores the run's last checkpoint, if it has one."""
    config = peft_trainer.TrainingConfig(
        max_steps=steps,
        eval_every_n_steps=4,
        checkpoint_root_directory=str(run),
        checkpointing_options=checkpoint_options.TunixCheckpointingOptions(
            save_decision_policy=ocp.training.save_decision_policies.FixedIntervalPolicy(1),
            preservation_policy=ocp.training.preservation_policies.LatestN(10),
        ),
    )
    return AveragingTrainer(new_model(), tx, config).with_gen_model_input_fn(model_inputs)


def train(run: pathlib.Path, steps: int) -> peft_trainer.PeftTrainer:
    trainer = new_trainer(run, tx, steps)
    trainer.train(TRAIN_BATCHES, EVAL_BATCHES)
    return trainer


def add_mid_run(run: pathlib.Path, steps: int) -> peft_trainer.PeftTrainer:
    """Goes on with a run that has kept no average so far."""
    # >>> Add it mid-run
    trainer = new_trainer(run, adamw, steps)  # The old optimizer, for the restore.
    trainer.optimizer = ema_jax.nnx.migrate(trainer.model, trainer.optimizer, tx, step=0)
    # <<<
    trainer.train(TRAIN_BATCHES, EVAL_BATCHES)
    return trainer


def load(folder: pathlib.Path) -> nnx.Module:
    model = new_model()
    manager = checkpoint_manager.CheckpointManager(str(folder))
    manager.maybe_restore(model, restore_only_lora_params=True)
    manager.close()
    return model


def main(folder: pathlib.Path) -> None:
    train(folder / "run", steps=4)
    trainer = train(folder / "run", steps=8)  # Resumes.
    losses = trainer.metrics_logger.get_metric_history("", "loss", "eval")
    print("Loss of the average:", losses[-1])

    command = "ema-jax average run --last 4 --format same -o avg/8"
    subprocess.run(command.split(), cwd=folder, check=True)
    mean = load(folder / "avg")
    loss, _ = trainer.create_eval_step_fn()(mean, EVAL_BATCHES[0])
    print("Loss of the checkpoints' mean:", loss)


if __name__ == "__main__":
    with MESH:  # Tunix does not see a mesh from jax.set_mesh.
        main(pathlib.Path(sys.argv[1]).resolve())
