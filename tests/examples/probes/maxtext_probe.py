import functools
from unittest import mock

import jax
import maxtext_pretrain as example
import orbax.checkpoint as ocp
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.optimizers import optimizers
from maxtext.utils import train_utils
from readings import FOLDER, command, report, vector


def stored(run, step):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / run / "checkpoints" / str(step) / "items")


def weights(run, step):
    return vector(stored(run, step)["params"])


def average(run, step):
    return vector(stored(run, step)["opt_state"][1]["ema_params"])


def loaded(path):
    """The weights that `load_parameters_path` gives, and their loss by MaxText's own evaluation."""
    option = f"load_parameters_path={FOLDER / path}/items"
    config = pyconfig.initialize(example.arguments(FOLDER / "loaded", 1, option))
    _, _, _, model, mesh, *_, batches, state = train_utils.setup_train_loop(config, None)
    graphdef, state = nnx.split(state)
    with jax.set_mesh(mesh):
        eval_step = jax.jit(functools.partial(example.eval_step, graphdef, config))
        loss = eval_step(state, next(batches))["scalar"]["evaluation/loss"]
    return vector(nnx.state(model, nnx.Param)), loss


def initial_weights():
    """MaxText stores no checkpoint of these, but makes the same ones for each new run."""
    config = pyconfig.initialize(example.arguments(FOLDER / "new", 8))
    return vector(nnx.state(train_utils.setup_train_loop(config, None)[3], nnx.Param))


NO_EVALUATION = "eval_interval=-1"

example.pre_train.main(example.arguments(FOLDER / "unbroken", 8, NO_EVALUATION))

with mock.patch.object(optimizers, "get_optimizer", example.get_optimizer):
    example.pre_train.main(example.arguments(FOLDER / "old", 4, NO_EVALUATION))
example.add_mid_run(FOLDER / "old", FOLDER / "late")
example.pre_train.main(example.arguments(FOLDER / "late", 8, NO_EVALUATION))

command("ema-jax average run/checkpoints --last 1 --ema --format same -o ema/7")
exported, average_loss = loaded("ema/7")
mean, mean_loss = loaded("avg/7")

report(
    weights=[initial_weights(), *(weights("run", step) for step in range(8))],
    average=exported,
    mean=mean,
    average_loss=average_loss,
    mean_loss=mean_loss,
    unbroken_weights=weights("unbroken", 7),
    unbroken_average=average("unbroken", 7),
    late_weights=weights("late", 7),
    late_average=average("late", 7),
    tuned_weights=[weights("tuned", step) for step in range(2)],
    tuned_average=average("tuned", 1),
)
