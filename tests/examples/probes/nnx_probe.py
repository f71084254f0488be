import nnx_loop as example
import orbax.checkpoint as ocp
from flax import nnx
from readings import FOLDER, command, report, vector

import ema_jax


def weights(model):
    """With the frequencies, which every kind of average must keep."""
    return vector(nnx.state(model, (nnx.Param, example.Frequencies)))


def stored(step):
    model = example.Model(seed=0)
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(FOLDER / "run" / str(step) / "model", nnx.state(model))
    nnx.update(model, state)
    return model


command("ema-jax average run --last 1 --ema --format same -o ema/8")
exported = example.load(FOLDER / "ema")
mean = example.load(FOLDER / "avg")
model, optimizer = example.train(FOLDER / "unbroken", steps=8)

report(
    weights=[weights(example.Model(seed=1)), *(weights(stored(step)) for step in range(1, 9))],
    average=weights(exported),
    mean=weights(mean),
    average_loss=example.evaluate(exported),
    mean_loss=example.evaluate(mean),
    unbroken_weights=weights(model),
    unbroken_average=weights(ema_jax.nnx.ema_model(model, optimizer)),
    rebuilt_mean=weights(example.rebuild(FOLDER, ema_jax.schedules.uniform())),
)
