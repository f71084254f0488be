"""Pre-trains a tiny transformer in MaxText with an average, and then fine-tunes it.

    python examples/maxtext_pretrain.py FOLDER

MaxText has no public hook for its optimizer or its evaluation, so this script replaces two of its
functions. The lines to copy are between `# >>>` and `# <<<`.
"""

import json
import os
import pathlib
import subprocess
import sys
from unittest import mock

os.environ["DECOUPLE_GCLOUD"] = "TRUE"  # MaxText reads it on import, and then needs no cloud.

import maxtext
import optax
from flax import nnx
from maxtext.common import checkpointing
from maxtext.configs import pyconfig
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train as pre_train
from maxtext.utils import train_utils

import ema_jax

BASE_CONFIG = pathlib.Path(maxtext.__file__).parent / "configs" / "base.yml"
TINY = """
    hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic attention=dot_product
    dtype=float32 base_emb_dim=16 base_mlp_dim=32 base_num_query_heads=2 base_num_kv_heads=2
    head_dim=8 base_num_decoder_layers=2 vocab_size=32 max_target_length=8
    max_prefill_predict_length=4 per_device_batch_size=2 sharding_tolerance=1.0
    learning_rate=0.01 learning_rate_schedule_steps=20 warmup_steps_fraction=0
    checkpoint_period=1 eval_interval=1 eval_steps=1
    enable_goodput_recording=false monitor_goodput=false enable_tensorboard=false
"""

# >>> Keep the average
get_optimizer = optimizers.get_optimizer


def get_averaging_optimizer(*args, **kwargs):
    return optax.chain(get_optimizer(*args, **kwargs), ema_jax.ema(0.999))


optimizers.get_optimizer = get_averaging_optimizer
# <<<

# >>> Evaluate on it
eval_step = pre_train.eval_step


def eval_average(graphdef, config, state, *args):
    state = nnx.merge(graphdef, state)
    state.model = ema_jax.nnx.ema_model(state.model, state.optimizer, share=True)
    graphdef, state = nnx.split(state)
    return eval_step(graphdef, config, state, *args)


pre_train.eval_step = eval_average
# <<<


def arguments(run: pathlib.Path, steps: int, *options: str) -> list[str]:
    return [
        "train",
        str(BASE_CONFIG),
        *TINY.split(),
        f"base_output_directory={run.parent}",
        f"run_name={run.name}",
        f"jax_cache_dir={run.parent}/jax_cache",
        f"steps={steps}",
        *options,
    ]


def train(run: pathlib.Path, steps: int, *options: str) -> float:
    """Returns the last evaluation's loss. MaxText restores the run's last checkpoint, if any."""
    metrics_file = run.with_suffix(".jsonl")
    run.parent.mkdir(parents=True, exist_ok=True)
    pre_train.main(arguments(run, steps, f"metrics_file={metrics_file}", *options))
    rows = [json.loads(line) for line in metrics_file.read_text().splitlines()]
    return [row["eval/avg_loss"] for row in rows if "eval/avg_loss" in row][-1]


def add_mid_run(old_run: pathlib.Path, new_run: pathlib.Path) -> None:
    """Gives `new_run` the last checkpoint of a run that kept no average, to resume from."""
    old_config = pyconfig.initialize(arguments(old_run, steps=8))
    new_config = pyconfig.initialize(arguments(new_run, steps=8))
    # >>> Add it mid-run
    with mock.patch.object(optimizers, "get_optimizer", get_optimizer):  # The old optimizer.
        _, _, _, model, mesh, _, data, *_, state = train_utils.setup_train_loop(old_config, None)
    tx = optax.chain(state.optimizer.tx, ema_jax.ema(0.999))
    state.optimizer = ema_jax.nnx.migrate(model, state.optimizer, tx, step=0)
    manager = train_utils.create_checkpoint_manager(new_config, mesh, None)
    checkpointing.maybe_save_checkpoint(manager, nnx.state(state), new_config, data)
    manager.close()
    # <<<


def main(folder: pathlib.Path) -> None:
    train(folder / "run", steps=4)
    loss = train(folder / "run", steps=8)  # Resumes.
    print("Loss of the average:", loss)

    # MaxText counts from 0, so the eighth step's checkpoint is 7.
    command = "ema-jax average run/checkpoints --last 4 --format same -o avg/7"
    subprocess.run(command.split(), cwd=folder, check=True)
    loss = train(folder / "tuned", 2, f"load_parameters_path={folder}/avg/7/items")
    print("Loss of the average, in a fine-tune of the checkpoints' mean:", loss)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]).resolve())
