import jax
import levanter_gpt2 as example
from readings import FOLDER, command, report, vector

import ema_jax

weights = [vector(example.new_model(seed=1))]

with example.new_trainer(FOLDER / "late", example.adamw, steps=4) as trainer:
    state = trainer.initial_state(jax.random.PRNGKey(0), example.new_model(seed=1))
    for info in trainer.training_steps(state, example.TRAIN_BATCHES):
        if info.step == 0:  # Levanter stores no checkpoint of the first step.
            weights.append(vector(info.model))
example.add_mid_run(FOLDER / "late", steps=6)
late = example.train(FOLDER / "late", steps=8)  # From here on it is a run with an average.

unbroken = example.train(FOLDER / "unbroken", steps=8)

weights += [vector(example.load(FOLDER / f"run/step-{step}")) for step in range(1, 8)]
command("ema-jax average run --last 1 --ema --format same -o ema/step-7")
exported = example.load(FOLDER / "ema/step-7")
mean = example.load(FOLDER / "avg/step-7")

report(
    weights=weights,
    average=vector(exported),
    mean=vector(mean),
    average_loss=example.loss_fn(exported, example.EVAL_BATCH),
    mean_loss=example.loss_fn(mean, example.EVAL_BATCH),
    unbroken_weights=vector(unbroken.model),
    unbroken_average=vector(ema_jax.ema_params(unbroken.opt_state)),
    late_weights=vector(late.model),
    late_average=vector(ema_jax.ema_params(late.opt_state)),
)
