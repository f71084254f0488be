import kauldron_mlp as example
from kauldron import kd
from readings import FOLDER, command, report, vector

import ema_jax

trainer = example.new_trainer(FOLDER / "run", steps=8)
initial = trainer.init_state()
states = [trainer.checkpointer.restore(initial, step=step) for step in range(9)]

command("ema-jax average run/checkpoints --last 1 --ema --format same -o ema/checkpoints/ckpt_8")
exported = example.load(FOLDER / "ema")
mean = example.load(FOLDER / "avg")

example.new_trainer(FOLDER / "unbroken", steps=8, evals={}).train()
unbroken = example.load(FOLDER / "unbroken")

old_tx = kd.optim.named_chain(adam=example.adam)
example.new_trainer(FOLDER / "old", steps=4, optimizer=old_tx, evals={}).train()
old = example.new_trainer(FOLDER / "old", steps=4, optimizer=old_tx, evals={})
example.new_trainer(FOLDER / "late", steps=8, init_transform=example.ContinueFrom(old)).train()
late = example.load(FOLDER / "late")

report(
    weights=[vector(state.params) for state in states],
    average=vector(exported.params),
    mean=vector(mean.params),
    average_loss=example.loss_of(exported.params),
    mean_loss=example.loss_of(mean.params),
    unbroken_weights=vector(unbroken.params),
    unbroken_average=vector(ema_jax.ema_params(unbroken.opt_state)),
    late_weights=vector(late.params),
    late_average=vector(ema_jax.ema_params(late.opt_state)),
)
