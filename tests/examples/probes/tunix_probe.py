import tunix_lora as example
from flax import nnx
from readings import FOLDER, command, report, vector
from tunix.sft import checkpoint_manager

import ema_jax


def adapters(model):
    return vector(nnx.state(model, nnx.LoRAParam))


def average(trainer):
    return vector(ema_jax.ema_params(trainer.optimizer.opt_state))


with example.MESH:
    model = example.new_model()
    weights = [adapters(model)]
    manager = checkpoint_manager.CheckpointManager(str(FOLDER / "run"))
    for step in range(1, 9):
        manager.maybe_restore(model, step=step, restore_only_lora_params=True)
        weights.append(adapters(model))
    manager.close()

    command("ema-jax average run --last 1 --ema --format same -o ema/8")
    exported = example.load(FOLDER / "ema")
    mean = example.load(FOLDER / "avg")

    unbroken = example.train(FOLDER / "unbroken", steps=8)
    eval_step = nnx.jit(unbroken.create_eval_step_fn())
    example.new_trainer(FOLDER / "late", example.adamw, steps=4).train(example.TRAIN_BATCHES)
    late = example.add_mid_run(FOLDER / "late", steps=8)

    report(
        weights=weights,
        average=adapters(exported),
        mean=adapters(mean),
        average_loss=eval_step(exported, example.EVAL_BATCHES[0])[0],
        mean_loss=eval_step(mean, example.EVAL_BATCHES[0])[0],
        unbroken_weights=adapters(unbroken.model),
        unbroken_average=average(unbroken),
        late_weights=adapters(late.model),
        late_average=average(late),
    )
